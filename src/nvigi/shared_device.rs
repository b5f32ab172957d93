//! Running an engine on a host's device, with the host's queues and memory callbacks.

use super::cleanup::Cleanup;
use super::error::Result;
use super::typed::Base;
use crate::{DeviceInfo, DeviceKind, EngineBuilder};

/// A device that the host named or shared. It must outlive the engine.
#[derive(Default)]
pub struct SharedDevice {
    /// The engine submits to a queue that the host also uses, and there is no lock for it.
    pub has_unsynchronized_queue: bool,
    _cleanup: Option<Cleanup>,
}

/// The device of `kind` that is the same GPU as the host's Direct3D 12 device, and its ordinal.
pub unsafe fn d3d12_twin(kind: DeviceKind, chain: *const Base) -> Option<(usize, DeviceInfo)> {
    // SAFETY: the chain and its device are the host's.
    let luid = unsafe { host_luid(chain) }?;
    let devices = kind.devices().into_iter().enumerate();
    let mut usable = devices.filter_map(|(ordinal, device)| Some((ordinal, device.ok()?)));
    usable.find(|(_, device)| device.luid == Some(luid))
}

#[cfg(all(feature = "wgpu", windows))]
unsafe fn host_luid(chain: *const Base) -> Option<u64> {
    // SAFETY: the chain and its device are the host's.
    unsafe { super::d3d12::luid(&super::chain::find(chain)?) }
}

#[cfg(not(all(feature = "wgpu", windows)))]
unsafe fn host_luid(_: *const Base) -> Option<u64> {
    None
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
                let twin = d3d12_twin(kind, chain).map(|(ordinal, _)| ordinal);
                let (host, cleanup) = super::cuda::cuda_host(chain, twin.unwrap_or(0))?;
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
