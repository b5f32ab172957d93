// Expanding stored weights. Reference: `weights::Encoding::decode`.
#pragma once
#include "common.cuh"

// Numbered as `Encoding::number`.
enum Encoding { F64, F32, F16, BF16, F8_E4M3, F8_E5M2, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K };

DEVICE float half_at(const u8* bytes) { return widen(*(const f16*)bytes); }

// An fp8 is an f16 with bits left off.
DEVICE float fp8(int encoding, u32 code) {
    return encoding == F8_E5M2 ? widen(f16{(u16)(code << 8)}) : 256.f * widen(f16{(u16)((code & 0x80) << 8 | (code & 0x7F) << 7)});
}

// The values from `index`, a multiple of eight, on. For fp8 and the quantized types, whose eights share their scales.
DEVICE Eight expand8(int encoding, const u8* data, i64 index) {
    Eight x;
    if (encoding <= F8_E5M2) {
        UNROLL for (int j = 0; j < 8; j++) x.v[j] = fp8(encoding, data[index + j]);
        return x;
    }
    // Each value is scale * q - offset, where q takes bits from low[j], and more from high[j] or from bit j of `fifth`.
    const u8 *low, *high = nullptr;
    int low_shift, low_mask = 15, high_shift = 0, high_mask = 1, high_place = 4, fifth = 0, flip = 0;
    float scale, offset;
    if (encoding <= Q8_0) {
        bool has_min = encoding == Q4_1 || encoding == Q5_1, has_fifth = encoding == Q5_0 || encoding == Q5_1;
        int i = index % 32, head = 2 + 2 * has_min + 4 * has_fifth;
        const u8* block = data + index / 32 * (head + (encoding == Q8_0 ? 32 : 16));
        scale = half_at(block);
        offset = has_min ? -half_at(block + 2) : scale * (encoding == Q8_0 ? 128 : has_fifth ? 16 : 8);
        if (has_fifth) fifth = block[head - 4 + i / 8];
        low = block + head + i % 16, low_shift = i / 16 * 4;
        if (encoding == Q8_0) low = block + head + i, low_shift = 0, low_mask = 255, flip = 128;
    } else {
        int i = index % 256, sixteenth = i / 16, eighth = i / 32, lane = i % 32;
        int size = encoding == Q2_K ? 84 : encoding == Q3_K ? 110 : encoding == Q4_K ? 144 : encoding == Q5_K ? 176 : 210;
        const u8* block = data + index / 256 * size;
        if (encoding == Q2_K) {
            scale = half_at(block + 80) * (block[sixteenth] & 15), offset = half_at(block + 82) * (block[sixteenth] >> 4);
            low = block + 16 + i / 128 * 32 + lane, low_shift = eighth % 4 * 2, low_mask = 3;
        } else if (encoding == Q3_K) {
            const u8* s = block + 96;
            int six = (s[sixteenth % 8] >> sixteenth / 8 * 4 & 15) | (s[8 + sixteenth % 4] >> sixteenth / 4 * 2 & 3) << 4;
            scale = half_at(block + 108) * (six - 32), offset = 4 * scale;
            low = block + 32 + i / 128 * 32 + lane, low_shift = eighth % 4 * 2, low_mask = 3;
            high = block + lane, high_shift = eighth, high_place = 2;
        } else if (encoding == Q6_K) {
            scale = half_at(block + 208) * (signed char)block[192 + sixteenth], offset = 32 * scale;
            low = block + i / 128 * 64 + i % 64, low_shift = eighth % 4 / 2 * 4;
            high = block + 128 + i / 128 * 32 + lane, high_shift = eighth % 4 * 2, high_mask = 3;
        } else {
            const u8* s = block + 4 + eighth;
            scale = half_at(block) * (eighth < 4 ? s[0] & 63 : (s[4] & 15) | s[-4] >> 6 << 4);
            offset = half_at(block + 2) * (eighth < 4 ? s[4] & 63 : s[4] >> 4 | s[0] >> 6 << 4);
            low = block + size - 128 + i / 64 * 32 + lane, low_shift = eighth % 2 * 4;
            if (encoding == Q5_K) high = block + 16 + lane, high_shift = eighth;
        }
    }
    UNROLL for (int j = 0; j < 8; j++) {
        int q = ((low[j] ^ flip) >> low_shift & low_mask) | (fifth >> j & 1) << 4;
        if (high) q |= (high[j] >> high_shift & high_mask) << high_place;
        x.v[j] = scale * q - offset;
    }
    return x;
}
