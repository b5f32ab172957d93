// out = epilogue(x * w^T): a linear layer, or a 2-D or 3-D convolution as an implicit GEMM on
// channels-last data, with its padding, stride and upsampling folded into where x is read. w is as
// repack.cu leaves it or, for the `dequantize` kernels, as it is stored: fp8 or quantized blocks,
// which are dequantized on the way to shared memory.
//
// A block owns a square tile of `out` and walks k in steps of 32. While mma.sync consumes one
// stage, cp.async fetches the next ones. The 128 tile takes 48 KiB of shared memory. The 64 tile
// takes 32, which is under the limit of a context shared with a renderer. With split-K, blocks
// leave f32 partial sums for `split_k_reduce`, which adds them in a fixed order.
//
// Any sizes; rows of x that are not whole, aligned vectors take a slower path. Needs sm_80.
// Reference: `ops::reference`.
#include "encodings.cuh"

struct ConvAxis {
    int input, output, kernel, stride, padding, upsample, circular, is_unrolled;

    // Where the window of output `index` starts, after any upsampling.
    DEVICE int window(int index) const { return index * stride - padding; }

    // The input index under `position`. It is `input` or more in zero padding.
    DEVICE u32 source(int position) const {
        int index = position >> upsample;
        if (circular) {
            while (index < 0) index += input;
            while (index >= input) index -= input;
        }
        return index;
    }
};

struct GemmParams {
    EpilogueParams epilogue;
    int rows, channels, taps, split_k, first_column, columns, encoding, scale_count;
    ConvAxis time, y, x;
};

template <class T> struct GemmArguments {
    Epilogue<T> epilogue;
    Tensor<T> x;
    const void* weight;
    const float* scales;
    float* partial_sums;  // [split_k][rows][padded columns]
    GemmParams p;

    DEVICE int depth() const { return p.taps * padded8(p.channels); }

    // The steps of `step_size` along k that precede a split.
    DEVICE int steps_before(int split, int step_size) const {
        return (i64)div_ceil(depth(), step_size) * split / p.split_k;
    }

    DEVICE float* partial_sums_at(i64 split, int row, int column) const {
        return partial_sums + (split * p.rows + row) * padded8(p.columns) + column;
    }

    DEVICE void store_result(const Float8& sums, int row, int column) const {
        epilogue.store(p.epilogue, sums, row, p.first_column + column, p.columns - column);
    }

    DEVICE void store(const Float8& sums, int row, int column) const {
        if (row >= p.rows || column >= p.columns) return;
        if (p.split_k == 1) {
            store_result(sums, row, column);
        } else {
            store8(partial_sums_at(blockIdx.z, row, column), 8, sums);
        }
    }

    // Eight weights of an output, from `k` on.
    DEVICE Float8 dequantize(int column, int k) const {
        const i64 index = (i64)column * depth() + k;
        Float8 w = sizeof(T) == 4 && p.encoding == F32
                       ? load8((const float*)weight + index, 8)
                       : dequantize8(p.encoding, (const u8*)weight, index);
        const float scale = row_scale(scales, p.scale_count, column);
        UNROLL for (int i = 0; i < 8; i++) w.v[i] *= scale;
        return w;
    }
};

// A position along k, as a tap and a channel. It advances without a division.
struct TapCursor {
    int channel, t, y, x;

    DEVICE TapCursor(const GemmParams& p, int k) {
        const int tap = k / padded8(p.channels);
        channel = k % padded8(p.channels);
        x = tap % p.x.kernel;
        y = tap / p.x.kernel % p.y.kernel;
        t = tap / p.x.kernel / p.y.kernel;
    }

    DEVICE void advance(const GemmParams& p, int count) {
        channel += count;
        while (channel >= padded8(p.channels)) {
            channel -= padded8(p.channels);
            if (++x < p.x.kernel) continue;
            x = 0;
            if (++y < p.y.kernel) continue;
            y = 0;
            t++;
        }
    }
};

// One row of the implicit matrix: the window of x that an output position sees.
struct Window {
    int item;  // -1 past the last row
    int t, y, x;

    DEVICE void locate(const GemmParams& p, int row) {
        const int line = row / p.x.output;
        const int frame = line / p.y.output;
        item = row < p.rows ? frame / p.time.output : -1;
        t = p.time.window(frame % p.time.output);
        y = p.y.window(line % p.y.output);
        x = p.x.window(row % p.x.output);
    }

