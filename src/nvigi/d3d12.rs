//! Wrapping a host's Direct3D 12 device as a wgpu device.
//!
//! Work goes to a new queue on the device, so the host's own queues are never touched.

use std::fmt::Display;

use wgpu::hal::api::Dx12;
use windows::Win32::Graphics::Direct3D12 as d3d;
use windows::Win32::Graphics::Dxgi::Common::DXGI_SAMPLE_DESC;
use windows::core::Interface;

use super::abi::{D3D12Parameters, Handle};
use super::error::{AbiError, Result, invalid_parameter, invalid_state};
use super::wgpu_device;
use crate::WgpuHost;

fn device_error(reason: impl Display) -> AbiError {
    invalid_state(format!(
        "the host's Direct3D 12 device cannot be used: {reason}"
    ))
}

/// # Safety
/// The device must be null or the host's.
pub unsafe fn wrap(parameters: D3D12Parameters) -> Result<WgpuHost> {
    let has_callbacks = parameters.create_committed_resource_callback.is_some();
    if has_callbacks != parameters.destroy_resource_callback.is_some() {
        return Err(invalid_parameter(
            "D3D12Parameters has one of its two memory callbacks",
        ));
    }
    let instance = wgpu_device::new_instance(wgpu::Backends::DX12);
    // SAFETY: the device is null or the host's.
    let raw_device = unsafe { d3d::ID3D12Device::from_raw_borrowed(&parameters.device) };
    let (device, queue) = match raw_device {
        Some(raw_device) => open_host_device(&instance, raw_device)?,
        None => wgpu_device::open_fastest(&instance).map_err(device_error)?,
    };
    let host = wgpu_device::into_host(device.clone(), queue);
    if !has_callbacks {
        return Ok(host);
    }
    // SAFETY: the callbacks are the host's.
    Ok(host.buffers(move |descriptor| unsafe { create_buffer(&parameters, &device, descriptor) }))
}

/// The LUID of the host's GPU, as [`DeviceInfo::luid`](crate::DeviceInfo::luid) has it.
///
/// # Safety
/// The device must be null or the host's.
pub unsafe fn luid(parameters: &D3D12Parameters) -> Option<u64> {
    // SAFETY: the caller vouches for the device.
    let luid =
        unsafe { d3d::ID3D12Device::from_raw_borrowed(&parameters.device)?.GetAdapterLuid() };
    Some((luid.HighPart as u64) << 32 | u64::from(luid.LowPart))
}

fn open_host_device(
    instance: &wgpu::Instance,
    raw_device: &d3d::ID3D12Device,
) -> Result<(wgpu::Device, wgpu::Queue)> {
    // SAFETY: the default description is valid, and asks for a direct queue.
    let raw_queue = unsafe { raw_device.CreateCommandQueue(&Default::default()) };
    let raw_queue: d3d::ID3D12CommandQueue = raw_queue.map_err(device_error)?;
    let adapters = pollster::block_on(instance.enumerate_adapters(wgpu::Backends::DX12));
    adapters
        .iter()
        .find_map(|adapter| open_on_adapter(adapter, raw_device, &raw_queue))
        .ok_or_else(|| device_error("no adapter accepts it"))
}

fn open_on_adapter(
    adapter: &wgpu::Adapter,
    raw_device: &d3d::ID3D12Device,
    raw_queue: &d3d::ID3D12CommandQueue,
) -> Option<(wgpu::Device, wgpu::Queue)> {
    let descriptor = wgpu_device::descriptor(adapter);
    // SAFETY: the queue is the device's, and wgpu rejects the device for any adapter but its own.
    unsafe {
        let hal_device = adapter.as_hal::<Dx12>()?.device_from_raw(
            raw_device.clone(),
            raw_queue.clone(),
            descriptor.required_features,
            &descriptor.required_limits,
            &descriptor.memory_hints,
        );
        adapter
            .create_device_from_hal(hal_device.ok()?, &descriptor)
            .ok()
    }
}

/// Creates a buffer through the host's callback. The host's other callback destroys it when wgpu is
/// done with it.
unsafe fn create_buffer(
    parameters: &D3D12Parameters,
    device: &wgpu::Device,
    descriptor: &wgpu::BufferDescriptor,
) -> Option<wgpu::Buffer> {
    let create_resource = parameters.create_committed_resource_callback?;
    let destroy_resource = parameters.destroy_resource_callback?;
    let heap = d3d::D3D12_HEAP_PROPERTIES {
        Type: d3d::D3D12_HEAP_TYPE_DEFAULT,
        ..Default::default()
    };
    let description = d3d::D3D12_RESOURCE_DESC {
        Dimension: d3d::D3D12_RESOURCE_DIMENSION_BUFFER,
        Width: descriptor.size,
        Height: 1,
        DepthOrArraySize: 1,
        MipLevels: 1,
        SampleDesc: DXGI_SAMPLE_DESC {
            Count: 1,
            Quality: 0,
        },
        Layout: d3d::D3D12_TEXTURE_LAYOUT_ROW_MAJOR,
        Flags: d3d::D3D12_RESOURCE_FLAG_ALLOW_UNORDERED_ACCESS,
        ..Default::default()
    };
    // SAFETY: the callbacks are the host's. wgpu gets its own reference to the resource, and the
    // host's reference is handed back to the host.
    unsafe {
        let raw_device = device.as_hal::<Dx12>()?.raw_device().as_raw();
        let raw_resource = create_resource(
            raw_device,
            (&raw const heap).cast(),
            d3d::D3D12_HEAP_FLAG_NONE.0,
            (&raw const description).cast(),
            d3d::D3D12_RESOURCE_STATE_COMMON.0,
            std::ptr::null(),
            parameters.create_user_context,
        );
        let resource = d3d::ID3D12Resource::from_raw_borrowed(&raw_resource)?.clone();
        // As integers, so that the closure is `Send`.
        let resource_address = raw_resource as usize;
        let user_context = parameters.destroy_user_context as usize;
        let on_drop =
            Box::new(move || destroy_resource(resource_address as Handle, user_context as Handle));
        let hal_buffer =
            wgpu::hal::dx12::Device::buffer_from_raw(resource, descriptor.size, Some(on_drop));
        Some(device.create_buffer_from_hal::<Dx12>(hal_buffer, descriptor))
    }
}
