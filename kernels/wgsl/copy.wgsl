// A strided copy, which may cast, or a fill with zeros. A unit is four elements of a run.
// Reference: `plan::CopyLoops`.

struct CopyAxis {
    len: u32,
    from_stride: u32,
    @size(8) to_stride: u32,
}

struct OpParams {
    width: u32,
    runs: u32,
    rank: u32,
    zero: u32,
    axes: array<CopyAxis, 8>,
}

@compute @workgroup_size(256)
fn copy(@builtin(global_invocation_id) id: vec3u) {
    let unit = p.first + global_thread(id);
    if unit >= p.end {
        return;
    }
    let vectors = div_ceil(p.op.width, 4u);
    let column = unit % vectors * 4u;
    var run = unit / vectors;
    var source = column;
    var destination = column;
    for (var i = 0u; i < p.op.rank; i++) {
        let axis = p.op.axes[i];
        source += run % axis.len * axis.from_stride;
        destination += run % axis.len * axis.to_stride;
        run /= axis.len;
    }
    var y = vec4f();
    if p.op.zero == 0u {
        y = load_x(0u, source, p.op.width - column);
    }
    store_out(0u, destination, p.op.width - column, y);
}
