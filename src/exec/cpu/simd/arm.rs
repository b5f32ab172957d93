//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;
use std::arch::asm;
use std::ops::{Add, Div, Mul, Sub};

use super::traits::{Simd, Vector};

#[derive(Clone, Copy, Debug)]
pub(in crate::exec::cpu) struct Neon;

#[derive(Clone, Copy)]
pub(in crate::exec::cpu) struct F32x4(pub float32x4_t);

macro_rules! neon {
    ($intrinsics:expr) => {
        // SAFETY: every 64-bit Arm processor has NEON.
        unsafe { $intrinsics }
    };
}

macro_rules! impl_operator {
    ($trait:ident, $method:ident, $instruction:ident) => {
        impl $trait for F32x4 {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(neon!($instruction(self.0, other.0)))
            }
        }
    };
}

impl_operator!(Add, add, vaddq_f32);
impl_operator!(Sub, sub, vsubq_f32);
impl_operator!(Mul, mul, vmulq_f32);
impl_operator!(Div, div, vdivq_f32);

impl F32x4 {
    #[inline(always)]
    fn bits(self) -> uint32x4_t {
        neon!(vreinterpretq_u32_f32(self.0))
    }

    #[inline(always)]
    fn from_bits(bits: uint32x4_t) -> Self {
        Self(neon!(vreinterpretq_f32_u32(bits)))
    }
}

impl Vector for F32x4 {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(neon!(vfmaq_f32(addend.0, self.0, factor.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(neon!(vbslq_f32(
            vcgtq_f32(self.0, other.0),
            self.0,
            other.0
        )))
    }

    #[inline(always)]
    fn shift_to_exponent(self) -> Self {
        Self::from_bits(neon!(vshlq_n_u32::<23>(self.bits())))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self(neon!(vsqrtq_f32(self.0)))
    }

    #[inline(always)]
    fn int_to_float(self) -> Self {
        Self(neon!(vcvtq_f32_s32(vreinterpretq_s32_f32(self.0))))
    }

    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        Self::from_bits(neon!(vrshrq_n_u32::<16>(self.bits())))
    }

    #[inline(always)]
    fn pair_halves(self, second: Self) -> Self {
        Self::from_bits(neon!(vsliq_n_u32::<16>(self.bits(), second.bits())))
    }

    #[inline(always)]
    unsafe fn store_ptr(self, to: *mut f32) {
        // SAFETY: the caller promises room.
        unsafe { vst1q_f32(to, self.0) }
    }

    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u16) {
        // SAFETY: the caller promises room.
        unsafe { vst1_u16(to, vmovn_u32(self.bits())) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        // SAFETY: the caller promises room.
        unsafe {
            let halves = vmovn_u32(self.bits());
            let bytes = vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves)));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(bytes));
        }
    }
}

// 32 registers: 24 accumulators.
impl Simd for Neon {
    type Vector = F32x4;
    const LANES: usize = 4;
    const MR: usize = 12;

    #[inline(never)]
    fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F32x4 {
        F32x4(neon!(vdupq_n_f32(value)))
    }

    #[inline(always)]
    unsafe fn load_ptr(self, from: *const f32) -> F32x4 {
        // SAFETY: the caller promises a whole vector.
        F32x4(unsafe { vld1q_f32(from) })
    }

    #[inline(always)]
    unsafe fn transpose_8x8(
        self,
        from: *const f32,
        from_stride: usize,
        to: *mut f32,
        to_stride: usize,
    ) {
        for (row, column) in [(0, 0), (0, 4), (4, 0), (4, 4)] {
            // SAFETY: each quarter is within the blocks that the caller promises.
            unsafe {
                let load = |i: usize| vld1q_f32(from.add((row + i) * from_stride + column));
                let even = vzipq_f32(load(0), load(2));
                let odd = vzipq_f32(load(1), load(3));
                let first = vzipq_f32(even.0, odd.0);
                let last = vzipq_f32(even.1, odd.1);
                for (i, vector) in [first.0, first.1, last.0, last.1].into_iter().enumerate() {
                    vst1q_f32(to.add((column + i) * to_stride + row), vector);
                }
            }
        }
    }

    #[inline(always)]
    fn f16_to_f32(self, from: &[u8; 16]) -> [f32; 8] {
        // SAFETY: the instructions are NEON's, the load takes any alignment, and the sizes match.
        unsafe {
            let low: float32x4_t;
            let high: float32x4_t;
            asm!(
                "fcvtl {low:v}.4s, {halves:v}.4h",
                "fcvtl2 {high:v}.4s, {halves:v}.8h",
                halves = in(vreg) vld1q_u8(from.as_ptr()),
                low = out(vreg) low,
                high = out(vreg) high,
                options(pure, nomem, nostack),
            );
            std::mem::transmute::<[float32x4_t; 2], [f32; 8]>([low, high])
        }
    }

    #[inline(always)]
    fn sum(self, vector: F32x4) -> f32 {
        neon!(vaddvq_f32(vector.0))
    }

    #[inline(always)]
    fn largest(self, vector: F32x4) -> f32 {
        neon!(vmaxvq_f32(vector.0))
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack)) }
    }
}
