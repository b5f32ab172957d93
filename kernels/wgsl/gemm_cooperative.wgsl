// The GEMM on 16x16 cooperative matrices of f16, accumulated in f32. It needs subgroups of exactly
// 32. TILE is 128, and each of eight subgroups keeps 32x64 sums. 16 KiB of workgroup memory.

alias FragmentA = coop_mat16x16<f16, A>;
alias FragmentB = coop_mat16x16<f16, B>;
alias Accumulator = coop_mat16x16<f32, C>;

// Each holds `[row][16 of K]`.
var<workgroup> a_tile: array<f16, 2048>;
var<workgroup> b_tile: array<f16, 2048>;
// One accumulator for each subgroup, on its way to the epilogue.
var<workgroup> staged: array<f32, 2048>;

@compute @workgroup_size(256)
fn gemm(
    @builtin(workgroup_id) id: vec3u,
    @builtin(subgroup_id) warp: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let tile = tile_of(id.x + first_workgroup);
    let thread = 32u * warp + lane;
    let load_row = tile.row + thread / 2u;
    let load_column = tile.column + thread / 2u;
    let window = window_of(load_row);
    let warp_row = warp / 2u * 32u;
    let warp_column = warp % 2u * 64u;

    var sums: array<Accumulator, 8>;
    var a = load_x_chunk(load_row, window, tile.first_chunk + thread % 2u, tile.end_chunk);
    var b = load_weight_chunk(load_column, tile.first_chunk + thread % 2u, tile.end_chunk);
    for (var chunk = tile.first_chunk; chunk < tile.end_chunk; chunk += 2u) {
        for (var i = 0u; i < 8u; i++) {
            a_tile[8u * thread + i] = f16(a[i / 4u][i % 4u]);
            b_tile[8u * thread + i] = f16(b[i / 4u][i % 4u]);
        }
        workgroupBarrier();
        let next_chunk = chunk + 2u + thread % 2u;
        a = load_x_chunk(load_row, window, next_chunk, tile.end_chunk);
        b = load_weight_chunk(load_column, next_chunk, tile.end_chunk);
        let upper = coopLoadT<FragmentA>(&a_tile[16u * warp_row], 16u);
        let lower = coopLoadT<FragmentA>(&a_tile[16u * warp_row + 256u], 16u);
        for (var i = 0u; i < 4u; i++) {
            let columns = coopLoad<FragmentB>(&b_tile[16u * warp_column + 256u * i], 16u);
            sums[i] = coopMultiplyAdd(upper, columns, sums[i]);
            sums[i + 4u] = coopMultiplyAdd(lower, columns, sums[i + 4u]);
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < 8u; i++) {
        coopStoreT(sums[i], &staged[256u * warp], 16u);
        workgroupBarrier();
        for (var vector = lane; vector < 64u; vector += 32u) {
            let at = 256u * warp + 4u * vector;
            let y = vec4f(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
            let row = tile.row + warp_row + i / 4u * 16u + vector / 4u;
            let column = tile.column + warp_column + i % 4u * 16u + vector % 4u * 4u;
            store_sums(y, row, column, tile.split);
        }
        workgroupBarrier();
    }
}
