//! What the CUDA and wgpu executors share: the lowering of instructions to kernel variants, their
//! self-check and autotuning, memory, resident and streamed weights, and submissions of bounded
//! time. A [`Gpu`] supplies only its [`Target`], buffers and launches.

mod autotune;
mod compiler;
mod context;
mod cost;
mod device;
mod executor;
mod journal;
mod kernel;
mod memory;
mod params;
mod piece;
mod program;
mod runner;
mod selector;
mod self_check;
mod sizing;
mod slabs;
mod slicer;
mod target;
mod variant;
mod verdicts;
mod weights;

#[cfg(feature = "wgpu")]
pub(super) use device::TUNING_LIMIT;
pub(super) use device::{Cost, Gpu, KernelWeights, LaunchRange, Repack};
pub(super) use executor::start;
pub(super) use kernel::{Attention, Elementwise, Gemm, GroupNorm, Kernel, Norm, Rope, StridedCopy};
pub(super) use memory::{BufferSlice, Memory};
pub(super) use params::*;
pub(super) use target::Target;
pub(super) use variant::{AttentionVariant, GemmProblem, GemmVariant, Tile, Variant};
pub(super) use verdicts::Verdicts;
