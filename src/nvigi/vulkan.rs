//! Wrapping a host's Vulkan device as a wgpu device.

use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::mem::transmute;

use ash::vk::{self, Handle as _};
use wgpu::hal::api::Vulkan;

use super::abi::{Handle, RushlightQueueParameters, VulkanParameters};
use super::chain;
use super::cleanup::Cleanup;
use super::error::{AbiError, Result, invalid_parameter, invalid_state};
use super::typed::Base;
use super::vulkan_hooks::{self, HookedDevice};
use super::wgpu_device;
use crate::WgpuHost;

fn device_error(reason: impl Display) -> AbiError {
    invalid_state(format!("the host's Vulkan device cannot be used: {reason}"))
}

/// What a host says about its Vulkan device.
pub struct VulkanHost {
    parameters: VulkanParameters,
    queue_parameters: RushlightQueueParameters,
}

impl VulkanHost {
    /// `None` if the chain has neither a Vulkan device nor a memory callback.
    pub unsafe fn find(chain: *const Base) -> Option<Self> {
        // SAFETY: the chain is the host's.
        let parameters = unsafe { chain::find::<VulkanParameters>(chain) }?;
        if parameters.device.is_null()
            && parameters.allocate_memory_callback.is_none()
            && parameters.free_memory_callback.is_none()
        {
            return None;
        }
        // SAFETY: as above.
        let queue_parameters = unsafe { chain::find(chain) }.unwrap_or_default();
        Some(Self {
            parameters,
            queue_parameters,
        })
    }

    /// The queue that the engine submits to.
    fn queue(&self) -> Handle {
        if self.parameters.queue_compute.is_null() {
            self.parameters.queue
        } else {
            self.parameters.queue_compute
        }
    }

    fn uses_graphics_queue(&self) -> bool {
        self.queue() == self.parameters.queue
    }

    /// Whether the engine would submit to the host's own queue without a lock.
    pub fn has_unsynchronized_queue(&self) -> bool {
        !self.parameters.device.is_null()
            && self.uses_graphics_queue()
            && self.queue_parameters.lock_queue.is_none()
    }

    /// # Safety
    /// The handles must be the host's, and outlive the result.
    pub unsafe fn wrap(mut self) -> Result<WgpuHost> {
        let has_callbacks = self.parameters.allocate_memory_callback.is_some();
        if has_callbacks != self.parameters.free_memory_callback.is_some() {
            return Err(invalid_parameter(
                "VulkanParameters has one of its two memory callbacks",
            ));
        }
        let mut owned_device = None;
        if self.parameters.device.is_null() {
            owned_device = Some(self.create_device()?);
        }
        let parameters = self.parameters;
        if parameters.instance.is_null()
            || parameters.physical_device.is_null()
            || self.queue().is_null()
        {
            return Err(invalid_parameter(
                "VulkanParameters has a device, but lacks its instance, its physicalDevice or a \
                 queue",
            ));
        }
        let physical_device = vk::PhysicalDevice::from_raw(parameters.physical_device as u64);
        let device_handle = vk::Device::from_raw(parameters.device as u64);

        // SAFETY: the header says what the host has enabled. The drop callback keeps wgpu from
        // destroying the host's device.
        unsafe {
            let instance = load_instance(&parameters)?;
            let families = instance.get_physical_device_queue_family_properties(physical_device);
            let family = self.queue_family(&families)?;
            let adapter = wrap_adapter(&instance, physical_device)?;
            let descriptor = wgpu_device::descriptor(&adapter);
            let hal_adapter = adapter
                .as_hal::<Vulkan>()
                .ok_or_else(|| device_error("it is not Vulkan's"))?;

            let device = HookedDevice {
                driver: ash::Device::load(instance.fp_v1_0(), device_handle),
                queue: vk::Queue::from_raw(self.queue() as u64),
                parameters,
                queue_parameters: self.queue_parameters,
            };
            let (raw_device, hooks) = vulkan_hooks::hook_device(&instance, device);
            let on_drop = Box::new(move || {
                drop(hooks);
                drop(owned_device);
            });
            let hal_device = hal_adapter.device_from_raw(
                raw_device,
                Some(on_drop),
                &[],
                descriptor.required_features,
                &descriptor.required_limits,
                &descriptor.memory_hints,
                family as u32,
                0,
            );
            drop(hal_adapter);
            let hal_device = hal_device.map_err(device_error)?;
            let (device, queue) = adapter
                .create_device_from_hal(hal_device, &descriptor)
                .map_err(device_error)?;
            Ok(wgpu_device::into_host(device, queue))
        }
    }

