// GroupNorm, LayerNorm and RMSNorm, with f32 statistics. Any sizes. Reference: `ops::reference`.
#include "common.cuh"

struct GroupNormParams {
    int batch, pixels, channels, groups, parts, pixels_per_part, activation;
    float eps;
};

// out = activation(x * scale + shift), in three launches. blockIdx.y is the batch item.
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

// Sums are taken about a part's first pixel, so that a mean far from zero costs no precision.
template <class T> DEVICE void group_norm_statistics(const GroupNormArguments<T>& a, int) {
    const int vectors = a.padded() / 8;
    const int part = global_thread() / vectors;
    if (part >= a.p.parts) return;
    const int channel = global_thread() % vectors * 8;
    const int count = a.p.channels - channel;
    const int first_row = blockIdx.y * a.p.pixels + part * a.p.pixels_per_part;
    const int pixels = a.pixels_in(part);

    const Float8 pivot = a.x.load8(first_row, channel, count);
    Float8 sum = {};
    Float8 squares = {};
    for (int pixel = 1; pixel < pixels; pixel++) {
        const Float8 x = a.x.load8(first_row + pixel, channel, count);
        UNROLL for (int i = 0; i < 8; i++) {
            const float deviation = x.v[i] - pivot.v[i];
            sum.v[i] += deviation;
            squares.v[i] += deviation * deviation;
        }
    }
    const float inverse_pixels = 1.f / pixels;
    Float8 mean;
    UNROLL for (int i = 0; i < 8; i++) {
        mean.v[i] = pivot.v[i] + sum.v[i] * inverse_pixels;
        squares.v[i] -= sum.v[i] * sum.v[i] * inverse_pixels;
    }
    store8(a.statistics(part) + channel, 8, mean);
    store8(a.statistics(part) + a.padded() + channel, 8, squares);
}

// The sum over a block of 256 threads.
DEVICE float block_sum(float x) {
    SHARED float warp_sums[8];
    const int lane = threadIdx.x % 32;
    x = warp_sum(x);
    __syncthreads();
    if (lane == 0) warp_sums[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_sum(lane < 8 ? warp_sums[lane] : 0.f);
}

// A block for each group merges its parts' statistics (Chan et al. 1979).
template <class T> DEVICE void group_norm_affine(const GroupNormArguments<T>& a, int) {
    const int size = a.p.channels / a.p.groups;
    const int first = blockIdx.x * size;
    const float count = (float)a.p.pixels * size;

    float sum = 0.f;
    for (int i = threadIdx.x; i < a.p.parts * size; i += 256) {
        sum += a.pixels_in(i / size) * a.statistics(i / size)[first + i % size];
    }
    const float mean = block_sum(sum) / count;
    float squares = 0.f;
    for (int i = threadIdx.x; i < a.p.parts * size; i += 256) {
        const float* part = a.statistics(i / size) + first + i % size;
        const float deviation = part[0] - mean;
        squares += part[a.padded()] + a.pixels_in(i / size) * deviation * deviation;
    }
    const float variance = block_sum(squares) / count;
    // Not fmaxf, which would hide a NaN.
    const float deviation = sqrtf((variance < 0.f ? 0.f : variance) + a.p.eps);

    for (int channel = first + threadIdx.x; channel < first + size; channel += 256) {
        const float scale = a.weight[channel] / deviation;
        a.affine()[channel] = scale;
        a.affine()[a.padded() + channel] = a.bias[channel] - mean * scale;
    }
}

template <class T> DEVICE void group_norm_apply(const GroupNormArguments<T>& a, int) {
    const int vectors = a.padded() / 8;
    const i64 pixel = global_thread() / vectors;
    if (pixel >= a.p.pixels) return;
    const i64 row = (i64)blockIdx.y * a.p.pixels + pixel;
    const int channel = global_thread() % vectors * 8;
    const int count = a.p.channels - channel;
    const Float8 scale = load8(a.affine() + channel, count);
    const Float8 shift = load8(a.affine() + a.padded() + channel, count);
    Float8 x = a.x.load8(row, channel, count);
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.v[i] * scale.v[i] + shift.v[i];
    activate(x, a.p.activation);
    a.out.store8(row, channel, count, x);
}

struct NormParams {
    int rows, heads, size, subtract_mean, has_weight, has_bias, scale_repeat, shift_repeat;
    float eps;
    int unused;
};

template <class T> struct NormArguments {
    Tensor<T> out, x, scale, shift;
    const float *weight, *bias;
    NormParams p;
};

// out = (normalised x * weight + bias) * (1 + scale) + shift, with a warp for each head of a row.
template <class T> DEVICE void layer_norm(const NormArguments<T>& a, int) {
    const NormParams& p = a.p;
    if (global_thread() / 32 >= (i64)p.rows * p.heads) return;
    const int warp = global_thread() / 32;
    const int row = warp / p.heads;
    const int start = warp % p.heads * p.size;
    const int first = threadIdx.x % 32 * 8;

    float mean = 0.f;
    if (p.subtract_mean) {
        float sum = 0.f;
        for (int at = first; at < p.size; at += 256) {
            const Float8 x = a.x.load8(row, start + at, p.size - at);
            UNROLL for (int i = 0; i < 8; i++) sum += x.v[i];
        }
        mean = warp_sum(sum) / p.size;
    }
    float squares = 0.f;
    for (int at = first; at < p.size; at += 256) {
        const Float8 x = a.x.load8(row, start + at, p.size - at);
        UNROLL for (int i = 0; i < 8; i++) {
            if (at + i < p.size) squares += (x.v[i] - mean) * (x.v[i] - mean);
        }
    }
    const float factor = 1.f / sqrtf(warp_sum(squares) / p.size + p.eps);

    for (int at = first; at < p.size; at += 256) {
        const int count = p.size - at;
        Float8 y = a.x.load8(row, start + at, count);
        UNROLL for (int i = 0; i < 8; i++) y.v[i] = (y.v[i] - mean) * factor;
        if (p.has_weight) {
            const Float8 weight = load8(a.weight + at, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] *= weight.v[i];
        }
        if (p.has_bias) {
            const Float8 bias = load8(a.bias + at, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] += bias.v[i];
        }
        if (p.scale_repeat) {
            const Float8 scale = a.scale.load8(row / p.scale_repeat, at, count);
            const Float8 shift = a.shift.load8(row / p.shift_repeat, at, count);
            UNROLL for (int i = 0; i < 8; i++) y.v[i] = y.v[i] * (1.f + scale.v[i]) + shift.v[i];
        }
        a.out.store8(row, start + at, count, y);
    }
}

KERNELS(group_norm_statistics, 256, GroupNormArguments, group_norm_statistics)
KERNELS(group_norm_affine, 256, GroupNormArguments, group_norm_affine)
KERNELS(group_norm_apply, 256, GroupNormArguments, group_norm_apply)
KERNELS(norm, 256, NormArguments, layer_norm)
