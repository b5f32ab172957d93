// RoPE of each head of x, by the cosines and sines in `table`. A unit is a row, and a thread
// rotates one pair. Reference: `ops::reference`.

struct OpParams {
    rows: u32,
    positions: u32,
    heads: u32,
    head_dim: u32,
    half_split: u32,
}

@compute @workgroup_size(256)
fn rope(@builtin(global_invocation_id) id: vec3u) {
    let pairs = p.op.head_dim / 2u;
    let pair = global_thread(id) % pairs;
    let head = global_thread(id) / pairs % p.op.heads;
    let row = p.first + global_thread(id) / pairs / p.op.heads;
    if row >= p.end {
        return;
    }
    var columns = 2u * pair + vec2u(0u, 1u);
    if p.op.half_split == 1u {
        columns = pair + vec2u(0u, pairs);
    }
    columns += head * p.op.head_dim;
    let cosine = load_table(row % p.op.positions, pair, 1u).x;
    let sine = load_table(row % p.op.positions, pairs + pair, 1u).x;
    let a = load_x(row, columns.x, 1u);
    let b = load_x(row, columns.y, 1u);
    store_out(row, columns.x, 1u, a * cosine - b * sine);
    store_out(row, columns.y, 1u, a * sine + b * cosine);
}