    // Points `from` at the cursor, and gives the number of values there before zeros begin.
    template <class T>
    DEVICE int read(const GemmArguments<T>& a, const TapCursor& tap, const T*& from) const {
        const GemmParams& p = a.p;
        const u32 source_t = p.time.source(t + tap.t);
        const u32 source_y = p.y.source(y + tap.y);
        const u32 source_x = p.x.source(x + tap.x);
        const bool inside = source_t < (u32)p.time.input && source_y < (u32)p.y.input &&
                            source_x < (u32)p.x.input;
        if (item < 0 || tap.t >= p.time.kernel || !inside) return 0;
        const int frame = item * p.time.input + source_t;
        from = a.x.at((frame * p.y.input + source_y) * p.x.input + source_x, tap.channel);
        return p.channels - tap.channel;
    }
};

// Vector `index` of a tile's row of 32, swizzled so that ldmatrix's rows fall in different banks.
template <class T> DEVICE T* swizzled(T* tile, int row, int index) {
    return tile + row * 32 + (index ^ (row / 2 % 4)) * 8;
}

// Multiplies one stage. A warp owns 32 columns of half the tile's rows.
template <int FRAGMENTS, class T>
DEVICE void mma_stage(float (&sums)[FRAGMENTS][4][4], T* a_tile, T* b_tile, int row, int column) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int half = 0; half < 2; half++) {
        u32 b[2][4];
        UNROLL for (int j = 0; j < 2; j++) {
            const int b_row = column + 16 * j + lane / 16 * 8 + lane % 8;
            ldmatrix(b[j], swizzled(b_tile, b_row, 2 * half + lane / 8 % 2));
        }
        UNROLL for (int i = 0; i < FRAGMENTS; i++) {
            u32 a[4];
            ldmatrix(a, swizzled(a_tile, row + 16 * i + lane % 16, 2 * half + lane / 16));
            UNROLL for (int j = 0; j < 4; j++) {
                mma(T(), sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
            }
        }
    }
}

// A lane holds pairs from all over a fragment. They go through shared memory, so that the epilogue
// gets vectors.
template <int FRAGMENTS, class T>
DEVICE void store_warp_tile(const GemmArguments<T>& a, const float (&sums)[FRAGMENTS][4][4],
                            float* shared, int first_row, int first_column) {
    constexpr int STRIDE = 40;
    const int lane = threadIdx.x % 32;
    float* staging = shared + threadIdx.x / 32 * 16 * STRIDE;
    UNROLL for (int i = 0; i < FRAGMENTS; i++) {
        UNROLL for (int j = 0; j < 16; j++) {
            const int row = lane / 4 + j % 4 / 2 * 8;
            const int column = j / 4 * 8 + lane % 4 * 2 + j % 2;
            staging[row * STRIDE + column] = sums[i][j / 4][j % 4];
        }
        __syncwarp();
        NO_UNROLL for (int row = lane / 4; row < 16; row += 8) {
            const int column = lane % 4 * 8;
            const Float8 vector = load8(staging + row * STRIDE + column, 8);
            a.store(vector, first_row + 16 * i + row, first_column + column);
        }
        __syncwarp();
    }
}

template <int TILE, int STAGES, bool DEQUANTIZE, class T>
DEVICE void gemm(const GemmArguments<T>& a, int first_block) {
    SHARED T tiles[STAGES][2][TILE * 32];
    const GemmParams& p = a.p;
    const int warp_row = threadIdx.x / 32 % 2 * TILE / 2;
    const int warp_column = threadIdx.x / 64 * 32;
    const int first_row = (first_block + blockIdx.x) * TILE;
    const int first_column = blockIdx.y * TILE;
    const int depth = a.depth();
    const int first_step = a.steps_before(blockIdx.z, 32);
    const int steps = a.steps_before(blockIdx.z + 1, 32) - first_step;

    // Each thread fetches one vector from two rows of each operand.
    const int vector = threadIdx.x % 4;
    Window windows[2];
    UNROLL for (int i = 0; i < 2; i++) {
        windows[i].locate(p, first_row + threadIdx.x / 4 + i * TILE / 2);
    }
    TapCursor tap(p, first_step * 32 + vector * 8);
    auto fetch = [&](int step) {
        const int k = (first_step + step) * 32 + vector * 8;
        UNROLL for (int i = 0; i < 2; i++) {
            const int row = threadIdx.x / 4 + i * TILE / 2;
            const T* from = nullptr;
            const int count = windows[i].read(a, tap, from);
            fetch8(swizzled(tiles[step % STAGES][0], row, vector), from, count, a.x.at(0, 0));

            T* to = swizzled(tiles[step % STAGES][1], row, vector);
            const int column = first_column + row;
            const bool valid = column < p.columns && k < depth;
            if (DEQUANTIZE && valid) {
                store8(to, 8, a.dequantize(column, k));
            } else {
                cp_async(to, (const T*)a.weight + (valid ? (i64)column * depth + k : 0), valid);
            }
        }
        tap.advance(p, 32);
    };

    float sums[TILE / 32][4][4] = {};
    // The first rounds only fill the pipeline, which keeps one copy of `fetch` in the kernel.
    for (int step = 1 - STAGES; step < steps; step++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        if (step + STAGES - 1 < steps) fetch(step + STAGES - 1);
        cp_async_commit();
        if (step < 0) continue;
        mma_stage(sums, tiles[step % STAGES][0], tiles[step % STAGES][1], warp_row, warp_column);
    }
    __syncthreads();
    store_warp_tile(a, sums, (float*)tiles, first_row + warp_row, first_column + warp_column);
}

