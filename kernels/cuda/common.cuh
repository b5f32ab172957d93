// What every kernel shares: vectors of eight, tensors, warp reductions, and the epilogue.
//
// T is the compute dtype: f16, bf16 or float. Arithmetic outside the tensor cores is f32. The
// `...Params` structs are those of src/exec/gpu/params.rs, which documents their fields.
#pragma once
#include "device.cuh"

typedef long long i64;
constexpr float LOG2_E = 1.4426950408889634f;

// A kernel for each compute dtype. Turing has no bf16.
#if FOR_SM(75)
#define TURING_KERNEL KERNEL
#else
#define TURING_KERNEL(...)
#endif
#if FOR_SM(80)
#define AMPERE_KERNEL KERNEL
#else
#define AMPERE_KERNEL(...)
#endif
#define KERNELS(name, threads, Arguments, function)                  \
    TURING_KERNEL(name##_f16, threads, 1, Arguments<f16>, function)   \
    TURING_KERNEL(name##_f32, threads, 1, Arguments<float>, function) \
    AMPERE_KERNEL(name##_bf16, threads, 1, Arguments<bf16>, function)

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE void from_float(float x, float& y) { y = x; }
DEVICE i64 global_thread() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int div_ceil(int count, int size) { return (count + size - 1) / size; }
DEVICE int padded8(int count) { return (count + 7) & ~7; }
DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }

struct alignas(8) Float2 { float x, y; };
struct alignas(16) Float4 { float v[4]; };
struct alignas(16) Float8 { float v[8]; };

template <class T> DEVICE Float2 unpack_pair(u32 pair) {
    return {to_float(T{(u16)pair}), to_float(T{(u16)(pair >> 16)})};
}

template <class T> DEVICE Float8 unpack8(const Bytes16& packed) {
    Float8 x;
    UNROLL for (int i = 0; i < 4; i++) {
        const Float2 pair = unpack_pair<T>(packed.words[i]);
        x.v[2 * i] = pair.x;
        x.v[2 * i + 1] = pair.y;
    }
    return x;
}

template <class T> DEVICE Bytes16 pack8(const Float8& x) {
    Bytes16 packed;
    UNROLL for (int i = 0; i < 4; i++) packed.words[i] = pack_pair(T(), x.v[2 * i], x.v[2 * i + 1]);
    return packed;
}

DEVICE void add(Float8& y, const Float8& x) {
    UNROLL for (int i = 0; i < 8; i++) y.v[i] += x.v[i];
}

DEVICE void multiply(Float8& y, const Float8& x) {
    UNROLL for (int i = 0; i < 8; i++) y.v[i] *= x.v[i];
}

// Eight values at an address that is aligned to 16 bytes.
DEVICE Float8 load_aligned(const float* from) { return *(const Float8*)from; }
DEVICE void store_aligned(float* to, const Float8& x) { *(Float8*)to = x; }

template <class T> DEVICE Float8 load_aligned(const T* from) {
    return unpack8<T>(*(const Bytes16*)from);
}

template <class T> DEVICE void store_aligned(T* to, const Float8& x) {
    *(Bytes16*)to = pack8<T>(x);
}

// Up to eight values at any address, then zeros.
template <class T> DEVICE Float8 load8(const T* from, int count) {
    if (count >= 8 && (size_t)from % 16 == 0) return load_aligned(from);
    Float8 x;
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = i < count ? to_float(from[i]) : 0.f;
    return x;
}

template <class T> DEVICE void store8(T* to, int count, const Float8& x) {
    if (count >= 8 && (size_t)to % 16 == 0) return store_aligned(to, x);
    UNROLL for (int i = 0; i < 8; i++) {
        if (i < count) from_float(x.v[i], to[i]);
    }
}

// `cp_async_wait` for a count that is only known at run time.
DEVICE void wait_for_copies(int pending) {
    cp_async_wait<3>();
    if (pending < 3) cp_async_wait<2>();
    if (pending < 2) cp_async_wait<1>();
    if (pending < 1) cp_async_wait<0>();
}

// A matrix in the compute dtype, or in f32. The operands of a GEMM are never f32 unless T is.
template <class T> struct Tensor {
    void* data;
    int row_stride;
    int is_f32;

    DEVICE i64 index(i64 row, i64 column) const { return row * row_stride + column; }
    DEVICE bool holds_f32() const { return sizeof(T) == 4 || is_f32; }
    DEVICE T* at(i64 row, i64 column) const { return (T*)data + index(row, column); }
    DEVICE float* f32_at(i64 row, i64 column) const { return (float*)data + index(row, column); }
    DEVICE u8* address(i64 row, i64 column) const {
        return (u8*)data + (index(row, column) << (holds_f32() ? 2 : 1));
    }

    DEVICE float load(i64 row, i64 column) const {
        return holds_f32() ? *f32_at(row, column) : to_float(*at(row, column));
    }

    DEVICE void store(i64 row, i64 column, float value) const {
        if (holds_f32()) {
            *f32_at(row, column) = value;
        } else {
            from_float(value, *at(row, column));
        }
    }

    DEVICE Float8 load8(i64 row, i64 column, int count) const {
        if (holds_f32()) return ::load8(f32_at(row, column), count);
        return ::load8(at(row, column), count);
    }

    DEVICE void store8(i64 row, i64 column, int count, const Float8& x) const {
        if (holds_f32()) {
            ::store8(f32_at(row, column), count, x);
        } else {
            ::store8(at(row, column), count, x);
        }
    }

    // Starts loading an aligned vector. Nothing waits for it until it is unpacked.
    DEVICE void fetch(Bytes16 (&raw)[2], i64 row, i64 column) const {
        const Bytes16* from = (const Bytes16*)address(row, column);
        raw[0] = from[0];
        if (holds_f32()) raw[1] = from[1];
    }

    DEVICE Float8 unpack(const Bytes16 (&raw)[2]) const {
        if (!holds_f32()) return unpack8<T>(raw[0]);
        Float8 x;
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = __uint_as_float(raw[i / 4].words[i % 4]);
        return x;
    }

    // Several aligned vectors, whose loads are all in flight together.
    template <int COUNT>
    DEVICE void gather(Float8 (&x)[COUNT], const int (&rows)[COUNT],
                       const int (&columns)[COUNT]) const {
        if (holds_f32()) {
            UNROLL for (int i = 0; i < COUNT; i++) x[i] = load_aligned(f32_at(rows[i], columns[i]));
        } else {
            UNROLL for (int i = 0; i < COUNT; i++) x[i] = load_aligned(at(rows[i], columns[i]));
        }
    }

    DEVICE void store_aligned(i64 row, i64 column, const Float8& x) const {
        if (holds_f32()) {
            ::store_aligned(f32_at(row, column), x);
        } else {
            ::store_aligned(at(row, column), x);
        }
    }
};

DEVICE float warp_sum(float x) {
    UNROLL for (int mask = 16; mask > 0; mask /= 2) x += shuffle_xor(x, mask);
    return x;
}

// Numbered as `ops::Activation`.
enum Activation { NONE, SILU, GELU, QUICK_GELU, GELU_TANH, TANH, RELU, LEAKY_RELU, NEGATIVE_PART };

// x * Phi(x), to 2e-7. The polynomial is a minimax fit of log2 Phi(-t), and costs a third of erff.
DEVICE float gelu(float x) {
    const float t = fminf(fabsf(x), 6.f);
    float exponent = 2.50304659e-5f;
    exponent = fmaf(exponent, t, -6.99135215e-4f);
    exponent = fmaf(exponent, t, 7.85371686e-3f);
    exponent = fmaf(exponent, t, -5.30702002e-2f);
    exponent = fmaf(exponent, t, -0.459014134f);
    exponent = fmaf(exponent, t, -1.15112882f);
    exponent = fmaf(exponent, t, -0.999999549f);
    // Not fmaxf, which would hide a NaN.
    return fmaf(-t, fast_exp2(exponent), x < 0.f ? 0.f : x);
}

// 1 + exp(-x), kept within what __fdividef can divide by.
DEVICE float inverse_sigmoid(float x) { return 1.f + fast_exp2(fminf(-LOG2_E * x, 100.f)); }

// It branches once for all the values, whose arithmetic can then overlap.
template <int COUNT> DEVICE void activate(float (&values)[COUNT], int activation) {
    if (activation == NONE) return;
    if (activation == GELU) {
        UNROLL for (float& x : values) x = gelu(x);
    } else if (activation == TANH) {
        UNROLL for (float& x : values) x = __fdividef(2.f, inverse_sigmoid(2.f * x)) - 1.f;
    } else if (activation >= RELU) {
        const float below = activation == RELU ? 0.f : activation == LEAKY_RELU ? 0.2f : 1.f;
        const float above = activation == NEGATIVE_PART ? 0.f : 1.f;
        UNROLL for (float& x : values) x *= x < 0.f ? below : above;
    } else {
        // The others are x * sigmoid(linear * x + cubic * x^3).
        const float linear = activation == SILU         ? 1.f
                             : activation == QUICK_GELU ? 1.702f
                                                        : 1.5957691f;
        const float cubic = activation == GELU_TANH ? 0.071354816f : 0.f;
        UNROLL for (float& x : values) {
            x = __fdividef(x, inverse_sigmoid(x * fmaf(cubic * x, x, linear)));
        }
    }
}

DEVICE void activate(Float8& x, int activation) { activate(x.v, activation); }

struct EpilogueParams {
    int activation, has_bias, gate_repeat, residual_repeat;
};

// out = residual + gate * activation(y + bias).
template <class T> struct Epilogue {
    Tensor<T> out, gate, residual;
    const float* bias;

    // Applies it to up to eight values of a row, and stores them.
    DEVICE void store(const EpilogueParams& p, Float8 y, int row, int column, int count) const {
        if (p.has_bias) add(y, load8(bias + column, count));
        activate(y, p.activation);
        if (p.gate_repeat) multiply(y, gate.load8(row / p.gate_repeat, column, count));
        if (p.residual_repeat) add(y, residual.load8(row / p.residual_repeat, column, count));
        out.store8(row, column, count, y);
    }
};
