//! What `nvigiInit` tells a host about the plugins and the machine.

use super::abi::{
    AdapterSpec, PLUGIN_API, PluginAndSystemInformation, PluginSpec, ResultCode, Version,
};
use super::plugin_api;
use super::plugins::{PLUGINS, Plugin};
use super::typed::Uid;
use crate::DeviceKind;

/// The first driver for CUDA 12.4.
const MIN_CUDA_DRIVER: Version = Version::new(550, 0, 0);
/// NVIDIA's number for Turing.
const MIN_CUDA_ARCHITECTURE: u32 = 0x160;

/// A `PluginAndSystemInformation`, with the storage that it points to.
pub struct SystemInformation {
    pub abi: Box<PluginAndSystemInformation>,
    _plugins: PointerArray<PluginSpec>,
    _adapters: PointerArray<AdapterSpec>,
    _interface_ids: Vec<Vec<Uid>>,
}

// SAFETY: its pointers point into its own allocations.
unsafe impl Send for SystemInformation {}

/// An array of pointers, with the items that they point to.
struct PointerArray<T> {
    pointers: Vec<*const T>,
    _items: Vec<T>,
}

impl<T> PointerArray<T> {
    fn new(items: Vec<T>) -> Self {
        Self {
            pointers: items.iter().map(std::ptr::from_ref).collect(),
            _items: items,
        }
    }
}

impl SystemInformation {
    pub fn gather() -> Self {
        let mut specs = Vec::new();
        let mut interface_ids = Vec::new();
        for plugin in &PLUGINS {
            let interfaces = plugin_api::interfaces(plugin);
            let ids: Vec<Uid> = interfaces.iter().map(|base| base.type_id).collect();
            specs.push(plugin_spec(plugin, &ids));
            interface_ids.push(ids);
        }
        let plugins = PointerArray::new(specs);
        let adapters = PointerArray::new(adapter_specs());
        let abi = Box::new(PluginAndSystemInformation {
            num_detected_plugins: plugins.pointers.len(),
            detected_plugins: plugins.pointers.as_ptr(),
            num_detected_adapters: adapters.pointers.len(),
            detected_adapters: adapters.pointers.as_ptr(),
            os_version: os_version(),
            flags: system_flags(),
            ..Default::default()
        });
        Self {
            abi,
            _plugins: plugins,
            _adapters: adapters,
            _interface_ids: interface_ids,
        }
    }
}

/// The result points into `interface_ids`.
fn plugin_spec(plugin: &Plugin, interface_ids: &[Uid]) -> PluginSpec {
    let status = match plugin.best_device() {
        Ok(_) => ResultCode::Ok,
        Err(error) => {
            tracing::info!("{:?} cannot be used: {}", plugin.name, error.message);
            error.code
        }
    };
    let mut spec = PluginSpec {
        id: plugin.id,
        plugin_name: plugin.name.as_ptr(),
        plugin_version: library_version(),
        plugin_api: PLUGIN_API,
        required_adapter_vendor: plugin.vendor,
        status: status as u32,
        supported_interfaces: interface_ids.as_ptr(),
        num_supported_interfaces: interface_ids.len(),
        ..Default::default()
    };
    if plugin.kind == DeviceKind::Cuda {
        spec.required_adapter_driver_version = MIN_CUDA_DRIVER;
        spec.required_adapter_architecture = MIN_CUDA_ARCHITECTURE;
    }
    spec
}

/// The GPUs of the first API that sees any, so that each is listed once.
fn adapter_specs() -> Vec<AdapterSpec> {
    for kind in [DeviceKind::D3d12, DeviceKind::Vulkan, DeviceKind::Cuda] {
        let specs: Vec<_> = kind
            .devices()
            .into_iter()
            .flatten()
            .filter(|device| !device.software)
            .map(|device| AdapterSpec {
                id: device.luid.unwrap_or(0).into(),
                vendor: device.vendor,
                dedicated_memory_in_mb: (device.total_memory >> 20) as usize,
                driver_version: parse_version(&device.driver),
                ..Default::default()
            })
            .collect();
        if !specs.is_empty() {
            return specs;
        }
    }
    Vec::new()
}

pub fn library_version() -> Version {
    parse_version(env!("CARGO_PKG_VERSION"))
}

fn os_version() -> Version {
    let kernel = sysinfo::System::kernel_version().unwrap_or_default();
    if cfg!(windows) {
        // Windows' kernel version is its build number alone.
        parse_version(&format!("10.0.{kernel}"))
    } else {
        parse_version(&kernel)
    }
}

/// The first three numbers in a string.
fn parse_version(text: &str) -> Version {
    let mut numbers = text
        .split(|c: char| !c.is_ascii_digit())
        .filter_map(|digits| digits.parse().ok());
    let major = numbers.next().unwrap_or(0);
    let minor = numbers.next().unwrap_or(0);
    let build = numbers.next().unwrap_or(0);
    Version::new(major, minor, build)
}

/// The CPU's instruction sets as `SystemFlags`. Bit 0, Windows' GPU scheduling, is not reported.
#[cfg(target_arch = "x86_64")]
fn system_flags() -> u64 {
    let features = [
        (1 << 1, is_x86_feature_detected!("sse")),
        (1 << 2, is_x86_feature_detected!("sse2")),
        (1 << 3, is_x86_feature_detected!("sse3")),
        (1 << 4, is_x86_feature_detected!("ssse3")),
        (1 << 5, is_x86_feature_detected!("sse4a")),
        (1 << 6, is_x86_feature_detected!("sse4.1")),
        (1 << 7, is_x86_feature_detected!("sse4.2")),
        (1 << 8, is_x86_feature_detected!("avx")),
        (1 << 9, is_x86_feature_detected!("avx2")),
        (1 << 10, is_x86_feature_detected!("mmx")),
    ];
    let mut flags = 0;
    for (flag, detected) in features {
        if detected {
            flags |= flag;
        }
    }
    flags
}

#[cfg(not(target_arch = "x86_64"))]
fn system_flags() -> u64 {
    0
}
