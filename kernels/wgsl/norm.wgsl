// LayerNorm or RMSNorm of each `size` features, then its affine map, adaLN and an activation.
// A unit is one head of one row, and has a workgroup. Any sizes. Reference: `ops::reference`.

struct OpParams {
    rows: u32,
    heads: u32,
    size: u32,
    subtract_mean: u32,
    has_weight: u32,
    has_bias: u32,
    scale_repeat: u32,
    shift_repeat: u32,
    activation: u32,
    eps: f32,
}

@compute @workgroup_size(64)
fn norm(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let unit = p.first + id.x + first_workgroup;
    let size = p.op.size;
    let row = unit / p.op.heads;
    let start = unit % p.op.heads * size;

    var mean = 0.0;
    if p.op.subtract_mean == 1u {
        for (var i = 4u * thread; i < size; i += 256u) {
            mean += dot(load_x(row, start + i, size - i), vec4f(1.0));
        }
        mean = workgroup_sum(mean, thread) / f32(size);
    }
    var squares = 0.0;
    for (var i = 4u * thread; i < size; i += 256u) {
        let y = select(vec4f(), load_x(row, start + i, size - i) - mean, i + LANES < vec4u(size));
        squares += dot(y, y);
    }
    let rstd = inverseSqrt(workgroup_sum(squares, thread) / f32(size) + p.op.eps);

    for (var i = 4u * thread; i < size; i += 256u) {
        let count = size - i;
        var y = (load_x(row, start + i, count) - mean) * rstd;
        if p.op.has_weight == 1u {
            y *= load_scales(i);
        }
        if p.op.has_bias == 1u {
            y += load_bias(i);
        }
        if p.op.scale_repeat > 0u {
            y *= 1.0 + load_scale(row / p.op.scale_repeat, i, count);
            y += load_shift(row / p.op.shift_repeat, i, count);
        }
        store_out(row, start + i, count, activate(y, p.op.activation));
    }
}
