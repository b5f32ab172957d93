// GroupNorm for any sizes, in three launches: statistics, affine and apply. Small groups take one.
#include "group_norm_problem.cuh"

constexpr int ONE_PASS_THREADS = 512;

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

// The sum over a block, through the first 128 bytes of shared memory.
DEVICE float block_sum(float x) {
    x = warp_sum(x);
    __syncthreads();
    if (lane_id() == 0) store_shared(4 * warp_id(), x);
    __syncthreads();
    return warp_sum(32 * lane_id() < blockDim.x ? load_shared<float>(4 * lane_id()) : 0.f);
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

// One launch that reads x once: a block keeps its group in shared memory, after the warps' sums.
// A thread owns one pair of channels, in every so many pixels. x and out are in T, and a group
// has an even number of channels.
template <class T> DEVICE void group_norm_one_pass(const GroupNormArguments<T>& a, int) {
    const GroupNormParams& p = a.p;
    const int size = p.channels / p.groups;
    const int pairs = size / 2;
    const int pixels_per_round = ONE_PASS_THREADS / pairs;
    const bool is_idle = threadIdx.x >= pixels_per_round * pairs;
    const int first_pixel = is_idle ? p.pixels : threadIdx.x / pairs;
    const int channel = blockIdx.x * size + threadIdx.x % pairs * 2;
    const i64 first_row = (i64)blockIdx.y * p.pixels;
    const auto slot = [&](int pixel) { return 128 + 4 * (pixel * pairs + threadIdx.x % pairs); };
    const float count = (float)p.pixels * size;

    float sum = 0.f;
    // Eight loads at a time, so that they are in flight together.
    NO_UNROLL for (int first = first_pixel; first < p.pixels; first += 8 * pixels_per_round) {
        u32 packed[8];
        UNROLL for (int i = 0; i < 8; i++) {
            const int pixel = first + i * pixels_per_round;
            packed[i] = pixel < p.pixels ? *(const u32*)a.x.at(first_row + pixel, channel) : 0;
        }
        UNROLL for (int i = 0; i < 8; i++) {
            const int pixel = first + i * pixels_per_round;
            if (pixel < p.pixels) store_shared(slot(pixel), packed[i]);
            const Float2 x = unpack_pair<T>(packed[i]);
            sum += x.x + x.y;
        }
    }
    const float mean = block_sum(sum) / count;
    float squares = 0.f;
    NO_UNROLL for (int pixel = first_pixel; pixel < p.pixels; pixel += pixels_per_round) {
        const Float2 x = unpack_pair<T>(load_shared<u32>(slot(pixel)));
        squares += (x.x - mean) * (x.x - mean) + (x.y - mean) * (x.y - mean);
    }
    const float factor = 1.f / sqrtf(block_sum(squares) / count + p.eps);

    const Float2 scale = {a.weight[channel] * factor, a.weight[channel + 1] * factor};
    const Float2 shift = {a.bias[channel], a.bias[channel + 1]};
    NO_UNROLL for (int pixel = first_pixel; pixel < p.pixels; pixel += pixels_per_round) {
        const Float2 x = unpack_pair<T>(load_shared<u32>(slot(pixel)));
        float y[2] = {(x.x - mean) * scale.x + shift.x, (x.y - mean) * scale.y + shift.y};
        activate(y, p.activation);
        *(u32*)a.out.at(first_row + pixel, channel) = pack_pair(T(), y[0], y[1]);
    }
}

KERNELS(group_norm_statistics, 256, GroupNormArguments, group_norm_statistics)
KERNELS(group_norm_affine, 256, GroupNormArguments, group_norm_affine)
KERNELS(group_norm_apply, 256, GroupNormArguments, group_norm_apply)
TURING_KERNEL(group_norm_one_pass_f16, ONE_PASS_THREADS, 1, GroupNormArguments<f16>,
              group_norm_one_pass)
AMPERE_KERNEL(group_norm_one_pass_bf16, ONE_PASS_THREADS, 1, GroupNormArguments<bf16>,
              group_norm_one_pass)
