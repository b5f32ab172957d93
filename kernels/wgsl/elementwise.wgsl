// out = epilogue(x). A unit is a row. Reference: `ops::reference`.

struct OpParams {
    epilogue: EpilogueParams,
    rows: u32,
    width: u32,
}

@compute @workgroup_size(256)
fn elementwise(@builtin(global_invocation_id) id: vec3u) {
    let vectors = div_ceil(p.op.width, 4u);
    let row = p.first + global_thread(id) / vectors;
    let column = global_thread(id) % vectors * 4u;
    if row < p.end {
        let count = p.op.width - column;
        epilogue(load_x(row, column, count), row, column, count);
    }
}
