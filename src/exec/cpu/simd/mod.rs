//! One small vector interface, so that each kernel is written once for every instruction set.

#[cfg(target_arch = "aarch64")]
mod arm;
mod portable;
mod traits;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub(super) use arm::{F32x4, Neon};
#[cfg(test)]
pub(super) use portable::ArrayVector;
pub(super) use portable::Portable;
pub(super) use traits::{MAX_LANES, ROUNDER, Simd, Vector, vectorized};
#[cfg(target_arch = "x86_64")]
pub(super) use x86::{Avx2, Avx512, F32x8, F32x16};
