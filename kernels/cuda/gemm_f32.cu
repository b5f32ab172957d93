// The GEMM in plain f32, for any sizes and any weight, and split-K's reduction.
#include "gemm_problem.cuh"

DEVICE Float8 load_weights(const GemmArguments<float>& a, int column, int k) {
    const i64 index = (i64)column * a.depth() + k;
    Float8 w = a.p.encoding == F32 ? load_aligned((const float*)a.weight + index)
                                   : dequantize8(a.p.encoding, (const u8*)a.weight, index);
    const float scale = row_scale(a.scales, a.p.scale_count, column);
    UNROLL for (int i = 0; i < 8; i++) w.v[i] *= scale;
    return w;
}

// A 64x64 tile in steps of 16. Each of 128 threads owns 4x8 results. Both operands are [k][row] in
// shared memory.
DEVICE void gemm_f32(const GemmArguments<float>& a, int first_block) {
    constexpr int STRIDE = 4 * (64 + 4);
    constexpr int WEIGHTS = 16 * STRIDE;
    const TileOrigin origin(a.p, first_block + blockIdx.x, 64, 64);
    const int own_row = threadIdx.x / 8 * 4;
    const int own_column = threadIdx.x % 8 * 8;
    const int fetched_row = threadIdx.x % 64;
    const int fetched_k = threadIdx.x / 64 * 8;
    const Window window = Window::of(a.p, origin.row + fetched_row);

    Float8 sums[4] = {};
    for (Cursor<16> cursor(a.p); cursor.steps_left > 0; cursor.advance(a.p)) {
        const int channel = cursor.channel + fetched_k;
        const int count = cursor.channels_left(a.p, fetched_k);
        const int pixel = window.pixel(a.p, cursor);
        const int column = origin.column + fetched_row;
        const Float8 x = load8(a.x.at(pixel, channel), pixel < 0 ? 0 : count);
        Float8 w = {};
        if (column < a.p.columns && count > 0) {
            w = load_weights(a, column, cursor.tap_start + channel);
        }

        __syncthreads();
        UNROLL for (int j = 0; j < 8; j++) {
            const u32 offset = (fetched_k + j) * STRIDE + 4 * fetched_row;
            store_shared(offset, x.v[j]);
            store_shared(WEIGHTS + offset, w.v[j]);
        }
        __syncthreads();
        UNROLL for (int k = 0; k < 16; k++) {
            const Float4 left = load_shared<Float4>(k * STRIDE + 4 * own_row);
            const Float8 right = load_shared<Float8>(WEIGHTS + k * STRIDE + 4 * own_column);
            UNROLL for (int j = 0; j < 32; j++) {
                sums[j / 8].v[j % 8] += left.v[j / 8] * right.v[j % 8];
            }
        }
    }
    // The rows take turns in the first place, which keeps one copy of the epilogue.
    NO_UNROLL for (int i = 0; i < 4; i++) {
        a.store(sums[0], origin.row + own_row + i, origin.column + own_column);
        UNROLL for (int j = 1; j < 4; j++) sums[j - 1] = sums[j];
    }
}

template <class T> DEVICE void split_k_reduce(const GemmArguments<T>& a, int) {
    const int vectors = div_ceil(a.p.columns, 8);
    const i64 row = global_thread() / vectors;
    if (row >= a.p.rows) return;
    const int column = global_thread() % vectors * 8;
    Float8 sums = {};
    // Four loads at a time, so that they are in flight together.
    NO_UNROLL for (int first = 0; first < a.p.split_k; first += 4) {
        Float8 parts[4] = {};
        UNROLL for (int i = 0; i < 4; i++) {
            if (first + i < a.p.split_k) {
                parts[i] = load_aligned(a.partial_sums_at(first + i, row, column));
            }
        }
        UNROLL for (int i = 0; i < 4; i++) add(sums, parts[i]);
    }
    a.store_result(sums, row, column);
}

TURING_KERNEL(gemm_64x64_f32, 128, 3, GemmArguments<float>, gemm_f32)
KERNELS(split_k_reduce, 256, GemmArguments, split_k_reduce)
