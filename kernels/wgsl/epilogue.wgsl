// The GEMM epilogue: out = residual + gate * activation(y + bias).

struct EpilogueParams {
    activation: u32,
    has_bias: u32,
    // The result's rows for each row of the gate, or 0 if there is none.
    gate_repeat: u32,
    residual_repeat: u32,
}

fn epilogue(sums: vec4f, row: u32, column: u32, count: u32) {
    let params = p.op.epilogue;
    var y = sums;
    if params.has_bias == 1u {
        y += load_bias(column);
    }
    y = activate(y, params.activation);
    if params.gate_repeat > 0u {
        y *= load_gate(row / params.gate_repeat, column, count);
    }
    if params.residual_repeat > 0u {
        y += load_residual(row / params.residual_repeat, column, count);
    }
    store_out(row, column, count, y);
}
