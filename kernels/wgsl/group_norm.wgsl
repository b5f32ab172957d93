// Group normalisation with weight f and bias g, then an activation, in three passes. The scratch has a table for each
// picture, of each channel's scale and shift, and then one for each part of a picture, of means and squared deviations.
// Any sizes. Reference: `ops::reference::group_norm`.

struct Sizes { batch: u32, pixels: u32, channels: u32, groups: u32, run: u32, activation: u32, eps: f32 }

fn padded() -> u32 { return 4u * pieces(p.s.channels, 4u); }
fn parts() -> u32 { return pieces(p.s.pixels, p.s.run); }
fn pixels_in(part: u32) -> u32 { return min(p.s.run, p.s.pixels - part * p.s.run); }

// A unit is a part. Sums are taken about its first pixel, so that a mean far from zero costs no precision.
@compute @workgroup_size(256)
fn group_moments(@builtin(global_invocation_id) id: vec3u) {
    let at = 4u * (id.x + 256u * skipped);
    let part = p.first + at / padded();
    let channel = at % padded();
    if part >= p.end { return; }
    let start = (part / parts() * p.s.pixels + part % parts() * p.s.run) * p.s.channels + channel;
    let count = pixels_in(part % parts());
    let pivot = x4(start, p.s.channels - channel);
    var sum = vec4f();
    var squares = vec4f();
    for (var i = 1u; i < count; i++) {
        let y = x4(start + i * p.s.channels, p.s.channels - channel) - pivot;
        sum += y;
        squares += y * y;
    }
    let table = 2u * padded() * (p.s.batch + part) + channel;
    set_scratch4(table, pivot + sum / f32(count));
    set_scratch4(table + padded(), squares - sum * sum / f32(count));
}

// A unit is a group of one picture.
@compute @workgroup_size(64)
fn group_affine(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
    let unit = p.first + id.x + skipped;
    let picture = unit / p.s.groups;
    let size = p.s.channels / p.s.groups;
    let first = unit % p.s.groups * size;
    let tables = 2u * padded() * (p.s.batch + picture * parts()) + first;
    let count = f32(p.s.pixels) * f32(size);
    var sum = 0.0;
    for (var i = thread; i < parts() * size; i += 64u) {
        sum += f32(pixels_in(i / size)) * scratch[tables + 2u * padded() * (i / size) + i % size];
    }
    let mean = group_sum(sum, thread) / count;
    var squares = 0.0;
    for (var i = thread; i < parts() * size; i += 64u) {
        let at = tables + 2u * padded() * (i / size) + i % size;
        squares += scratch[at + padded()] + f32(pixels_in(i / size)) * (scratch[at] - mean) * (scratch[at] - mean);
    }
    let factor = inverseSqrt(max(group_sum(squares, thread) / count, 0.0) + p.s.eps);
    for (var channel = first + thread; channel < first + size; channel += 64u) {
        scratch[2u * padded() * picture + channel] = f[channel] * factor;
        scratch[2u * padded() * picture + padded() + channel] = g[channel] - mean * f[channel] * factor;
    }
}

// A unit is a pixel.
@compute @workgroup_size(256)
fn group_apply(@builtin(global_invocation_id) id: vec3u) {
    let at = 4u * (id.x + 256u * skipped);
    let pixel = p.first + at / padded();
    let channel = at % padded();
    if pixel >= p.end { return; }
    let table = 2u * padded() * (pixel / p.s.pixels) + channel;
    let y = x4(pixel * p.s.channels + channel, p.s.channels - channel) * scratch4(table) + scratch4(table + padded());
    store4(pixel * p.s.channels + channel, p.s.channels - channel, activated(y, p.s.activation));
}
