//! Running an engine on a host's device, with the host's queues and memory callbacks.

use super::cleanup::Cleanup;
use super::error::Result;
use super::typed::Base;
use crate::{DeviceKind, EngineBuilder};

/// A device that the host named or shared. It must outlive the engine.
#[derive(Default)]
pub struct SharedDevice {
    /// The engine submits to a queue that the host also uses, and there is no lock for it.
    pub has_unsynchronized_queue: bool,
    _cleanup: Option<Cleanup>,
}

/// Gives the builder whatever the chain has for the API `kind`, and ignores the other APIs'
/// structs. There is no [`SharedDevice`] if the host leaves the choice of device to the plugin.
pub unsafe fn attach(
    kind: DeviceKind,
    chain: *const Base,
    builder: EngineBuilder,
) -> Result<(EngineBuilder, Option<SharedDevice>)> {
    // SAFETY: the chain, and all that it points to, are the host's.
    unsafe {
        match kind {
            #[cfg(feature = "cuda")]
            DeviceKind::Cuda => {
                let (host, cleanup) = super::cuda::cuda_host(chain)?;
                let device = SharedDevice {
                    has_unsynchronized_queue: false,
                    _cleanup: cleanup,
                };
                Ok((builder.cuda_host(host), Some(device)))
            }
            #[cfg(all(feature = "wgpu", not(target_vendor = "apple")))]
            DeviceKind::Vulkan if let Some(vulkan) = super::vulkan::VulkanHost::find(chain) => {
                let device = SharedDevice {
                    has_unsynchronized_queue: vulkan.has_unsynchronized_queue(),
                    _cleanup: None,
                };
                Ok((builder.wgpu_host(vulkan.wrap()?), Some(device)))
            }
            #[cfg(all(feature = "wgpu", windows))]
            DeviceKind::D3d12 if let Some(parameters) = super::chain::find(chain) => {
                let host = super::d3d12::wrap(parameters)?;
                Ok((builder.wgpu_host(host), Some(SharedDevice::default())))
            }
            _ => Ok((builder, None)),
        }
    }
}
