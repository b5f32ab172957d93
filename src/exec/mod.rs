//! Running graphs on devices.
//!
//! [`Executable::compile`] prepares a graph for one [`Executor`], [`Executable::bind`] gives it a
//! request's constants, and [`Executable::run`] runs one step.

pub(crate) mod candle;
#[allow(
    unsafe_code,
    reason = "SIMD instructions, and tasks that write disjoint parts of one buffer"
)]
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code, reason = "calls to the driver")]
pub(crate) mod cuda;
#[cfg(all(windows, any(feature = "cuda", feature = "wgpu")))]
mod dxgi;
mod executable;
mod executor;
mod footprint;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod hardware;
mod probe;
mod profile;
#[cfg(test)]
pub(crate) mod tests;
mod tracker;
mod weight_cache;
#[cfg(feature = "wgpu")]
#[allow(
    unsafe_code,
    reason = "shaders without added checks, and the drivers' memory figures"
)]
pub(crate) mod wgpu;

pub(crate) use executable::Executable;
pub use executor::KernelCheck;
pub(crate) use executor::{Executor, JobContext, Residency, WeightResidency};
pub use footprint::StepCost;
pub(crate) use footprint::{ArenaSize, Footprint, Sizing};
pub(crate) use hardware::{DeviceProperties, ExecutorOptions, Hardware, MemoryInfo};
pub(crate) use probe::cross_check;
pub use profile::OpTime;
pub use tracker::Created;
pub(crate) use weight_cache::WeightKey;
