//! A host's Vulkan device as a wgpu one. wgpu is given our functions in place of a few of the driver's, through which
//! the host makes each allocation, and guards its queue.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::{Mutex, OnceLock};

use ash::vk::{self, Handle as _};
use wgpu::hal::api::Vulkan;

use super::abi::{Handle, RushlightQueueParameters, VulkanParameters};
use super::lending::Kept;
use super::{Failure, Outcome, invalid, lock, out_of_order};
use crate::WgpuHost;

/// A device that is in use, with the driver's own functions.
struct Lent {
    token: usize,
    device: ash::Device,
    queue: vk::Queue,
    host: VulkanParameters,
    guard: RushlightQueueParameters,
}

static LENT: Mutex<Vec<Lent>> = Mutex::new(Vec::new());
/// What a host's callback has allocated, with the callback that frees it.
static ALLOCATED: Mutex<Vec<(vk::DeviceMemory, Option<unsafe extern "C" fn(Handle, u64)>)>> = Mutex::new(Vec::new());

thread_local! {
    /// The queue of the device that this thread is wrapping. Its index is not known.
    static WRAPPING: Cell<u64> = const { Cell::new(0) };
}

fn loader() -> Outcome<&'static ash::Entry> {
    static LOADER: OnceLock<Option<ash::Entry>> = OnceLock::new();
    // SAFETY: it is the system's Vulkan loader.
    LOADER
        .get_or_init(|| unsafe { ash::Entry::load() }.ok())
        .as_ref()
        .ok_or_else(|| out_of_order("there is no Vulkan loader"))
}

fn lent(wanted: impl Fn(&Lent) -> bool) -> Option<(ash::Device, VulkanParameters, RushlightQueueParameters)> {
    lock(&LENT).iter().rfind(|lent| wanted(lent)).map(|lent| (lent.device.clone(), lent.host, lent.guard))
}

/// wgpu asks for what Vulkan 1.1 took in by its old name, which a host need not have enabled.
unsafe extern "system" fn instance_function(instance: vk::Instance, name: *const c_char) -> vk::PFN_vkVoidFunction {
    // SAFETY: the instance is the host's, and the name is wgpu's.
    unsafe {
        let (loader, plain) = (loader().ok()?, CStr::from_ptr(name).to_bytes().strip_suffix(b"KHR"));
        loader
            .get_instance_proc_addr(instance, name)
            .or_else(|| loader.get_instance_proc_addr(instance, CString::new(plain?).ok()?.as_ptr()))
    }
}

unsafe extern "system" fn get_queue(_: vk::Device, _: u32, _: u32, queue: *mut vk::Queue) {
    // SAFETY: the output is wgpu's.
    unsafe { *queue = vk::Queue::from_raw(WRAPPING.get()) };
}

/// One use of a queue at a time, among our instances and, if it has said how, with the host.
fn on_queue(queue: vk::Queue, call: impl FnOnce(&ash::DeviceFnV1_0) -> vk::Result) -> vk::Result {
    static TURN: Mutex<()> = Mutex::new(());
    let Some((device, _, guard)) = lent(|lent| lent.queue == queue) else { return vk::Result::ERROR_DEVICE_LOST };
    let hold = |held: bool| {
        // SAFETY: the callback is the host's.
        guard.lock_queue.into_iter().for_each(|hold| unsafe { hold(held.into(), guard.lock_queue_user_data) });
    };
    hold(true);
    let result = (lock(&TURN), call(device.fp_v1_0())).1;
    hold(false);
    result
}

unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    work: *const vk::SubmitInfo,
    fence: vk::Fence,
) -> vk::Result {
    // SAFETY: the call is wgpu's.
    on_queue(queue, |driver| unsafe { (driver.queue_submit)(queue, count, work, fence) })
}

unsafe extern "system" fn wait_idle(queue: vk::Queue) -> vk::Result {
    // SAFETY: the call is wgpu's.
    on_queue(queue, |driver| unsafe { (driver.queue_wait_idle)(queue) })
}

unsafe extern "system" fn allocate(
    device: vk::Device,
    wanted: *const vk::MemoryAllocateInfo,
    _: *const vk::AllocationCallbacks,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    let Some((driver, host, _)) = lent(|lent| lent.device.handle() == device) else {
        return vk::Result::ERROR_DEVICE_LOST;
    };
    // SAFETY: the call is wgpu's, and the callback is the host's.
    unsafe {
        let Some(callback) = host.allocate_memory_callback else {
            return (driver.fp_v1_0().allocate_memory)(device, wanted, std::ptr::null(), out);
        };
        if callback(device.as_raw() as Handle, (*wanted).allocation_size, (*wanted).memory_type_index, out.cast()) != 0
        {
            return vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;
        }
        lock(&ALLOCATED).push((*out, host.free_memory_callback));
    }
    vk::Result::SUCCESS
}

