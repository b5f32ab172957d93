// What Hopper's warp-specialized kernels share. The first warpgroup fetches tiles into a ring of
// stages, and the others multiply them. A tile has rows of 128 swizzled bytes, and starts at a
// multiple of 1024.
#pragma once
#include "hopper.cuh"

constexpr int WARPGROUP = 128;
constexpr int ROW_BYTES = 128;

// The shuffle tells the compiler that it is the same in every lane.
DEVICE int warpgroup_id() { return shuffle(threadIdx.x / WARPGROUP, 0); }

// A wgmma operand at `offset`. In an N-major one, each 64 columns are `next_tile` bytes apart.
DEVICE u64 matrix_descriptor(u32 offset, u32 next_tile = 16) {
    constexpr u64 EIGHT_ROWS = (8ull * ROW_BYTES / 16) << 32;
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    return (shared_address(offset) & 0x3FFFF) / 16 | next_tile / 16 << 16 | EIGHT_ROWS |
           SWIZZLE_128;
}

DEVICE u64 advanced(u64 descriptor, u32 bytes) { return descriptor + bytes / 16; }

// A thread's place in a ring. Each stage has an mbarrier for when it is full, and one for when it
// is empty again, from offset BARRIERS on.
template <int STAGES, u32 BARRIERS> struct Ring {
    static constexpr u32 END = BARRIERS + 16 * STAGES;

    u32 stage = 0;
    u32 parity = 0;

    DEVICE static void init(u32 filling_threads, u32 reading_warps) {
        UNROLL for (int i = 0; i < STAGES; i++) {
            mbarrier_init(BARRIERS + 16 * i, filling_threads);
            mbarrier_init(BARRIERS + 16 * i + 8, reading_warps);
        }
    }

    DEVICE u32 full() const { return BARRIERS + 16 * stage; }
    DEVICE void wait_until_full() const { mbarrier_wait(full(), parity); }
    DEVICE void wait_until_empty() const { mbarrier_wait(full() + 8, parity ^ 1); }

    // This warp has read the stage.
    DEVICE void release() const {
        if (lane_id() == 0) mbarrier_arrive(full() + 8);
    }

    DEVICE void advance() {
        if (++stage < STAGES) return;
        stage = 0;
        parity ^= 1;
    }

    DEVICE void skip(u32 stages) {
        parity ^= (stage + stages) / STAGES & 1;
        stage = (stage + stages) % STAGES;
    }
};

// GROUPS warpgroups take turns at the tensor cores, so that the rest of their work overlaps.
template <int GROUPS, u32 BARRIERS> struct Turns {
    int group;
    u32 parity;

    DEVICE explicit Turns(int group) : group(group), parity(group == 0) {}

    DEVICE static void init() {
        UNROLL for (int i = 0; i < GROUPS; i++) mbarrier_init(BARRIERS + 8 * i, WARPGROUP / 32);
    }

    DEVICE void take() {
        mbarrier_wait(BARRIERS + 8 * group, parity);
        parity ^= 1;
    }

    DEVICE void pass() const {
        if (lane_id() == 0) mbarrier_arrive(BARRIERS + 8 * (group + 1 < GROUPS ? group + 1 : 0));
    }
};
