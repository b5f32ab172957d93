// Dequantizing stored weights. Reference: `weights::Encoding::decode`.
#pragma once
#include "common.cuh"

// Numbered as `Encoding::kernel_id`.
enum Encoding {
    F64, F32, F16, BF16, F8_E4M3, F8_E5M2,
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0,
    Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
};

DEVICE float half_at(const u8* bytes) { return to_float(*(const f16*)bytes); }

// An fp8 is an f16 with bits left off.
DEVICE float fp8_to_float(int encoding, u32 code) {
    if (encoding == F8_E5M2) return to_float(f16{(u16)(code << 8)});
    return 256.f * to_float(f16{(u16)((code & 0x80) << 8 | (code & 0x7F) << 7)});
}

DEVICE Float8 fp8_to_float8(int encoding, const u32* codes) {
    Float8 x;
    UNROLL for (int j = 0; j < 8; j++) {
        x.v[j] = fp8_to_float(encoding, codes[j / 4] >> j % 4 * 8 & 255);
    }
    return x;
}

// Eight neighbouring values of a block, which share their scale. Value j is scale * q - offset,
// where q has bits from low[j], and more from high[j] or from bit j of `fifth_bits`.
struct Quants {
    float scale;
    float offset;
    const u8* low;
    int low_shift = 0;
    int low_mask = 15;
    // Turns a signed byte into an unsigned one.
    int sign_flip = 0;
    const u8* high = nullptr;
    int high_shift = 0;
    int high_mask = 1;
    int high_position = 4;
    int fifth_bits = 0;
};

// Q4_0 to Q8_0, in blocks of 32.
DEVICE Quants legacy_quants(int encoding, const u8* data, u64 index) {
    const bool has_min = encoding == Q4_1 || encoding == Q5_1;
    const bool has_fifth = encoding == Q5_0 || encoding == Q5_1;
    const int i = index % 32;
    const int header = 2 + 2 * has_min + 4 * has_fifth;
    const u8* block = data + index / 32 * (header + (encoding == Q8_0 ? 32 : 16));
    Quants q;
    q.scale = half_at(block);
    if (encoding == Q8_0) {
        q.offset = 128 * q.scale;
        q.low = block + header + i;
        q.low_mask = 255;
        q.sign_flip = 128;
        return q;
    }
    q.offset = has_min ? -half_at(block + 2) : q.scale * (has_fifth ? 16 : 8);
    q.low = block + header + i % 16;
    q.low_shift = i / 16 * 4;
    if (has_fifth) q.fifth_bits = block[header - 4 + i / 8];
    return q;
}

// Q2_K to Q6_K, in super-blocks of 256.
DEVICE Quants k_quants(int encoding, const u8* data, u64 index) {
    const int i = index % 256;
    const int sub16 = i / 16;
    const int sub32 = i / 32;
    const int lane = i % 32;
    Quants q;
    if (encoding == Q2_K) {
        const u8* block = data + index / 256 * 84;
        q.scale = half_at(block + 80) * (block[sub16] & 15);
        q.offset = half_at(block + 82) * (block[sub16] >> 4);
        q.low = block + 16 + i / 128 * 32 + lane;
        q.low_shift = sub32 % 4 * 2;
        q.low_mask = 3;
    } else if (encoding == Q3_K) {
        const u8* block = data + index / 256 * 110;
        const int scale_low = block[96 + sub16 % 8] >> sub16 / 8 * 4 & 15;
        const int scale_high = block[104 + sub16 % 4] >> sub16 / 4 * 2 & 3;
        q.scale = half_at(block + 108) * ((scale_low | scale_high << 4) - 32);
        q.offset = 4 * q.scale;
        q.low = block + 32 + i / 128 * 32 + lane;
        q.low_shift = sub32 % 4 * 2;
        q.low_mask = 3;
        q.high = block + lane;
        q.high_shift = sub32;
        q.high_position = 2;
    } else if (encoding == Q6_K) {
        const u8* block = data + index / 256 * 210;
        q.scale = half_at(block + 208) * (signed char)block[192 + sub16];
        q.offset = 32 * q.scale;
        q.low = block + i / 128 * 64 + i % 64;
        q.low_shift = sub32 % 4 / 2 * 4;
        q.high = block + 128 + i / 128 * 32 + lane;
        q.high_shift = sub32 % 4 * 2;
        q.high_mask = 3;
    } else {
        const int size = encoding == Q4_K ? 144 : 176;
        const u8* block = data + index / 256 * size;
        const u8* s = block + 4 + sub32;
        q.scale = half_at(block) * (sub32 < 4 ? s[0] & 63 : (s[4] & 15) | s[-4] >> 6 << 4);
        q.offset = half_at(block + 2) * (sub32 < 4 ? s[4] & 63 : s[4] >> 4 | s[0] >> 6 << 4);
        q.low = block + size - 128 + i / 64 * 32 + lane;
        q.low_shift = sub32 % 2 * 4;
        if (encoding == Q5_K) {
            q.high = block + 16 + lane;
            q.high_shift = sub32;
        }
    }
    return q;
}

// The quantized values from `index`, a multiple of eight, on.
DEVICE Float8 dequantize_block8(int encoding, const void* data, i64 index) {
    const Quants q = encoding <= Q8_0 ? legacy_quants(encoding, (const u8*)data, index)
                                      : k_quants(encoding, (const u8*)data, index);
    Float8 x;
    // Every field of a block starts at an even address, so two values are read at a time.
    UNROLL for (int j = 0; j < 8; j += 2) {
        const u32 low = *(const u16*)(q.low + j);
        const u32 high = q.high ? *(const u16*)(q.high + j) : 0;
        UNROLL for (int i = 0; i < 2; i++) {
            int bits = (low >> 8 * i ^ q.sign_flip) >> q.low_shift & q.low_mask;
            bits |= (q.fifth_bits >> (j + i) & 1) << 4;
            bits |= (high >> 8 * i >> q.high_shift & q.high_mask) << q.high_position;
            x.v[j + i] = q.scale * bits - q.offset;
        }
    }
    return x;
}

// The same for fp8 or quantized values.
DEVICE Float8 dequantize8(int encoding, const u8* data, i64 index) {
    if (encoding >= Q4_0) return dequantize_block8(encoding, data, index);
    return fp8_to_float8(encoding, (const u32*)(data + index));
}

// A weight has no scales, one for all, or one for each row.
DEVICE float row_scale(const float* scales, int count, int row) {
    return count == 0 ? 1.f : scales[min(row, count - 1)];
}
