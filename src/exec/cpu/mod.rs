//! The CPU executor: tuned kernels on views of one arena, run on the engine's own threads.

mod arithmetic;
mod attention;
mod conv;
mod copy;
mod cores;
mod decode;
mod epilogue;
mod executor;
mod gemm;
mod kernels;
mod linear;
mod matrix;
mod memory;
mod norm;
mod pack;
mod pack_int8;
mod pages;
mod rope;
mod simd;
mod softmax;
mod split;
mod threads;
mod winograd;
mod winograd_steps;
mod winograd_transforms;
mod winograd_weights;
mod workers;

pub(crate) use executor::Cpu;
pub(crate) use kernels::instruction_set;
