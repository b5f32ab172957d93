//! The CPU executor: tuned f32 kernels on views of one arena, run on the engine's own threads.

mod attention;
mod conv;
mod copy;
mod epilogue;
mod executor;
mod gemm;
mod kernels;
mod linear;
mod memory;
mod norm;
mod pack;
mod rope;
mod simd;
mod split;
mod threads;
mod winograd;
mod winograd_transforms;
mod workers;

pub(crate) use executor::Cpu;
pub(crate) use kernels::instruction_set;
