//! Replacements for a few of the Vulkan driver's functions, which wgpu calls in their place.
//!
//! Through them the host makes each allocation, and locks its queue around each use.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use ash::vk::{self, Handle as _};

use super::abi::{Handle, RushlightQueueParameters, VulkanFreeFn, VulkanParameters};
use super::cleanup::Cleanup;
use super::error::{Result, invalid_state};
use super::sync::lock;

/// A device whose calls are intercepted.
#[derive(Clone)]
pub struct HookedDevice {
    /// The device with the driver's own functions.
    pub driver: ash::Device,
    pub queue: vk::Queue,
    pub parameters: VulkanParameters,
    pub queue_parameters: RushlightQueueParameters,
}

/// Memory from a host's callback.
struct Allocation {
    memory: vk::DeviceMemory,
    free_callback: Option<VulkanFreeFn>,
}

/// Each with the id of its registration, since several instances may share a device.
static DEVICES: Mutex<Vec<(u64, HookedDevice)>> = Mutex::new(Vec::new());
static ALLOCATIONS: Mutex<Vec<Allocation>> = Mutex::new(Vec::new());

thread_local! {
    /// The queue of the device that this thread is wrapping. Its index is not known, so
    /// `vkGetDeviceQueue` cannot be asked for it.
    static QUEUE_BEING_WRAPPED: Cell<vk::Queue> = const { Cell::new(vk::Queue::null()) };
}

pub fn loader() -> Result<&'static ash::Entry> {
    static LOADER: OnceLock<Option<ash::Entry>> = OnceLock::new();
    // SAFETY: it is the system's Vulkan loader.
    let loader = LOADER.get_or_init(|| unsafe { ash::Entry::load() }.ok());
    loader
        .as_ref()
        .ok_or_else(|| invalid_state("there is no Vulkan loader"))
}

/// The entry point to give wgpu.
pub fn hooked_entry() -> ash::Entry {
    // SAFETY: the function forwards to the system's loader.
    unsafe {
        ash::Entry::from_static_fn(ash::StaticFn {
            get_instance_proc_addr,
        })
    }
}

/// The function table to give wgpu, which must open it on this thread. The hooks work until the
/// [`Cleanup`] is dropped.
pub unsafe fn hook_device(
    instance: &ash::Instance,
    device: HookedDevice,
) -> (ash::Device, Cleanup) {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let handle = device.driver.handle();
    QUEUE_BEING_WRAPPED.set(device.queue);
    lock(&DEVICES).push((id, device));
    let unregister = Cleanup::new(move || lock(&DEVICES).retain(|(other, _)| *other != id));

    let find_function = |name: &CStr| match name.to_bytes() {
        b"vkGetDeviceQueue" => get_device_queue as *const c_void,
        b"vkQueueSubmit" => queue_submit as *const c_void,
        b"vkQueueWaitIdle" => queue_wait_idle as *const c_void,
        b"vkAllocateMemory" => allocate_memory as *const c_void,
        b"vkFreeMemory" => free_memory as *const c_void,
        // SAFETY: the device belongs to the instance.
        _ => match unsafe { instance.get_device_proc_addr(handle, name.as_ptr()) } {
            Some(function) => function as *const c_void,
            None => std::ptr::null(),
        },
    };
    // SAFETY: each hook has the signature of the function that it replaces.
    let hooked = unsafe { ash::Device::load_with(find_function, handle) };
    (hooked, unregister)
}

/// The latest registration that matches.
fn find_device(matches: impl Fn(&HookedDevice) -> bool) -> Option<HookedDevice> {
    let devices = lock(&DEVICES);
    let (_, device) = devices.iter().rfind(|(_, device)| matches(device))?;
    Some(device.clone())
}

/// wgpu asks for functions that became core in Vulkan 1.1 by their `KHR` names, whose extensions a
/// host need not have enabled. This falls back to the core name.
unsafe extern "system" fn get_instance_proc_addr(
    instance: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    let loader = loader().ok()?;
    // SAFETY: the instance is the host's, and the name is wgpu's.
    unsafe {
        if let Some(function) = loader.get_instance_proc_addr(instance, name) {
            return Some(function);
        }
        let core_name = CStr::from_ptr(name).to_bytes().strip_suffix(b"KHR")?;
        let core_name = CString::new(core_name).ok()?;
        loader.get_instance_proc_addr(instance, core_name.as_ptr())
    }
}

