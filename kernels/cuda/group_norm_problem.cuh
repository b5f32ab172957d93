// What every GroupNorm kernel computes: the norm and its activation, with f32 statistics.
// Reference: `ops::reference`.
#pragma once
#include "common.cuh"

struct GroupNormParams {
    int batch, pixels, channels, groups, parts, pixels_per_part, activation;
    float eps;
};

// out = activation(x * scale + shift). blockIdx.y is the batch item.
template <class T> struct GroupNormArguments {
    Tensor<T> out, x;
    const float *weight, *bias;
    // Tables of [2][padded channels]: each item's scales and shifts, and then each part's means and
    // sums of squared deviations.
    float* workspace;
    GroupNormParams p;

    DEVICE int padded() const { return padded8(p.channels); }
    DEVICE float* affine() const { return workspace + 2 * padded() * blockIdx.y; }
    DEVICE float* statistics(int part) const {
        return workspace + 2 * padded() * (p.batch + (i64)blockIdx.y * p.parts + part);
    }
    DEVICE int pixels_in(int part) const {
        return min(p.pixels_per_part, p.pixels - part * p.pixels_per_part);
    }
};
