//! The CUDA executor: the kernels of `kernels/cuda`, on NVIDIA's driver alone.

mod arguments;
mod backend;
mod context;
mod driver;
mod host;
mod launches;
mod target;
#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests;

pub(crate) use backend::{CudaDevice, devices};
pub use host::CudaHost;
pub(crate) use target::typical_sizing;