unsafe extern "system" fn free(device: vk::Device, memory: vk::DeviceMemory, _: *const vk::AllocationCallbacks) {
    let callback = lock(&ALLOCATED).extract_if(.., |made| made.0 == memory).next().and_then(|made| made.1);
    // SAFETY: the call is wgpu's, and the callback is the host's.
    unsafe {
        match callback {
            Some(callback) => callback(device.as_raw() as Handle, memory.as_raw()),
            None => lent(|lent| lent.device.handle() == device)
                .into_iter()
                .for_each(|lent| lent.0.free_memory(memory, None)),
        }
    }
}

fn failed(why: impl std::fmt::Display) -> Failure {
    out_of_order(format!("the host's Vulkan device cannot be used: {why}"))
}

/// The queue that the work goes to.
pub fn queue_of(host: &VulkanParameters) -> Handle {
    if host.queue_compute.is_null() { host.queue } else { host.queue_compute }
}

/// A device of our own, for a host that gives callbacks and no device.
fn own_device(
    host: &mut VulkanParameters,
    guard: &mut RushlightQueueParameters,
) -> Outcome<(wgpu::Device, wgpu::Queue)> {
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: wgpu::Backends::VULKAN,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let best =
        wgpu::RequestAdapterOptions { power_preference: wgpu::PowerPreference::HighPerformance, ..Default::default() };
    let adapter = pollster::block_on(instance.request_adapter(&best)).map_err(failed)?;
    let (device, queue) =
        pollster::block_on(adapter.request_device(&super::lending::wanted_of(&adapter))).map_err(failed)?;
    // SAFETY: only its handles are read, and it is kept for as long as they are used.
    let raw = unsafe { device.as_hal::<Vulkan>() }.ok_or_else(|| failed("it is not Vulkan's"))?;
    let handles = [
        raw.shared_instance().raw_instance().handle().as_raw(),
        raw.raw_physical_device().as_raw(),
        raw.raw_device().handle().as_raw(),
        raw.raw_queue().as_raw(),
    ];
    [host.instance, host.physical_device, host.device, host.queue_compute] = handles.map(|handle| handle as Handle);
    guard.queue_family = raw.queue_family_index() as i32;
    drop(raw);
    Ok((device, queue))
}

/// # Safety
/// The handles must be the host's, and outlive the result.
pub unsafe fn wrap(mut host: VulkanParameters, mut guard: RushlightQueueParameters) -> Outcome<WgpuHost> {
    if host.allocate_memory_callback.is_some() != host.free_memory_callback.is_some() {
        return Err(invalid("VulkanParameters has one of its two memory callbacks"));
    }
    let owner = host.device.is_null().then(|| own_device(&mut host, &mut guard)).transpose()?;
    if [host.instance, host.physical_device, queue_of(&host)].iter().any(|handle| handle.is_null()) {
        return Err(invalid("VulkanParameters has a device, but lacks its instance, its physicalDevice or a queue"));
    }
    let (card, handle) =
        (vk::PhysicalDevice::from_raw(host.physical_device as u64), vk::Device::from_raw(host.device as u64));
    // SAFETY: the header says what the host has enabled. The drop callbacks keep wgpu from destroying anything of the host's.
    unsafe {
        let entry = ash::Entry::from_static_fn(ash::StaticFn { get_instance_proc_addr: instance_function });
        let raw = ash::Instance::load(loader()?.static_fn(), vk::Instance::from_raw(host.instance as u64));
        let families = raw.get_physical_device_queue_family_properties(card);
        let first = |graphics: bool| {
            families.iter().position(|family| {
                family.queue_flags.contains(vk::QueueFlags::COMPUTE)
                    && family.queue_flags.contains(vk::QueueFlags::GRAPHICS) == graphics
            })
        };
        let apart = queue_of(&host) != host.queue;
        let family = usize::try_from(guard.queue_family)
            .ok()
            .or(first(!apart))
            .or(first(apart))
            .filter(|&family| family < families.len());
        let family = family.ok_or_else(|| invalid("queueFamily is not a family of this device"))?;
        let extensions = vec![ash::khr::get_physical_device_properties2::NAME];
        let (flags, thresholds, swapchain) = (wgpu::InstanceFlags::empty(), Default::default(), Default::default());
        let hal = wgpu::hal::vulkan::Instance::from_raw(
            entry,
            raw.clone(),
            vk::API_VERSION_1_3,
            0,
            None,
            extensions,
            flags,
            thresholds,
            false,
            swapchain,
            None,
            Some(Box::new(|| ())),
        );
        let hal = hal.map_err(failed)?;
        let exposed = hal.expose_adapter(card).ok_or_else(|| failed("wgpu does not support it"))?;
        let adapter = wgpu::Instance::from_hal::<Vulkan>(hal).create_adapter_from_hal(exposed);
        let (descriptor, queue) = (super::lending::wanted_of(&adapter), vk::Queue::from_raw(queue_of(&host) as u64));

        let function = |name: &CStr| match name.to_bytes() {
            b"vkGetDeviceQueue" => get_queue as *const c_void,
            b"vkQueueSubmit" => submit as _,
            b"vkQueueWaitIdle" => wait_idle as _,
            b"vkAllocateMemory" => allocate as _,
            b"vkFreeMemory" => free as _,
            _ => raw.get_device_proc_addr(handle, name.as_ptr()).map_or(std::ptr::null(), |function| function as _),
        };
        let owner = Box::new(owner);
        let token = std::ptr::from_ref(&*owner).addr();
        lock(&LENT).push(Lent { token, device: ash::Device::load(raw.fp_v1_0(), handle), queue, host, guard });
        let forget = Box::new(move || drop((lock(&LENT).retain(|lent| lent.token != token), owner)));
        WRAPPING.set(queue.as_raw());
        let wgpu::DeviceDescriptor { required_features, required_limits, memory_hints, .. } = &descriptor;
        let opened = adapter.as_hal::<Vulkan>().ok_or_else(|| failed("it is not Vulkan's"))?.device_from_raw(
            ash::Device::load_with(function, handle),
            Some(forget),
            &[],
            *required_features,
            required_limits,
            memory_hints,
            family as u32,
            0,
        );
        let (device, queue) = adapter.create_device_from_hal(opened.map_err(failed)?, &descriptor).map_err(failed)?;
        Ok(super::lending::hosted(device, queue))
    }
}

