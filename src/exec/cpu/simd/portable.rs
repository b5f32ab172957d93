//! Vectors as plain arrays, which the compiler maps to whatever the target always has.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use super::traits::{Simd, Vector};

/// The sizes are parameters so that tests can run AVX-512's tile shapes on any machine.
#[derive(Clone, Copy, Debug)]
pub(in crate::exec::cpu) struct Portable<const LANES: usize = 4, const MR: usize = 6>;

#[derive(Clone, Copy)]
pub(in crate::exec::cpu) struct ArrayVector<const N: usize>(pub [f32; N]);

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
        self * factor + addend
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
    fn sqrt(self) -> Self {
        Self(self.0.map(f32::sqrt))
    }

    #[inline(always)]
    fn int_to_float(self) -> Self {
        Self(self.0.map(|lane| lane.to_bits() as i32 as f32))
    }

    #[inline(always)]
    fn round_to_bf16(self) -> Self {
        let round = |lane: f32| f32::from_bits(lane.to_bits().wrapping_add(0x8000) >> 16);
        Self(self.0.map(round))
    }

    #[inline(always)]
    fn pair_halves(self, second: Self) -> Self {
        Self(from_fn(|i| {
            f32::from_bits(self.0[i].to_bits() & 0xFFFF | second.0[i].to_bits() << 16)
        }))
    }

    #[inline(always)]
    unsafe fn store_ptr(self, to: *mut f32) {
        // SAFETY: the caller promises room for the vector.
        unsafe { to.cast::<[f32; N]>().write_unaligned(self.0) }
    }

    #[inline(always)]
    unsafe fn store_halves(self, to: *mut u16) {
        let halves = self.0.map(|lane| lane.to_bits() as u16);
        // SAFETY: the caller promises room for them.
        unsafe { to.cast::<[u16; N]>().write_unaligned(halves) }
    }

    #[inline(always)]
    unsafe fn store_bytes(self, to: *mut u8) {
        let bytes = self.0.map(|lane| lane.to_bits() as u8);
        // SAFETY: the caller promises room for them.
        unsafe { to.cast::<[u8; N]>().write(bytes) }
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
