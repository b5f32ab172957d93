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
// On Apple's systems wgpu leaves out naga's SPIR-V writer.
#[cfg(all(test, not(target_vendor = "apple")))]
mod tests;

pub(crate) use adapter::{Adapter, adapters};
#[cfg(test)]
pub(super) use capabilities::Capabilities;
pub(crate) use capabilities::typical_sizing;
pub use host::WgpuHost;
pub(crate) use pixels::surface;
