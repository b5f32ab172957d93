//! One small vector interface, so that each kernel is written once for every instruction set.
//!
//! A [`Simd`] value is proof that the CPU has the instructions: only a checked constructor makes
//! one, and only it makes vectors.

mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, Div, Mul, Sub};

pub(super) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512};

/// The most lanes that any vector has.
pub(super) const MAX_LANES: usize = 16;

pub(super) trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self · factor + addend`.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The larger lane; `other`'s if either is NaN.
    fn max(self, other: Self) -> Self;

    /// Each lane's bits, shifted left by 23.
    fn shift_to_exponent(self) -> Self;

    /// # Safety
    /// A whole vector must be writable at `to`.
    unsafe fn write(self, to: *mut f32);
}

pub(super) trait Simd: Copy + Send + Sync + 'static {
    type V: Vector;
    const LANES: usize;
    /// Rows in a tile of the matrix product: as many as leave its sums in registers.
    const ROWS: usize;
    /// Columns in such a tile.
    const PANEL: usize = 2 * Self::LANES;

    /// Runs `f`, which must be `#[inline(always)]`, compiled for these instructions.
    fn enter<R>(self, f: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;

    /// # Safety
    /// A whole vector must be readable at `from`, which need not be aligned.
    unsafe fn read(self, from: *const f32) -> Self::V;

    /// Copies an 8×8 block with rows and columns exchanged.
    ///
    /// # Safety
    /// Eight rows of eight must be readable at `from`, and writable at `to`, at the given strides.
    #[inline(always)]
    unsafe fn transpose(self, from: *const f32, from_stride: usize, to: *mut f32, to_stride: usize) {
        for (row, column) in (0..64).map(|i| (i / 8, i % 8)) {
            // SAFETY: both indices are under eight.
            unsafe { *to.add(column * to_stride + row) = *from.add(row * from_stride + column) };
        }
    }

    /// Widens eight little-endian f16 values.
    #[inline(always)]
    fn widen_f16(self, from: &[u8; 16]) -> [f32; 8] {
        std::array::from_fn(|i| half::f16::from_le_bytes([from[2 * i], from[2 * i + 1]]).to_f32())
    }

    /// Hints that `address`, which need not be valid, will be read soon.
    #[inline(always)]
    fn prefetch<T>(self, _address: *const T) {}

    /// The start of `from`, with zeros in the lanes that it does not reach.
    #[inline(always)]
    fn load(self, from: &[f32]) -> Self::V {
        if from.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { self.read(from.as_ptr()) }
        } else {
            // SAFETY: the array holds the widest vector.
            unsafe { self.read(padded(from).as_ptr()) }
        }
    }

    /// Writes as many lanes as `to` has room for.
    #[inline(always)]
    fn store(self, to: &mut [f32], vector: Self::V) {
        if to.len() >= Self::LANES {
            // SAFETY: the length was just checked.
            unsafe { vector.write(to.as_mut_ptr()) };
        } else {
            to.copy_from_slice(&self.lanes(vector)[..to.len()]);
        }
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self, vector: Self::V) -> [f32; MAX_LANES] {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: the array holds the widest vector.
        unsafe { vector.write(lanes.as_mut_ptr()) };
        lanes
    }

    /// 2ˣ for `x` up to 127, within 2e-7 of its value. Results stop at 2⁻¹⁰⁰, clear of the slow denormals.
    ///
    /// Adding 1.5·2²³ rounds `x` to a whole `n` in the low bits, from where it is shifted into the
    /// exponent. A least-squares polynomial gives 2^(x − n) on [−½, ½].
    #[inline(always)]
    fn exp2(self, x: Self::V) -> Self::V {
        let x = self.splat(-100.0).max(x);
        let rounder = self.splat(12_582_912.0 + 127.0);
        let rounded = x + rounder;
        let fraction = x - (rounded - rounder);
        let mut power = self.splat(0.001_321_87);
        for coefficient in [0.009_671_7, 0.055_508_93, 0.240_222_38, 0.693_146_9, 1.0] {
            power = power.mul_add(fraction, self.splat(coefficient));
        }
        power * rounded.shift_to_exponent()
    }
}

#[cold]
fn padded(values: &[f32]) -> [f32; MAX_LANES] {
    let mut lanes = [0.0; MAX_LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

/// The body of a kernel's inner routine: compiles `$body` for `$simd`'s instructions.
macro_rules! vectorised {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(super) use vectorised;
