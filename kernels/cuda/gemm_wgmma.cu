// The GEMM on Hopper, in steps of 64, for aligned tensors and a weight in T. A block stays on its
// multiprocessor and takes tile after tile, so the next tile's operands arrive during an epilogue.
// One warpgroup fetches. The other two share each tile, or in a ping-pong kernel take one each.
#include "gemm_epilogue.cuh"
#include "gemm_loaders.cuh"
#include "warpgroups.cuh"

// How x is fetched. TMA can neither upsample nor wrap around, so those windows come by cp.async.
enum Fetch { MATRIX, IM2COL, GATHER };

template <class T> struct WgmmaArguments {
    TensorMap x_map, weight_map;
    GemmArguments<T> gemm;
    int fetch;
};

template <int ROWS, int COLUMNS, int STAGES, bool IS_PING_PONG, class T> struct WgmmaGemm {
    static constexpr int DEPTH = ROW_BYTES / 2;
    static constexpr int GROUP_ROWS = IS_PING_PONG ? ROWS : ROWS / 2;
    static constexpr int M = GROUP_ROWS / 64;
    static constexpr int WIDTH = COLUMNS % 32 == 0 ? 32 : 16;
    // Shared memory has the stages, each with x and then the weight; the epilogue's; the barriers.
    static constexpr u32 WEIGHT_OFFSET = ROWS * ROW_BYTES;
    static constexpr u32 STAGE_BYTES = (ROWS + COLUMNS) * ROW_BYTES;
    static constexpr u32 STAGING = STAGES * STAGE_BYTES;
    using Stages = Ring<STAGES, STAGING + 8 * staging_bytes<32>>;
    using GroupTurns = Turns<2, Stages::END>;

    const WgmmaArguments<T>& arguments;
    const GemmArguments<T>& a;
    int first_tile, end_tile;

    DEVICE void fetch_weight(const Stages& ring, const Cursor<DEPTH>& cursor, int column) const {
        const u32 to = ring.stage * STAGE_BYTES + WEIGHT_OFFSET;
        // Past a tap's last channel this is the next tap, but x is zeros there.
        tma_load(to, arguments.weight_map, ring.full(),
                 {cursor.tap_start + cursor.channel, column});
    }

    // One thread does it all.
    DEVICE void fetch_by_tma(const Cursor<DEPTH>& start) const {
        Stages ring;
        NO_UNROLL for (int tile = first_tile; tile < end_tile; tile += gridDim.x) {
            const TileOrigin origin(a.p, tile, ROWS, COLUMNS);
            const Window window = Window::of(a.p, origin.row);
            const int item = window.first_frame / a.p.time.input;
            Cursor<DEPTH> cursor = start;
            NO_UNROLL for (; cursor.steps_left > 0; cursor.advance(a.p)) {
                ring.wait_until_empty();
                mbarrier_arrive_expecting(ring.full(), STAGE_BYTES);
                const u32 to = ring.stage * STAGE_BYTES;
                if (arguments.fetch == MATRIX) {
                    tma_load(to, arguments.x_map, ring.full(), {cursor.channel, origin.row});
                } else {
                    tma_load_im2col(to, arguments.x_map, ring.full(),
                                    {cursor.channel, window.x, window.y, window.t, item},
                                    {cursor.x, cursor.y, cursor.t});
                }
                fetch_weight(ring, cursor, origin.column);
                ring.advance();
            }
        }
    }

    // Each warp has a quarter of the rows. A lane keeps one window in each 32 of those, and eight
    // lanes copy a row.
    DEVICE void gather(const Cursor<DEPTH>& start) const {
        constexpr int WARP_ROWS = ROWS / 4;
        constexpr int WINDOWS = (WARP_ROWS + 31) / 32;
        const int warp_row = warp_id() * WARP_ROWS;
        const int vector = lane_id() % 8;
        Stages ring;
        NO_UNROLL for (int tile = first_tile; tile < end_tile; tile += gridDim.x) {
            const TileOrigin origin(a.p, tile, ROWS, COLUMNS);
            Cursor<DEPTH> cursor = start;
            Window windows[WINDOWS];
            int pixels[WINDOWS];
            UNROLL for (int i = 0; i < WINDOWS; i++) {
                windows[i] = Window::of(a.p, origin.row + warp_row + 32 * i + lane_id());
                pixels[i] = windows[i].pixel(a.p, cursor);
            }
            NO_UNROLL while (cursor.steps_left > 0) {
                ring.wait_until_empty();
                if (threadIdx.x == 0) {
                    mbarrier_arrive_expecting(ring.full(), STAGE_BYTES - WEIGHT_OFFSET);
                    fetch_weight(ring, cursor, origin.column);
                }
                const int channel = cursor.channel + 8 * vector;
                UNROLL for (int first = 0; first < WARP_ROWS; first += 4) {
                    const int row = first + lane_id() / 8;
                    const int pixel = shuffle(pixels[first / 32], row % 32);
                    const u32 to =
                        ring.stage * STAGE_BYTES + swizzled<ROW_BYTES>(warp_row + row, vector);
                    cp_async(to, a.x.at(max(pixel, 0), channel),
                             pixel >= 0 && channel < a.p.channels);
                }
                mbarrier_arrive_after_copies(ring.full());
                ring.advance();
                if (!cursor.advance(a.p)) continue;
                UNROLL for (int i = 0; i < WINDOWS; i++) pixels[i] = windows[i].pixel(a.p, cursor);
            }
        }
        cp_async_commit();
        cp_async_wait<0>();
    }

    // One step's MMAs are issued while those of the step before it finish.
    DEVICE void multiply(int group, int steps) const {
        const int group_row = IS_PING_PONG ? 0 : group * GROUP_ROWS;
        const int warp = warp_id() % 4;
        const u32 staging = STAGING + (4 * group + warp) * staging_bytes<32>;
        const int tile_stride = gridDim.x * (IS_PING_PONG ? 2 : 1);
        Stages ring;
        GroupTurns turns(group);
        int tile = first_tile;
        if (IS_PING_PONG && group == 1) {
            tile += gridDim.x;
            ring.skip(steps);
        }
        NO_UNROLL for (; tile < end_tile; tile += tile_stride) {
            const TileOrigin origin(a.p, tile, ROWS, COLUMNS);
            const int row = origin.row + group_row + 16 * warp;
            UNROLL for (int i = 0; i < M; i++) {
                prefetch_operands(a, row + 64 * i, origin.column, COLUMNS);
            }
            if (IS_PING_PONG) turns.take();
            float sums[M][COLUMNS / 8][4] = {};
            Stages previous;
            NO_UNROLL for (int step = 0; step < steps; step++) {
                ring.wait_until_full();
                if (arguments.fetch == GATHER) fence_async_proxy();
                const u64 x = matrix_descriptor(ring.stage * STAGE_BYTES + group_row * ROW_BYTES);
                const u64 weight = matrix_descriptor(ring.stage * STAGE_BYTES + WEIGHT_OFFSET);
                wgmma_fence();
                UNROLL for (int k = 0; k < ROW_BYTES; k += 32) {
                    UNROLL for (int i = 0; i < M; i++) {
                        wgmma(T(), sums[i], advanced(x, 64 * i * ROW_BYTES + k),
                              advanced(weight, k), true);
                    }
                }
                wgmma_commit();
                wgmma_wait<1>();
                if (step > 0) previous.release();
                previous = ring;
                ring.advance();
            }
            if (IS_PING_PONG) turns.pass();
            wgmma_wait<0>();
            UNROLL for (int i = 0; i < M; i++) pin_registers(sums[i]);
            if (steps > 0) previous.release();
            if (IS_PING_PONG) ring.skip(steps);
            store_fragments<WIDTH, true, 64>(a, sums, row, origin.column, staging);
        }
    }

    DEVICE void run() const {
        const bool gathers = arguments.fetch == GATHER;
        if (threadIdx.x == 0) {
            if (!gathers) prefetch_tensor_map(arguments.x_map);
            prefetch_tensor_map(arguments.weight_map);
            Stages::init(gathers ? WARPGROUP + 1 : 1, IS_PING_PONG ? 4 : 8);
            GroupTurns::init();
            fence_async_proxy();
        }
        const Cursor<DEPTH> start(a.p);
        __syncthreads();
        wait_for_earlier_kernels();
        const int group = warpgroup_id();
        if (group == 0) {
            lower_registers<56>();
            if (gathers) {
                gather(start);
            } else if (threadIdx.x == 0) {
                fetch_by_tma(start);
            }
        } else {
            raise_registers<224>();
            multiply(group - 1, start.steps_left);
        }
    }
};

