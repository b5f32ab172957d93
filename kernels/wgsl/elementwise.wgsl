// out = finish(x). A unit is a row. Reference: `ops::reference::finished`.

struct Sizes { width: u32, activation: u32, gate_run: u32, addend_run: u32, biased: u32 }

@compute @workgroup_size(256)
fn elementwise(@builtin(global_invocation_id) id: vec3u) {
    let thread = id.x + 256u * skipped;
    let row = p.first + thread / pieces(p.s.width, 4u);
    let column = thread % pieces(p.s.width, 4u) * 4u;
    if row < p.end { finish(x4(row * p.s.width + column, p.s.width - column), row, column); }
}
