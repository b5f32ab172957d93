// Hopper's instructions: wgmma, TMA and mbarriers. tests/cuda_emulator/hopper.h emulates each.
#pragma once
#include "common.cuh"
#ifdef __CUDACC__

// The driver's `CUtensorMap`, which src/exec/cuda/tensor_map.rs fills in.
struct alignas(64) TensorMap { u64 opaque[16]; };

// Moves registers from the warpgroup that fetches to those that multiply.
template <int COUNT> DEVICE void lower_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT));
}

template <int COUNT> DEVICE void raise_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT));
}

// An mbarrier is eight bytes of shared memory. A phase ends once `count` threads have arrived, and
// all the bytes that they expect have landed.
DEVICE void mbarrier_init(u32 barrier, u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(count) : "memory");
}

DEVICE void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                 :: "r"(shared_address(barrier)) : "memory");
}

DEVICE void mbarrier_arrive_expecting(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

// Arrives once this thread's earlier `cp_async` copies have landed.
DEVICE void mbarrier_arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :: "r"(shared_address(barrier)) : "memory");
}

DEVICE bool mbarrier_try_wait(u32 barrier, u32 parity) {
    u32 has_ended;
    asm volatile("{\n.reg .pred ended;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, ended;\n}"
                 : "=r"(has_ended) : "r"(shared_address(barrier)), "r"(parity) : "memory");
    return has_ended;
}

// Waits for the end of a phase of that parity. The phase before the first counts as odd. A deadlock
// becomes a fault, from which the self-check recovers.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
    u32 tries = 0;
    NO_UNROLL while (!mbarrier_try_wait(barrier, parity)) {
        // A trap would join the warpgroups' branches, which keeps them from trading registers.
        if (++tries == 1 << 24) asm volatile("st.global.u32 [%0], 0;" :: "l"(0ull));
    }
}

// Lets TMA and wgmma see what ordinary instructions have written to shared memory.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void prefetch_tensor_map(const TensorMap& map) {
    asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory");
}

#define TMA(shape) "cp.async.bulk.tensor." shape ".mbarrier::complete_tx::bytes [%0], "
#define TMA_OPERANDS "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier))

// Starts copying a box of a tensor to shared memory, with zeros wherever it is outside the tensor.
// Coordinates are innermost first.
DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, const int (&at)[2]) {
    asm volatile(TMA("2d.shared::cluster.global") "[%1, {%3,%4}], [%2];"
                 :: TMA_OPERANDS, "r"(at[0]), "r"(at[1]) : "memory");
}

DEVICE void tma_load(u32 to, const TensorMap& map, u32 barrier, const int (&at)[4]) {
    asm volatile(TMA("4d.shared::cluster.global") "[%1, {%3,%4,%5,%6}], [%2];"
                 :: TMA_OPERANDS, "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]) : "memory");
}

// The same for one tap of consecutive windows of a convolution. `at` is the channel, and the first
// window's x, y, frame and batch item.
DEVICE void tma_load_im2col(u32 to, const TensorMap& map, u32 barrier, const int (&at)[5],
                            const int (&tap)[3]) {
    asm volatile(TMA("5d.shared::cluster.global.im2col")
                 "[%1, {%3,%4,%5,%6,%7}], [%2], {%8,%9,%10};"
                 :: TMA_OPERANDS, "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
                    "h"((u16)tap[0]), "h"((u16)tap[1]), "h"((u16)tap[2]) : "memory");
}

// The accumulators of a wgmma that is so many columns wide: as operands, and their names.
#define FRAGMENT(j) "+f"(c[j][0]), "+f"(c[j][1]), "+f"(c[j][2]), "+f"(c[j][3])
#define FRAGMENTS(j) FRAGMENT(j), FRAGMENT(j + 1), FRAGMENT(j + 2), FRAGMENT(j + 3)
#define SUMS_40 FRAGMENTS(0), FRAGMENT(4)
#define SUMS_64 FRAGMENTS(0), FRAGMENTS(4)
#define SUMS_80 SUMS_64, FRAGMENT(8), FRAGMENT(9)
#define SUMS_128 SUMS_64, FRAGMENTS(8), FRAGMENTS(12)
#define SUMS_160 SUMS_128, FRAGMENTS(16)
#define SUMS_256 SUMS_160, FRAGMENTS(20), FRAGMENTS(24), FRAGMENTS(28)
#define TEN(n) \
    ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define NAMES_40 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" TEN(1)
#define NAMES_64 NAMES_40 TEN(2) ",%30,%31"
#define NAMES_80 NAMES_40 TEN(2) TEN(3)
#define NAMES_128 NAMES_80 TEN(4) TEN(5) ",%60,%61,%62,%63"
#define NAMES_160 NAMES_80 TEN(4) TEN(5) TEN(6) TEN(7)
#define NAMES_256 NAMES_160 TEN(8) TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA(T, N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" NAMES_##N "}, "

// The asynchronous MMA across a warpgroup: c (64xN) = a (64x16) * b (16xN), plus c if `adds`. Both
// operands are K-major in shared memory, where descriptors find them. Each warp has 16 rows of c,
// in fragments as `mma` leaves them.
#define SHARED_WGMMA(T, N, descriptors, flag)                                           \
    DEVICE void wgmma(T, float (&c)[N / 8][4], u64 a, u64 b, bool adds) {               \
        asm volatile("{\n.reg .pred adds;\nsetp.ne.b32 adds, " flag ", 0;\n"            \
                     WGMMA(T, N) descriptors ", adds, 1, 1, 0, 0;\n}"                   \
                     : SUMS_##N : "l"(a), "l"(b), "r"((int)adds));                      \
    }

// c += a * b, where a is in registers as for `mma`, and b is N-major.
#define REGISTER_WGMMA(T, N, operands)                                                  \
    DEVICE void wgmma(T, float (&c)[N / 8][4], const u32 (&a)[4], u64 b) {              \
        asm volatile(WGMMA(T, N) operands ", 1, 1, 1, 1;"                               \
                     : SUMS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));  \
    }

#define WGMMAS(T)                                     \
    SHARED_WGMMA(T, 80, "%40, %41", "%42")            \
    SHARED_WGMMA(T, 128, "%64, %65", "%66")           \
    SHARED_WGMMA(T, 160, "%80, %81", "%82")           \
    SHARED_WGMMA(T, 256, "%128, %129", "%130")        \
    REGISTER_WGMMA(T, 40, "{%20,%21,%22,%23}, %24")   \
    REGISTER_WGMMA(T, 64, "{%32,%33,%34,%35}, %36")   \
    REGISTER_WGMMA(T, 80, "{%40,%41,%42,%43}, %44")   \
    REGISTER_WGMMA(T, 128, "{%64,%65,%66,%67}, %68")
WGMMAS(f16)
WGMMAS(bf16)

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of `c` across a fence or a wait.
template <int N> DEVICE void pin_registers(float (&c)[N][4]) {
    UNROLL for (int j = 0; j < N; j++) asm volatile("" : FRAGMENT(j) :: "memory");
}

#endif
