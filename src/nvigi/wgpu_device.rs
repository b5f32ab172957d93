//! The wgpu setup that the Vulkan and Direct3D 12 plugins share.

use std::sync::Arc;

use crate::WgpuHost;

pub fn new_instance(backends: wgpu::Backends) -> wgpu::Instance {
    wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    })
}

/// Asks for the adapter's own limits, and for the features that the engine can use.
pub fn descriptor(adapter: &wgpu::Adapter) -> wgpu::DeviceDescriptor<'static> {
    let useful_features = wgpu::Features::SHADER_F16 | wgpu::Features::SUBGROUP;
    wgpu::DeviceDescriptor {
        required_features: adapter.features() & useful_features,
        required_limits: adapter.limits(),
        memory_hints: wgpu::MemoryHints::MemoryUsage,
        ..Default::default()
    }
}

/// Opens a new device on the fastest adapter.
pub fn open_fastest(
    instance: &wgpu::Instance,
) -> Result<(wgpu::Device, wgpu::Queue), Box<dyn std::error::Error>> {
    let options = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    let adapter = pollster::block_on(instance.request_adapter(&options))?;
    Ok(pollster::block_on(
        adapter.request_device(&descriptor(&adapter)),
    )?)
}

/// The wgpu device is this library's, not the host's, so its errors are logged and do not panic.
pub fn into_host(device: wgpu::Device, queue: wgpu::Queue) -> WgpuHost {
    device.on_uncaptured_error(Arc::new(|error| tracing::warn!("{error}")));
    WgpuHost::new(device, queue)
}
