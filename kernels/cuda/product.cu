// out = finish(x * w^T): a linear layer, or a 3x3 convolution as an implicit product on channels-last data, with its
// padding, stride and upsampling folded into where x is read. w is as prepare.cu leaves it or, for the `packed`
// kernels, as it is stored: fp8 or quantized blocks, expanded on the way to shared memory.
//
// A block owns a square tile of `out` and walks the depth in steps of 32. While mma.sync consumes one step, cp.async
// fetches the next ones. The 128 tile takes 48 KiB of shared memory. The 64 tile takes 32, which is under the limit
// of a context shared with a renderer. Where tiles are too few to fill the card, blocks split the depth and leave f32
// sums for `reduce`, which adds them in a fixed order.
//
// Any sizes; rows of x that are not whole, aligned eights take a slower path. Needs sm_80. Reference: `ops::reference`.
#include "encodings.cuh"

template <class T> struct Product {
    Finish<T> finish;
    const T* x;
    const void* w;
    const float* scales;
    float* partial;  // [splits][rows][width], if there are several splits
    int rows, channels, taps, splits, encoding, scale_step;
    int height, width, out_height, out_width, stride, lead, upsample, wraps_down, wraps_across;
    i64 first_block;  // along x, where a launch is cut into slices

    DEVICE int padded() const { return 8 * groups_of_eight(channels); }
    DEVICE int depth() const { return taps * padded(); }

    DEVICE void store(const Eight& sums, int row, int column) const {
        if (row >= rows || column >= finish.width) return;
        if (splits == 1) return finish.store(sums, row, column);
        store8(partial + ((i64)blockIdx.z * rows + row) * finish.width + column, finish.width - column, sums);
    }
};

// One row of the implicit matrix: the patch of x that an output pixel sees.
template <class T> struct Patch {
    const T* picture;  // null past the last row
    int y, x;

    DEVICE void locate(const Product<T>& p, int row) {
        int pixels = p.out_height * p.out_width;
        picture = row < p.rows ? p.x + (i64)(row / pixels) * p.height * p.width * p.channels : nullptr;
        y = row % pixels / p.out_width * p.stride - p.lead, x = row % p.out_width * p.stride - p.lead;
    }

    // Points `from` at depth k, and gives the number of values there before zeros begin.
    DEVICE int at(const Product<T>& p, int k, const T*& from) const {
        int tap = p.taps == 1 ? 0 : k / p.padded(), channel = k - tap * p.padded();
        u32 source_y = (y + tap / 3) >> p.upsample, source_x = (x + tap % 3) >> p.upsample;
        if (p.wraps_down && source_y >= (u32)p.height) source_y += (int)source_y < 0 ? p.height : -p.height;
        if (p.wraps_across && source_x >= (u32)p.width) source_x += (int)source_x < 0 ? p.width : -p.width;
        if (!picture || tap >= p.taps || source_y >= (u32)p.height || source_x >= (u32)p.width) return 0;
        from = picture + ((i64)source_y * p.width + source_x) * p.channels + channel;
        return p.channels - channel;
    }
};

// Eight of a tile's row of 32. The groups are permuted so that ldmatrix's eight rows fall in different banks.
template <class T> DEVICE T* group(T* tile, int row, int index) { return tile + row * 32 + (index ^ (row / 2 % 4)) * 8; }

