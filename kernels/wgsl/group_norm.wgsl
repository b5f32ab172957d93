// GroupNorm and an activation, in three passes. The workspace has a table for each batch item, of
// each channel's scale and shift, and then one for each part of an item, of each channel's mean and
// sum of squared deviations. Any sizes. Reference: `ops::reference`.

struct OpParams {
    batch: u32,
    pixels: u32,
    channels: u32,
    groups: u32,
    parts: u32,
    pixels_per_part: u32,
    activation: u32,
    eps: f32,
}

// The length of each of a table's two rows.
fn padded_channels() -> u32 {
    return 4u * div_ceil(p.op.channels, 4u);
}

fn table_start(table: u32) -> u32 {
    return 2u * padded_channels() * table;
}

fn pixels_in(part: u32) -> u32 {
    return min(p.op.pixels_per_part, p.op.pixels - part * p.op.pixels_per_part);
}

// A unit is a part. Sums are taken about its first pixel, so a large mean costs no precision.
@compute @workgroup_size(256)
fn group_norm_statistics(@builtin(global_invocation_id) id: vec3u) {
    let unit = p.first + 4u * global_thread(id) / padded_channels();
    let channel = 4u * global_thread(id) % padded_channels();
    if unit >= p.end {
        return;
    }
    let part = unit % p.op.parts;
    let first_row = unit / p.op.parts * p.op.pixels + part * p.op.pixels_per_part;
    let pixels = pixels_in(part);
    let count = p.op.channels - channel;
    let pivot = load_x(first_row, channel, count);
    var sum = vec4f();
    var squares = vec4f();
    for (var i = 1u; i < pixels; i++) {
        let y = load_x(first_row + i, channel, count) - pivot;
        sum += y;
        squares += y * y;
    }
    let at = table_start(p.op.batch + unit) + channel;
    store_workspace(at, pivot + sum / f32(pixels));
    store_workspace(at + padded_channels(), squares - sum * sum / f32(pixels));
}

// A unit is one group of one batch item.
@compute @workgroup_size(64)
fn group_norm_affine(
    @builtin(workgroup_id) id: vec3u,
    @builtin(local_invocation_index) thread: u32,
) {
    let unit = p.first + id.x + first_workgroup;
    let item = unit / p.op.groups;
    let size = p.op.channels / p.op.groups;
    let first_channel = unit % p.op.groups * size;
    let first_table = p.op.batch + item * p.op.parts;
    let count = f32(p.op.pixels) * f32(size);

    var sum = 0.0;
    for (var i = thread; i < p.op.parts * size; i += 64u) {
        let at = table_start(first_table + i / size) + first_channel + i % size;
        sum += f32(pixels_in(i / size)) * workspace[at];
    }
    let mean = workgroup_sum(sum, thread) / count;
    var squares = 0.0;
    for (var i = thread; i < p.op.parts * size; i += 64u) {
        let at = table_start(first_table + i / size) + first_channel + i % size;
        let deviation = workspace[at] - mean;
        let between_parts = f32(pixels_in(i / size)) * deviation * deviation;
        squares += workspace[at + padded_channels()] + between_parts;
    }
    let rstd = inverseSqrt(max(workgroup_sum(squares, thread) / count, 0.0) + p.op.eps);

    for (var channel = first_channel + thread; channel < first_channel + size; channel += 64u) {
        let at = table_start(item) + channel;
        workspace[at] = scales[channel] * rstd;
        workspace[at + padded_channels()] = bias[channel] - mean * scales[channel] * rstd;
    }
}

// A unit is a pixel.
@compute @workgroup_size(256)
fn group_norm_apply(@builtin(global_invocation_id) id: vec3u) {
    let row = p.first + 4u * global_thread(id) / padded_channels();
    let channel = 4u * global_thread(id) % padded_channels();
    if row >= p.end {
        return;
    }
    let count = p.op.channels - channel;
    let at = table_start(row / p.op.pixels) + channel;
    let scale = load_workspace(at);
    let shift = load_workspace(at + padded_channels());
    let y = load_x(row, channel, count) * scale + shift;
    store_out(row, channel, count, activate(y, p.op.activation));
}
