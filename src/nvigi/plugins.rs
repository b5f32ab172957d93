//! The four Stable Diffusion plugins, one for each kind of device.

use std::ffi::CStr;

use super::abi::{self, PluginId, ResultCode};
use super::error::{AbiError, Result};
use crate::{DeviceInfo, DeviceKind, Error};

pub struct Plugin {
    /// Its position in [`PLUGINS`].
    pub index: usize,
    pub id: PluginId,
    pub name: &'static CStr,
    pub kind: DeviceKind,
    pub vendor: u32,
}

pub const PLUGIN_COUNT: usize = 4;

pub static PLUGINS: [Plugin; PLUGIN_COUNT] = [
    Plugin {
        index: 0,
        id: abi::CPU_ID,
        name: c"nvigi.plugin.sd.ggml.cpu",
        kind: DeviceKind::Cpu,
        vendor: abi::VENDOR_NONE,
    },
    Plugin {
        index: 1,
        id: abi::CUDA_ID,
        name: c"nvigi.plugin.sd.ggml.cuda",
        kind: DeviceKind::Cuda,
        vendor: abi::VENDOR_NVIDIA,
    },
    Plugin {
        index: 2,
        id: abi::VULKAN_ID,
        name: c"nvigi.plugin.sd.ggml.vulkan",
        kind: DeviceKind::Vulkan,
        vendor: abi::VENDOR_ANY,
    },
    Plugin {
        index: 3,
        id: abi::D3D12_ID,
        name: c"nvigi.plugin.sd.ggml.d3d12",
        kind: DeviceKind::D3d12,
        vendor: abi::VENDOR_ANY,
    },
];

impl Plugin {
    pub fn find(id: PluginId) -> Option<&'static Self> {
        PLUGINS.iter().find(|plugin| plugin.id.uid == id.uid)
    }

    /// The plugin's first usable device, or the status that says why it has none.
    pub fn best_device(&self) -> Result<DeviceInfo> {
        let mut first_error = None;
        for device in self.kind.devices() {
            match device {
                Ok(device) => return Ok(device),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        let error = first_error.unwrap_or_else(|| Error::Device("none found".into()));
        let code = match error {
            Error::OldDriver(_) => ResultCode::DriverOutOfDate,
            _ => ResultCode::NoSupportedHardwareFound,
        };
        Err(AbiError::new(code, error))
    }
}
