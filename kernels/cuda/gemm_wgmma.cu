// The GEMM on Hopper's wgmma, in steps of 64, for aligned tensors and a weight in T. Each of two
// warpgroups owns 64 rows of the tile. The operands come by cp.async and not by TMA, since a
// convolution's rows are gathered.
#include "gemm_epilogue.cuh"
#include "gemm_loaders.cuh"

// A matrix at `offset`, with rows of 128 swizzled bytes, and 1024 bytes from each eight rows to the
// next. Its tile must start at a multiple of 1024.
DEVICE u64 matrix_descriptor(u32 offset) {
    constexpr u64 LEADING_OFFSET = 1ull << 16;
    constexpr u64 STRIDE_OFFSET = (1024ull / 16) << 32;
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    return (shared_address(offset) & 0x3FFFF) / 16 | LEADING_OFFSET | STRIDE_OFFSET | SWIZZLE_128;
}

// While one step is multiplied, the one before it may still be, and `a.stages` - 2 are in flight.
template <int COLUMNS, class T> DEVICE void gemm_wgmma(const GemmArguments<T>& a, int first_block) {
    using Shape = TileShape<128, COLUMNS, 64, 256>;
    constexpr int PARTS = COLUMNS / 128;
    const TileOrigin origin(a.p, first_block + blockIdx.x, 128, COLUMNS);
    AsyncLoader<Shape, T> loader(a, origin);
    const int steps = loader.cursor.steps_left;
    const u32 last_stage = (a.stages - 1) * Shape::STAGE_BYTES;
    const auto next = [&](u32 stage) {
        return stage == last_stage ? 0 : stage + Shape::STAGE_BYTES;
    };

    u32 writing = 0;
    NO_UNROLL for (; next(writing) < last_stage; writing = next(writing)) {
        loader.fetch(writing);
        loader.advance();
    }
    float sums[1][16 * PARTS][4] = {};
    auto& parts = (float(&)[PARTS][16][4])sums;
    u32 reading = 0;
    NO_UNROLL for (int step = 0; step < steps; step++) {
        wait_for_copies(a.stages - 3);
        fence_async_proxy();
        __syncthreads();
        const u32 x = reading + warp_id() / 4 * 64 * Shape::ROW_BYTES;
        wgmma_fence();
        UNROLL for (int k = 0; k < Shape::ROW_BYTES; k += 32) {
            UNROLL for (int part = 0; part < PARTS; part++) {
                const u32 weight = reading + Shape::WEIGHT_OFFSET + part * 128 * Shape::ROW_BYTES;
                wgmma(T(), parts[part], matrix_descriptor(x + k), matrix_descriptor(weight + k));
            }
        }
        wgmma_commit();
        loader.fetch(writing);
        loader.advance();
        reading = next(reading);
        writing = next(writing);
        wgmma_wait<1>();
    }
    wgmma_wait<0>();
    UNROLL for (int part = 0; part < PARTS; part++) pin_registers(parts[part]);
    cp_async_wait<0>();
    __syncthreads();
    store_fragments<32, true>(a, sums, origin.row + 16 * warp_id(), origin.column);
}

#if FOR_SM(90)
#define WGMMA_KERNELS(T)                                                      \
    KERNEL(gemm_wgmma_128x256_##T, 256, 1, GemmArguments<T>, gemm_wgmma<256>) \
    KERNEL(gemm_wgmma_128x128_##T, 256, 1, GemmArguments<T>, gemm_wgmma<128>)
WGMMA_KERNELS(f16)
WGMMA_KERNELS(bf16)
#endif
