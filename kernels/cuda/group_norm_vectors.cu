// GroupNorm in two launches, for aligned tensors in T. A block has a part of the pixels, with all
// their channels. The first launch leaves each part's moments for each group, and in the second
// every block merges those for itself (Chan et al. 1979).
#include "group_norm_problem.cuh"

constexpr int PART_THREADS = 512;
// The threads that merge one group's moments.
constexpr int GROUP_LANES = 16;

// A thread's share of a part: one vector of every `stride`-th pixel.
template <class T> struct PartColumn {
    static constexpr int BATCH = 4;

    int channel, stride, pixels, first_row;

    DEVICE explicit PartColumn(const GroupNormArguments<T>& a) {
        const u32 vectors = a.p.channels / 8;
        const int first = threadIdx.x / vectors;
        channel = threadIdx.x % vectors * 8;
        stride = PART_THREADS / vectors;
        pixels = first < stride ? pixels_from(a, first) : 0;
        first_row = blockIdx.y * a.p.pixels + blockIdx.x * a.p.pixels_per_part + first;
    }

    DEVICE int pixels_from(const GroupNormArguments<T>& a, int first) const {
        return (u32)(a.pixels_in(blockIdx.x) - first + stride - 1) / stride;
    }

    // Several pixels, whose loads are in flight together.
    DEVICE void fetch(Bytes16 (&to)[BATCH], const Tensor<T>& x, int first) const {
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i < pixels) {
                to[i] = *(const Bytes16*)x.at(first_row + (first + i) * stride, channel);
            }
        }
    }
};

// The mean of some values, and the sum of their squared deviations from it.
struct Moments {
    float count = 0.f;
    float mean = 0.f;
    float squares = 0.f;

    DEVICE void merge(const Moments& other) {
        const float total = count + other.count;
        const float share = __fdividef(other.count, fmaxf(total, 1.f));
        const float difference = other.mean - mean;
        mean += difference * share;
        squares += other.squares + difference * difference * count * share;
        count = total;
    }

    // The first of the group's lanes gets the whole.
    DEVICE void merge_lanes() {
        UNROLL for (int mask = 1; mask < GROUP_LANES; mask *= 2) {
            merge({shuffle_xor(count, mask), shuffle_xor(mean, mask), shuffle_xor(squares, mask)});
        }
    }
};

// The workspace is [batch][groups][parts] of a mean and a sum of squares.
template <class T> DEVICE Float2* part_moments(const GroupNormArguments<T>& a, int group) {
    return (Float2*)a.workspace + ((i64)blockIdx.y * a.p.groups + group) * a.p.parts;
}

// Sums are taken about a thread's first pixel, so that a mean far from zero costs no precision.
template <class T> DEVICE void group_norm_moments(const GroupNormArguments<T>& a, int) {
    using Column = PartColumn<T>;
    const Column own(a);
    Float8 pivot = {}, sum = {}, squares = {};
    NO_UNROLL for (int first = 0; first < own.pixels; first += Column::BATCH) {
        Bytes16 packed[Column::BATCH] = {};
        own.fetch(packed, a.x, first);
        if (first == 0) pivot = unpack8<T>(packed[0]);
        UNROLL for (int i = 0; i < Column::BATCH; i++) {
            if (first + i >= own.pixels) break;
            const Float8 x = unpack8<T>(packed[i]);
            UNROLL for (int j = 0; j < 8; j++) {
                const float deviation = x.v[j] - pivot.v[j];
                sum.v[j] += deviation;
                squares.v[j] += deviation * deviation;
            }
        }
    }
    // Shared memory has each thread's eight means, then its squares, and then its count.
    constexpr u32 SQUARES = 32 * PART_THREADS;
    constexpr u32 COUNTS = 2 * SQUARES;
    const float inverse_pixels = __fdividef(1.f, max(own.pixels, 1));
    UNROLL for (int j = 0; j < 8; j++) {
        pivot.v[j] += sum.v[j] * inverse_pixels;
        squares.v[j] -= sum.v[j] * sum.v[j] * inverse_pixels;
    }
    store_shared(32 * threadIdx.x, pivot);
    store_shared(SQUARES + 32 * threadIdx.x, squares);
    store_shared(COUNTS + 4 * threadIdx.x, (float)own.pixels);
    __syncthreads();

    const u32 size = a.p.channels / a.p.groups;
    const int group = threadIdx.x / GROUP_LANES;
    const u32 entries = group < a.p.groups ? own.stride * size : 0;
    Moments moments;
    NO_UNROLL for (u32 i = threadIdx.x % GROUP_LANES; i < entries; i += GROUP_LANES) {
        const u32 index = i / size * a.p.channels + group * size + i % size;
        moments.merge({load_shared<float>(COUNTS + index / 8 * 4), load_shared<float>(4 * index),
                       load_shared<float>(SQUARES + 4 * index)});
    }
    moments.merge_lanes();
    if (entries > 0 && threadIdx.x % GROUP_LANES == 0) {
        part_moments(a, group)[blockIdx.x] = {moments.mean, moments.squares};
    }
}

