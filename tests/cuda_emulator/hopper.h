// What kernels/cuda/hopper.cuh provides. TMA's copies poison their target, and land only when their
// mbarrier is awaited. wgmma likewise reads shared memory only when it is awaited.
#pragma once
#include "device.h"

// A tensor of 16-bit values, whose boxes have rows of 64. Only the size is the driver's.
struct TensorMap {
    const u16* data;
    u32 dims[5];
    // In values.
    u32 strides[5];
    // A box's rows follow `axis`. If that is 0 they are the windows of an im2col map.
    u32 rank, axis, rows;
    int lower_corner[3], upper_corner[3];
    u32 steps[3];
    u32 unused[8];
};
static_assert(sizeof(TensorMap) == 128);

namespace emulator {

struct Mbarrier {
    u32 count, missing_arrivals, parity;
    int missing_bytes;
    std::vector<AsyncCopy> copies;

    void end_phase_if_complete() {
        if (missing_arrivals > 0 || missing_bytes != 0) return;
        for (const AsyncCopy& copy : copies) copy.land();
        copies.clear();
        missing_arrivals = count;
        parity ^= 1;
        made_progress = true;
    }

    void arrive() {
        if (missing_arrivals-- == 0) fail("an mbarrier has too many arrivals");
        made_progress = true;
        if (copies.empty()) end_phase_if_complete();
    }
};

static std::map<u32, Mbarrier> mbarriers;

inline u32 swizzle_128(u32 address) { return address ^ (address >> 7 & 7) << 4; }

// One row of a box, from `at` on along the first axis.
inline void copy_row(u32 to, const TensorMap& map, u32 barrier, const int* at) {
    bool is_inside = true;
    const u16* from = map.data;
    for (u32 axis = 1; axis < map.rank; axis++) {
        is_inside &= (u32)at[axis] < map.dims[axis];
        from += (long long)at[axis] * map.strides[axis];
    }
    for (u32 i = 0; i < 64; i += 8) {
        u8* target = shared_at(swizzle_128(to + 2 * i), 16);
        memset(target, 0xFF, 16);
        const bool has_values = is_inside && at[0] + i < map.dims[0];
        mbarriers.at(barrier).copies.push_back({target, has_values ? from + at[0] + i : nullptr});
    }
    mbarriers.at(barrier).missing_bytes -= 128;
}

struct Descriptor {
    u32 start, leading, stride;

    explicit Descriptor(u64 bits)
        : start((bits & 0x3FFF) * 16), leading((bits >> 16 & 0x3FFF) * 16),
          stride((bits >> 32 & 0x3FFF) * 16) {
        if (bits >> 62 != 1) fail("a wgmma descriptor has another swizzle");
    }

    template <class T> void read_k_major(float (&to)[16], int row) const {
        for (int k = 0; k < 16; k += 8) {
            const u32 address = start + row / 8 * stride + row % 8 * 128 + 2 * k;
            const T* values = (const T*)shared_at(swizzle_128(address), 16);
            for (int i = 0; i < 8; i++) to[k + i] = to_float(values[i]);
        }
    }

    template <class T> void read_n_major(float (&to)[16], int column) const {
        for (int k = 0; k < 16; k++) {
            const u32 row = start + column / 64 * leading + k / 8 * stride + k % 8 * 128;
            to[k] = to_float(*(const T*)shared_at(swizzle_128(row + column % 64 * 2), 2));
        }
    }
};

// Adds to a lane's accumulators, given its two rows of the left operand.
template <int N, class Read>
void accumulate(float (&c)[N][4], const float (&rows)[2][16], Read read_column) {
    for (int j = 0; j < 2 * N; j++) {
        float column[16];
        read_column(column, j / 2 * 8 + lane() % 4 * 2 + j % 2);
        for (int k = 0; k < 16; k++) {
            for (int i = 0; i < 2; i++) c[j / 2][2 * i + j % 2] += rows[i][k] * column[k];
        }
    }
}

}  // namespace emulator

template <int COUNT> void lower_registers() {}
template <int COUNT> void raise_registers() {}
template <int N> void pin_registers(float (&)[N][4]) {}
inline void fence_async_proxy() {}
inline void prefetch_tensor_map(const TensorMap&) {}
inline void wgmma_fence() {}

