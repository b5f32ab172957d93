// The emulator's device side: what kernels/cuda/device.cuh provides, in plain C++ on the host.
//
// Each CUDA thread is a fiber, which runs until it reaches a barrier. The tensor-core instructions
// follow the fragment layouts of NVIDIA's PTX manual. An asynchronous copy lands only when it is
// awaited, and poisons its target until then, so that a missing wait or barrier shows.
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
#define NO_UNROLL

using std::min;

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

struct Dim3 { u32 x, y, z; };
static Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int WARP_SIZE = 32;
constexpr int MAX_THREADS = 256;
constexpr int STACK_WORDS = 4096;

[[noreturn]] inline void fail(const char* message) {
    fprintf(stderr, "the CUDA model: %s\n", message);
    abort();
}

struct Kernel {
    void (*run)(const void* arguments, int first_block);
    size_t argument_bytes;
    u32 threads;
};

static std::map<std::string, Kernel> kernels;

inline bool register_kernel(const char* name, Kernel kernel) {
    kernels[name] = kernel;
    return true;
}

// Saves the running fiber's stack pointer in `from`, and resumes the one at `to`.
extern "C" void switch_fiber(void** from, void* to);
asm(".text\n"
    ".hidden switch_fiber\n"
    ".type switch_fiber, @function\n"
    "switch_fiber:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi)\n"
    "mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "ret\n");
constexpr int SAVED_REGISTERS = 6;

// One cp.async of 16 bytes. A null `from` stands for zeros.
struct AsyncCopy {
    void* to;
    const void* from;
};

struct Barrier {
    int live_threads;
    int waiting = 0;
    int generation = 0;
};

struct Thread {
    void* stack_pointer;
    bool done;
    // Which of the warp's two exchange buffers it used last.
    int buffer;
    std::vector<AsyncCopy> uncommitted_copies;
    std::deque<std::vector<AsyncCopy>> committed_groups;
};

// The operands that a warp's lanes exchange. They are double-buffered, so that one barrier for
// each instruction is enough.
struct Warp {
    Barrier barrier;
    const void* ldmatrix_rows[2][WARP_SIZE];
    float shuffle_values[2][WARP_SIZE];
    float mma_a[2][16][16];
    float mma_b[2][16][8];
};

// The running block.
static Thread threads[MAX_THREADS];
static Warp warps[MAX_THREADS / WARP_SIZE];
static Barrier block_barrier;
static void* scheduler_stack_pointer;
static bool made_progress;

// The running launch.
static const Kernel* current_kernel;
static const void* current_arguments;
static int first_block;

inline Thread& current_thread() { return threads[threadIdx.x]; }
inline Warp& current_warp() { return warps[threadIdx.x / WARP_SIZE]; }
inline int lane_id() { return threadIdx.x % WARP_SIZE; }

// The exchange buffer for this thread's next warp-wide instruction.
inline int next_buffer() {
    current_thread().buffer ^= 1;
    return current_thread().buffer;
}

inline void yield() { switch_fiber(&current_thread().stack_pointer, scheduler_stack_pointer); }

inline void arrive_and_wait(Barrier& barrier) {
    const int generation = barrier.generation;
    barrier.waiting++;
    made_progress = true;
    while (barrier.generation == generation) {
        if (barrier.waiting == barrier.live_threads) {
            barrier.waiting = 0;
            barrier.generation++;
            made_progress = true;
        } else {
            yield();
        }
    }
}

inline void sync_full_warp() {
    if (current_warp().barrier.live_threads != WARP_SIZE) {
        fail("a warp-wide instruction after some of its lanes returned");
    }
    arrive_and_wait(current_warp().barrier);
}

inline void fiber_main() {
    current_kernel->run(current_arguments, first_block);
    current_thread().done = true;
    made_progress = true;
    block_barrier.live_threads--;
    current_warp().barrier.live_threads--;
    yield();
}

// Prepares a thread's stack so that switching to it returns into `fiber_main`.
inline void reset_thread(u32 index) {
    // The padding keeps the tops of the stacks out of one cache set.
    alignas(16) static void* stacks[MAX_THREADS][STACK_WORDS + 8];
    void** return_address = &stacks[index][STACK_WORDS - 2];
    *return_address = (void*)fiber_main;

    Thread& thread = threads[index];
    thread.stack_pointer = return_address - SAVED_REGISTERS;
    thread.done = false;
    thread.buffer = 0;
    thread.uncommitted_copies.clear();
    thread.committed_groups.clear();
}

// Runs a warp until all its threads are done or blocked. Returns whether any of them advanced.
inline bool run_warp(u32 first_thread) {
    bool advanced = false;
    do {
        made_progress = false;
        for (u32 i = first_thread; i < first_thread + WARP_SIZE; i++) {
            if (!threads[i].done) {
                threadIdx.x = i;
                switch_fiber(&scheduler_stack_pointer, threads[i].stack_pointer);
            }
        }
        advanced |= made_progress;
    } while (made_progress);
    return advanced;
}

// Runs each warp as far as it can go before the next, so that warps drift as far apart as the
// barriers let them.
inline void run_block(const Kernel& kernel, const void* arguments) {
    current_kernel = &kernel;
    current_arguments = arguments;
    block_barrier = Barrier{(int)kernel.threads};
    for (u32 i = 0; i < kernel.threads; i++) {
        reset_thread(i);
        warps[i / WARP_SIZE].barrier = Barrier{WARP_SIZE};
    }
    while (block_barrier.live_threads > 0) {
        bool advanced = false;
        for (u32 first_thread = 0; first_thread < kernel.threads; first_thread += WARP_SIZE) {
            advanced |= run_warp(first_thread);
        }
        if (!advanced) {
            fail("the threads of a block wait at different barriers");
        }
    }
}

inline void check_aligned(const void* address) {
    if ((size_t)address % 16 != 0) {
        fail("an address is not aligned to 16 bytes");
    }
}

template <bool TRANSPOSED> u32 matrix_element(const void* const* rows, int row, int column) {
    if (TRANSPOSED) {
        std::swap(row, column);
    }
    return ((const u16*)rows[row])[column];
}

template <bool TRANSPOSED> void load_matrices(u32 (&r)[4], const void* row_address) {
    const int lane = lane_id();
    auto& rows = current_warp().ldmatrix_rows[next_buffer()];
    check_aligned(row_address);
    rows[lane] = row_address;
    sync_full_warp();

    const int row = lane / 4;
    const int column = lane % 4 * 2;
    for (int i = 0; i < 4; i++) {
        const u32 low = matrix_element<TRANSPOSED>(rows + 8 * i, row, column);
        const u32 high = matrix_element<TRANSPOSED>(rows + 8 * i, row, column + 1);
        r[i] = low | high << 16;
    }
}

}  // namespace emulator

