// The GEMM in plain arithmetic, which needs no optional feature. TILE is 64 or 128, and each of 256
// threads keeps one or four 4x4 blocks of sums. The next step's operands are loaded while this
// one's are multiplied. At most 16 KiB of workgroup memory.

const CHUNKS_PER_STEP = 256u / TILE;
const QUARTER = TILE / 4u;

// Each holds `[4 of K][row % 4][row / 4]`, which avoids bank conflicts.
var<workgroup> a_tile: array<vec4<T>, 512>;
var<workgroup> b_tile: array<vec4<T>, 512>;

fn a_block(i: u32) -> mat4x4f {
    return mat4x4f(
        vec4f(a_tile[i]),
        vec4f(a_tile[i + QUARTER]),
        vec4f(a_tile[i + 2u * QUARTER]),
        vec4f(a_tile[i + 3u * QUARTER]),
    );
}

fn b_block(i: u32) -> mat4x4f {
    return transpose(mat4x4f(
        vec4f(b_tile[i]),
        vec4f(b_tile[i + QUARTER]),
        vec4f(b_tile[i + 2u * QUARTER]),
        vec4f(b_tile[i + 3u * QUARTER]),
    ));
}

@compute @workgroup_size(256)
fn gemm(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_of(id.x + first_workgroup);
    let load_index = thread / CHUNKS_PER_STEP;
    let load_chunk = thread % CHUNKS_PER_STEP;
    let load_row = tile.row + load_index;
    let load_column = tile.column + load_index;
    let slot = 2u * load_chunk * TILE + load_index % 4u * QUARTER + load_index / 4u;
    let window = window_of(load_row);
    let block_row = thread / 16u;
    let block_column = thread % 16u;

    var top_left = mat4x4f();
    var top_right = mat4x4f();
    var bottom_left = mat4x4f();
    var bottom_right = mat4x4f();
    var a = load_x_chunk(load_row, window, tile.first_chunk + load_chunk, tile.end_chunk);
    var b = load_weight_chunk(load_column, tile.first_chunk + load_chunk, tile.end_chunk);
    for (var chunk = tile.first_chunk; chunk < tile.end_chunk; chunk += CHUNKS_PER_STEP) {
        a_tile[slot] = vec4<T>(a[0]);
        a_tile[slot + TILE] = vec4<T>(a[1]);
        b_tile[slot] = vec4<T>(b[0]);
        b_tile[slot + TILE] = vec4<T>(b[1]);
        workgroupBarrier();
        let next_chunk = chunk + CHUNKS_PER_STEP + load_chunk;
        a = load_x_chunk(load_row, window, next_chunk, tile.end_chunk);
        b = load_weight_chunk(load_column, next_chunk, tile.end_chunk);
        for (var k = 0u; k < 512u; k += TILE) {
            let top = a_block(k + block_row);
            let left = b_block(k + block_column);
            top_left += left * top;
            if TILE == 128u {
                let bottom = a_block(k + block_row + 16u);
                let right = b_block(k + block_column + 16u);
                top_right += right * top;
                bottom_left += left * bottom;
                bottom_right += right * bottom;
            }
        }
        workgroupBarrier();
    }
    store_blocks(array(top_left, top_right, bottom_left, bottom_right), tile, thread);
}