template <int ROWS, int COLUMNS, int STAGES, bool IS_PING_PONG, class T>
DEVICE void gemm_wgmma(const WgmmaArguments<T>& arguments, int first_block, int end_block) {
    const int first_tile = first_block + blockIdx.x;
    using Gemm = WgmmaGemm<ROWS, COLUMNS, STAGES, IS_PING_PONG, T>;
    Gemm{arguments, arguments.gemm, first_tile, end_block}.run();
}

#if FOR_SM(90)
#define WGMMA_KERNEL(name, T, ...) \
    HOPPER_KERNEL(name##_##T, 3 * WARPGROUP, WgmmaArguments<T>, gemm_wgmma<__VA_ARGS__>)
#define WGMMA_KERNELS(T)                                          \
    WGMMA_KERNEL(gemm_wgmma_128x256, T, 128, 256, 4, false)       \
    WGMMA_KERNEL(gemm_wgmma_256x128, T, 256, 128, 4, false)       \
    WGMMA_KERNEL(gemm_wgmma_128x160, T, 128, 160, 5, false)       \
    WGMMA_KERNEL(gemm_wgmma_128x80, T, 128, 80, 7, false)         \
    WGMMA_KERNEL(gemm_ping_pong_128x128, T, 128, 128, 6, true)    \
    WGMMA_KERNEL(gemm_ping_pong_64x160, T, 64, 160, 7, true)      \
    WGMMA_KERNEL(gemm_ping_pong_64x80, T, 64, 80, 8, true)
WGMMA_KERNELS(f16)
WGMMA_KERNELS(bf16)
#endif
