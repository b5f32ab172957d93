// What every kernel shares: vectors of eight, tensors, warp reductions, and the epilogue.
//
// T is the compute dtype: f16, bf16 or float. Arithmetic outside the tensor cores is f32. The
// `...Params` structs are those of src/exec/gpu/params.rs, which documents their fields.
#pragma once
#include "device.cuh"

typedef long long i64;
constexpr float LOG2_E = 1.4426950408889634f;

// A kernel for each compute dtype.
#define KERNELS(name, threads, Arguments, function)        \
    KERNEL(name##_f16, threads, Arguments<f16>, function)  \
    KERNEL(name##_bf16, threads, Arguments<bf16>, function) \
    KERNEL(name##_f32, threads, Arguments<float>, function)

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE void from_float(float x, float& y) { y = x; }
DEVICE i64 global_thread() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int div_ceil(int count, int size) { return (count + size - 1) / size; }
DEVICE int padded8(int count) { return 8 * div_ceil(count, 8); }

struct Float8 { float v[8]; };
template <class T> struct alignas(16) Vector8 { T v[8]; };

// Up to eight values, then zeros. Eight aligned ones are one vector access.
template <class T> DEVICE Float8 load8(const T* from, int count) {
    Float8 x;
    if (count >= 8 && (size_t)from % 16 == 0) {
        const Vector8<T> vector = *(const Vector8<T>*)from;
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = to_float(vector.v[i]);
    } else {
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = i < count ? to_float(from[i]) : 0.f;
    }
    return x;
}

template <class T> DEVICE void store8(T* to, int count, const Float8& x) {
    Vector8<T> vector;
    UNROLL for (int i = 0; i < 8; i++) from_float(x.v[i], vector.v[i]);
    if (count >= 8 && (size_t)to % 16 == 0) {
        *(Vector8<T>*)to = vector;
    } else {
        UNROLL for (int i = 0; i < 8; i++) {
            if (i < count) to[i] = vector.v[i];
        }
    }
}

// Up to eight values into shared memory, then zeros, asynchronously where it can. `valid_address`
// is what cp.async is given when it reads nothing; it may be unaligned.
template <class T> DEVICE void fetch8(T* to, const T* from, int count, const T* valid_address) {
    if (count <= 0) {
        cp_async(to, (const void*)((size_t)valid_address / 16 * 16), false);
    } else if (count >= 8 && (size_t)from % 16 == 0) {
        cp_async(to, from, true);
    } else {
        store8(to, 8, load8(from, count));
    }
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
};

DEVICE float warp_sum(float x) {
    UNROLL for (int mask = 16; mask > 0; mask /= 2) x += shuffle_xor(x, mask);
    return x;
}

// Numbered as `ops::Activation`.
enum Activation { NONE, SILU, GELU, QUICK_GELU, GELU_TANH, RELU };

DEVICE float activate(float x, int activation) {
    if (activation == RELU) return x < 0.f ? 0.f : x;
    if (activation == GELU) return 0.5f * x * (1.f + erff(0.70710678f * x));
    // The others are x * sigmoid(factor * x).
    float factor = 1.f;
    if (activation == QUICK_GELU) factor = 1.702f;
    if (activation == GELU_TANH) factor = 1.5957691f + 0.071354816f * x * x;
    return __fdividef(x, 1.f + fast_exp2(fminf(-LOG2_E * (x * factor), 100.f)));
}

DEVICE void activate(Float8& x, int activation) {
    if (activation == NONE) return;
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = activate(x.v[i], activation);
}

struct EpilogueParams {
    int activation, has_bias, gate_repeat, residual_repeat;
};

// out = residual + gate * activation(y + bias).
template <class T> struct Epilogue {
    Tensor<T> out, gate, residual;
    const float* bias;

    // Applies it to up to eight values of a row, and stores them.
    DEVICE void store(const EpilogueParams& p, Float8 y, int row, int column, int count) const {
        if (p.has_bias) {
            const Float8 b = load8(bias + column, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] += b.v[i];
        }
        activate(y, p.activation);
        if (p.gate_repeat) {
            const Float8 g = gate.load8(row / p.gate_repeat, column, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] *= g.v[i];
        }
        if (p.residual_repeat) {
            const Float8 r = residual.load8(row / p.residual_repeat, column, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] += r.v[i];
        }
        out.store8(row, column, count, y);
    }
};