inline void mbarrier_init(u32 barrier, u32 count) {
    emulator::shared_at(barrier, 8);
    emulator::mbarriers[barrier] = {count, count};
}

inline void mbarrier_arrive(u32 barrier) { emulator::mbarriers.at(barrier).arrive(); }

inline void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
    emulator::mbarriers.at(barrier).missing_bytes += bytes;
    mbarrier_arrive(barrier);
}

inline void mbarrier_arrive_after_copies(u32 barrier) {
    auto& own = emulator::current_thread().uncommitted_copies;
    auto& copies = emulator::mbarriers.at(barrier).copies;
    copies.insert(copies.end(), own.begin(), own.end());
    own.clear();
    mbarrier_arrive(barrier);
}

inline void mbarrier_wait(u32 barrier, u32 parity) {
    emulator::Mbarrier& state = emulator::mbarriers.at(barrier);
    while (state.parity == parity) {
        state.end_phase_if_complete();
        if (state.parity == parity) emulator::yield();
    }
    emulator::made_progress = true;
}

template <int RANK>
void tma_load(u32 to, const TensorMap& map, u32 barrier, const int (&start)[RANK]) {
    if (map.rank != RANK || map.axis == 0 || to % 1024 != 0) {
        emulator::fail("a tiled copy is invalid");
    }
    int at[RANK];
    std::copy_n(start, RANK, at);
    for (u32 row = 0; row < map.rows; row++, at[map.axis]++) {
        emulator::copy_row(to + 128 * row, map, barrier, at);
    }
}

inline void tma_load_im2col(u32 to, const TensorMap& map, u32 barrier, const int (&start)[5],
                            const int (&tap)[3]) {
    if (map.axis != 0 || to % 1024 != 0) emulator::fail("an im2col copy is invalid");
    int window[5];
    std::copy_n(start, 5, window);
    for (u32 row = 0; row < map.rows; row++) {
        const int at[5] = {window[0], window[1] + tap[0], window[2] + tap[1], window[3] + tap[2],
                           window[4]};
        emulator::copy_row(to + 128 * row, map, barrier, at);
        int axis = 0;
        for (; axis < 3; axis++) {
            window[axis + 1] += map.steps[axis];
            if (window[axis + 1] < (int)map.dims[axis + 1] + map.upper_corner[axis]) break;
            window[axis + 1] = map.lower_corner[axis];
        }
        window[4] += axis == 3;
    }
}

template <class T, int N> void wgmma(T, float (&c)[N][4], u64 a, u64 b, bool adds) {
    emulator::current_thread().uncommitted_wgmmas.push_back([=, &c] {
        const int first_row = threadIdx.x % 128 / 32 * 16 + emulator::lane() / 4;
        float rows[2][16];
        for (int i = 0; i < 2; i++) {
            emulator::Descriptor(a).read_k_major<T>(rows[i], first_row + 8 * i);
        }
        if (!adds) memset(c, 0, sizeof c);
        emulator::accumulate(c, rows, [&](float (&to)[16], int column) {
            emulator::Descriptor(b).read_k_major<T>(to, column);
        });
    });
}

template <class T, int N> void wgmma(T, float (&c)[N][4], const u32 (&a)[4], u64 b) {
    float rows[2][16];
    for (int i = 0; i < 16; i++) {
        const u32 pair = shuffle(a[i / 4], emulator::lane() / 4 * 4 + i % 4);
        float* to = &rows[i / 4 % 2][i / 8 * 8 + i % 4 * 2];
        to[0] = to_float(T{(u16)pair});
        to[1] = to_float(T{(u16)(pair >> 16)});
    }
    emulator::current_thread().uncommitted_wgmmas.push_back([=, &c] {
        emulator::accumulate(c, rows, [&](float (&to)[16], int column) {
            emulator::Descriptor(b).read_n_major<T>(to, column);
        });
    });
}

inline void wgmma_commit() {
    emulator::Thread& thread = emulator::current_thread();
    thread.committed_wgmmas.push_back(std::move(thread.uncommitted_wgmmas));
    thread.uncommitted_wgmmas.clear();
}

template <int PENDING> void wgmma_wait() {
    auto& groups = emulator::current_thread().committed_wgmmas;
    for (; groups.size() > PENDING; groups.pop_front()) {
        for (const auto& multiply : groups.front()) multiply();
    }
    emulator::sync_full_warp();
}
