// Dequantizing stored weights. ENCODING is numbered as `Encoding::kernel_id`.
// Reference: `weights::Encoding::decode`.
@group(0) @binding(5) var<storage, read> weight: array<u32>;

const F64 = 0u;
const F32 = 1u;
const F16 = 2u;
const BF16 = 3u;
const F8_E4M3 = 4u;
const F8_E5M2 = 5u;
const Q4_0 = 6u;
const Q4_1 = 7u;
const Q5_0 = 8u;
const Q5_1 = 9u;
const Q8_0 = 10u;
const Q2_K = 11u;
const Q3_K = 12u;
const Q4_K = 13u;
const Q5_K = 14u;
const Q6_K = 15u;

fn byte_at(offset: u32) -> u32 {
    return (weight[offset / 4u] >> (offset % 4u * 8u)) & 255u;
}

fn half_at(offset: u32) -> f32 {
    return unpack2x16float(weight[offset / 4u] >> (offset % 4u * 8u)).x;
}

// Four bytes from an even offset. Blocks are not aligned to words.
fn bytes_at(offset: u32) -> vec4u {
    let first = weight[offset / 4u];
    let straddling = (first >> 16u) | (weight[(offset + 2u) / 4u] << 16u);
    let word = select(first, straddling, offset % 4u != 0u);
    return (vec4u(word) >> (8u * LANES)) & vec4u(255u);
}

fn bits_at(offset: u32, shift: u32, mask: u32) -> vec4u {
    return (bytes_at(offset) >> vec4u(shift)) & vec4u(mask);
}

// An f32 with the top of an f64's mantissa.
fn double_at(index: u32) -> f32 {
    let low = weight[2u * index];
    let high = weight[2u * index + 1u];
    let exponent = (high >> 20u) & 2047u;
    let mantissa = ((high & 0xFFFFFu) << 3u) | (low >> 29u);
    let bits = (high & 0x80000000u) | ((exponent - 896u) << 23u) | mantissa;
    return select(0.0, bitcast<f32>(bits), exponent > 896u);
}

// An fp8 is an f16 with bits left off.
fn dequantize_fp8(index: u32) -> vec4f {
    let codes = bytes_at(index);
    var halves = codes * 256u;
    var scale = 1.0;
    if ENCODING == F8_E4M3 {
        halves = (codes & vec4u(128u)) * 256u + (codes & vec4u(127u)) * 128u;
        scale = 256.0;
    }
    let low = unpack2x16float(halves.x | (halves.y << 16u));
    let high = unpack2x16float(halves.z | (halves.w << 16u));
    return scale * vec4f(low, high);
}

// Four neighbouring elements of a block: scale * values + offset.
struct Quants {
    values: vec4i,
    scale: f32,
    offset: f32,
}

// ggml's blocks of 32.
fn legacy_quants(index: u32) -> Quants {
    let has_min = ENCODING == Q4_1 || ENCODING == Q5_1;
    let has_fifth_bit = ENCODING == Q5_0 || ENCODING == Q5_1;
    let i = index % 32u;
    let header = 2u + 2u * u32(has_min) + 4u * u32(has_fifth_bit);
    let block = index / 32u * (header + select(16u, 32u, ENCODING == Q8_0));
    let scale = half_at(block);
    if ENCODING == Q8_0 {
        return Quants(vec4i(bytes_at(block + header + i) ^ vec4u(128u)) - 128, scale, 0.0);
    }
    var q = bits_at(block + header + i % 16u, i / 16u * 4u, 15u);
    if has_fifth_bit {
        let high = byte_at(block + header - 4u + i / 8u) >> (i % 8u);
        q |= ((vec4u(high) >> LANES) & vec4u(1u)) * 16u;
    }
    if has_min {
        return Quants(vec4i(q), scale, half_at(block + 2u));
    }
    return Quants(vec4i(q) - select(8, 16, has_fifth_bit), scale, 0.0);
}

// The two-bit fields of element `i` of a K-quant, from the array at `offset`.
fn two_bits_at(offset: u32, i: u32) -> vec4u {
    return bits_at(offset + i / 128u * 32u + i % 32u, i / 32u % 4u * 2u, 3u);
}

