//! Vectors as plain arrays, which the compiler maps to whatever the target always has: NEON, or
//! SSE2.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use super::traits::{Simd, Vector};

/// The sizes are parameters so that tests can run AVX-512's tile shapes on any machine.
#[derive(Clone, Copy, Debug)]
pub(in crate::exec::cpu) struct Portable<const LANES: usize = 4, const MR: usize = 6>;

#[derive(Clone, Copy)]
pub(in crate::exec::cpu) struct ArrayVector<const N: usize>([f32; N]);

macro_rules! impl_operator {
    ($trait:ident, $method:ident) => {
        impl<const N: usize> $trait for ArrayVector<N> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(from_fn(|i| self.0[i].$method(other.0[i])))
            }
        }
    };
}

impl_operator!(Add, add);
impl_operator!(Sub, sub);
impl_operator!(Mul, mul);
impl_operator!(Div, div);

impl<const N: usize> Vector for ArrayVector<N> {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // Without the instruction, a fused multiply-add is a slow library call.
        if cfg!(target_arch = "aarch64") {
            Self(from_fn(|i| self.0[i].mul_add(factor.0[i], addend.0[i])))
        } else {
            self * factor + addend
        }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(from_fn(|i| {
            if self.0[i] > other.0[i] {
                self.0[i]
            } else {
                other.0[i]
            }
        }))
    }

    #[inline(always)]
    fn shift_to_exponent(self) -> Self {
        Self(from_fn(|i| f32::from_bits(self.0[i].to_bits() << 23)))
    }

    #[inline(always)]
    unsafe fn store_ptr(self, to: *mut f32) {
        // SAFETY: the caller promises room for the vector.
        unsafe { to.cast::<[f32; N]>().write_unaligned(self.0) }
    }
}

impl<const LANES: usize, const MR: usize> Simd for Portable<LANES, MR> {
    type Vector = ArrayVector<LANES>;
    const LANES: usize = LANES;
    const MR: usize = MR;

    #[inline(never)]
    fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R {
        f()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        ArrayVector([value; LANES])
    }

    #[inline(always)]
    unsafe fn load_ptr(self, from: *const f32) -> Self::Vector {
        // SAFETY: the caller promises a whole vector.
        ArrayVector(unsafe { from.cast::<[f32; LANES]>().read_unaligned() })
    }
}