unsafe extern "system" fn get_device_queue(
    _device: vk::Device,
    _family: u32,
    _index: u32,
    out: *mut vk::Queue,
) {
    // SAFETY: the output is wgpu's.
    unsafe { *out = QUEUE_BEING_WRAPPED.get() };
}

/// Serializes the use of a queue among this library's instances and, if the host has given a
/// `lockQueue`, with the host.
fn with_queue_locked(
    queue: vk::Queue,
    call: impl FnOnce(&ash::DeviceFnV1_0) -> vk::Result,
) -> vk::Result {
    static QUEUE_MUTEX: Mutex<()> = Mutex::new(());
    let Some(device) = find_device(|device| device.queue == queue) else {
        return vk::Result::ERROR_DEVICE_LOST;
    };
    set_host_lock(&device.queue_parameters, true);
    let guard = lock(&QUEUE_MUTEX);
    let result = call(device.driver.fp_v1_0());
    drop(guard);
    set_host_lock(&device.queue_parameters, false);
    result
}

fn set_host_lock(parameters: &RushlightQueueParameters, locked: bool) {
    if let Some(lock_queue) = parameters.lock_queue {
        // SAFETY: the callback is the host's.
        unsafe { lock_queue(locked.into(), parameters.lock_queue_user_data) };
    }
}

unsafe extern "system" fn queue_submit(
    queue: vk::Queue,
    count: u32,
    submits: *const vk::SubmitInfo,
    fence: vk::Fence,
) -> vk::Result {
    // SAFETY: the arguments are wgpu's.
    with_queue_locked(queue, |driver| unsafe {
        (driver.queue_submit)(queue, count, submits, fence)
    })
}

unsafe extern "system" fn queue_wait_idle(queue: vk::Queue) -> vk::Result {
    // SAFETY: the argument is wgpu's.
    with_queue_locked(queue, |driver| unsafe { (driver.queue_wait_idle)(queue) })
}

unsafe extern "system" fn allocate_memory(
    handle: vk::Device,
    info: *const vk::MemoryAllocateInfo,
    _allocator: *const vk::AllocationCallbacks,
    out: *mut vk::DeviceMemory,
) -> vk::Result {
    let Some(device) = find_device(|device| device.driver.handle() == handle) else {
        return vk::Result::ERROR_DEVICE_LOST;
    };
    // SAFETY: the arguments are wgpu's, and the callback is the host's.
    unsafe {
        let Some(callback) = device.parameters.allocate_memory_callback else {
            return (device.driver.fp_v1_0().allocate_memory)(handle, info, std::ptr::null(), out);
        };
        let size = (*info).allocation_size;
        let memory_type = (*info).memory_type_index;
        let status = callback(handle.as_raw() as Handle, size, memory_type, out.cast());
        if status != 0 {
            return vk::Result::ERROR_OUT_OF_DEVICE_MEMORY;
        }
        lock(&ALLOCATIONS).push(Allocation {
            memory: *out,
            free_callback: device.parameters.free_memory_callback,
        });
    }
    vk::Result::SUCCESS
}

unsafe extern "system" fn free_memory(
    handle: vk::Device,
    memory: vk::DeviceMemory,
    _allocator: *const vk::AllocationCallbacks,
) {
    let allocation = lock(&ALLOCATIONS)
        .extract_if(.., |allocation| allocation.memory == memory)
        .next();
    if let Some(callback) = allocation.and_then(|allocation| allocation.free_callback) {
        // SAFETY: the callback is the host's, and so is the memory.
        unsafe { callback(handle.as_raw() as Handle, memory.as_raw()) };
    } else if let Some(device) = find_device(|device| device.driver.handle() == handle) {
        // SAFETY: the arguments are wgpu's.
        unsafe { device.driver.free_memory(memory, None) };
    }
}
