// Expanding stored weights. ENCODING is numbered as `Encoding::number`. Reference: `weights::Encoding::decode`.
@group(0) @binding(5) var<storage, read> w: array<u32>;

const F64 = 0u; const F32 = 1u; const F16 = 2u; const BF16 = 3u; const F8_E4M3 = 4u; const F8_E5M2 = 5u;
const Q4_0 = 6u; const Q4_1 = 7u; const Q5_0 = 8u; const Q5_1 = 9u; const Q8_0 = 10u;
const Q2_K = 11u; const Q3_K = 12u; const Q4_K = 13u; const Q5_K = 14u; const Q6_K = 15u;

fn byte_at(at: u32) -> u32 { return (w[at / 4u] >> (at % 4u * 8u)) & 255u; }
fn half_at(at: u32) -> f32 { return unpack2x16float(w[at / 4u] >> (at % 4u * 8u)).x; }

// Four bytes from an even place. Blocks are not aligned to words.
fn bytes_at(at: u32) -> vec4u {
    let word = select(w[at / 4u], (w[at / 4u] >> 16u) | (w[(at + 2u) / 4u] << 16u), at % 4u != 0u);
    return (vec4u(word) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
}

fn bits_at(at: u32, shift: u32, mask: u32) -> vec4u { return (bytes_at(at) >> vec4u(shift)) & vec4u(mask); }

// An f32 with the top of an f64's mantissa.
fn double_at(i: u32) -> f32 {
    let high = w[2u * i + 1u];
    let exponent = (high >> 20u) & 2047u;
    let bits = (high & 0x80000000u) | ((exponent - 896u) << 23u) | ((high & 0xFFFFFu) << 3u) | (w[2u * i] >> 29u);
    return select(0.0, bitcast<f32>(bits), exponent > 896u);
}

fn small_block4(index: u32) -> vec4f {
    let has_min = ENCODING == Q4_1 || ENCODING == Q5_1;
    let has_fifth = ENCODING == Q5_0 || ENCODING == Q5_1;
    let i = index % 32u;
    let head = 2u + 2u * u32(has_min) + 4u * u32(has_fifth);
    let block = index / 32u * (head + select(16u, 32u, ENCODING == Q8_0));
    let scale = half_at(block);
    if ENCODING == Q8_0 { return scale * (vec4f(bytes_at(block + head + i) ^ vec4u(128u)) - 128.0); }
    var q = bits_at(block + head + i % 16u, i / 16u * 4u, 15u);
    if has_fifth { q |= ((vec4u(byte_at(block + head - 4u + i / 8u) >> (i % 8u)) >> vec4u(0u, 1u, 2u, 3u)) & vec4u(1u)) * 16u; }
    if has_min { return scale * vec4f(q) + half_at(block + 2u); }
    return scale * (vec4f(q) - select(8.0, 16.0, has_fifth));
}

fn large_block4(index: u32) -> vec4f {
    let i = index % 256u;
    let sixteenth = i / 16u;
    let eighth = i / 32u;
    let lane = i % 32u;
    if ENCODING == Q2_K {
        let block = index / 256u * 84u;
        let both = byte_at(block + sixteenth);
        let q = bits_at(block + 16u + i / 128u * 32u + lane, eighth % 4u * 2u, 3u);
        return half_at(block + 80u) * f32(both & 15u) * vec4f(q) - half_at(block + 82u) * f32(both >> 4u);
    }
    if ENCODING == Q3_K {
        let block = index / 256u * 110u;
        let low = (byte_at(block + 96u + sixteenth % 8u) >> (sixteenth / 8u * 4u)) & 15u;
        let high = (byte_at(block + 104u + sixteenth % 4u) >> (sixteenth / 4u * 2u)) & 3u;
        let q = bits_at(block + 32u + i / 128u * 32u + lane, eighth % 4u * 2u, 3u) + 4u * bits_at(block + lane, eighth, 1u);
        return half_at(block + 108u) * (f32(low + 16u * high) - 32.0) * (vec4f(q) - 4.0);
    }
    if ENCODING == Q6_K {
        let block = index / 256u * 210u;
        let low = bits_at(block + i / 128u * 64u + i % 64u, eighth % 4u / 2u * 4u, 15u);
        let q = low + 16u * bits_at(block + 128u + i / 128u * 32u + lane, eighth % 4u * 2u, 3u);
        return half_at(block + 208u) * (f32(byte_at(block + 192u + sixteenth) ^ 128u) - 128.0) * (vec4f(q) - 32.0);
    }
    let size = select(144u, 176u, ENCODING == Q5_K);
    let block = index / 256u * size;
    let s = vec3u(byte_at(block + eighth), byte_at(block + 4u + eighth), byte_at(block + 8u + eighth));
    let sixes = select(vec2u(s.z & 15u, s.z >> 4u) | (s.xy / 64u * 16u), s.yz & vec2u(63u), eighth < 4u);
    var q = bits_at(block + size - 128u + i / 64u * 32u + lane, eighth % 2u * 4u, 15u);
    if ENCODING == Q5_K { q += 16u * bits_at(block + 16u + lane, eighth, 1u); }
    return half_at(block) * f32(sixes.x) * vec4f(q) - half_at(block + 2u) * f32(sixes.y);
}

// The values from `index`, a multiple of four, on.
fn w4(index: u32) -> vec4f {
    if ENCODING == F64 { return vec4f(double_at(index), double_at(index + 1u), double_at(index + 2u), double_at(index + 3u)); }
    if ENCODING == F32 { return bitcast<vec4f>(vec4u(w[index], w[index + 1u], w[index + 2u], w[index + 3u])); }
    if ENCODING == F16 { return vec4f(unpack2x16float(w[index / 2u]), unpack2x16float(w[index / 2u + 1u])); }
    if ENCODING == BF16 {
        let pairs = vec2u(w[index / 2u], w[index / 2u + 1u]);
        return bitcast<vec4f>((pairs.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u));
    }
    if ENCODING <= F8_E5M2 {
        // An fp8 is an f16 with bits left off.
        let codes = bytes_at(index);
        let h = select((codes & vec4u(128u)) * 256u + (codes & vec4u(127u)) * 128u, codes * 256u, ENCODING == F8_E5M2);
        return select(256.0, 1.0, ENCODING == F8_E5M2) * vec4f(unpack2x16float(h.x | (h.y << 16u)), unpack2x16float(h.z | (h.w << 16u)));
    }
    if ENCODING <= Q8_0 { return small_block4(index); }
    return large_block4(index);
}

// A weight's scales are in g: none, one for all, or one for each row.
fn scale_of(row: u32) -> f32 {
    if p.s.scales == 0u { return 1.0; }
    return g[min(row, p.s.scales - 1u)];
}
