// Layer or RMS normalisation of each run of `width` values, then weight f, bias g, and `y * (1 + u) + v`.
// A unit is a run, and has a group. Any sizes. Reference: `ops::reference::norm`.

struct Sizes { width: u32, centred: u32, weighted: u32, biased: u32, scale_run: u32, shift_run: u32, eps: f32 }

@compute @workgroup_size(64)
fn norm(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let run = p.first + id.x + skipped;
    let width = p.s.width;
    var mean = 0.0;
    if p.s.centred == 1u {
        for (var i = 4u * thread; i < width; i += 256u) { mean += dot(x4(run * width + i, width - i), vec4f(1.0)); }
        mean = group_sum(mean, thread) / f32(width);
    }
    var squares = 0.0;
    for (var i = 4u * thread; i < width; i += 256u) {
        let y = select(vec4f(), x4(run * width + i, width - i) - mean, i + vec4u(0u, 1u, 2u, 3u) < vec4u(width));
        squares += dot(y, y);
    }
    let factor = inverseSqrt(group_sum(squares, thread) / f32(width) + p.s.eps);
    for (var i = 4u * thread; i < width; i += 256u) {
        var y = (x4(run * width + i, width - i) - mean) * factor;
        if p.s.weighted == 1u { y *= f4(i); }
        if p.s.biased == 1u { y += g4(i); }
        if p.s.scale_run > 0u {
            y = y * (1.0 + u4(run / p.s.scale_run * width + i, width - i)) + v4(run / p.s.shift_run * width + i, width - i);
        }
        store4(run * width + i, width - i, y);
    }
}