// The same in plain f32, on a 64 tile in steps of 16. Each of 128 threads owns 4x8 results.
DEVICE void gemm_f32(const GemmArguments<float>& a, int first_block) {
    SHARED float a_tile[16][64 + 4];
    SHARED float b_tile[16][64 + 4];
    const int first_row = (first_block + blockIdx.x) * 64;
    const int first_column = blockIdx.y * 64;
    const int own_row = threadIdx.x / 8 * 4;
    const int own_column = threadIdx.x % 8 * 8;
    const int fetched_row = threadIdx.x / 2;
    const int fetched_k = threadIdx.x % 2 * 8;
    const int first_step = a.steps_before(blockIdx.z, 16);
    const int end_step = a.steps_before(blockIdx.z + 1, 16);

    Window window;
    window.locate(a.p, first_row + fetched_row);
    TapCursor tap(a.p, first_step * 16 + fetched_k);
    Float8 sums[4] = {};
    for (int step = first_step; step < end_step; step++) {
        const float* from = nullptr;
        const int count = window.read(a, tap, from);
        const Float8 x = load8(from, count);
        tap.advance(a.p, 16);
        const int column = first_column + fetched_row;
        const int k = step * 16 + fetched_k;
        Float8 w = {};
        if (column < a.p.columns && k < a.depth()) w = a.dequantize(column, k);

        __syncthreads();
        UNROLL for (int j = 0; j < 8; j++) {
            a_tile[fetched_k + j][fetched_row] = x.v[j];
            b_tile[fetched_k + j][fetched_row] = w.v[j];
        }
        __syncthreads();
        UNROLL for (int d = 0; d < 16; d++) {
            UNROLL for (int j = 0; j < 32; j++) {
                sums[j / 8].v[j % 8] += a_tile[d][own_row + j / 8] * b_tile[d][own_column + j % 8];
            }
        }
    }
    UNROLL for (int i = 0; i < 4; i++) {
        a.store(sums[i], first_row + own_row + i, first_column + own_column);
    }
}

template <class T> DEVICE void split_k_reduce(const GemmArguments<T>& a, int) {
    const int vectors = div_ceil(a.p.columns, 8);
    const i64 row = global_thread() / vectors;
    if (row >= a.p.rows) return;
    const int column = global_thread() % vectors * 8;
    Float8 sums = {};
    for (int split = 0; split < a.p.split_k; split++) {
        const Float8 part = load8(a.partial_sums_at(split, row, column), 8);
        UNROLL for (int i = 0; i < 8; i++) sums.v[i] += part.v[i];
    }
    a.store_result(sums, row, column);
}

#define GEMM_KERNELS(T)                                                        \
    KERNEL(gemm_128_##T, 256, GemmArguments<T>, gemm<128, 3, false>)           \
    KERNEL(gemm_64_##T, 128, GemmArguments<T>, gemm<64, 4, false>)             \
    KERNEL(gemm_dequantize_128_##T, 256, GemmArguments<T>, gemm<128, 3, true>) \
    KERNEL(gemm_dequantize_64_##T, 128, GemmArguments<T>, gemm<64, 4, true>)
GEMM_KERNELS(f16)
GEMM_KERNELS(bf16)
KERNEL(gemm_64_f32, 128, GemmArguments<float>, gemm_f32)
KERNELS(split_k_reduce, 256, GemmArguments, split_k_reduce)
