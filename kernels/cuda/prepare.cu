// A stored weight as the products want it: [rows][taps][channels, padded with zeros to eights] of T, with its
// scales and LoRAs applied. It is stored as [rows][channels][taps]. This runs each time that a weight is uploaded.
#include "encodings.cuh"

template <class T> struct Prepare {
    T* out;
    const u8* data;
    const float *scales, *up, *down;
    int rows, channels, taps, encoding, scale_step, rank;
};

DEVICE float stored_value(int encoding, const u8* data, i64 index) {
    switch (encoding) {
        case F64: return (float)((const double*)data)[index];
        case F32: return ((const float*)data)[index];
        case F16: return widen(((const f16*)data)[index]);
        case BF16: return widen(((const bf16*)data)[index]);
        case F8_E4M3: case F8_E5M2: return fp8(encoding, data[index]);
        default: return expand8(encoding, data, index / 8 * 8).v[index % 8];
    }
}

template <class T> DEVICE void prepare(const Prepare<T>& p) {
    int padded = 8 * groups_of_eight(p.channels), columns = p.channels * p.taps;
    i64 i = thread_number(), row = i / padded / p.taps;
    if (row >= p.rows) return;
    int channel = i % padded, column = channel * p.taps + i / padded % p.taps;
    float value = 0.f;
    if (channel < p.channels) {
        value = stored_value(p.encoding, p.data, row * columns + column) * (p.scales ? p.scales[row * p.scale_step] : 1.f);
        for (int r = 0; r < p.rank; r++) value += p.up[row * p.rank + r] * p.down[(i64)r * columns + column];
    }
    narrow(value, p.out[i]);
}

KERNELS(prepare, 256, Prepare, prepare)
