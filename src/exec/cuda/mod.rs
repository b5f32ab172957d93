//! The CUDA executor: the kernels of `kernels/cuda`, on NVIDIA's driver alone.

mod arguments;
mod backend;
mod context;
mod cublas;
mod driver;
mod host;
mod launches;
mod ptx;
mod target;
mod tensor_map;

pub(crate) use backend::{CudaDevice, devices};
pub(crate) use cublas::is_installed as cublas_is_installed;
pub use host::CudaHost;
pub(crate) use target::typical_sizing;
