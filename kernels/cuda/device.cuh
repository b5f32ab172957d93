// The instructions that the kernels need beyond plain C++. tests/cuda_emulator/device.h emulates
// each of them.
#pragma once
#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define SHARED __shared__ __align__(16)
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// A kernel takes its struct from src/exec/cuda/arguments.rs, and the first block along x to run.
#define KERNEL(name, threads, Arguments, ...)                         \
    extern "C" __global__ void __launch_bounds__(threads)             \
        name(const Arguments arguments, const int first_block) {      \
        __VA_ARGS__(arguments, first_block);                          \
    }

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

DEVICE float to_float(f16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

DEVICE void from_float(float x, f16& y) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
}

DEVICE void from_float(float x, bf16& y) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }

DEVICE u32 shared_address(const void* p) { return (u32)__cvta_generic_to_shared(p); }

// Starts copying 16 aligned bytes to shared memory, or zeros if not `valid`.
DEVICE void cp_async(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}

// Four 8x8 matrices, whose rows lanes 8i to 8i+7 point to. Lane 4g+t gets elements 2t and 2t+1 of
// each one's row g.
DEVICE void ldmatrix(u32 (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row)) : "memory");
}

DEVICE void ldmatrix_trans(u32 (&r)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row)) : "memory");
}

// c (16x8) += a (16x16) * b (16x8), across a warp.
#define MMA(T)                                                                     \
    DEVICE void mma(T, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {         \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #T "." #T ".f32 "             \
            "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                \
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
    }
MMA(f16)
MMA(bf16)

#endif
