//! Finding adapters, asking their drivers for the free memory, and opening them.

use std::sync::{Arc, OnceLock};

use pollster::block_on;
use wgpu::{Backend, CooperativeScalarType, DeviceType, Features};

use super::backend::Wgpu;
use super::capabilities::{BLOCK_BYTES, Capabilities, CooperativeMatrices};
use super::device::Device;
use super::host::WgpuHost;
use super::shader::SOURCES;
use crate::error::{Error, Result};
use crate::exec::executor::Executor;
use crate::exec::footprint::Sizing;
use crate::exec::gpu::{self, Target, Verdicts};
use crate::exec::hardware::{DeviceProperties, ExecutorOptions, Hardware, MemoryInfo};

pub(crate) struct Adapter {
    adapter: wgpu::Adapter,
    /// A device of the host's on the same GPU, which is used in place of a new one.
    host: Option<WgpuHost>,
    verdicts: OnceLock<Arc<Verdicts>>,
}

/// One API's adapters, the discrete ones first and the software ones last.
pub(crate) fn adapters(api: Backend) -> Result<Vec<Adapter>> {
    // Without DXC wgpu falls back to FXC, which has no f16, subgroups or int8 dot products, and
    // which the kernels were not written for.
    // SAFETY: this is the library that wgpu loads next.
    let has_dxc = || unsafe { libloading::Library::new("dxcompiler.dll") }.is_ok();
    if cfg!(windows) && api == Backend::Dx12 && !has_dxc() {
        return Err(Error::Device(
            "it needs DXC: put dxcompiler.dll from Microsoft's DirectX Shader Compiler beside the program"
                .into(),
        ));
    }
    enumerate(api)
}

fn enumerate(api: Backend) -> Result<Vec<Adapter>> {
    if !wgpu::Instance::enabled_backend_features().contains(api.into()) {
        return Err(Error::Device("this system does not have it".into()));
    }
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: api.into(),
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let mut found = block_on(instance.enumerate_adapters(api.into()));
    if found.is_empty() {
        return Err(Error::Device("no driver or adapter found".into()));
    }
    found.sort_by_key(|adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => 0,
        DeviceType::IntegratedGpu => 1,
        DeviceType::VirtualGpu => 2,
        DeviceType::Other => 3,
        DeviceType::Cpu => 4,
    });
    let without_host = |adapter| Adapter {
        adapter,
        host: None,
        verdicts: OnceLock::new(),
    };
    Ok(found.into_iter().map(without_host).collect())
}

impl Adapter {
    /// The adapter that a host's device is on, and its place among [`adapters`].
    pub fn of(host: &WgpuHost) -> Result<(usize, Self)> {
        let wanted = host.device.adapter_info();
        for (ordinal, mut candidate) in enumerate(host.api())?.into_iter().enumerate() {
            let info = candidate.adapter.get_info();
            if info.name == wanted.name
                && info.device == wanted.device
                && info.device_pci_bus_id == wanted.device_pci_bus_id
            {
                candidate.host = Some(host.clone());
                return Ok((ordinal, candidate));
            }
        }
        let message = "the host's device is on no adapter that can be found";
        Err(Error::Device(message.into()))
    }

    fn limits(&self) -> wgpu::Limits {
        match &self.host {
            Some(host) => host.device.limits(),
            None => self.adapter.limits(),
        }
    }

    fn features(&self) -> Features {
        match &self.host {
            Some(host) => host.device.features(),
            None => self.adapter.features(),
        }
    }

