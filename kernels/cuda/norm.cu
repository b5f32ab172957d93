// Group, layer and RMS normalisation, with f32 statistics. Any sizes. Reference: `ops::reference`.
#include "common.cuh"

// out = activation(x * scale + shift), in three launches: partial sums, each channel's scale and shift, and the pass itself.
template <class T> struct GroupNorm {
    T* out;
    const T* x;
    const float *weight, *bias;
    float* moments;  // [batch][parts][2][channels]; part i has pixels i, i + parts and so on
    float* affine;   // [batch][2][channels]
    int pixels, channels, groups, parts, activation;
    float eps;

    // blockIdx.y is the picture.
    DEVICE const T* picture() const { return x + (i64)blockIdx.y * pixels * channels; }
    DEVICE float* part(int index) const { return moments + ((i64)blockIdx.y * parts + index) * 2 * channels; }
};

// Sums are taken about the first pixel's values, so that a mean far from zero costs no precision.
template <class T> DEVICE void group_moments(const GroupNorm<T>& p) {
    const int groups = groups_of_eight(p.channels), part = thread_number() / groups, channel = thread_number() % groups * 8;
    if (part >= p.parts) return;
    const int count = p.channels - channel;
    Eight pivot = load8(p.picture() + channel, count), sum = {}, squares = {};
    for (i64 pixel = part; pixel < p.pixels; pixel += p.parts) {
        Eight x = load8(p.picture() + pixel * p.channels + channel, count);
        UNROLL for (int i = 0; i < 8; i++) x.v[i] -= pivot.v[i], sum.v[i] += x.v[i], squares.v[i] += x.v[i] * x.v[i];
    }
    store8(p.part(part) + channel, count, sum);
    store8(p.part(part) + p.channels + channel, count, squares);
}

// The sum over a block of 256 threads.
DEVICE float block_sum(float x) {
    SHARED float warps[8];
    x = warp_sum(x);
    __syncthreads();
    warps[threadIdx.x / 32] = x;
    __syncthreads();
    return warp_sum(threadIdx.x % 32 < 8 ? warps[threadIdx.x % 32] : 0.f);
}

// A block for each group.
template <class T> DEVICE void group_affine(const GroupNorm<T>& p) {
    const int size = p.channels / p.groups, first = blockIdx.x * size;
    const float count = (float)p.pixels * size;
    float mean = 0.f, variance = 0.f;
    for (int pass = 0; pass < 2; pass++) {
        float sum = 0.f;
        for (int i = threadIdx.x; i < p.parts * size; i += 256) {
            const int part = i / size, channel = first + i % size;
            const float n = (p.pixels - part + p.parts - 1) / p.parts, pivot = widen(p.picture()[channel]) - mean, own = p.part(part)[channel];
            sum += pass == 0 ? own + n * pivot : p.part(part)[p.channels + channel] + pivot * (2.f * own + n * pivot);
        }
        (pass == 0 ? mean : variance) = block_sum(sum) / count;
    }
    for (int channel = first + threadIdx.x; channel < first + size; channel += 256) {
        const float scale = p.weight[channel] / sqrtf((variance < 0.f ? 0.f : variance) + p.eps);
        p.affine[2 * blockIdx.y * p.channels + channel] = scale;
        p.affine[(2 * blockIdx.y + 1) * p.channels + channel] = p.bias[channel] - mean * scale;
    }
}

template <class T> DEVICE void group_apply(const GroupNorm<T>& p) {
    const int groups = groups_of_eight(p.channels), channel = thread_number() % groups * 8, count = p.channels - channel;
    const i64 pixel = thread_number() / groups, at = ((i64)blockIdx.y * p.pixels + pixel) * p.channels + channel;
    if (pixel >= p.pixels) return;
    const float* affine = p.affine + 2 * blockIdx.y * p.channels + channel;
    Eight x = load8(p.x + at, count), scale = load8(affine, count), shift = load8(affine + p.channels, count);
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.v[i] * scale.v[i] + shift.v[i];
    activate(x, p.activation);
    store8(p.out + at, count, x);
}

// out = (normalised x * weight + bias) * (1 + scale) + shift, with a warp for each run of `width`. Any of the four may be null.
template <class T> struct Norm {
    T* out;
    const T *x, *scale, *shift;
    const float *weight, *bias;
    int runs, width, centred, scale_run, shift_run;
    float eps;
};

template <class T> DEVICE void normalise(const Norm<T>& p) {
    const i64 run = thread_number() / 32;
    if (run >= p.runs) return;
    const T* x = p.x + run * p.width;
    const int first = threadIdx.x % 32 * 8;
    float mean = 0.f, square = 0.f;
    for (int pass = !p.centred; pass < 2; pass++) {
        float sum = 0.f;
        for (int at = first; at < p.width; at += 256) {
            Eight y = load8(x + at, p.width - at);
            UNROLL for (int i = 0; i < 8; i++) if (at + i < p.width) sum += pass == 0 ? y.v[i] : (y.v[i] - mean) * (y.v[i] - mean);
        }
        (pass == 0 ? mean : square) = warp_sum(sum) / p.width;
    }
    const float factor = 1.f / sqrtf(square + p.eps);
    for (int at = first; at < p.width; at += 256) {
        const int count = p.width - at;
        Eight y = load8(x + at, count), weight = load8(p.weight + at, p.weight ? count : 0), bias = load8(p.bias + at, p.bias ? count : 0);
        Eight scale = load8(p.scale + run / p.scale_run * p.width + at, p.scale ? count : 0);
        Eight shift = load8(p.shift + run / p.shift_run * p.width + at, p.shift ? count : 0);
        UNROLL for (int i = 0; i < 8; i++) {
            y.v[i] = ((y.v[i] - mean) * factor * (p.weight ? weight.v[i] : 1.f) + bias.v[i]) * (1.f + scale.v[i]) + shift.v[i];
        }
        store8(p.out + run * p.width + at, count, y);
    }
}

KERNELS(group_moments, 256, GroupNorm, group_moments)
KERNELS(group_affine, 256, GroupNorm, group_affine)
KERNELS(group_apply, 256, GroupNorm, group_apply)
KERNELS(norm, 256, Norm, normalise)
