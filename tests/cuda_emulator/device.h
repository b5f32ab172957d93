// The emulator's device side: what kernels/cuda/device.cuh provides, in plain C++ on the host.
//
// The tensor-core instructions follow the layouts of NVIDIA's PTX manual. An asynchronous copy
// lands only when it is awaited, and poisons its target until then, so that a missing wait or
// barrier shows.
#pragma once
#include "number_formats.h"
#include "shared_memory.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define FOR_SM(number) 1
#define REGISTER(name, threads, Arguments, ...)                                     \
    static void name##_run(const void* bytes, int first_block, int end_block) {     \
        const Arguments& arguments = *(const Arguments*)bytes;                      \
        __VA_ARGS__;                                                                \
    }                                                                               \
    static const bool name##_registered =                                           \
        emulator::register_kernel({name##_run, sizeof(Arguments), threads, #name});
#define KERNEL(name, threads, blocks, Arguments, ...) \
    REGISTER(name, threads, Arguments, __VA_ARGS__(arguments, first_block))
#define HOPPER_KERNEL(name, threads, Arguments, ...) \
    REGISTER(name, threads, Arguments, __VA_ARGS__(arguments, first_block, end_block))
#define AT_CALL_SITE __attribute__((always_inline)) inline

using std::max;
using std::min;

struct alignas(16) Bytes16 { u32 words[4]; };

inline void __syncthreads() { emulator::arrive_and_wait(emulator::block_barrier); }
inline void __syncwarp() { emulator::arrive_and_wait(emulator::current_warp().barrier); }
inline void wait_for_earlier_kernels() {}
// It reads, so that an address outside its tensor can meet a guard page.
inline void prefetch_to_l2(const void* address) { *(const volatile u8*)address; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float rsqrtf(float x) { return 1.f / sqrtf(x); }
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
        for (const emulator::AsyncCopy& copy : groups.front()) copy.land();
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
    const int place = lane() % 4;
#pragma GCC unroll 8
    for (int i = 0; i < 2 * COUNT; i++) {
        const int half = i / COUNT;
        const int k = half * DEPTH / 2 + place * COUNT + i % COUNT;
        const float upper = element(a[2 * half], i % COUNT);
        const float lower = element(a[2 * half + 1], i % COUNT);
        matrix_a[group][k] = Quad{upper, upper, lower, lower};
        float* column = (float*)&matrix_b[group / 2][k] + group % 2;
        column[0] = column[2] = element(half ? b1 : b0, i % COUNT);
    }
    sync_full_warp();
    // An int8 instruction's products and their sum are exact in f32, but its accumulator is not.
    constexpr bool IS_INTEGER = std::is_integral_v<Sum>;
    Quad sums = {};
    if constexpr (!IS_INTEGER) sums = Quad{c[0], c[1], c[2], c[3]};
#pragma GCC unroll 32
    for (int step = 0; step < DEPTH; step++) {
        const int k = reverses_sums ? DEPTH - 1 - step : step;
        sums += matrix_a[group][k] * matrix_b[place][k];
    }
    for (int i = 0; i < 4; i++) c[i] = (IS_INTEGER ? c[i] : 0) + (Sum)sums[i];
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
