// Running a block's threads. Each is a fiber, which runs until it reaches a barrier.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

struct Dim3 { u32 x, y, z; };
static Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr int WARP_SIZE = 32;
constexpr int MAX_THREADS = 512;
constexpr int STACK_WORDS = 4096;

[[noreturn]] inline void fail(const char* message) {
    fprintf(stderr, "the CUDA emulator: %s\n", message);
    abort();
}

struct Kernel {
    void (*run)(const void* arguments, int first_block, int end_block);
    size_t argument_bytes;
    u32 threads;
    const char* name;
};

static std::map<std::string, Kernel> kernels;

inline bool register_kernel(Kernel kernel) {
    kernels[kernel.name] = kernel;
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

// An asynchronous copy of 16 bytes. A null `from` stands for zeros.
struct AsyncCopy {
    void* to;
    const void* from;

    void land() const {
        if (from) {
            memcpy(to, from, 16);
        } else {
            memset(to, 0, 16);
        }
    }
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
    std::vector<std::function<void()>> uncommitted_wgmmas;
    std::deque<std::vector<std::function<void()>>> committed_wgmmas;
};

typedef float Quad __attribute__((vector_size(16)));

// The operands that a warp's lanes exchange. They are double-buffered, so that one barrier for
// each instruction is enough.
struct Warp {
    Barrier barrier;
    u32 ldmatrix_rows[2][WARP_SIZE];
    int shuffle_values[2][WARP_SIZE];
    // For each k, the factors of a lane's four sums: by the lane's quad, and by its place in that.
    Quad mma_a[2][8][32];
    Quad mma_b[2][4][32];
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
static int first_block, end_block;

inline Thread& current_thread() { return threads[threadIdx.x]; }
inline Warp& current_warp() { return warps[threadIdx.x / WARP_SIZE]; }
inline int lane() { return threadIdx.x % WARP_SIZE; }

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
    current_kernel->run(current_arguments, first_block, end_block);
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
    thread.committed_wgmmas.clear();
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

}  // namespace emulator
