//! What `nvigiInit` tells a host about the plugins and the machine.

use super::abi::{AdapterSpec, Code, PLUGIN_API, PluginAndSystemInformation, PluginSpec, Uid, Version};
use super::plugins::{PLUGINS, Plugin};
use crate::{DeviceInfo, DeviceKind};

/// The struct, and all that it points to.
pub struct Information {
    pub abi: Box<PluginAndSystemInformation>,
    _plugins: (Vec<PluginSpec>, Vec<*const PluginSpec>, Vec<Vec<Uid>>),
    _adapters: (Vec<AdapterSpec>, Vec<*const AdapterSpec>),
}

// SAFETY: its pointers point into its own allocations.
unsafe impl Send for Information {}

/// The first three numbers in a text.
pub fn version(text: &str) -> Version {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok());
    Version(std::array::from_fn(|_| numbers.next().unwrap_or(0)))
}

/// `SystemFlags`, whose first bit is for Windows' GPU scheduling and is not reported.
fn instruction_sets() -> u64 {
    #[cfg(target_arch = "x86_64")]
    {
        macro_rules! present { ($($set:tt)*) => { [$(is_x86_feature_detected!($set)),*] }; }
        let sets = present!("sse" "sse2" "sse3" "ssse3" "sse4a" "sse4.1" "sse4.2" "avx" "avx2" "mmx");
        sets.into_iter().zip(1..).map(|(present, bit)| u64::from(present) << bit).sum()
    }
    #[cfg(not(target_arch = "x86_64"))]
    0
}

fn plugin_spec((plugin, interfaces): (&Plugin, &Vec<Uid>)) -> PluginSpec {
    let device = plugin.device().inspect_err(|why| tracing::info!("{:?} cannot be used: {}", plugin.name, why.1));
    PluginSpec {
        id: plugin.id,
        plugin_name: plugin.name.as_ptr(),
        plugin_version: version(env!("CARGO_PKG_VERSION")),
        plugin_api: PLUGIN_API,
        required_adapter_vendor: plugin.vendor,
        // The first driver for CUDA 12.4, and NVIDIA's number for Ampere.
        required_adapter_driver_version: if plugin.kind == DeviceKind::Cuda {
            Version([550, 0, 0])
        } else {
            Version::default()
        },
        required_adapter_architecture: if plugin.kind == DeviceKind::Cuda { 0x170 } else { 0 },
        status: device.map_or_else(|why| why.0, |_| Code::Ok) as u32,
        supported_interfaces: interfaces.as_ptr(),
        num_supported_interfaces: interfaces.len(),
        ..Default::default()
    }
}

/// Each card once, as the first API that sees any reports them.
fn adapters() -> Vec<AdapterSpec> {
    let spec = |device: DeviceInfo| AdapterSpec {
        vendor: device.vendor,
        dedicated_memory_in_mb: (device.total_memory >> 20) as usize,
        driver_version: version(&device.driver),
        ..Default::default()
    };
    let cards = |kind: DeviceKind| kind.devices().into_iter().flatten().filter(|device| !device.software).map(spec);
    let mut lists =
        [DeviceKind::D3d12, DeviceKind::Vulkan, DeviceKind::Cuda].into_iter().map(cards).map(Vec::from_iter);
    lists.find(|list| !list.is_empty()).unwrap_or_default()
}

impl Information {
    pub fn gather() -> Self {
        let kinds = |plugin: &Plugin| plugin.interfaces().iter().map(|interface| interface.kind).collect();
        let interfaces: Vec<Vec<Uid>> = PLUGINS.iter().map(kinds).collect();
        let (plugins, adapters): (Vec<_>, _) = (PLUGINS.iter().zip(&interfaces).map(plugin_spec).collect(), adapters());
        let to_plugins: Vec<_> = plugins.iter().map(std::ptr::from_ref).collect();
        let to_adapters: Vec<_> = adapters.iter().map(std::ptr::from_ref).collect();
        // Windows' kernel version is its build number alone.
        let kernel = sysinfo::System::kernel_version().unwrap_or_default();
        let abi = Box::new(PluginAndSystemInformation {
            num_detected_plugins: plugins.len(),
            detected_plugins: to_plugins.as_ptr(),
            num_detected_adapters: adapters.len(),
            detected_adapters: to_adapters.as_ptr(),
            os_version: version(&if cfg!(windows) { format!("10.0.{kernel}") } else { kernel }),
            flags: instruction_sets(),
            ..Default::default()
        });
        Self { abi, _plugins: (plugins, to_plugins, interfaces), _adapters: (adapters, to_adapters) }
    }
}
