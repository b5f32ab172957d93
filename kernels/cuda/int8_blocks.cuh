// Quantized weights as signed bytes, 32 at a time, for the int8 tensor cores. Loading and unpacking
// are apart, so that a step's loads are in flight while the step before it is multiplied.
// Reference: `weights::Encoding::decode`.
#pragma once
#include "encodings.cuh"

// 16 or 32 bytes at an even address, read as the aligned vectors that hold them.
struct UnalignedBytes {
    Bytes16 vectors[3];
    int offset;

    DEVICE void load(const u8* from, int count) {
        offset = (size_t)from % 16;
        UNROLL for (int i = 0; i < 3; i++) {
            if (16 * i < offset + count) vectors[i] = ((const Bytes16*)(from - offset))[i];
        }
    }

    DEVICE void align(u32 (&to)[8]) const {
        u32 words[12];
        UNROLL for (int i = 0; i < 12; i++) words[i] = vectors[i / 4].words[i % 4];
        UNROLL for (int i = 0; i < 10; i++) words[i] = offset & 8 ? words[i + 2] : words[i];
        UNROLL for (int i = 0; i < 9; i++) words[i] = offset & 4 ? words[i + 1] : words[i];
        UNROLL for (int i = 0; i < 8; i++) {
            to[i] = __funnelshift_r(words[i], words[i + 1], offset % 4 * 8);
        }
    }
};

struct Int8Block {
    u32 quants[8];
    // The scale, and what the kind of block has beside it.
    Float2 scales;
};

constexpr u32 EACH_BYTE = 0x01010101;

DEVICE u32 u16_at(const u8* bytes) { return *(const u16*)bytes; }
DEVICE float half_from(u32 bits) { return to_float(f16{(u16)bits}); }

// Subtracts from each byte, with no borrow between them. The bytes are below 128.
DEVICE u32 centered(u32 bytes, u32 zero_point) {
    return ((bytes | 0x80 * EACH_BYTE) - zero_point * EACH_BYTE) ^ 0x80 * EACH_BYTE;
}

// The 4-bit and 5-bit legacy blocks keep value j and value j + 16 in one byte.
DEVICE void split_nibbles(u32 (&quants)[8], u32 fifth_bits) {
    UNROLL for (int i = 7; i >= 0; i--) {
        const u32 spread = (fifth_bits >> 4 * i & 15) * 0x00204081 & EACH_BYTE;
        quants[i] = (quants[i % 4] >> i / 4 * 4 & 15 * EACH_BYTE) | spread << 4;
    }
}

// Q4_0, Q5_0 and Q8_0: value = scale * quant.
struct SymmetricBlock {
    static constexpr bool HAS_OFFSET = false;
    static constexpr bool HAS_TWO_SCALES = false;
    UnalignedBytes low;
    u32 header[3];

    DEVICE void load(int encoding, const u8* data, i64 index) {
        const int header_bytes = encoding == Q5_0 ? 6 : 2;
        const int quant_bytes = encoding == Q8_0 ? 32 : 16;
        const u8* block = data + index * (header_bytes + quant_bytes);
        UNROLL for (int i = 0; i < 3; i++) {
            header[i] = 2 * i < header_bytes ? u16_at(block + 2 * i) : 0;
        }
        low.load(block + header_bytes, quant_bytes);
    }

    DEVICE Int8Block unpack(int encoding) const {
        Int8Block block;
        block.scales = {half_from(header[0]), 0.f};
        low.align(block.quants);
        if (encoding == Q8_0) return block;
        split_nibbles(block.quants, header[1] | header[2] << 16);
        UNROLL for (u32& quant : block.quants) quant = centered(quant, encoding == Q5_0 ? 16 : 8);
        return block;
    }
};

// Q4_1, Q5_1, Q4_K and Q5_K: value = scale * quant + offset.
struct AffineBlock {
    static constexpr bool HAS_OFFSET = true;
    static constexpr bool HAS_TWO_SCALES = false;
    UnalignedBytes low;
    Bytes16 high[2];
    Bytes16 header;
    // Its place in a super-block.
    int sub;

