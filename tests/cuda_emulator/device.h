// The emulator's device side: what kernels/cuda/device.cuh provides, in plain C++ on the host.
//
// The tensor-core instructions follow the layouts of NVIDIA's PTX manual. An asynchronous copy
// lands only when it is awaited, and poisons its target until then, so that a missing wait or
// barrier shows. wgmma likewise reads its operands only when it is awaited.
#pragma once
#include "number_formats.h"
#include "shared_memory.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define FOR_SM(number) 1
#define KERNEL(name, threads, blocks, Arguments, ...)                \
    static void name##_run(const void* arguments, int first_block) { \
        __VA_ARGS__(*(const Arguments*)arguments, first_block);      \
    }                                                                \
    static const bool name##_registered =                            \
        emulator::register_kernel({name##_run, sizeof(Arguments), threads, #name});
#define AT_CALL_SITE __attribute__((always_inline)) inline

using std::max;
using std::min;

struct alignas(16) Bytes16 { u32 words[4]; };

inline void __syncthreads() { emulator::arrive_and_wait(emulator::block_barrier); }
inline void __syncwarp() { emulator::arrive_and_wait(emulator::current_warp().barrier); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fast_exp2(float x) { return exp2f(x); }
inline int __float2int_rn(float x) { return std::isnan(x) ? 0 : (int)nearbyintf(x); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 shift) {
    return ((u64)high << 32 | low) >> shift % 32;
}

inline int shuffle(int x, int lane) {
    auto& values = emulator::current_warp().shuffle_values[emulator::next_buffer()];
    values[emulator::lane()] = x;
    emulator::sync_full_warp();
    return values[lane];
}

inline float shuffle_xor(float x, int mask) {
    return __uint_as_float(shuffle(__float_as_uint(x), emulator::lane() ^ mask));
}

inline u32 shared_address(u32 offset) { return offset; }

template <class V> AT_CALL_SITE V load_shared(u32 offset) {
    emulator::count_access(offset, sizeof(V));
    return *(const V*)emulator::shared_at(offset, sizeof(V));
}

template <class V> AT_CALL_SITE void store_shared(u32 offset, const V& value) {
    emulator::count_access(offset, sizeof(V));
    *(V*)emulator::shared_at(offset, sizeof(V)) = value;
}

AT_CALL_SITE void cp_async(u32 to, const void* from, bool valid) {
    if ((size_t)from % 16 != 0) {
        emulator::fail("an address is not aligned to 16 bytes");
    }
    emulator::count_access(to, 16);
    u8* target = emulator::shared_at(to, 16);
    memset(target, 0xFF, 16);
    emulator::current_thread().uncommitted_copies.push_back({target, valid ? from : nullptr});
}

inline void cp_async_commit() {
    emulator::Thread& thread = emulator::current_thread();
    thread.committed_groups.push_back(std::move(thread.uncommitted_copies));
    thread.uncommitted_copies.clear();
}

template <int PENDING> void cp_async_wait() {
    auto& groups = emulator::current_thread().committed_groups;
    while (groups.size() > PENDING) {
        for (const emulator::AsyncCopy& copy : groups.front()) {
            if (copy.from) {
                memcpy(copy.to, copy.from, 16);
            } else {
                memset(copy.to, 0, 16);
            }
        }
        groups.pop_front();
    }
}

namespace emulator {

template <bool TRANSPOSED> void load_matrices(u32 (&r)[4], u32 row_offset) {
    auto& rows = current_warp().ldmatrix_rows[next_buffer()];
    shared_at(row_offset, 16);
    rows[lane()] = row_offset;
    sync_full_warp();

    const auto element = [&](int matrix, int row, int column) -> u32 {
        if (TRANSPOSED) std::swap(row, column);
        return ((const u16*)(shared_memory + rows[8 * matrix + row]))[column];
    };
    const int row = lane() / 4;
    const int column = lane() % 4 * 2;
    for (int i = 0; i < 4; i++) r[i] = element(i, row, column) | element(i, row, column + 1) << 16;
}

// Whether the running kernel is to sum its products in another order, as a planted fault.
static bool reverses_sums;

// mma.sync.m16n8, where a register holds COUNT elements that `element` unpacks. The lanes assemble
// both matrices, and each then computes its part of `c`.
template <int COUNT, class Sum, class Unpack>
void multiply(Sum (&c)[4], const u32 (&a)[4], u32 b0, u32 b1, Unpack element) {
    constexpr int DEPTH = 8 * COUNT;
    const int buffer = next_buffer();
    auto& matrix_a = current_warp().mma_a[buffer];
    auto& matrix_b = current_warp().mma_b[buffer];
    const int group = lane() / 4;
    const int first = lane() % 4 * COUNT;
    for (int j = 0; j < COUNT; j++) {
        for (int i = 0; i < 4; i++) {
            matrix_a[group + i % 2 * 8][first + j + i / 2 * DEPTH / 2] = element(a[i], j);
        }
        matrix_b[group][first + j] = element(b0, j);
        matrix_b[group][first + j + DEPTH / 2] = element(b1, j);
    }
    sync_full_warp();
    for (int step = 0; step < DEPTH; step++) {
        const int k = reverses_sums ? DEPTH - 1 - step : step;
        for (int i = 0; i < 4; i++) {
            c[i] += (Sum)(matrix_a[group + i / 2 * 8][k] * matrix_b[lane() % 4 * 2 + i % 2][k]);
        }
    }
}

// A row of 16 of a matrix that a wgmma descriptor finds: K-major, with the 128-byte swizzle.
template <class T> void read_wgmma_row(float (&to)[16], u64 descriptor, int row) {
    if (descriptor >> 62 != 1) {
        fail("a wgmma descriptor has another swizzle");
    }
    const u32 start = (descriptor & 0x3FFF) * 16;
    const u32 stride = (descriptor >> 32 & 0x3FFF) * 16;
    for (int k = 0; k < 16; k += 8) {
        const u32 address = start + row / 8 * stride + row % 8 * 128 + 2 * k;
        const T* values = (const T*)shared_at(address ^ (address >> 7 & 7) << 4, 16);
        for (int i = 0; i < 8; i++) to[k + i] = to_float(values[i]);
    }
}

}  // namespace emulator

AT_CALL_SITE void ldmatrix(u32 (&r)[4], u32 row) {
    emulator::count_access(row, 16);
    emulator::load_matrices<false>(r, row);
}

AT_CALL_SITE void ldmatrix_trans(u32 (&r)[4], u32 row) {
    emulator::count_access(row, 16);
    emulator::load_matrices<true>(r, row);
}

template <class T> void mma(T, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const auto element = [](u32 pair, int i) { return to_float(T{(u16)(pair >> 16 * i)}); };
    emulator::multiply<2>(c, a, b0, b1, element);
}

inline void mma_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const auto element = [](u32 four, int i) { return (signed char)(four >> 8 * i); };
    emulator::multiply<4>(c, a, b0, b1, element);
}

inline void mma_fp8(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const auto element = [](u32 four, int i) { return e4m3_to_float(four >> 8 * i); };
    emulator::multiply<4>(c, a, b0, b1, element);
}

template <class T> void wgmma(T, float (&c)[16][4], u64 a, u64 b) {
    const int first_row = threadIdx.x % 128 / 32 * 16 + emulator::lane() / 4;
    const int first_column = emulator::lane() % 4 * 2;
    emulator::current_thread().uncommitted_wgmmas.push_back([=, &c] {
        float rows[2][16], column[16];
        for (int i = 0; i < 2; i++) emulator::read_wgmma_row<T>(rows[i], a, first_row + 8 * i);
        for (int j = 0; j < 32; j++) {
            emulator::read_wgmma_row<T>(column, b, j / 2 * 8 + first_column + j % 2);
            for (int k = 0; k < 16; k++) {
                for (int i = 0; i < 2; i++) c[j / 2][2 * i + j % 2] += rows[i][k] * column[k];
            }
        }
    });
}

inline void fence_async_proxy() {}
inline void wgmma_fence() {}
inline void pin_registers(float (&)[16][4]) {}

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
}
