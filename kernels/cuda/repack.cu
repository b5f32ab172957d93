// A stored weight, [rows][channels][taps], as the GEMM reads it: [rows][taps][channels], with the
// channels padded with zeros to a multiple of 8, and with its scales and LoRAs applied. A thread
// makes one value. This runs each time that a weight is uploaded.
#include "encodings.cuh"

struct RepackParams {
    int rows, channels, taps, from_encoding, to_encoding, scale_count, rank, unused;
};

struct RepackArguments {
    void* out;
    const u8* data;
    const float *scales, *lora_up, *lora_down;
    RepackParams p;
};

DEVICE float stored_value(int encoding, const u8* data, i64 index) {
    switch (encoding) {
        case F64: return (float)((const double*)data)[index];
        case F32: return ((const float*)data)[index];
        case F16: return to_float(((const f16*)data)[index]);
        case BF16: return to_float(((const bf16*)data)[index]);
        case F8_E4M3:
        case F8_E5M2: return fp8_to_float(encoding, data[index]);
    }
    const Float8 neighbours = dequantize_block8(encoding, data, index / 8 * 8);
    float value = 0.f;
    UNROLL for (int i = 0; i < 8; i++) value = i == index % 8 ? neighbours.v[i] : value;
    return value;
}

DEVICE void repack_value(const RepackArguments& a, int) {
    const RepackParams& p = a.p;
    const i64 index = global_thread();
    const int padded = padded8(p.channels);
    const i64 row = index / padded / p.taps;
    if (row >= p.rows) return;

    const int channel = index % padded;
    const int columns = p.channels * p.taps;
    const int column = channel * p.taps + index / padded % p.taps;
    float value = 0.f;
    if (channel < p.channels) {
        value = stored_value(p.from_encoding, a.data, row * columns + column);
        value *= row_scale(a.scales, p.scale_count, row);
        for (int r = 0; r < p.rank; r++) {
            value += a.lora_up[row * p.rank + r] * a.lora_down[(i64)r * columns + column];
        }
    }
    switch (p.to_encoding) {
        case F16: return from_float(value, ((f16*)a.out)[index]);
        case BF16: return from_float(value, ((bf16*)a.out)[index]);
        default: return from_float(value, ((float*)a.out)[index]);
    }
}

TURING_KERNEL(repack, 256, 1, RepackArguments, repack_value)
