// The GEMM on mma.sync, in steps of 32. A result's sum has the same order in every tile shape and
// with any number of stages, so the autotuner may choose among them.
#include "gemm_epilogue.cuh"
#include "gemm_loaders.cuh"

// A warp's WARP_ROWS x WARP_COLUMNS of a block's tile.
template <class Shape, int WARP_ROWS, int WARP_COLUMNS, class T> struct WarpTile {
    static constexpr int M = WARP_ROWS / 16;
    static constexpr int N = WARP_COLUMNS / 8;

    // Its operands for 16 of k.
    struct Fragments {
        u32 x[M][4];
        u32 weight[N / 2][4];
    };

    float sums[M][N][4] = {};

    DEVICE static int row() { return warp_id() % (Shape::ROWS / WARP_ROWS) * WARP_ROWS; }
    DEVICE static int column() { return warp_id() / (Shape::ROWS / WARP_ROWS) * WARP_COLUMNS; }

    DEVICE static void load(Fragments& to, u32 stage, int half) {
        const int lane = lane_id();
        const u32 x = stage + swizzled<64>(row() + lane % 16, 2 * half + lane / 16);
        UNROLL for (int i = 0; i < M; i++) ldmatrix(to.x[i], x + i * 16 * 64);
        const int weight_row = Shape::ROWS + column() + lane / 16 * 8 + lane % 8;
        const u32 weight = stage + swizzled<64>(weight_row, 2 * half + lane / 8 % 2);
        UNROLL for (int j = 0; j < N / 2; j++) ldmatrix(to.weight[j], weight + j * 16 * 64);
    }

    DEVICE void multiply(const Fragments& from) {
        UNROLL for (int i = 0; i < M; i++) {
            UNROLL for (int j = 0; j < N; j++) {
                const u32* weight = &from.weight[j / 2][j % 2 * 2];
                mma(T(), sums[i][j], from.x[i], weight[0], weight[1]);
            }
        }
    }

    template <bool ALIGNED> DEVICE void store(const GemmArguments<T>& a, const TileOrigin& origin) {
        constexpr int WIDTH = WARP_COLUMNS % 32 == 0 ? 32 : 16;
        store_fragments<WIDTH, ALIGNED>(a, sums, origin.row + row(), origin.column + column());
    }
};

// Aligned tensors and a weight in T. `a.stages` - 1 steps are in flight by cp.async, and each half
// step's fragments are loaded while the half before it is multiplied. Needs sm_80.
template <int ROWS, int COLUMNS, int WARP_ROWS, int WARP_COLUMNS, class T>
DEVICE void gemm_async(const GemmArguments<T>& a, int first_block) {
    using Shape = TileShape<ROWS, COLUMNS, 32, 32 * ROWS / WARP_ROWS * COLUMNS / WARP_COLUMNS>;
    using Warp = WarpTile<Shape, WARP_ROWS, WARP_COLUMNS, T>;
    const TileOrigin origin(a.p, first_block + blockIdx.x, ROWS, COLUMNS);
    AsyncLoader<Shape, T> loader(a, origin);
    const int steps = loader.cursor.steps_left;
    const u32 last_stage = (a.stages - 1) * Shape::STAGE_BYTES;

    u32 writing = 0;
    NO_UNROLL for (; writing < last_stage; writing += Shape::STAGE_BYTES) {
        loader.fetch(writing);
        loader.advance();
    }
    wait_for_copies(a.stages - 2);
    __syncthreads();

    Warp warp;
    typename Warp::Fragments first, second;
    u32 reading = 0;
    Warp::load(first, reading, 0);
    NO_UNROLL for (int step = 0; step < steps; step++) {
        Warp::load(second, reading, 1);
        loader.fetch(writing);
        warp.multiply(first);
        wait_for_copies(a.stages - 2);
        __syncthreads();
        writing = reading;
        reading = reading == last_stage ? 0 : reading + Shape::STAGE_BYTES;
        Warp::load(first, reading, 0);
        warp.multiply(second);
        loader.advance();
    }
    cp_async_wait<0>();
    __syncthreads();
    warp.template store<true>(a, origin);
}

// Any weight, through registers and two stages.
template <int TILE, int WARP_ROWS, bool ALIGNED, class T>
DEVICE void gemm_staged(const GemmArguments<T>& a, int first_block) {
    using Shape = TileShape<TILE, TILE, 32, 2 * TILE>;
    using Warp = WarpTile<Shape, WARP_ROWS, 32, T>;
    const TileOrigin origin(a.p, first_block + blockIdx.x, TILE, TILE);
    StagedLoader<Shape, T, ALIGNED> loader(a, origin);
    const int steps = loader.cursor.steps_left;

    Warp warp;
    u32 stage = 0;
    // The first round only loads, which keeps one copy of the dequantization in the kernel.
    NO_UNROLL for (int step = -1; step < steps; step++) {
        loader.load();
        if (step >= 0) {
            UNROLL for (int half = 0; half < 2; half++) {
                typename Warp::Fragments fragments;
                Warp::load(fragments, stage, half);
                warp.multiply(fragments);
            }
        }
        stage = Shape::STAGE_BYTES - stage;
        loader.store(stage);
        loader.advance();
        __syncthreads();
    }
    apply_scales(a, warp.sums, origin.column + Warp::column());
    warp.template store<ALIGNED>(a, origin);
}

#define ASYNC_KERNELS(T)                                                                    \
    KERNEL(gemm_128x256_##T, 256, 1, GemmArguments<T>, gemm_async<128, 256, 64, 64>)        \
    KERNEL(gemm_128x160_##T, 256, 1, GemmArguments<T>, gemm_async<128, 160, 32, 80>)        \
    KERNEL(gemm_128x128_##T, 128, 2, GemmArguments<T>, gemm_async<128, 128, 64, 64>)        \
    KERNEL(gemm_128x64_##T, 128, 2, GemmArguments<T>, gemm_async<128, 64, 64, 32>)          \
    KERNEL(gemm_64x64_##T, 128, 3, GemmArguments<T>, gemm_async<64, 64, 32, 32>)
#define STAGED_KERNELS(T)                                                                   \
    KERNEL(gemm_staged_128x128_##T, 256, 1, GemmArguments<T>, gemm_staged<128, 64, true>)   \
    KERNEL(gemm_staged_64x64_##T, 128, 3, GemmArguments<T>, gemm_staged<64, 32, true>)      \
    KERNEL(gemm_unaligned_64x64_##T, 128, 3, GemmArguments<T>, gemm_staged<64, 32, false>)
#if FOR_SM(75) || FOR_SM(80)
STAGED_KERNELS(f16)
#endif
#if FOR_SM(80)
STAGED_KERNELS(bf16)
ASYNC_KERNELS(f16)
ASYNC_KERNELS(bf16)
#endif
