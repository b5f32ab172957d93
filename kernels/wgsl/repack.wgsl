// Turns a stored weight, `[rows][channels][taps]`, into `[rows][taps][channels]` in `to_encoding`,
// with its scales and LoRAs applied and its channels padded with zeros to a multiple of eight.
// A unit is a row, and a thread makes two elements.

struct OpParams {
    rows: u32,
    channels: u32,
    taps: u32,
    from_encoding: u32,
    to_encoding: u32,
    scale_count: u32,
    rank: u32,
}

@group(0) @binding(1) var<storage, read_write> out: array<u32>;
@group(0) @binding(2) var<storage, read> lora_up: array<f32>;
@group(0) @binding(3) var<storage, read> lora_down: array<f32>;

fn merged(row: u32, channel: u32, tap: u32) -> f32 {
    if channel >= p.op.channels {
        return 0.0;
    }
    let columns = p.op.channels * p.op.taps;
    let column = channel * p.op.taps + tap;
    let index = row * columns + column;
    var value = dequantize(index / 4u * 4u)[index % 4u] * row_scale(row);
    for (var r = 0u; r < p.op.rank; r++) {
        value += lora_up[row * p.op.rank + r] * lora_down[r * columns + column];
    }
    return value;
}

@compute @workgroup_size(256)
fn repack(@builtin(global_invocation_id) id: vec3u) {
    let pairs_per_tap = 4u * div_ceil(p.op.channels, 8u);
    let pair = p.first * p.op.taps * pairs_per_tap + global_thread(id);
    let row = pair / pairs_per_tap / p.op.taps;
    if row >= p.end {
        return;
    }
    let tap = pair / pairs_per_tap % p.op.taps;
    let channel = pair % pairs_per_tap * 2u;
    let y = vec2f(merged(row, channel, tap), merged(row, channel + 1u, tap));
    let bits = bitcast<vec2u>(y);
    if p.op.to_encoding == F32 {
        out[2u * pair] = bits.x;
        out[2u * pair + 1u] = bits.y;
    } else if p.op.to_encoding == F16 {
        out[pair] = pack2x16float(y);
    } else {
        // Only a weight that is stored as bf16 is repacked as that, so nothing is rounded.
        out[pair] = (bits.x >> 16u) | (bits.y & 0xFFFF0000u);
    }
}
