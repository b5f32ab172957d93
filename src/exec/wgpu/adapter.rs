//! Finding adapters, asking their drivers for the free memory, and opening them.

use std::sync::Arc;

use pollster::block_on;
use wgpu::{Backend, CooperativeScalarType, DeviceType, Features};

use super::{Abilities, Wgpu, WgpuHost};
use crate::error::{Error, Result};
use crate::exec::gpu::Runner;
use crate::exec::{Card, Executor, Hardware, Manner, Sizing, cpu};

pub(crate) struct Adapter {
    adapter: wgpu::Adapter,
    /// A device of the host's on the same card, which is used in place of a new one.
    host: Option<WgpuHost>,
}

/// One API's adapters, the discrete ones first and the software ones last.
pub(crate) fn adapters(api: Backend) -> Result<Vec<Adapter>> {
    if !wgpu::Instance::enabled_backend_features().contains(api.into()) {
        return Err(Error::Device("this system does not have it".into()));
    }
    let descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: api.into(),
        flags: wgpu::InstanceFlags::empty(),
        ..descriptor
    });
    let mut found = block_on(instance.enumerate_adapters(api.into()));
    let order = [
        DeviceType::DiscreteGpu,
        DeviceType::IntegratedGpu,
        DeviceType::VirtualGpu,
        DeviceType::Other,
        DeviceType::Cpu,
    ];
    found.sort_by_key(|adapter| order.iter().position(|&kind| kind == adapter.get_info().device_type));
    match found.is_empty() {
        true => Err(Error::Device("no driver or adapter found".into())),
        false => Ok(found.into_iter().map(|adapter| Adapter { adapter, host: None }).collect()),
    }
}

impl Adapter {
    /// The adapter that a host's device is on, and its place among [`adapters`].
    pub fn of(host: &WgpuHost) -> Result<(usize, Self)> {
        let identity = |info: wgpu::AdapterInfo| (info.name, info.device, info.device_pci_bus_id);
        let mut all = adapters(host.api())?.into_iter().enumerate();
        let found = all.find(|(_, own)| identity(own.adapter.get_info()) == identity(host.device.adapter_info()));
        let (ordinal, own) =
            found.ok_or_else(|| Error::Device("the host's device is on no adapter that can be found".into()))?;
        Ok((ordinal, Self { host: Some(host.clone()), ..own }))
    }

    pub(in crate::exec) fn abilities(&self, manner: Manner) -> Abilities {
        let (info, adapter) = (self.adapter.get_info(), &self.adapter);
        let own = || (adapter.limits(), adapter.features());
        let (limits, features) =
            self.host.as_ref().map_or_else(own, |host| (host.device.limits(), host.device.features()));
        let suits = |shape: &wgpu::CooperativeMatrixProperties| {
            [shape.m_size, shape.n_size, shape.k_size] == [16; 3]
                && (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
        };
        let cooperative = manner.cooperative
            && [info.subgroup_min_size, info.subgroup_max_size] == [32; 2]
            && adapter.cooperative_matrix_properties().iter().any(suits);
        Abilities {
            software: info.device_type == DeviceType::Cpu,
            ..Abilities::new(&limits, features, Manner { cooperative, ..manner })
        }
    }

    /// Starts it as if it had only these abilities.
    pub(in crate::exec) fn start_with(&self, abilities: Abilities, profiled: bool) -> Result<Box<dyn Executor>> {
        let host = self.host.clone().map_or_else(|| self.open(abilities), Ok)?;
        Ok(Runner::boxed(Wgpu::new(host, abilities)?, profiled))
    }

    fn open(&self, abilities: Abilities) -> Result<WgpuHost> {
        let mut descriptor = wgpu::DeviceDescriptor {
            label: Some("rushlight"),
            required_limits: self.adapter.limits(),
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        descriptor.required_features.set(Features::SHADER_F16, abilities.f16);
        descriptor.required_features.set(Features::SUBGROUP, abilities.subgroups);
        if abilities.cooperative {
            descriptor.required_features |= Features::EXPERIMENTAL_COOPERATIVE_MATRIX;
            // SAFETY: the user has asked for this feature, and was told that it is untried.
            descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let (device, queue) =
            block_on(self.adapter.request_device(&descriptor)).map_err(|why| Error::Device(why.to_string()))?;
        // wgpu's own handler panics.
        device.on_uncaptured_error(Arc::new(|error| tracing::warn!("{error}")));
        Ok(WgpuHost::new(device, queue))
    }

    /// The free bytes and all the bytes of the card's own memory. wgpu has no call for them.
    fn memory(&self) -> Option<[u64; 2]> {
        #[cfg(windows)]
        // SAFETY: the adapter is only asked, and the output is valid.
        if let Some(adapter) = unsafe { self.adapter.as_hal::<wgpu::hal::api::Dx12>() } {
            use windows::Win32::Graphics::Dxgi::DXGI_MEMORY_SEGMENT_GROUP_LOCAL;
            let mut info = Default::default();
            // SAFETY: as above.
            unsafe { adapter.as_raw().QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &mut info) }.ok()?;
            return Some([info.Budget.saturating_sub(info.CurrentUsage), info.Budget]);
        }
        #[cfg(not(target_vendor = "apple"))]
        // SAFETY: the adapter is only asked, and the extension's struct is chained only if it has the extension.
        if let Some(adapter) = unsafe { self.adapter.as_hal::<wgpu::hal::api::Vulkan>() } {
            use ash::vk;
            let (instance, card) = (adapter.shared_instance().raw_instance(), adapter.raw_physical_device());
            let reports = adapter.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME);
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            // SAFETY: as above.
            let properties = unsafe {
                if reports {
                    let mut asked = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
                    instance.get_physical_device_memory_properties2(card, &mut asked);
                }
                instance.get_physical_device_memory_properties(card)
            };
            let heaps = properties.memory_heaps_as_slice().iter().enumerate();
            let (index, heap) =
                heaps.max_by_key(|(_, heap)| (heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL), heap.size))?;
            return Some([
                if reports { budget.heap_budget[index].saturating_sub(budget.heap_usage[index]) } else { heap.size },
                heap.size,
            ]);
        }
        None
    }
}

impl Hardware for Adapter {
    fn card(&self) -> Result<Card> {
        Abilities::check(&self.host.as_ref().map_or_else(|| self.adapter.limits(), |host| host.device.limits()))?;
        let info = self.adapter.get_info();
        let software = info.device_type == DeviceType::Cpu;
        // A software adapter's heap has a nominal size.
        let [free_memory, total_memory] = self.memory().filter(|_| !software).unwrap_or_else(cpu::memory);
        Ok(Card {
            name: info.name,
            vendor: info.vendor,
            driver: [info.driver, info.driver_info].join(" "),
            software,
            shares_memory: software || info.device_type == DeviceType::IntegratedGpu,
            processors: 0,
            total_memory,
            free_memory,
        })
    }

    fn sizing(&self, manner: Manner) -> Box<dyn Sizing> {
        Box::new(self.abilities(manner))
    }

    fn start(&self, manner: Manner) -> Result<Box<dyn Executor>> {
        let abilities = self.abilities(manner);
        if manner.cooperative && !abilities.cooperative {
            tracing::warn!("this adapter has no cooperative matrices that the kernels can use");
        }
        self.start_with(abilities, manner.profiled)
    }
}