fn q2_k_quants(block: u32, i: u32) -> Quants {
    let scale_and_min = byte_at(block + i / 16u);
    let scale = half_at(block + 80u) * f32(scale_and_min & 15u);
    let minimum = half_at(block + 82u) * f32(scale_and_min >> 4u);
    return Quants(vec4i(two_bits_at(block + 16u, i)), scale, -minimum);
}

fn q3_k_quants(block: u32, i: u32) -> Quants {
    let sub_block = i / 16u;
    let low = (byte_at(block + 96u + sub_block % 8u) >> (sub_block / 8u * 4u)) & 15u;
    let high = (byte_at(block + 104u + sub_block % 4u) >> (sub_block / 4u * 2u)) & 3u;
    let scale = half_at(block + 108u) * (f32(low + 16u * high) - 32.0);
    let q = two_bits_at(block + 32u, i) + 4u * bits_at(block + i % 32u, i / 32u, 1u);
    return Quants(vec4i(q) - 4, scale, 0.0);
}

fn q4_k_or_q5_k_quants(block: u32, i: u32) -> Quants {
    let sub_block = i / 32u;
    let first = byte_at(block + sub_block);
    let second = byte_at(block + 4u + sub_block);
    let third = byte_at(block + 8u + sub_block);
    let whole = vec2u(second, third) & vec2u(63u);
    let split = vec2u(third & 15u, third >> 4u) | (vec2u(first, second) / 64u * 16u);
    let scale_and_min = vec2f(select(split, whole, sub_block < 4u));
    let nibbles = block + select(16u, 48u, ENCODING == Q5_K);
    var q = bits_at(nibbles + i / 64u * 32u + i % 32u, sub_block % 2u * 4u, 15u);
    if ENCODING == Q5_K {
        q += 16u * bits_at(block + 16u + i % 32u, sub_block, 1u);
    }
    let scale = half_at(block) * scale_and_min.x;
    return Quants(vec4i(q), scale, -half_at(block + 2u) * scale_and_min.y);
}

fn q6_k_quants(block: u32, i: u32) -> Quants {
    let scale = half_at(block + 208u) * (f32(byte_at(block + 192u + i / 16u) ^ 128u) - 128.0);
    let low = bits_at(block + i / 128u * 64u + i % 64u, i / 64u % 2u * 4u, 15u);
    let q = low + 16u * two_bits_at(block + 128u, i);
    return Quants(vec4i(q) - 32, scale, 0.0);
}

// The four elements of a block from `index`, a multiple of four, on.
fn quants_at(index: u32) -> Quants {
    if ENCODING <= Q8_0 {
        return legacy_quants(index);
    }
    let block = index / 256u;
    if ENCODING == Q2_K {
        return q2_k_quants(84u * block, index % 256u);
    }
    if ENCODING == Q3_K {
        return q3_k_quants(110u * block, index % 256u);
    }
    if ENCODING == Q6_K {
        return q6_k_quants(210u * block, index % 256u);
    }
    return q4_k_or_q5_k_quants(select(144u, 176u, ENCODING == Q5_K) * block, index % 256u);
}

// The same as values, in any encoding.
fn dequantize(index: u32) -> vec4f {
    let i = index + LANES;
    if ENCODING == F64 {
        return vec4f(double_at(i.x), double_at(i.y), double_at(i.z), double_at(i.w));
    }
    if ENCODING == F32 {
        return bitcast<vec4f>(vec4u(weight[i.x], weight[i.y], weight[i.z], weight[i.w]));
    }
    if ENCODING <= BF16 {
        let pairs = vec2u(weight[index / 2u], weight[index / 2u + 1u]);
        if ENCODING == F16 {
            return vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
        }
        return bitcast<vec4f>((pairs.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u));
    }
    if ENCODING <= F8_E5M2 {
        return dequantize_fp8(index);
    }
    let quants = quants_at(index);
    return quants.scale * vec4f(quants.values) + quants.offset;
}

// A weight has no scale, one for all its rows, or one for each.
fn row_scale(row: u32) -> f32 {
    if p.op.scale_count == 0u {
        return 1.0;
    }
    return scales[min(row, p.op.scale_count - 1u)];
}
