//! `C = A · B` or `C += A · B`: the GEMM that every compute-bound kernel is built on, in f32, bf16,
//! int16 or int8. `C` is always f32.
//!
//! Every instruction set multiplies 32-bit *words*, each of which holds one, two or four values
//! along `k`. So one macrokernel serves them all, and a [`Layout`] says what the words mean.
//!
//! This folder, `simd` and `matrix.rs` use nothing else of the crate, so that their tests can be
//! cross-compiled in seconds.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "aarch64")]
mod arm;
mod convert;
mod dot;
#[cfg(test)]
mod emulated;
mod layout;
mod macrokernel;
mod self_check;
mod sets;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use convert::{INT16_NORM, MIN_SQUARES, convert_panel, convert_row, quantize_block};
pub(super) use dot::Fma;
pub(super) use layout::{BLOCK, BLOCK_WORDS, Format, Layout};
pub(super) use macrokernel::{Gemm, Lhs, MAX_NR, Update};
pub(super) use self_check::self_check;
pub(super) use sets::{Gemms, SetVisitor, visit_sets};
