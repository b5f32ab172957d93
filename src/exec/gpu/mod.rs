//! What the CUDA and wgpu executors share: the lowering of instructions to kernel variants, memory,
//! resident and streamed weights, and submissions of bounded time. A [`Gpu`] supplies only its
//! [`Target`], buffers and launches.

mod compiler;
mod context;
mod device;
mod executor;
mod kernel;
mod memory;
mod params;
mod program;
mod sizing;
mod slicer;
mod target;
mod weights;

pub(super) use device::{Cost, Gpu, KernelWeights, LaunchRange, Repack};
pub(super) use executor::start;
pub(super) use kernel::{Attention, Elementwise, Gemm, GroupNorm, Kernel, Norm, Rope, StridedCopy};
pub(super) use memory::{BufferSlice, Memory};
pub(super) use params::*;
pub(super) use target::{AttentionVariant, GemmVariant, Target, WeightInfo};
