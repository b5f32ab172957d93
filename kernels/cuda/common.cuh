// What every kernel shares: values eight at a time, sums across threads, and the fused finish.
// T is the type of a plan's activations: f16, bf16 or float. Arithmetic outside the tensor cores is f32.
#pragma once
#include "device.cuh"

typedef long long i64;
constexpr float LOG2_E = 1.4426950408889634f;

// A kernel for each type of activation.
#define KERNELS(name, threads, Params, function) \
    KERNEL(name##_f16, threads, Params<f16>, function) \
    KERNEL(name##_bf16, threads, Params<bf16>, function) \
    KERNEL(name##_f32, threads, Params<float>, function)

DEVICE float widen(float x) { return x; }
DEVICE float widen(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE void narrow(float x, float& y) { y = x; }
DEVICE i64 thread_number() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int groups_of_eight(int count) { return (count + 7) / 8; }

struct Eight { float v[8]; };
template <class T> struct alignas(16) Packed { T v[8]; };

// Up to eight values, then zeros. A whole, aligned group is one wide access.
template <class T> DEVICE Eight load8(const T* from, int count) {
    Eight x;
    if (count >= 8 && (size_t)from % 16 == 0) {
        Packed<T> packed = *(const Packed<T>*)from;
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = widen(packed.v[i]);
    } else {
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = i < count ? widen(from[i]) : 0.f;
    }
    return x;
}

template <class T> DEVICE void store8(T* to, int count, const Eight& x) {
    Packed<T> packed;
    UNROLL for (int i = 0; i < 8; i++) narrow(x.v[i], packed.v[i]);
    if (count >= 8 && (size_t)to % 16 == 0) {
        *(Packed<T>*)to = packed;
    } else {
        UNROLL for (int i = 0; i < 8; i++) if (i < count) to[i] = packed.v[i];
    }
}

// Up to eight values into shared memory, then zeros. Where it can, it leaves the copy to finish in the background.
template <class T> DEVICE void fetch8(T* to, const T* from, int count, const T* anywhere) {
    if (count <= 0 || (count >= 8 && (size_t)from % 16 == 0)) {
        copy_async(to, count > 0 ? from : anywhere, count > 0);
    } else {
        store8(to, 8, load8(from, count));
    }
}

DEVICE float warp_sum(float x) {
    UNROLL for (int mask = 16; mask > 0; mask /= 2) x += swap_lanes(x, mask);
    return x;
}

// Numbered as `Activation::number`.
enum Activation { NONE, SILU, GELU, QUICK_GELU, GELU_TANH, RELU };

DEVICE void activate(Eight& x, int activation) {
    if (activation == NONE) return;
    UNROLL for (int i = 0; i < 8; i++) {
        float v = x.v[i];
        // Three of them are v * sigmoid(u).
        float u = v * (activation == SILU ? 1.f : activation == QUICK_GELU ? 1.702f : 1.5957691f + 0.071354816f * v * v);
        x.v[i] = activation == RELU ? (v < 0.f ? 0.f : v)
               : activation == GELU ? 0.5f * v * (1.f + erff(0.70710678f * v))
                                    : __fdividef(v, 1.f + fast_exp2(fminf(-LOG2_E * u, 100.f)));
    }
}

// out = addend + gate * activation(y + bias). Each row of `gate` and of `addend` serves a run of out's. Any may be null.
template <class T> struct Finish {
    T* out;
    const float* bias;
    const T *gate, *addend;
    int gate_run, addend_run, activation, width;

    // Finishes and stores the values from `column` on.
    DEVICE void store(Eight y, int row, int column) const {
        int count = width - column;
        if (bias) {
            Eight b = load8(bias + column, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] += b.v[i];
        }
        activate(y, activation);
        if (gate) {
            Eight g = load8(gate + (i64)(row / gate_run) * width + column, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] *= g.v[i];
        }
        if (addend) {
            Eight a = load8(addend + (i64)(row / addend_run) * width + column, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] += a.v[i];
        }
        store8(out + (i64)row * width + column, count, y);
    }
};
