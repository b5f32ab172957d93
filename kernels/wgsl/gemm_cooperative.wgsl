// The GEMM on SIDE x SIDE cooperative matrices of f16, accumulated in f32, in steps of 32. TILE is
// 64 or 128. All 256 threads load, and the first WARPS subgroups multiply, so a driver may choose
// any subgroup size up to MAX_SUBGROUP_SIZE. The next step's operands are loaded while this one's
// are multiplied.

const WARPS = min(8u, 256u / MAX_SUBGROUP_SIZE);
// A subgroup's fragments.
const ROWS = TILE / (WARPS / 2u) / SIDE;
const COLUMNS = TILE / 2u / SIDE;
// The rows of each operand that a thread loads a chunk of.
const PASSES = TILE / 64u;
// The padding keeps a matrix's rows in different banks.
const STRIDE = 40u;

// Each holds `[row][32 of K]`.
var<workgroup> a_tile: array<f16, TILE * STRIDE>;
var<workgroup> b_tile: array<f16, TILE * STRIDE>;
// One accumulator for each subgroup, on its way to the epilogue.
var<workgroup> staged: array<f32, WARPS * SIDE * SIDE>;

var<private> sums: array<Accumulator, ROWS * COLUMNS>;

// It is a function, because naga refuses matrix operations directly under any branch that it cannot
// prove to be uniform.
fn multiply(origin: vec2u) {
    for (var k = 0u; k < 32u; k += SIDE) {
        var left: array<FragmentA, ROWS>;
        for (var i = 0u; i < ROWS; i++) {
            left[i] = coopLoadT<FragmentA>(&a_tile[(origin.x + SIDE * i) * STRIDE + k], STRIDE);
        }
        for (var j = 0u; j < COLUMNS; j++) {
            let index = (origin.y + SIDE * j) * STRIDE + k;
            let right = coopLoad<FragmentB>(&b_tile[index], STRIDE);
            for (var i = 0u; i < ROWS; i++) {
                sums[i * COLUMNS + j] = coopMultiplyAdd(left[i], right, sums[i * COLUMNS + j]);
            }
        }
    }
}

// Where a subgroup's part of the tile starts.
fn warp_origin(warp: u32) -> vec2u {
    return vec2u(warp / 2u * ROWS, warp % 2u * COLUMNS) * SIDE;
}

@compute @workgroup_size(256)
fn gemm(
    @builtin(workgroup_id) id: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) warp: u32,
) {
    let tile = tile_of(id.x + first_workgroup);
    let origin = warp_origin(warp);
    var windows: array<Window, PASSES>;
    var a: array<mat2x4f, PASSES>;
    var b: array<mat2x4f, PASSES>;
    for (var j = 0u; j < PASSES; j++) {
        let row = thread / 4u + 64u * j;
        windows[j] = window_of(tile.row + row);
        let chunk = tile.first_chunk + thread % 4u;
        a[j] = load_x_chunk(tile.row + row, windows[j], chunk, tile.end_chunk);
        b[j] = load_weight_chunk(tile.column + row, chunk, tile.end_chunk);
    }

    for (var chunk = tile.first_chunk; chunk < tile.end_chunk; chunk += 4u) {
        for (var i = 0u; i < 8u * PASSES; i++) {
            let index = (thread / 4u + i / 8u * 64u) * STRIDE + thread % 4u * 8u + i % 8u;
            a_tile[index] = f16(a[i / 8u][i / 4u % 2u][i % 4u]);
            b_tile[index] = f16(b[i / 8u][i / 4u % 2u][i % 4u]);
        }
        workgroupBarrier();
        let next_chunk = chunk + 4u + thread % 4u;
        for (var j = 0u; j < PASSES; j++) {
            let row = thread / 4u + 64u * j;
            a[j] = load_x_chunk(tile.row + row, windows[j], next_chunk, tile.end_chunk);
            b[j] = load_weight_chunk(tile.column + row, next_chunk, tile.end_chunk);
        }
        if warp < WARPS {
            multiply(origin);
        }
        workgroupBarrier();
    }

    for (var fragment = 0u; fragment < ROWS * COLUMNS; fragment++) {
        // This loop keeps every index of `sums` constant, and so the sums in registers.
        for (var i = 0u; i < ROWS * COLUMNS; i++) {
            if i == fragment && warp < WARPS {
                coopStoreT(sums[i], &staged[warp * SIDE * SIDE], SIDE);
            }
        }
        workgroupBarrier();
        for (var i = 4u * thread; i < WARPS * SIDE * SIDE; i += 1024u) {
            let y = vec4f(staged[i], staged[i + 1u], staged[i + 2u], staged[i + 3u]);
            let corner = warp_origin(i / (SIDE * SIDE));
            let row = corner.x + fragment / COLUMNS * SIDE + i / SIDE % SIDE;
            let column = corner.y + fragment % COLUMNS * SIDE + i % SIDE;
            store_sums(y, tile.row + row, tile.column + column, tile.split);
        }
        workgroupBarrier();
    }
}
