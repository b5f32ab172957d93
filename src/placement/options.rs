//! A user's say in which devices an engine has.

use candle_core::DeviceLocation;

use super::device_id::DeviceKind;
use super::devices::FoundDevice;
use crate::error::Result;
use crate::exec::ExecutorOptions;
use crate::exec::candle::CandleDevice;

#[derive(Clone, Debug, Default)]
pub(crate) struct MachineOptions {
    pub backend: String,
    pub params_backend: String,
    pub max_vram: String,
    pub stream_layers: bool,
    pub sequential_cfg: bool,
    /// Another machine's devices, to plan for.
    pub devices: Option<String>,
    pub executor: ExecutorOptions,
    #[cfg(feature = "wgpu")]
    pub wgpu_host: Option<crate::exec::wgpu::WgpuHost>,
    #[cfg(feature = "cuda")]
    pub cuda_host: Option<crate::exec::cuda::CudaHost>,
    pub candle_device: Option<candle_core::Device>,
}

impl MachineOptions {
    /// The host's wgpu device, which alone can read and write its textures.
    pub(super) fn texture_device(&self) -> Result<Option<FoundDevice>> {
        #[cfg(feature = "wgpu")]
        if let Some(host) = &self.wgpu_host {
            let (ordinal, adapter) = crate::exec::wgpu::Adapter::of(host)?;
            let kind = match host.api() {
                wgpu::Backend::Dx12 => DeviceKind::D3d12,
                wgpu::Backend::Metal => DeviceKind::Metal,
                _ => DeviceKind::Vulkan,
            };
            return Ok(Some(FoundDevice {
                id: kind.id(ordinal),
                hardware: Box::new(adapter),
            }));
        }
        Ok(None)
    }

    /// The other devices that the host shares with the engine.
    pub(super) fn host_devices(&self) -> Result<Vec<FoundDevice>> {
        let mut devices = Vec::new();
        #[cfg(feature = "cuda")]
        if let Some(host) = &self.cuda_host {
            let device = crate::exec::cuda::CudaDevice::open(host)?;
            devices.push(FoundDevice {
                id: DeviceKind::Cuda.id(device.ordinal()),
                hardware: Box::new(device),
            });
        }
        if let Some(device) = &self.candle_device {
            let id = match device.location() {
                DeviceLocation::Cpu => DeviceKind::Candle.id(0),
                DeviceLocation::Cuda { gpu_id } => DeviceKind::CandleCuda.id(gpu_id),
                DeviceLocation::Metal { .. } => DeviceKind::CandleMetal.id(0),
            };
            devices.push(FoundDevice {
                id,
                hardware: Box::new(CandleDevice(device.clone())),
            });
        }
        Ok(devices)
    }
}