// Leaves each group's mean and inverse deviation in shared memory.
template <class T> DEVICE void merge_parts(const GroupNormArguments<T>& a, int size) {
    constexpr int BATCH = 5;
    const int group = threadIdx.x / GROUP_LANES;
    const int parts = group < a.p.groups ? a.p.parts : 0;
    Moments moments;
    const int lane = threadIdx.x % GROUP_LANES;
    NO_UNROLL for (int first = lane; first < parts; first += BATCH * GROUP_LANES) {
        Float2 found[BATCH] = {};
        UNROLL for (int i = 0; i < BATCH; i++) {
            if (first + i * GROUP_LANES < parts) {
                found[i] = part_moments(a, group)[first + i * GROUP_LANES];
            }
        }
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int part = first + i * GROUP_LANES;
            if (part < parts) {
                moments.merge({(float)a.pixels_in(part) * size, found[i].x, found[i].y});
            }
        }
    }
    moments.merge_lanes();
    if (parts > 0 && lane == 0) {
        const float variance = __fdividef(moments.squares, moments.count);
        // Not fmaxf, which would hide a NaN.
        store_shared(8 * group,
                     Float2{moments.mean, rsqrtf((variance < 0.f ? 0.f : variance) + a.p.eps)});
    }
    __syncthreads();
}

template <class T> DEVICE void group_norm_vectors(const GroupNormArguments<T>& a, int) {
    using Column = PartColumn<T>;
    const Column own(a);
    const u32 size = a.p.channels / a.p.groups;
    Bytes16 packed[Column::BATCH] = {};
    own.fetch(packed, a.x, 0);
    merge_parts(a, size);
    Float8 scale = load_aligned(a.weight + own.channel);
    Float8 shift = load_aligned(a.bias + own.channel);
    UNROLL for (int j = 0; j < 8; j++) {
        const Float2 group = load_shared<Float2>((own.channel + j) / size * 8);
        scale.v[j] *= group.y;
        shift.v[j] -= group.x * scale.v[j];
    }
    NO_UNROLL for (int first = 0; first < own.pixels; first += Column::BATCH) {
        if (first > 0) own.fetch(packed, a.x, first);
        NO_UNROLL for (int i = first; i < min(first + Column::BATCH, own.pixels); i++) {
            Float8 y = unpack8<T>(packed[0]);
            // The pixels take turns in the first place, which keeps one copy of the activations.
            UNROLL for (int j = 1; j < Column::BATCH; j++) packed[j - 1] = packed[j];
            UNROLL for (int j = 0; j < 8; j++) y.v[j] = y.v[j] * scale.v[j] + shift.v[j];
            activate(y, a.p.activation);
            store_aligned(a.out.at(own.first_row + i * own.stride, own.channel), y);
        }
    }
}

#define PART_KERNELS(name)                                                      \
    TURING_KERNEL(name##_f16, PART_THREADS, 2, GroupNormArguments<f16>, name)   \
    AMPERE_KERNEL(name##_bf16, PART_THREADS, 2, GroupNormArguments<bf16>, name)
PART_KERNELS(group_norm_moments)
PART_KERNELS(group_norm_vectors)