#define KERNEL(name, threads, Arguments, ...)                        \
    static void name##_run(const void* arguments, int first_block) { \
        __VA_ARGS__(*(const Arguments*)arguments, first_block);      \
    }                                                                \
    static const bool name##_registered =                            \
        emulator::register_kernel(#name, {name##_run, sizeof(Arguments), threads});

inline void __syncthreads() { emulator::arrive_and_wait(emulator::block_barrier); }
inline void __syncwarp() { emulator::arrive_and_wait(emulator::current_warp().barrier); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fast_exp2(float x) { return exp2f(x); }

inline float __uint_as_float(u32 bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

inline u32 float_bits(float x) {
    u32 bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

constexpr u32 F16_SIGN = 0x8000;
constexpr u32 F16_MIN_NORMAL = 0x0400;
constexpr u32 F16_INFINITY = 0x7C00;
constexpr u32 F16_NAN = 0x7E00;
constexpr u32 BF16_NAN = 0x7FC0;
// The difference between the exponent biases of f32 and f16, in an f32's exponent field.
constexpr u32 EXPONENT_REBIAS = (127 - 15) << 23;

inline float to_float(f16 x) {
    const u32 magnitude = x.bits & ~F16_SIGN;
    float value;
    if (magnitude > F16_INFINITY) {
        value = NAN;
    } else if (magnitude == F16_INFINITY) {
        value = INFINITY;
    } else if (magnitude < F16_MIN_NORMAL) {
        value = magnitude * 0x1p-24f;
    } else {
        value = __uint_as_float((magnitude << 13) + EXPONENT_REBIAS);
    }
    return x.bits & F16_SIGN ? -value : value;
}

// The kernels' sources define it.
inline float to_float(bf16 x);

// Rounds to nearest, ties to even.
inline void from_float(float x, f16& y) {
    u32 magnitude;
    if (std::isnan(x)) {
        magnitude = F16_NAN;
    } else if (fabsf(x) < 0x1p-14f) {
        magnitude = (u32)nearbyintf(fabsf(x) * 0x1p24f);
    } else {
        const u32 bits = float_bits(fabsf(x));
        const u32 rounded = (bits - EXPONENT_REBIAS + 0xFFF + (bits >> 13 & 1)) >> 13;
        magnitude = min(rounded, F16_INFINITY);
    }
    y.bits = (float_bits(x) >> 16 & F16_SIGN) | magnitude;
}

// Rounds to nearest, ties to even.
inline void from_float(float x, bf16& y) {
    const u32 bits = float_bits(x);
    y.bits = std::isnan(x) ? BF16_NAN : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline float shuffle_xor(float x, int mask) {
    const int lane = emulator::lane_id();
    auto& values = emulator::current_warp().shuffle_values[emulator::next_buffer()];
    values[lane] = x;
    emulator::sync_full_warp();
    return values[lane ^ mask];
}

inline void cp_async(void* to, const void* from, bool valid) {
    emulator::check_aligned(to);
    emulator::check_aligned(from);
    memset(to, 0xFF, 16);
    emulator::current_thread().uncommitted_copies.push_back({to, valid ? from : nullptr});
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

inline void ldmatrix(u32 (&r)[4], const void* row) { emulator::load_matrices<false>(r, row); }
inline void ldmatrix_trans(u32 (&r)[4], const void* row) { emulator::load_matrices<true>(r, row); }

// Element `index` of the two that a register holds.
template <class T> float fragment_element(u32 pair, int index) {
    return to_float(T{(u16)(pair >> 16 * index)});
}

// mma.sync.m16n8k16: the lanes assemble both matrices, and each then computes its part of `c`.
template <class T> void mma(T, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const int buffer = emulator::next_buffer();
    auto& matrix_a = emulator::current_warp().mma_a[buffer];
    auto& matrix_b = emulator::current_warp().mma_b[buffer];
    const int group = emulator::lane_id() / 4;
    const int pair = emulator::lane_id() % 4 * 2;
    for (int j = 0; j < 2; j++) {
        for (int i = 0; i < 4; i++) {
            matrix_a[group + i % 2 * 8][pair + j + i / 2 * 8] = fragment_element<T>(a[i], j);
        }
        matrix_b[pair + j][group] = fragment_element<T>(b0, j);
        matrix_b[pair + j + 8][group] = fragment_element<T>(b1, j);
    }
    emulator::sync_full_warp();
    for (int k = 0; k < 16; k++) {
        for (int i = 0; i < 4; i++) {
            c[i] += matrix_a[group + i / 2 * 8][k] * matrix_b[k][pair + i % 2];
        }
    }
}
