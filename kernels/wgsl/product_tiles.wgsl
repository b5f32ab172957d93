// The product in plain arithmetic, which needs no optional feature. SIDE is 64 or 128, and each of 256 threads keeps
// one or four 4x4 blocks of sums. The next step's operands are fetched while this one's are multiplied.
// At most 16 KiB of workgroup memory.

// Eights of the depth in one step.
const STEP = 256u / SIDE;

// Each holds `[four of the depth][row % 4][row / 4]`, so that neighbouring threads read neighbouring places.
var<workgroup> inputs: array<vec4<T>, 512>;
var<workgroup> weights: array<vec4<T>, 512>;

fn inputs_at(i: u32) -> mat4x4f {
    return mat4x4f(vec4f(inputs[i]), vec4f(inputs[i + SIDE / 4u]), vec4f(inputs[i + SIDE / 2u]), vec4f(inputs[i + SIDE * 3u / 4u]));
}

fn weights_at(i: u32) -> mat4x4f {
    return transpose(mat4x4f(vec4f(weights[i]), vec4f(weights[i + SIDE / 4u]), vec4f(weights[i + SIDE / 2u]), vec4f(weights[i + SIDE * 3u / 4u])));
}

@compute @workgroup_size(256)
fn product(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_of(id.x + skipped);
    let fetched = thread / STEP;
    let eight = thread % STEP;
    let place = 2u * eight * SIDE + fetched % 4u * (SIDE / 4u) + fetched / 4u;
    let corner = corner_of(tile.row + fetched);
    let own = vec2u(thread / 16u, thread % 16u);

    var near = mat4x4f();
    var right = mat4x4f();
    var below = mat4x4f();
    var far = mat4x4f();
    var a = x8(tile.row + fetched, corner, tile.first + eight, tile.end);
    var b = w8(tile.column + fetched, tile.first + eight, tile.end);
    for (var at = tile.first; at < tile.end; at += STEP) {
        inputs[place] = vec4<T>(a[0]);
        inputs[place + SIDE] = vec4<T>(a[1]);
        weights[place] = vec4<T>(b[0]);
        weights[place + SIDE] = vec4<T>(b[1]);
        workgroupBarrier();
        a = x8(tile.row + fetched, corner, at + STEP + eight, tile.end);
        b = w8(tile.column + fetched, at + STEP + eight, tile.end);
        for (var k = 0u; k < 512u; k += SIDE) {
            let rows = inputs_at(k + own.x);
            let columns = weights_at(k + own.y);
            near += columns * rows;
            if SIDE == 128u {
                let more_rows = inputs_at(k + own.x + 16u);
                let more_columns = weights_at(k + own.y + 16u);
                right += more_columns * rows;
                below += columns * more_rows;
                far += more_columns * more_rows;
            }
        }
        workgroupBarrier();
    }

    // One loop, so that the kernel has one copy of the finish.
    var sums = array(near, right, below, far);
    for (var i = 0u; i < SIDE * SIDE / 1024u; i++) {
        store(sums[i / 4u][i % 4u], tile.row + i / 8u * 64u + 4u * own.x + i % 4u, tile.column + i / 4u % 2u * 64u + 4u * own.y, tile.split);
    }
}
