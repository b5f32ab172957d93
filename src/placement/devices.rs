//! Finding this machine's devices.

use std::fmt::Display;
use std::sync::Arc;

use strum::IntoEnumIterator;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::device_id::{DeviceId, DeviceKind};
use crate::error::{Error, Result};
use crate::exec::candle::{CandleDevice, CandleSizing};
use crate::exec::{DeviceProperties, ExecutorOptions, Hardware, MemoryInfo, Sizing, cpu};

/// A kind's devices in the order of their ordinals, or why each cannot be used.
type HardwareIter = Box<dyn Iterator<Item = Result<Box<dyn Hardware>>>>;

pub(super) struct FoundDevice {
    pub id: DeviceId,
    pub hardware: Box<dyn Hardware>,
}

/// A device that an engine can run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What [`EngineBuilder::backend`](crate::EngineBuilder::backend) calls it.
    pub name: String,
    /// How it is reached.
    pub kind: DeviceKind,
    /// Its make, and for a CPU the instructions that the kernels use on it.
    pub description: String,
    /// A GPU's PCI vendor id, or 0.
    pub vendor: u32,
    /// The version of a GPU's driver, where it reports one.
    pub driver: String,
    /// On Windows, a GPU's LUID, with `HighPart` in the upper half. It is the same through every
    /// API, so a host can find its own GPU among another kind's devices.
    pub luid: Option<u64>,
    /// Whether it is a program on the CPU, such as a software rasterizer or `candle`.
    pub software: bool,
    /// Whether its memory is the host's RAM.
    pub shares_memory: bool,
    /// A CUDA GPU's multiprocessors, or the CPU's physical cores that this process may use.
    /// Otherwise 0.
    pub cores: usize,
    /// Bytes of memory that it has.
    pub total_memory: u64,
    /// Bytes of those that are free now.
    pub free_memory: u64,
}

impl DeviceInfo {
    /// The CPU. Unlike [`devices`], this does not start any GPU's driver.
    pub fn cpu() -> Self {
        let system =
            System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
        let brand = system
            .cpus()
            .first()
            .map_or("CPU", |cpu| cpu.brand().trim());
        let properties = DeviceProperties {
            name: format!("{brand}, {}", cpu::instruction_set()),
            shares_memory: true,
            processors: num_cpus::get_physical().min(num_cpus::get()),
            memory: MemoryInfo::ram(),
            ..DeviceProperties::default()
        };
        Self::new(DeviceId::CPU, properties)
    }

    pub(super) fn new(id: DeviceId, properties: DeviceProperties) -> Self {
        Self {
            name: id.to_string(),
            kind: id.kind,
            description: properties.name,
            vendor: properties.vendor,
            driver: properties.driver,
            luid: properties.luid,
            software: properties.software,
            shares_memory: properties.shares_memory,
            cores: properties.processors,
            total_memory: properties.memory.total,
            free_memory: properties.memory.free,
        }
    }
}

fn boxed<H: Hardware + 'static>(
    devices: impl IntoIterator<Item = Result<H>> + 'static,
) -> HardwareIter {
    let erase = |device: Result<H>| -> Result<Box<dyn Hardware>> { Ok(Box::new(device?)) };
    Box::new(devices.into_iter().map(erase))
}

#[cfg(feature = "wgpu")]
fn wgpu_adapters(api: wgpu::Backend) -> Result<HardwareIter> {
    Ok(boxed(crate::exec::wgpu::adapters(api)?.into_iter().map(Ok)))
}

