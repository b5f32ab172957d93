//! The executor for any vendor's GPU: the kernels of `kernels/wgsl`, through Vulkan, Direct3D 12 or
//! Metal.

mod adapter;
mod backend;
mod capabilities;
mod device;
mod dispatch;
mod host;
mod launches;
mod pixels;
mod region;
mod shader;

pub(crate) use adapter::{Adapter, adapters};
#[cfg(test)]
pub(super) use capabilities::Capabilities;
pub(crate) use capabilities::typical_sizing;
pub use host::WgpuHost;
pub(crate) use pixels::surface;