    /// The largest of its shapes that the kernels can use.
    fn cooperative_matrices(&self) -> Option<CooperativeMatrices> {
        let needed = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SUBGROUP;
        let subgroup_size = self.adapter.get_info().subgroup_max_size as usize;
        if !self.features().contains(needed) || subgroup_size > 64 {
            return None;
        }
        let shapes = self.adapter.cooperative_matrix_properties();
        let has_side = |side: &u32| {
            shapes.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [*side; 3]
                    && shape.ab_type == CooperativeScalarType::F16
                    && shape.cr_type == CooperativeScalarType::F32
            })
        };
        let side = [16, 8].into_iter().find(has_side)? as usize;
        Some(CooperativeMatrices {
            side,
            subgroup_size,
        })
    }

    /// Only Vulkan says whether `dot4I8Packed` is fast.
    fn has_int8_dot(&self) -> Option<bool> {
        #[cfg(not(target_vendor = "apple"))]
        {
            use ash::vk;

            // SAFETY: the adapter is only queried.
            let adapter = unsafe { self.adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
            let extension = ash::khr::shader_integer_dot_product::NAME;
            if adapter
                .physical_device_capabilities()
                .supports_extension(extension)
            {
                let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
                let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut dot);
                let instance = adapter.shared_instance().raw_instance();
                // SAFETY: the device has the extension whose struct is chained.
                unsafe {
                    instance
                        .get_physical_device_properties2(adapter.raw_physical_device(), &mut query)
                };
                return Some(dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE);
            }
        }
        None
    }

    pub(in crate::exec) fn capabilities(&self, options: &ExecutorOptions) -> Capabilities {
        let mut capabilities = Capabilities::new(&self.limits(), self.features(), options);
        if options.cooperative_matrices && capabilities.f16 {
            capabilities.cooperative_matrices = self.cooperative_matrices();
        }
        capabilities.software = self.adapter.get_info().device_type == DeviceType::Cpu;
        capabilities.int8_dot = !capabilities.software && self.has_int8_dot() == Some(true);
        capabilities
    }

    fn target(&self, options: &ExecutorOptions) -> Target {
        let open = || {
            let info = self.adapter.get_info();
            let driver = format!("{} {} {}", info.backend, info.driver, info.driver_info);
            Arc::new(Verdicts::open(options, &info.name, &driver, SOURCES))
        };
        self.capabilities(options)
            .target(self.verdicts.get_or_init(open).clone())
    }

    /// Starts it as if it had only these capabilities.
    pub(in crate::exec) fn start_with(
        &self,
        capabilities: Capabilities,
        target: Target,
        options: &ExecutorOptions,
    ) -> Result<Arc<dyn Executor>> {
        let host = match &self.host {
            Some(host) => host.clone(),
            None => self.open(capabilities)?,
        };
        let device = Device::new(host, capabilities)?;
        Ok(gpu::start(Wgpu { device, target }, options))
    }

    fn open(&self, capabilities: Capabilities) -> Result<WgpuHost> {
        let mut descriptor = wgpu::DeviceDescriptor {
            label: Some("rushlight"),
            required_limits: self.adapter.limits(),
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: BLOCK_BYTES as u64..BLOCK_BYTES as u64,
            },
            ..Default::default()
        };
        let features = &mut descriptor.required_features;
        features.set(Features::SHADER_F16, capabilities.f16);
        features.set(Features::SUBGROUP, capabilities.subgroups);
        if capabilities.cooperative_matrices.is_some() {
            features.insert(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
            // SAFETY: only our own kernels use the feature, and each is checked before it is
            // trusted.
            descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let opened = block_on(self.adapter.request_device(&descriptor));
        let (device, queue) = opened.map_err(|error| Error::Device(error.to_string()))?;
        // wgpu's own handler panics.
        device.on_uncaptured_error(Arc::new(|error| tracing::warn!("{error}")));
        Ok(WgpuHost::new(device, queue))
    }

    /// The GPU's own memory, for which wgpu has no call.
    fn memory(&self) -> Option<MemoryInfo> {
        #[cfg(windows)]
        if let Some(memory) = self.luid().and_then(crate::exec::dxgi::memory) {
            return Some(memory);
        }
        #[cfg(not(target_vendor = "apple"))]
        if let Some(memory) = self.vulkan_memory() {
            return Some(memory);
        }
        None
    }

    #[cfg(not(windows))]
    fn luid(&self) -> Option<u64> {
        None
    }

    #[cfg(windows)]
    fn luid(&self) -> Option<u64> {
        use ash::vk;

        // SAFETY: the adapter is only queried, and the struct that is chained is Vulkan 1.1's.
        unsafe {
            if let Some(adapter) = self.adapter.as_hal::<wgpu::hal::api::Dx12>() {
                let luid = adapter.as_raw().GetDesc1().ok()?.AdapterLuid;
                return Some((luid.HighPart as u64) << 32 | u64::from(luid.LowPart));
            }
            let adapter = self.adapter.as_hal::<wgpu::hal::api::Vulkan>()?;
            let mut ids = vk::PhysicalDeviceIDProperties::default();
            let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
            let instance = adapter.shared_instance().raw_instance();
            instance.get_physical_device_properties2(adapter.raw_physical_device(), &mut query);
            (ids.device_luid_valid == vk::TRUE).then(|| u64::from_le_bytes(ids.device_luid))
        }
    }

    #[cfg(not(target_vendor = "apple"))]
    fn vulkan_memory(&self) -> Option<MemoryInfo> {
        use ash::vk;

        // SAFETY: the adapter is only queried.
        let adapter = unsafe { self.adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
        let instance = adapter.shared_instance().raw_instance();
        let device = adapter.raw_physical_device();
        // SAFETY: the device is this instance's.
        let properties = unsafe { instance.get_physical_device_memory_properties(device) };
        let heaps = properties.memory_heaps_as_slice().iter().enumerate();
        let is_local =
            |heap: &vk::MemoryHeap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
        let (index, heap) = heaps.max_by_key(|(_, heap)| (is_local(heap), heap.size))?;

        let mut free = None;
        let capabilities = adapter.physical_device_capabilities();
        if capabilities.supports_extension(ash::ext::memory_budget::NAME) {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut query = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the device has the extension whose struct is chained.
            unsafe { instance.get_physical_device_memory_properties2(device, &mut query) };
            free = Some(budget.heap_budget[index].saturating_sub(budget.heap_usage[index]));
        }
        Some(MemoryInfo {
            free: free.unwrap_or(heap.size / 2),
            total: heap.size,
            is_guess: free.is_none(),
        })
    }
}

impl Hardware for Adapter {
    fn properties(&self) -> Result<DeviceProperties> {
        Capabilities::check(&self.limits())?;
        let info = self.adapter.get_info();
        let software = info.device_type == DeviceType::Cpu;
        // A software adapter's heap has a nominal size.
        let memory = self.memory().filter(|_| !software);
        Ok(DeviceProperties {
            name: info.name,
            vendor: info.vendor,
            driver: format!("{} {}", info.driver, info.driver_info),
            luid: self.luid(),
            software,
            shares_memory: software || info.device_type == DeviceType::IntegratedGpu,
            processors: 0,
            memory: memory.unwrap_or_else(MemoryInfo::ram),
        })
    }

    fn sizing(&self, options: &ExecutorOptions) -> Arc<dyn Sizing> {
        Arc::new(self.target(options))
    }

    fn start(&self, options: &ExecutorOptions) -> Result<Arc<dyn Executor>> {
        self.start_with(self.capabilities(options), self.target(options), options)
    }
}