impl DeviceKind {
    fn hardware(self) -> Result<HardwareIter> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(boxed(crate::exec::cuda::devices()?)),
            #[cfg(feature = "wgpu")]
            Self::Vulkan => wgpu_adapters(wgpu::Backend::Vulkan),
            #[cfg(feature = "wgpu")]
            Self::D3d12 => wgpu_adapters(wgpu::Backend::Dx12),
            #[cfg(feature = "wgpu")]
            Self::Metal => wgpu_adapters(wgpu::Backend::Metal),
            Self::Candle => Ok(boxed([Ok(CandleDevice(candle_core::Device::Cpu))])),
            Self::CandleCuda => Ok(boxed(CandleDevice::cuda()?)),
            Self::CandleMetal => Ok(boxed(CandleDevice::metal()?)),
            _ => Err(Error::Device("this build leaves it out".into())),
        }
    }

    /// The sizes on a typical device of this kind, for planning without one.
    pub(super) fn typical_sizing(self, options: &ExecutorOptions) -> Result<Arc<dyn Sizing>> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => Ok(crate::exec::cuda::typical_sizing(options)),
            #[cfg(feature = "wgpu")]
            Self::Vulkan | Self::D3d12 | Self::Metal => {
                Ok(crate::exec::wgpu::typical_sizing(options))
            }
            Self::Candle | Self::CandleCuda | Self::CandleMetal => {
                let is_gpu = self != Self::Candle;
                Ok(Arc::new(CandleSizing::new(is_gpu, options)))
            }
            _ => Err(Error::setting(
                "devices",
                format!("this build leaves {self} out"),
            )),
        }
    }

    /// This machine's devices of this kind, as [`devices`] lists them. No other kind's driver is
    /// started.
    pub fn devices(self) -> Vec<Result<DeviceInfo>> {
        if self == Self::Cpu {
            return vec![Ok(DeviceInfo::cpu())];
        }
        let all = match self.hardware() {
            Ok(all) => all,
            Err(error) => return vec![Err(unusable(self, error))],
        };
        let mut devices = Vec::new();
        for (ordinal, hardware) in all.enumerate() {
            let id = self.id(ordinal);
            devices.push(match hardware.and_then(|hardware| hardware.properties()) {
                Ok(properties) => Ok(DeviceInfo::new(id, properties)),
                Err(error) => Err(unusable(id, error)),
            });
        }
        devices
    }
}

/// The device that `setting` names.
pub(super) fn find_device(setting: &'static str, id: DeviceId) -> Result<FoundDevice> {
    if let Ok(mut all) = id.kind.hardware()
        && let Some(Ok(hardware)) = all.nth(id.ordinal)
    {
        return Ok(FoundDevice { id, hardware });
    }
    let describe = |device: Result<DeviceInfo>| match device {
        Ok(device) => device.name,
        Err(error) => error.to_string(),
    };
    let known: Vec<String> = id.kind.devices().into_iter().map(describe).collect();
    let known = known.join("; ");
    let problem = format!("there is no device \"{id}\"; this machine has cpu; {known}");
    Err(Error::setting(setting, problem))
}

/// Why a device, or a kind of device, cannot be used.
pub(super) fn unusable(name: impl Display, cause: Error) -> Error {
    let message = format!("{name}: {cause}");
    match cause {
        Error::OldDriver(_) => Error::OldDriver(message),
        _ => Error::Device(message),
    }
}

/// The GPUs that are used when none is named, in groups, of which the first that works is taken:
/// each API's discrete ones, and then an integrated one.
///
/// A software adapter and candle are used only by name.
pub(super) fn default_gpus() -> Vec<Vec<FoundDevice>> {
    use DeviceKind::{Cuda, D3d12, Metal, Vulkan};
    let mut groups = Vec::new();
    let mut integrated = None;
    for kind in [Cuda, Vulkan, D3d12, Metal] {
        let mut discrete = Vec::new();
        for (ordinal, hardware) in kind.hardware().into_iter().flatten().enumerate() {
            let Ok(hardware) = hardware else { continue };
            let Ok(properties) = hardware.properties() else {
                continue;
            };
            let found = FoundDevice {
                id: kind.id(ordinal),
                hardware,
            };
            if !properties.shares_memory {
                discrete.push(found);
            } else if !properties.software {
                integrated.get_or_insert(found);
            }
        }
        groups.push(discrete);
    }
    groups.push(integrated.into_iter().collect());
    groups
}

/// This machine's devices. For a GPU or a kind of GPU that cannot be used, the entry is an error
/// that says why: "cuda: no NVIDIA driver found".
pub fn devices() -> Vec<Result<DeviceInfo>> {
    DeviceKind::iter().flat_map(DeviceKind::devices).collect()
}
