//! A host's Direct3D 12 device as a wgpu one. The work goes to a new queue on it, so the host's own are never touched.

use wgpu::hal::api::Dx12;
use windows::Win32::Graphics::Direct3D12 as d3d;
use windows::Win32::Graphics::Dxgi::Common::DXGI_SAMPLE_DESC;
use windows::core::Interface;

use super::abi::{D3D12Parameters, Handle};
use super::lending::{hosted, wanted_of};
use super::{Failure, Outcome, invalid, out_of_order};
use crate::WgpuHost;

fn failed(why: impl std::fmt::Display) -> Failure {
    out_of_order(format!("the host's Direct3D 12 device cannot be used: {why}"))
}

/// A buffer that the host's callback makes, and that its other callback is given when wgpu is done with it.
unsafe fn buffer(
    host: &D3D12Parameters,
    device: &wgpu::Device,
    descriptor: &wgpu::BufferDescriptor,
) -> Option<wgpu::Buffer> {
    let heap = d3d::D3D12_HEAP_PROPERTIES { Type: d3d::D3D12_HEAP_TYPE_DEFAULT, ..Default::default() };
    let wanted = d3d::D3D12_RESOURCE_DESC {
        Dimension: d3d::D3D12_RESOURCE_DIMENSION_BUFFER,
        Width: descriptor.size,
        Height: 1,
        DepthOrArraySize: 1,
        MipLevels: 1,
        SampleDesc: DXGI_SAMPLE_DESC { Count: 1, Quality: 0 },
        Layout: d3d::D3D12_TEXTURE_LAYOUT_ROW_MAJOR,
        Flags: d3d::D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS,
        ..Default::default()
    };
    // SAFETY: the callbacks are the host's. wgpu gets a reference of its own, and the host's is handed back to it.
    unsafe {
        let (raw, destroy) = (device.as_hal::<Dx12>()?.raw_device().as_raw(), host.destroy_resource_callback?);
        let made = host.create_committed_resource_callback?(
            raw,
            (&raw const heap).cast(),
            0,
            (&raw const wanted).cast(),
            0,
            std::ptr::null(),
            host.create_user_context,
        );
        let (resource, addresses) = (
            d3d::ID3D12Resource::from_raw_borrowed(&made)?.clone(),
            [made, host.destroy_user_context].map(|pointer| pointer as usize),
        );
        let release = Box::new(move || destroy(addresses[0] as Handle, addresses[1] as Handle));
        Some(device.create_buffer_from_hal::<Dx12>(
            wgpu::hal::dx12::Device::buffer_from_raw(resource, descriptor.size, Some(release)),
            descriptor,
        ))
    }
}

/// # Safety
/// The device must be null or the host's.
pub unsafe fn wrap(host: D3D12Parameters) -> Outcome<WgpuHost> {
    if host.create_committed_resource_callback.is_some() != host.destroy_resource_callback.is_some() {
        return Err(invalid("D3D12Parameters has one of its two memory callbacks"));
    }
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::DX12,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    // SAFETY: the device is the host's, and wgpu refuses it for any adapter but its own.
    let (device, queue) = unsafe {
        match d3d::ID3D12Device::from_raw_borrowed(&host.device) {
            Some(raw) => {
                let queue: d3d::ID3D12CommandQueue = raw.CreateCommandQueue(&Default::default()).map_err(failed)?;
                let open = |adapter: wgpu::Adapter| {
                    let wanted = wanted_of(&adapter);
                    let opened = adapter.as_hal::<Dx12>()?.device_from_raw(
                        raw.clone(),
                        queue.clone(),
                        wanted.required_features,
                        &wanted.required_limits,
                        &wanted.memory_hints,
                    );
                    adapter.create_device_from_hal(opened.ok()?, &wanted).ok()
                };
                pollster::block_on(instance.enumerate_adapters(wgpu::Backends::DX12))
                    .into_iter()
                    .find_map(open)
                    .ok_or_else(|| failed("no adapter accepts it"))?
            }
            None => {
                let best = wgpu::RequestAdapterOptions {
                    power_preference: wgpu::PowerPreference::HighPerformance,
                    ..Default::default()
                };
                let adapter = pollster::block_on(instance.request_adapter(&best)).map_err(failed)?;
                pollster::block_on(adapter.request_device(&wanted_of(&adapter))).map_err(failed)?
            }
        }
    };
    let lent = hosted(device.clone(), queue);
    // SAFETY: the callbacks are the host's.
    Ok(if host.destroy_resource_callback.is_some() {
        lent.buffers(move |descriptor| unsafe { buffer(&host, &device, descriptor) })
    } else {
        lent
    })
}
