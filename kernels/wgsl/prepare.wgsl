// A stored weight as the products want it: `[rows][taps][channels, padded with zeros to eights]` in the encoding
// `target_encoding`, with its scales and LoRAs (x * u) applied. It is stored as `[rows][channels][taps]`.
// A unit is a row, and a thread makes two values.

struct Sizes { channels: u32, taps: u32, scales: u32, rank: u32, target_encoding: u32 }

@group(0) @binding(1) var<storage, read_write> out: array<u32>;

fn value_at(row: u32, channel: u32, tap: u32) -> f32 {
    if channel >= p.s.channels { return 0.0; }
    let columns = p.s.channels * p.s.taps;
    let column = channel * p.s.taps + tap;
    let index = row * columns + column;
    var value = w4(index / 4u * 4u)[index % 4u] * scale_of(row);
    for (var r = 0u; r < p.s.rank; r++) { value += x4(row * p.s.rank + r, 1u).x * u4(r * columns + column, 1u).x; }
    return value;
}

@compute @workgroup_size(256)
fn prepare(@builtin(global_invocation_id) id: vec3u) {
    let pairs = 4u * pieces(p.s.channels, 8u);
    let pair = p.first * p.s.taps * pairs + id.x + 256u * skipped;
    let row = pair / pairs / p.s.taps;
    if row >= p.end { return; }
    let tap = pair / pairs % p.s.taps;
    let y = vec2f(value_at(row, pair % pairs * 2u, tap), value_at(row, pair % pairs * 2u + 1u, tap));
    let bits = bitcast<vec2u>(y);
    if p.s.target_encoding == F32 {
        out[2u * pair] = bits.x;
        out[2u * pair + 1u] = bits.y;
    } else if p.s.target_encoding == F16 {
        out[pair] = pack2x16float(y);
    } else {
        let rounded = (bits + 0x7FFFu + ((bits >> vec2u(16u)) & vec2u(1u))) >> vec2u(16u);
        out[pair] = rounded.x | (rounded.y << 16u);
    }
}