template <int TILE, int STAGES, bool PACKED, class T> DEVICE void product(const Product<T>& p) {
    // TILE / 16 warps, in two rows. Each owns 32 columns of half the tile's rows.
    constexpr int STRIPS = TILE / 32;
    SHARED T tiles[STAGES][2][TILE * 32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, warp_row = warp % 2 * TILE / 2, warp_column = warp / 2 * 32;
    const int first_row = (p.first_block + blockIdx.x) * TILE, first_column = blockIdx.y * TILE, depth = p.depth();
    const int all_steps = (depth + 31) / 32;
    const int first_step = all_steps * blockIdx.z / p.splits, steps = all_steps * (blockIdx.z + 1) / p.splits - first_step;

    // Each thread fetches one group from two rows of each operand.
    Patch<T> patches[2];
    UNROLL for (int i = 0; i < 2; i++) patches[i].locate(p, first_row + threadIdx.x / 4 + i * TILE / 2);
    auto fetch = [&](int step) {
        const int index = threadIdx.x % 4, k = (first_step + step) * 32 + index * 8;
        UNROLL for (int i = 0; i < 2 && step < steps; i++) {
            const int row = threadIdx.x / 4 + i * TILE / 2, column = first_column + row;
            const T* from = p.x;
            const int count = patches[i].at(p, k, from);
            fetch8(group(tiles[step % STAGES][0], row, index), from, count, p.x);
            T* to = group(tiles[step % STAGES][1], row, index);
            const bool valid = column < p.finish.width && k < depth;
            if (PACKED && valid) {
                Eight w = expand8(p.encoding, (const u8*)p.w, (i64)column * depth + k);
                const float scale = p.scales ? p.scales[column * p.scale_step] : 1.f;
                UNROLL for (int j = 0; j < 8; j++) w.v[j] *= scale;
                store8(to, 8, w);
            } else {
                copy_async(to, (const T*)p.w + (valid ? (i64)column * depth + k : 0), valid);
            }
        }
        commit_copies();
    };

    float sums[STRIPS][4][4] = {};
    // The first rounds only fill the pipeline, which keeps one copy of `fetch` in the kernel.
    for (int step = 1 - STAGES; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(step + STAGES - 1);
        if (step < 0) continue;
        UNROLL for (int half = 0; half < 2; half++) {
            u32 a[4], b[2][4];
            UNROLL for (int j = 0; j < 2; j++) {
                load_matrices(b[j], group(tiles[step % STAGES][1], warp_column + 16 * j + lane / 16 * 8 + lane % 8, 2 * half + lane / 8 % 2));
            }
            UNROLL for (int i = 0; i < STRIPS; i++) {
                load_matrices(a, group(tiles[step % STAGES][0], warp_row + 16 * i + lane % 16, 2 * half + lane / 16));
                UNROLL for (int j = 0; j < 4; j++) mma(T(), sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
            }
        }
    }
    __syncthreads();

    // A lane holds pairs from all over a strip. They go through shared memory, to be finished and stored in eights.
    constexpr int STRIDE = 40;
    float* strip = (float*)tiles + warp * 16 * STRIDE;
    UNROLL for (int i = 0; i < STRIPS; i++) {
        UNROLL for (int j = 0; j < 16; j++) strip[(lane / 4 + j % 4 / 2 * 8) * STRIDE + j / 4 * 8 + lane % 4 * 2 + j % 2] = sums[i][j / 4][j % 4];
        __syncwarp();
        _Pragma("unroll 1") for (int row = lane / 4; row < 16; row += 8) {
            p.store(load8(strip + row * STRIDE + lane % 4 * 8, 8), first_row + warp_row + 16 * i + row, first_column + warp_column + lane % 4 * 8);
        }
        __syncwarp();
    }
}

// The same in plain f32, on a 64 tile. Each of 128 threads owns four rows of eight.
DEVICE void exact_product(const Product<float>& p) {
    SHARED float tiles[2][16][64 + 4];
    const int own_row = threadIdx.x / 8 * 4, own_column = threadIdx.x % 8 * 8, fetched = threadIdx.x / 2, depth = p.depth();
    const int all_steps = (depth + 15) / 16, column = blockIdx.y * 64 + fetched;
    Patch<float> patch;
    const int first_row = (p.first_block + blockIdx.x) * 64;
    patch.locate(p, first_row + fetched);
    Eight sums[4] = {};
    for (int step = all_steps * blockIdx.z / p.splits; step < all_steps * (int)(blockIdx.z + 1) / p.splits; step++) {
        const int within = threadIdx.x % 2 * 8, k = step * 16 + within;
        const float* from = p.x;
        const int count = patch.at(p, k, from);
        const bool valid = column < p.finish.width && k < depth;
        Eight a = load8(from, count), w = {};
        if (valid) w = p.encoding == F32 ? load8((const float*)p.w + (i64)column * depth + k, 8) : expand8(p.encoding, (const u8*)p.w, (i64)column * depth + k);
        const float scale = valid && p.scales ? p.scales[column * p.scale_step] : 1.f;
        __syncthreads();
        UNROLL for (int j = 0; j < 8; j++) tiles[0][within + j][fetched] = a.v[j], tiles[1][within + j][fetched] = w.v[j] * scale;
        __syncthreads();
        UNROLL for (int d = 0; d < 16; d++) {
            UNROLL for (int j = 0; j < 32; j++) sums[j / 8].v[j % 8] += tiles[0][d][own_row + j / 8] * tiles[1][d][own_column + j % 8];
        }
    }
    UNROLL for (int i = 0; i < 4; i++) p.store(sums[i], first_row + own_row + i, blockIdx.y * 64 + own_column);
}

template <class T> DEVICE void reduce(const Product<T>& p) {
    const int width = p.finish.width, groups = groups_of_eight(width), column = thread_number() % groups * 8;
    const i64 row = thread_number() / groups;
    if (row >= p.rows) return;
    Eight sums = {};
    for (i64 split = 0; split < p.splits; split++) {
        Eight part = load8(p.partial + (split * p.rows + row) * width + column, width - column);
        UNROLL for (int i = 0; i < 8; i++) sums.v[i] += part.v[i];
    }
    p.finish.store(sums, row, column);
}

#define PRODUCTS(T) \
    KERNEL(product_128_##T, 256, Product<T>, product<128, 3, false>) \
    KERNEL(product_64_##T, 128, Product<T>, product<64, 4, false>) \
    KERNEL(product_packed_128_##T, 256, Product<T>, product<128, 3, true>) \
    KERNEL(product_packed_64_##T, 128, Product<T>, product<64, 4, true>)
PRODUCTS(f16)
PRODUCTS(bf16)
KERNEL(product_64_f32, 128, Product<float>, exact_product)
KERNELS(reduce, 256, Product, reduce)
