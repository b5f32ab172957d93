// LayerNorm and RMSNorm with adaLN modulation, and f32 statistics. Reference: `ops::reference`.
#include "common.cuh"

struct NormParams {
    int rows, heads, size, subtract_mean, has_weight, has_bias, scale_repeat, shift_repeat;
    int activation;
    float eps;
    int lanes;
};

template <class T> struct NormArguments {
    Tensor<T> out, x, scale, shift;
    const float *weight, *bias;
    NormParams p;
};

DEVICE void modulate(Float8& y, const Float8& scale, const Float8& shift) {
    UNROLL for (int i = 0; i < 8; i++) y.v[i] = y.v[i] * (1.f + scale.v[i]) + shift.v[i];
}

// out = activation((normalised x * weight + bias) * (1 + scale) + shift), with a warp for each head
// of a row. Any sizes.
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
        if (p.has_weight) multiply(y, load8(a.weight + at, count));
        if (p.has_bias) add(y, load8(a.bias + at, count));
        if (p.scale_repeat) {
            const Float8 scale = a.scale.load8(row / p.scale_repeat, at, count);
            modulate(y, scale, a.shift.load8(row / p.shift_repeat, at, count));
        }
        activate(y, p.activation);
        a.out.store8(row, start + at, count, y);
    }
}

// The sum over each `lanes` neighbouring threads, a power of two. Past a warp it goes through 32
// bytes of shared memory at `scratch`.
DEVICE float lanes_sum(float x, int lanes, u32 scratch) {
    UNROLL for (int mask = 1; mask < 32; mask *= 2) {
        if (mask < lanes) x += shuffle_xor(x, mask);
    }
    if (lanes <= 32) return x;
    if (lane_id() == 0) store_shared(scratch + 4 * warp_id(), x);
    __syncthreads();
    const int first_warp = (threadIdx.x & -lanes) / 32;
    float sum = 0.f;
    NO_UNROLL for (int i = 0; i < lanes / 32; i++) {
        sum += load_shared<float>(scratch + 4 * (first_warp + i));
    }
    return sum;
}

// The same in one pass over aligned tensors. `p.lanes` threads keep a head in their registers.
template <class T> DEVICE void layer_norm_one_pass(const NormArguments<T>& a, int) {
    constexpr int VECTORS = 3;
    const NormParams& p = a.p;
    const u32 heads = p.rows * p.heads;
    const u32 own_head = global_thread() >> (__ffs(p.lanes) - 1);
    // Threads past the end repeat the last head, since the sums need them all.
    const bool is_extra = own_head >= heads;
    const u32 head = min(own_head, heads - 1);
    const int row = head / p.heads;
    const int start = head % p.heads * p.size;

    int rows[VECTORS], features[VECTORS], columns[VECTORS];
    bool is_own[VECTORS];
    UNROLL for (int j = 0; j < VECTORS; j++) {
        const int feature = 8 * ((threadIdx.x & (p.lanes - 1)) + j * p.lanes);
        is_own[j] = feature < p.size;
        rows[j] = row;
        features[j] = min(feature, p.size - 8);
        columns[j] = start + features[j];
    }
    Float8 y[VECTORS];
    a.x.gather(y, rows, columns);

    float mean = 0.f;
    if (p.subtract_mean) {
        UNROLL for (int i = 0; i < 8 * VECTORS; i++) {
            mean += is_own[i / 8] ? y[i / 8].v[i % 8] : 0.f;
        }
        mean = lanes_sum(mean, p.lanes, 0) / p.size;
    }
    float squares = 0.f;
    UNROLL for (int i = 0; i < 8 * VECTORS; i++) {
        float& value = y[i / 8].v[i % 8];
        value -= mean;
        squares += is_own[i / 8] ? value * value : 0.f;
    }
    const float factor = rsqrtf(lanes_sum(squares, p.lanes, 32) / p.size + p.eps);

    const int scale_row = p.scale_repeat ? row / p.scale_repeat : 0;
    const int shift_row = p.scale_repeat ? row / p.shift_repeat : 0;
    UNROLL for (int j = 0; j < VECTORS; j++) {
        if (is_extra || !is_own[j]) continue;
        UNROLL for (int i = 0; i < 8; i++) y[j].v[i] *= factor;
        if (p.has_weight) multiply(y[j], load_aligned(a.weight + features[j]));
        if (p.has_bias) add(y[j], load_aligned(a.bias + features[j]));
        if (p.scale_repeat) {
            Float8 scale[1], shift[1];
            a.scale.gather(scale, {scale_row}, {features[j]});
            a.shift.gather(shift, {shift_row}, {features[j]});
            modulate(y[j], scale[0], shift[0]);
        }
        activate(y[j], p.activation);
        a.out.store_aligned(row, columns[j], y[j]);
    }
}

KERNELS(norm, 256, NormArguments, layer_norm)
KERNELS(norm_one_pass, 256, NormArguments, layer_norm_one_pass)
