//! What a host lends an instance: its device, its queues and its memory callbacks.

use super::abi::Base;
use super::plugins::Plugin;
use super::{Outcome, chain};
use crate::{DeviceKind, EngineBuilder};

/// Something to undo once an instance's engine is gone.
pub struct Kept(Option<Box<dyn FnOnce() + Send + Sync>>);

impl Kept {
    pub fn until(undo: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(undo)))
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|undo| undo());
    }
}

#[derive(Default)]
pub struct Loan {
    /// Whether the engine runs on a device that the host named or lent.
    pub has_device: bool,
    /// Whether its queue is one that the host also uses, with no way to take turns.
    pub shares_queue: bool,
    pub kept: Vec<Kept>,
}

#[cfg(feature = "wgpu")]
pub fn wanted_of(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
    let required_features = adapter.features() & (wgpu::Features::SHADER_F16 | wgpu::Features::SUBGROUP);
    wgpu::DeviceDescriptor {
        required_features,
        required_limits: adapter.limits(),
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    }
}

/// The wgpu side of it is ours, so its errors must not panic.
#[cfg(feature = "wgpu")]
pub fn hosted(device: wgpu::Device, queue: wgpu::Queue) -> crate::WgpuHost {
    device.on_uncaptured_error(std::sync::Arc::new(|error| tracing::warn!("{error}")));
    crate::WgpuHost::new(device, queue)
}

/// In order: a context shared with a chained graphics queue, the host's context, or its card's primary one.
#[cfg(feature = "cuda")]
unsafe fn cuda(chain: *const Base, kept: &mut Vec<Kept>) -> Outcome<crate::CudaHost> {
    use super::abi::{CudaParameters, D3D12Parameters, Handle, VulkanParameters};
    // SAFETY: the chain, and all that it points to, are the host's.
    unsafe {
        let cuda = chain::find::<CudaParameters>(chain).unwrap_or_default();
        let mut host = crate::CudaHost::new(super::creation::count("CudaParameters::device", cuda.device)? as usize);
        host = if cuda.context.is_null() { host } else { host.context(cuda.context) };
        host = match (cuda.malloc_callback, cuda.free_callback) {
            (Some(malloc), Some(free)) => host.allocator(
                move |bytes| {
                    let (mut address, cuda) = (0, &cuda);
                    (malloc(&mut address, bytes, cuda.device, 0, 0, cuda.malloc_user_context) == 0).then_some(address)
                },
                move |address| _ = free(address, { cuda }.free_user_context),
            ),
            (None, None) => host,
            _ => return Err(super::invalid("CudaParameters has one of cudaMallocCallback and cudaFreeCallback")),
        };
        host = host.report(move |address, bytes, made| {
            let cuda = &cuda;
            let (report, context) = if made {
                (cuda.malloc_report_callback, cuda.malloc_report_user_context)
            } else {
                (cuda.free_report_callback, cuda.free_report_user_context)
            };
            report.into_iter().for_each(|report| report(address, bytes, context));
        });

        let d3d12 = chain::find::<D3D12Parameters>(chain).filter(|d3d12| !d3d12.queue.is_null());
        let vulkan = chain::find::<VulkanParameters>(chain).filter(|vulkan| !vulkan.queue.is_null());
        let shared: Option<Outcome<_>> = match (d3d12, vulkan) {
            (None, None) => None,
            _ if !cfg!(windows) => Some(Err(super::invalid("only Windows has them"))),
            _ if let Some((context, release)) = super::scheduling::shared_context(d3d12, vulkan) => {
                kept.push(release);
                Some(Ok(host.clone().context(context as Handle)))
            }
            (Some(d3d12), _) => Some(Ok(host.clone().in_d3d12(d3d12.queue))),
            #[cfg(all(feature = "wgpu", not(target_vendor = "apple")))]
            (_, Some(vulkan)) => Some(
                super::vulkan::external_queue(&vulkan)
                    .map(|(data, release)| (kept.push(release), host.clone().in_vulkan(data)).1),
            ),
            #[cfg(not(all(feature = "wgpu", not(target_vendor = "apple"))))]
            _ => Some(Err(super::invalid("this build leaves Vulkan out"))),
        };
        match shared {
            // The host's stream belongs to its own context.
            Some(Ok(shared)) => return Ok(shared),
            Some(Err(why)) => {
                tracing::warn!("there is no CUDA-in-Graphics context ({}), so a plain one is used", why.1)
            }
            None => {}
        }
        Ok(if cuda.stream.is_null() { host } else { host.stream(cuda.stream) })
    }
}

/// Gives the builder whatever the chain has for this plugin's API. It ignores the other APIs' structs.
pub unsafe fn borrow(plugin: &Plugin, chain: *const Base, builder: EngineBuilder) -> Outcome<(EngineBuilder, Loan)> {
    let mut loan = Loan { has_device: true, ..Loan::default() };
    // SAFETY: the chain is the host's.
    let builder = unsafe {
        match plugin.kind {
            #[cfg(feature = "cuda")]
            DeviceKind::Cuda => builder.cuda_host(cuda(chain, &mut loan.kept)?),
            #[cfg(all(feature = "wgpu", not(target_vendor = "apple")))]
            DeviceKind::Vulkan
                if let Some(host) = chain::find::<super::abi::VulkanParameters>(chain)
                    && (!host.device.is_null()
                        || host.allocate_memory_callback.is_some()
                        || host.free_memory_callback.is_some()) =>
            {
                let guard = chain::find::<super::abi::RushlightQueueParameters>(chain).unwrap_or_default();
                loan.shares_queue = !host.device.is_null()
                    && super::vulkan::queue_of(&host) == host.queue
                    && guard.lock_queue.is_none();
                builder.wgpu_host(super::vulkan::wrap(host, guard)?)
            }
            #[cfg(all(feature = "wgpu", windows))]
            DeviceKind::D3d12 if let Some(host) = chain::find::<super::abi::D3D12Parameters>(chain) => {
                builder.wgpu_host(super::d3d12::wrap(host)?)
            }
            _ => return Ok((builder, Loan::default())),
        }
    };
    Ok((builder, loan))
}