/// What a CUDA-in-Graphics context is made from, through `VK_NV_external_compute_queue`, and what keeps that alive.
///
/// # Safety
/// As for [`wrap`].
pub unsafe fn external_queue(host: &VulkanParameters) -> Outcome<(Handle, Kept)> {
    /// The extension's structs all begin alike, and the three that are needed have at most eight more bytes.
    #[repr(C)]
    struct Chained(i32, *mut c_void, u64);
    let new = |kind: i32, rest: u64| Chained(1_000_556_000 + kind, std::ptr::null_mut(), rest);
    if [host.instance, host.physical_device, host.device].iter().any(|handle| handle.is_null()) {
        return Err(invalid("VulkanParameters lacks its instance or its devices"));
    }
    // SAFETY: the functions have these types in that extension, and the data has the size that the driver states.
    unsafe {
        let (raw, device) = (
            ash::Instance::load(loader()?.static_fn(), vk::Instance::from_raw(host.instance as u64)),
            vk::Device::from_raw(host.device as u64),
        );
        let find = |name: &CStr| {
            raw.get_device_proc_addr(device, name.as_ptr())
                .ok_or_else(|| failed("it lacks VK_NV_external_compute_queue"))
        };
        let create: unsafe extern "system" fn(vk::Device, &Chained, *const c_void, &mut usize) -> i32 =
            std::mem::transmute(find(c"vkCreateExternalComputeQueueNV")?);
        let read: unsafe extern "system" fn(usize, &mut Chained, *mut u8) =
            std::mem::transmute(find(c"vkGetExternalComputeQueueDataNV")?);
        let destroy: unsafe extern "system" fn(vk::Device, usize, *const c_void) =
            std::mem::transmute(find(c"vkDestroyExternalComputeQueueNV")?);
        let (mut sizes, mut queue) = (new(3, 0), 0);
        let mut properties = vk::PhysicalDeviceProperties2 { p_next: (&raw mut sizes).cast(), ..Default::default() };
        raw.get_physical_device_properties2(vk::PhysicalDevice::from_raw(host.physical_device as u64), &mut properties);
        if create(device, &new(1, host.queue as u64), std::ptr::null(), &mut queue) != 0 {
            return Err(failed("it has no external compute queue left"));
        }
        let mut data = vec![0; sizes.2 as u32 as usize];
        read(queue, &mut new(2, 0), data.as_mut_ptr());
        Ok((data.as_mut_ptr().cast(), Kept::until(move || (destroy(device, queue, std::ptr::null()), data).0)))
    }
}
