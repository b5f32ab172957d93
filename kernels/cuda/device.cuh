// The instructions that the kernels need beyond plain C++. tests/cuda_emulator/device.h emulates
// each of them.
#pragma once
#ifdef __CUDACC__

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
// Whether the PTX for this compute capability is being made. A GPU takes each kernel from the
// newest PTX that has it and that it can run.
#define FOR_SM(number) (__CUDA_ARCH__ == 10 * number)
// A kernel takes its struct from src/exec/cuda/arguments.rs, and the first block along x to run.
// Its registers leave room for `blocks` on a multiprocessor.
#define KERNEL(name, threads, blocks, Arguments, ...)                 \
    extern "C" __global__ void __launch_bounds__(threads, blocks)     \
        name(const Arguments arguments, const int first_block) {      \
        wait_for_earlier_kernels();                                   \
        __VA_ARGS__(arguments, first_block);                          \
    }
// The same with the end of those blocks, which a persistent grid needs. TMA reads its tensor maps
// where they are. It waits for earlier kernels by itself.
#define HOPPER_KERNEL(name, threads, Arguments, ...)                              \
    extern "C" __global__ void __launch_bounds__(threads, 1)                      \
        name(const __grid_constant__ Arguments arguments, const int first_block,  \
             const int end_block) {                                               \
        __VA_ARGS__(arguments, first_block, end_block);                           \
    }

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct alignas(16) Bytes16 { u32 words[4]; };

// Programmatic dependent launch: a kernel may start before the one before it ends, and must come
// here before it touches global memory. src/exec/cuda/ptx.rs removes this before sm_90.
DEVICE void wait_for_earlier_kernels() {
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void prefetch_to_l2(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

DEVICE float to_float(f16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

DEVICE void from_float(float x, f16& y) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
}

// Turing's PTX needs it too, since later GPUs take `repack` from that.
DEVICE void from_float(float x, bf16& y) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
#else
    const u32 bits = __float_as_uint(x);
    y.bits = x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

DEVICE u32 pack_pair(f16, float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    f16 a, b;
    from_float(low, a);
    from_float(high, b);
    return a.bits | (u32)b.bits << 16;
#endif
}

DEVICE u32 pack_pair(bf16, float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Two E4M3 codes. Needs sm_89.
DEVICE u32 pack_fp8_pair(float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE int shuffle(int x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }

// A block's shared memory is sized at launch, and is addressed by offsets in bytes.
extern __shared__ __align__(1024) u8 shared_memory[];

DEVICE u32 shared_address(u32 offset) {
    return (u32)__cvta_generic_to_shared(shared_memory) + offset;
}

template <class V> DEVICE V load_shared(u32 offset) { return *(const V*)(shared_memory + offset); }

template <class V> DEVICE void store_shared(u32 offset, const V& value) {
    *(V*)(shared_memory + offset) = value;
}

// Starts copying 16 aligned bytes to shared memory, or zeros if not `valid`. Turing has no
// asynchronous copy, and makes it at once.
DEVICE void cp_async(u32 to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
#else
    store_shared(to, valid ? __ldg((const uint4*)from) : uint4{});
#endif
}

DEVICE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING> DEVICE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// Four 8x8 matrices, whose rows lanes 8i to 8i+7 point to. Lane 4g+t gets elements 2t and 2t+1 of
// each one's row g.
DEVICE void ldmatrix(u32 (&r)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row)) : "memory");
}

DEVICE void ldmatrix_trans(u32 (&r)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(shared_address(row)) : "memory");
}

#define MMA(instruction, C)                                                   \
    asm(instruction " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
        : C(c[0]), C(c[1]), C(c[2]), C(c[3])                                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c (16x8) += a (16x16) * b (16x8), across a warp. Turing takes half the depth at a time.
DEVICE void mma(f16, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    MMA("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else
    UNROLL for (int half = 0; half < 2; half++) {
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
            "{%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
    }
#endif
}

DEVICE void mma(bf16, float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    MMA("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

// The same over a depth of 32, with four values in each register.
DEVICE void mma_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    MMA("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

DEVICE void mma_fp8(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    MMA("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}

#endif