    /// Creates a device for a host that gives only callbacks, and fills in its handles. They are
    /// valid for as long as the result is kept.
    fn create_device(&mut self) -> Result<(wgpu::Device, wgpu::Queue)> {
        let instance = wgpu_device::new_instance(wgpu::Backends::VULKAN);
        let (device, queue) = wgpu_device::open_fastest(&instance).map_err(device_error)?;
        // SAFETY: only its handles are read, and it is kept for as long as they are used.
        let hal = unsafe { device.as_hal::<Vulkan>() };
        let hal = hal.ok_or_else(|| device_error("it is not Vulkan's"))?;
        let raw_instance = hal.shared_instance().raw_instance();
        self.parameters.instance = raw_instance.handle().as_raw() as Handle;
        self.parameters.physical_device = hal.raw_physical_device().as_raw() as Handle;
        self.parameters.device = hal.raw_device().handle().as_raw() as Handle;
        self.parameters.queue_compute = hal.raw_queue().as_raw() as Handle;
        self.queue_parameters.queue_family = hal.queue_family_index() as i32;
        drop(hal);
        Ok((device, queue))
    }

    /// The family of [`Self::queue`]: the one that the host states, or else the likeliest.
    fn queue_family(&self, families: &[vk::QueueFamilyProperties]) -> Result<usize> {
        let with_graphics = first_compute_family(families, true);
        let without_graphics = first_compute_family(families, false);
        let family = match usize::try_from(self.queue_parameters.queue_family) {
            Ok(stated) => Some(stated),
            Err(_) if self.uses_graphics_queue() => with_graphics.or(without_graphics),
            Err(_) => without_graphics.or(with_graphics),
        };
        match family {
            Some(family) if family < families.len() => Ok(family),
            _ => Err(invalid_parameter(
                "queueFamily is not a family of this device",
            )),
        }
    }
}

fn first_compute_family(families: &[vk::QueueFamilyProperties], graphics: bool) -> Option<usize> {
    families.iter().position(|family| {
        let flags = family.queue_flags;
        flags.contains(vk::QueueFlags::COMPUTE)
            && flags.contains(vk::QueueFlags::GRAPHICS) == graphics
    })
}

unsafe fn load_instance(parameters: &VulkanParameters) -> Result<ash::Instance> {
    let loader = vulkan_hooks::loader()?;
    let handle = vk::Instance::from_raw(parameters.instance as u64);
    // SAFETY: the instance is the host's.
    Ok(unsafe { ash::Instance::load(loader.static_fn(), handle) })
}

unsafe fn wrap_adapter(
    instance: &ash::Instance,
    physical_device: vk::PhysicalDevice,
) -> Result<wgpu::Adapter> {
    let android_sdk_version = 0;
    let has_nv_optimus = false;
    // SAFETY: the header requires an instance for Vulkan 1.3. The drop callback keeps wgpu from
    // destroying it.
    unsafe {
        let hal_instance = wgpu::hal::vulkan::Instance::from_raw(
            vulkan_hooks::hooked_entry(),
            instance.clone(),
            vk::API_VERSION_1_3,
            android_sdk_version,
            None,
            vec![ash::khr::get_physical_device_properties2::NAME],
            wgpu::InstanceFlags::empty(),
            Default::default(),
            has_nv_optimus,
            Default::default(),
            None,
            Some(Box::new(|| ())),
        );
        let hal_instance = hal_instance.map_err(device_error)?;
        let Some(hal_adapter) = hal_instance.expose_adapter(physical_device) else {
            return Err(device_error("wgpu does not support it"));
        };
        Ok(wgpu::Instance::from_hal::<Vulkan>(hal_instance).create_adapter_from_hal(hal_adapter))
    }
}

