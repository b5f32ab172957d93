// The product on 16x16 cooperative matrices of f16, summed in f32. It needs subgroups of exactly 32. SIDE is 128, and
// each of eight subgroups keeps 32x64 sums. 16 KiB of workgroup memory.

alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;

// Each holds `[row][16 of the depth]`.
var<workgroup> inputs: array<f16, 2048>;
var<workgroup> weights: array<f16, 2048>;
// One matrix of sums for each subgroup, on its way out.
var<workgroup> staged: array<f32, 2048>;

@compute @workgroup_size(256)
fn product(@builtin(workgroup_id) id: vec3u, @builtin(subgroup_id) team: u32, @builtin(subgroup_invocation_id) lane: u32) {
    let tile = tile_of(id.x + skipped);
    let thread = 32u * team + lane;
    let corner = corner_of(tile.row + thread / 2u);
    let own = vec2u(team / 2u * 32u, team % 2u * 64u);

    var sums: array<Sums, 8>;
    var a = x8(tile.row + thread / 2u, corner, tile.first + thread % 2u, tile.end);
    var b = w8(tile.column + thread / 2u, tile.first + thread % 2u, tile.end);
    for (var at = tile.first; at < tile.end; at += 2u) {
        for (var i = 0u; i < 8u; i++) {
            inputs[8u * thread + i] = f16(a[i / 4u][i % 4u]);
            weights[8u * thread + i] = f16(b[i / 4u][i % 4u]);
        }
        workgroupBarrier();
        a = x8(tile.row + thread / 2u, corner, at + 2u + thread % 2u, tile.end);
        b = w8(tile.column + thread / 2u, at + 2u + thread % 2u, tile.end);
        let upper = coopLoadT<Left>(&inputs[16u * own.x], 16u);
        let lower = coopLoadT<Left>(&inputs[16u * own.x + 256u], 16u);
        for (var i = 0u; i < 4u; i++) {
            let columns = coopLoad<Right>(&weights[16u * own.y + 256u * i], 16u);
            sums[i] = coopMultiplyAdd(upper, columns, sums[i]);
            sums[i + 4u] = coopMultiplyAdd(lower, columns, sums[i + 4u]);
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < 8u; i++) {
        coopStoreT(sums[i], &staged[256u * team], 16u);
        workgroupBarrier();
        for (var four = lane; four < 64u; four += 32u) {
            let at = 256u * team + 4u * four;
            let y = vec4f(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]);
            store(y, tile.row + own.x + i / 4u * 16u + four / 4u, tile.column + own.y + i % 4u * 16u + four % 4u * 4u, tile.split);
        }
        workgroupBarrier();
    }
}