    DEVICE void load(int encoding, const u8* data, i64 index) {
        if (encoding < Q4_K) {
            const u8* block = data + index * (encoding == Q5_1 ? 24 : 20);
            header.words[0] = *(const u32*)block;
            header.words[1] = encoding == Q5_1 ? *(const u32*)(block + 4) : 0;
            low.load(block + (encoding == Q5_1 ? 8 : 4), 16);
            return;
        }
        const int size = encoding == Q4_K ? 144 : 176;
        const u8* block = data + (index >> 3) * size;
        sub = index & 7;
        header = *(const Bytes16*)block;
        low.load(block + size - 128 + sub / 2 * 32, 32);
        UNROLL for (int i = 0; i < 2; i++) {
            high[i] = encoding == Q5_K ? ((const Bytes16*)block)[1 + i] : Bytes16{};
        }
    }

    DEVICE Int8Block unpack(int encoding) const {
        Int8Block block;
        block.scales = {half_from(header.words[0]), half_from(header.words[0] >> 16)};
        low.align(block.quants);
        if (encoding < Q4_K) {
            split_nibbles(block.quants, header.words[1]);
            return block;
        }
        const u32 scale_byte = header.words[1] >> sub % 4 * 8 & 255;
        const u32 min_byte = header.words[2] >> sub % 4 * 8 & 255;
        const u32 nibbles = header.words[3] >> sub % 4 * 8 & 255;
        block.scales.x *= sub < 4 ? scale_byte & 63 : (nibbles & 15) | scale_byte >> 6 << 4;
        block.scales.y *= -(float)(sub < 4 ? min_byte & 63 : nibbles >> 4 | min_byte >> 6 << 4);
        UNROLL for (int i = 0; i < 8; i++) {
            const u32 fifth = high[i / 4].words[i % 4] >> sub & EACH_BYTE;
            block.quants[i] = (block.quants[i] >> sub % 2 * 4 & 15 * EACH_BYTE) | fifth << 4;
        }
        return block;
    }
};

// Q3_K and Q6_K: value = scale * quant, with a scale for each 16 values.
struct HalvedBlock {
    static constexpr bool HAS_OFFSET = false;
    static constexpr bool HAS_TWO_SCALES = true;
    UnalignedBytes low, high;
    u32 super_scale, scales_low, scales_high;
    int sub;

    DEVICE void load(int encoding, const u8* data, i64 index) {
        const bool is_q6 = encoding == Q6_K;
        const u8* block = data + (index >> 3) * (is_q6 ? 210 : 110);
        sub = index & 7;
        low.load(block + (is_q6 ? sub / 4 * 64 + sub % 2 * 32 : 32 + sub / 4 * 32), 32);
        high.load(block + (is_q6 ? 128 + sub / 4 * 32 : 0), 32);
        super_scale = u16_at(block + (is_q6 ? 208 : 108));
        scales_low = u16_at(block + (is_q6 ? 192 + 2 * sub : 96 + sub % 4 * 2));
        scales_high = u16_at(block + 104 + sub % 2 * 2);
    }

    DEVICE Int8Block unpack(int encoding) const {
        const bool is_q6 = encoding == Q6_K;
        const int low_bits = is_q6 ? 4 : 2;
        const u32 low_mask = (is_q6 ? 15 : 3) * EACH_BYTE;
        const u32 high_mask = (is_q6 ? 3 : 1) * EACH_BYTE;
        const int low_shift = is_q6 ? sub % 4 / 2 * 4 : sub % 4 * 2;
        const int high_shift = is_q6 ? sub % 4 * 2 : sub;
        Int8Block block;
        u32 upper[8];
        low.align(block.quants);
        high.align(upper);
        UNROLL for (int i = 0; i < 8; i++) {
            const u32 bits = (block.quants[i] >> low_shift & low_mask) |
                             (upper[i] >> high_shift & high_mask) << low_bits;
            block.quants[i] = centered(bits, is_q6 ? 32 : 4);
        }
        u32 scales = scales_low;
        if (!is_q6) {
            const u32 low_four = scales_low >> sub / 4 * 4 & 0x0F0F;
            scales = centered(low_four | (scales_high >> sub / 2 * 2 & 0x0303) << 4, 32);
        }
        const float scale = half_from(super_scale);
        block.scales = {scale * (signed char)scales, scale * (signed char)(scales >> 8)};
        return block;
    }
};