/// A struct of `VK_NV_external_compute_queue`. The three that are needed have at most eight bytes
/// after the common header.
#[repr(C)]
struct ExtensionStruct {
    s_type: i32,
    p_next: *mut c_void,
    payload: u64,
}

impl ExtensionStruct {
    /// The payload is the preferred queue.
    const CREATE_INFO: i32 = 1_000_556_001;
    /// The payload is a device index.
    const DATA_PARAMS: i32 = 1_000_556_002;
    /// The low half of the payload is the size of a queue's data.
    const PROPERTIES: i32 = 1_000_556_003;

    fn new(s_type: i32, payload: u64) -> Self {
        Self {
            s_type,
            p_next: std::ptr::null_mut(),
            payload,
        }
    }
}

type CreateQueueFn = unsafe extern "system" fn(
    device: vk::Device,
    info: &ExtensionStruct,
    allocator: *const c_void,
    out: &mut usize,
) -> i32;
type GetQueueDataFn =
    unsafe extern "system" fn(queue: usize, params: &mut ExtensionStruct, out: *mut u8);
type DestroyQueueFn =
    unsafe extern "system" fn(device: vk::Device, queue: usize, allocator: *const c_void);

/// Creates a queue through `VK_NV_external_compute_queue`. Returns the data that a CUDA-in-Graphics
/// context is made from, which is valid until the [`Cleanup`] is dropped.
///
/// # Safety
/// As for [`VulkanHost::wrap`].
pub unsafe fn external_compute_queue(parameters: &VulkanParameters) -> Result<(Handle, Cleanup)> {
    if parameters.instance.is_null()
        || parameters.physical_device.is_null()
        || parameters.device.is_null()
    {
        return Err(invalid_parameter(
            "VulkanParameters lacks its instance or its devices",
        ));
    }
    let physical_device = vk::PhysicalDevice::from_raw(parameters.physical_device as u64);
    let device = vk::Device::from_raw(parameters.device as u64);

    // SAFETY: the functions have these types in that extension, and the data has the size that the
    // driver states.
    unsafe {
        let instance = load_instance(parameters)?;
        let find_function = |name: &CStr| {
            instance
                .get_device_proc_addr(device, name.as_ptr())
                .ok_or_else(|| device_error("it lacks VK_NV_external_compute_queue"))
        };
        let create_queue: CreateQueueFn =
            transmute(find_function(c"vkCreateExternalComputeQueueNV")?);
        let get_data: GetQueueDataFn =
            transmute(find_function(c"vkGetExternalComputeQueueDataNV")?);
        let destroy_queue: DestroyQueueFn =
            transmute(find_function(c"vkDestroyExternalComputeQueueNV")?);

        let mut queue_properties = ExtensionStruct::new(ExtensionStruct::PROPERTIES, 0);
        let mut properties = vk::PhysicalDeviceProperties2 {
            p_next: (&raw mut queue_properties).cast(),
            ..Default::default()
        };
        instance.get_physical_device_properties2(physical_device, &mut properties);
        let data_size = queue_properties.payload as u32;

        let info = ExtensionStruct::new(ExtensionStruct::CREATE_INFO, parameters.queue as u64);
        let mut queue = 0;
        if create_queue(device, &info, std::ptr::null(), &mut queue) != 0 {
            return Err(device_error("it has no external compute queue left"));
        }
        let mut data_params = ExtensionStruct::new(ExtensionStruct::DATA_PARAMS, 0);
        let mut data = vec![0; data_size as usize];
        get_data(queue, &mut data_params, data.as_mut_ptr());

        let address = data.as_mut_ptr().cast();
        let cleanup = Cleanup::new(move || {
            destroy_queue(device, queue, std::ptr::null());
            drop(data);
        });
        Ok((address, cleanup))
    }
}
