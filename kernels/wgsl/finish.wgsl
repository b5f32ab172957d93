// out = addend + gate * activation(y + bias), with the gate in u, the addend in v and the bias in f. Each row of the
// gate and of the addend serves a run of out's; a run of 0 says that there is none.

fn finish(sums: vec4f, row: u32, column: u32) {
    let count = p.s.width - column;
    var y = sums;
    if p.s.biased == 1u { y += f4(column); }
    y = activated(y, p.s.activation);
    if p.s.gate_run > 0u { y *= u4(row / p.s.gate_run * p.s.width + column, count); }
    if p.s.addend_run > 0u { y += v4(row / p.s.addend_run * p.s.width + column, count); }
    store4(row * p.s.width + column, count, y);
}
