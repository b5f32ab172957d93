// A model of a CUDA block on the host, for tests: what kernels/cuda/device.cuh provides, in plain C++.
//
// Each thread is a fiber, which runs until it meets a barrier. The tensor-core instructions follow the fragment
// layouts of NVIDIA's PTX manual. An asynchronous copy lands only when it is awaited, and poisons its target until
// then, so that a missing wait or barrier shows.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <vector>

#define DEVICE inline
#define SHARED alignas(16) static
#define UNROLL
using std::min;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct Index { u32 x, y, z; };
static Index threadIdx, blockIdx, blockDim, gridDim;

namespace host {
[[noreturn]] inline void fail(const char* why) { fprintf(stderr, "the CUDA model: %s\n", why), abort(); }

struct Kernel { void (*run)(const void*); size_t params; u32 threads; };
static std::map<std::string, Kernel> kernels;

// Saves the running fiber's stack pointer in `from`, and resumes the one at `to`.
extern "C" void switch_fiber(void** from, void* to);
asm(".text\n.hidden switch_fiber\n.type switch_fiber, @function\nswitch_fiber:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

struct Copy { void* to; const void* from; };
struct Barrier { int alive, waiting, round; };
struct Thread { void* stack; bool done; int turn; std::vector<Copy> open; std::deque<std::vector<Copy>> committed; };
// What a warp's lanes hand each other. There are two of each, used in turn, so one barrier an instruction is enough.
struct Warp { Barrier barrier; const void* rows[2][32]; float values[2][32], a[2][16][16], b[2][16][8]; };

static Thread threads[256];
static Warp warps[8];
static Barrier block;
static void* scheduler;
static bool progressed;
static const Kernel* running;
static const void* params;

inline Thread& me() { return threads[threadIdx.x]; }
inline Warp& my_warp() { return warps[threadIdx.x / 32]; }

inline void meet(Barrier& barrier) {
    const int round = barrier.round;
    barrier.waiting++, progressed = true;
    while (barrier.round == round) {
        if (barrier.waiting == barrier.alive) barrier.waiting = 0, barrier.round++, progressed = true;
        else switch_fiber(&me().stack, scheduler);
    }
}

inline void meet_whole_warp() {
    if (my_warp().barrier.alive != 32) fail("a warp-wide instruction after some of its lanes returned");
    meet(my_warp().barrier);
}

inline void enter() {
    running->run(params);
    me().done = progressed = true, block.alive--, my_warp().barrier.alive--;
    switch_fiber(&me().stack, scheduler);
}

// Runs each warp as far as it can go before the next, so that warps drift as far apart as the barriers let them.
inline void run_block(const Kernel& kernel, const void* arguments) {
    alignas(16) static void* stacks[256][4096 + 8];
    running = &kernel, params = arguments, block = {(int)kernel.threads, 0, 0};
    for (u32 i = 0; i < kernel.threads; i++) {
        stacks[i][4094] = (void*)enter;
        threads[i].stack = &stacks[i][4094 - 6], threads[i].done = false, threads[i].turn = 0;
        threads[i].open.clear(), threads[i].committed.clear();
        warps[i / 32].barrier = {32, 0, 0};
    }
    while (block.alive > 0) {
        bool any = false;
        for (u32 first = 0; first < kernel.threads; first += 32) {
            do {
                progressed = false;
                for (u32 i = first; i < first + 32; i++) if (!threads[i].done) threadIdx.x = i, switch_fiber(&scheduler, threads[i].stack);
                any |= progressed;
            } while (progressed);
        }
        if (!any) fail("the threads of a block wait at different barriers");
    }
}

inline void check_aligned(const void* address) { if ((size_t)address % 16) fail("an address is not aligned to 16 bytes"); }

template <bool TRANSPOSED> void load(u32 (&r)[4], const void* row) {
    const int turn = me().turn ^= 1, lane = threadIdx.x % 32;
    check_aligned(row);
    my_warp().rows[turn][lane] = row;
    meet_whole_warp();
    for (int i = 0; i < 4; i++) {
        auto at = [&](int g, int j) -> u32 { return ((const u16*)my_warp().rows[turn][8 * i + (TRANSPOSED ? j : g)])[TRANSPOSED ? g : j]; };
        r[i] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
    }
}
}  // namespace host

#define KERNEL(name, threads, Params, ...) \
    static const bool name##_known = (host::kernels[#name] = {[](const void* p) { __VA_ARGS__(*(const Params*)p); }, sizeof(Params), threads}, true);

inline void __syncthreads() { host::meet(host::block); }
inline void __syncwarp() { host::meet(host::my_warp().barrier); }
inline float __uint_as_float(u32 bits) { float x; memcpy(&x, &bits, 4); return x; }
inline u32 float_bits(float x) { u32 bits; memcpy(&bits, &x, 4); return bits; }
inline float __fdividef(float a, float b) { return a / b; }
inline float fast_exp2(float x) { return exp2f(x); }

inline float widen(f16 x) {
    const u32 size = x.bits & 0x7FFF;
    const float value = size >= 0x7C00 ? (size == 0x7C00 ? INFINITY : NAN) : size < 0x400 ? size * 0x1p-24f : __uint_as_float((size << 13) + (112 << 23));
    return x.bits & 0x8000 ? -value : value;
}

inline void narrow(float x, f16& y) {
    const u32 size = float_bits(fabsf(x));
    const u32 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    y.bits = (float_bits(x) >> 16 & 0x8000) | (x != x ? 0x7E00 : fabsf(x) < 0x1p-14f ? (u32)nearbyintf(fabsf(x) * 0x1p24f) : min(normal, 0x7C00u));
}

inline void narrow(float x, bf16& y) { y.bits = x != x ? 0x7FC0 : (float_bits(x) + 0x7FFF + (float_bits(x) >> 16 & 1)) >> 16; }
inline float widen(bf16 x);

inline float swap_lanes(float x, int mask) {
    const int turn = host::me().turn ^= 1, lane = threadIdx.x % 32;
    host::my_warp().values[turn][lane] = x;
    host::meet_whole_warp();
    return host::my_warp().values[turn][lane ^ mask];
}

inline void copy_async(void* to, const void* from, bool valid) {
    host::check_aligned(to), host::check_aligned(from);
    memset(to, 0xFF, 16);
    host::me().open.push_back({to, valid ? from : nullptr});
}

inline void commit_copies() { host::me().committed.push_back(std::move(host::me().open)), host::me().open.clear(); }

template <int PENDING> void await_copies() {
    for (auto& groups = host::me().committed; groups.size() > PENDING; groups.pop_front()) {
        for (auto copy : groups.front()) copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
    }
}

inline void load_matrices(u32 (&r)[4], const void* row) { host::load<false>(r, row); }
inline void load_matrices_transposed(u32 (&r)[4], const void* row) { host::load<true>(r, row); }

template <class T> void mma(T, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const int turn = host::me().turn ^= 1, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4 * 2;
    auto& left = host::my_warp().a[turn];
    auto& right = host::my_warp().b[turn];
    for (int j = 0; j < 2; j++) {
        for (int i = 0; i < 4; i++) left[g + i % 2 * 8][t + j + i / 2 * 8] = widen(T{(u16)(a[i] >> 16 * j)});
        right[t + j][g] = widen(T{(u16)(b0 >> 16 * j)}), right[t + j + 8][g] = widen(T{(u16)(b1 >> 16 * j)});
    }
    host::meet_whole_warp();
    for (int k = 0; k < 16; k++) {
        for (int i = 0; i < 4; i++) c[i] += left[g + i / 2 * 8][k] * right[k][t + i % 2];
    }
}
