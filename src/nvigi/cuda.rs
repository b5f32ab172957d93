//! Translating a host's CUDA context, stream and memory callbacks to a [`CudaHost`].

use super::abi::{
    CudaParameters, D3D12Parameters, HWI_CUDA_ID, Handle, IHWICuda, VulkanParameters,
};
use super::chain::{self, non_negative};
use super::cleanup::Cleanup;
use super::error::{Result, invalid_parameter};
use super::framework;
use super::typed::{Base, Typed};
use crate::CudaHost;

/// A graphics queue that a CUDA-in-Graphics context can be made on.
enum GraphicsQueue {
    D3d12(D3D12Parameters),
    Vulkan(VulkanParameters),
}

impl GraphicsQueue {
    unsafe fn find(chain: *const Base) -> Option<Self> {
        // SAFETY: the chain is the host's.
        unsafe {
            if let Some(d3d12) = chain::find::<D3D12Parameters>(chain)
                && !d3d12.queue.is_null()
            {
                return Some(Self::D3d12(d3d12));
            }
            let vulkan = chain::find::<VulkanParameters>(chain)?;
            (!vulkan.queue.is_null()).then_some(Self::Vulkan(vulkan))
        }
    }
}

/// Picks a context. In order of preference: one shared with a chained graphics queue, the host's
/// own, or the GPU's primary context. The [`Cleanup`] must outlive the engine.
pub unsafe fn cuda_host(
    chain: *const Base,
    default_ordinal: usize,
) -> Result<(CudaHost, Option<Cleanup>)> {
    // SAFETY: the chain, and all that it points to, are the host's.
    unsafe {
        let cuda = chain::find(chain).unwrap_or(CudaParameters {
            device: default_ordinal as i32,
            ..Default::default()
        });
        let ordinal = non_negative("CudaParameters::device", cuda.device)?;
        let mut host = CudaHost::new(ordinal as usize);
        if !cuda.context.is_null() {
            host = host.context(cuda.context);
        }
        host = with_memory_callbacks(host, cuda)?;

        if let Some(queue) = GraphicsQueue::find(chain) {
            match in_graphics(host.clone(), &queue) {
                // The host's stream belongs to the host's context, so it is not used.
                Ok(shared) => return Ok(shared),
                Err(error) => tracing::warn!(
                    "there is no CUDA-in-Graphics context ({}), so a plain one is used",
                    error.message
                ),
            }
        }
        if !cuda.stream.is_null() {
            host = host.stream(cuda.stream);
        }
        Ok((host, None))
    }
}

unsafe fn with_memory_callbacks(mut host: CudaHost, cuda: CudaParameters) -> Result<CudaHost> {
    if cuda.malloc_callback.is_some() != cuda.free_callback.is_some() {
        return Err(invalid_parameter(
            "CudaParameters has one of cudaMallocCallback and cudaFreeCallback",
        ));
    }
    // SAFETY: the callbacks are the host's, and outlive the instance.
    unsafe {
        if cuda.malloc_callback.is_some() {
            host = host.allocator(
                move |bytes| malloc(&cuda, bytes),
                move |address| free(&cuda, address),
            );
        }
        Ok(host.report(move |address, bytes, allocated| report(&cuda, address, bytes, allocated)))
    }
}

unsafe fn malloc(cuda: &CudaParameters, bytes: usize) -> Option<u64> {
    let callback = cuda.malloc_callback?;
    let mut address = 0;
    let managed = 0;
    let hip = 0;
    // SAFETY: the callback is the host's.
    let status = unsafe {
        callback(
            &mut address,
            bytes,
            cuda.device,
            managed,
            hip,
            cuda.malloc_user_context,
        )
    };
    (status == 0).then_some(address)
}

unsafe fn free(cuda: &CudaParameters, address: u64) {
    if let Some(callback) = cuda.free_callback {
        // SAFETY: the callback is the host's.
        unsafe { callback(address, cuda.free_user_context) };
    }
}

unsafe fn report(cuda: &CudaParameters, address: u64, bytes: usize, allocated: bool) {
    // SAFETY: the callbacks are the host's.
    unsafe {
        if allocated {
            if let Some(callback) = cuda.malloc_report_callback {
                callback(address, bytes, cuda.malloc_report_user_context);
            }
        } else if let Some(callback) = cuda.free_report_callback {
            callback(address, bytes, cuda.free_report_user_context);
        }
    }
}

/// `host` with a CUDA-in-Graphics context on `queue`.
unsafe fn in_graphics(
    host: CudaHost,
    queue: &GraphicsQueue,
) -> Result<(CudaHost, Option<Cleanup>)> {
    if !cfg!(windows) {
        return Err(invalid_parameter("only Windows has them"));
    }
    // SAFETY: the queue is the host's, and each `Cleanup` keeps its context or data alive.
    unsafe {
        if let Some((context, cleanup)) = core_context(queue) {
            return Ok((host.context(context), Some(cleanup)));
        }
        match queue {
            GraphicsQueue::D3d12(d3d12) => Ok((host.in_d3d12(d3d12.queue), None)),
            #[cfg(all(feature = "wgpu", not(target_vendor = "apple")))]
            GraphicsQueue::Vulkan(vulkan) => {
                let (data, cleanup) = super::vulkan::external_compute_queue(vulkan)?;
                Ok((host.in_vulkan(data), Some(cleanup)))
            }
            #[cfg(not(all(feature = "wgpu", not(target_vendor = "apple"))))]
            GraphicsQueue::Vulkan(_) => Err(invalid_parameter("this build leaves Vulkan out")),
        }
    }
}

/// The context that NVIDIA's core shares among all plugins for a graphics queue.
fn core_context(queue: &GraphicsQueue) -> Option<(Handle, Cleanup)> {
    let hwi = framework::load::<IHWICuda>(HWI_CUDA_ID)?;
    let mut context = 0;
    // SAFETY: the functions are NVIDIA's, and the structs are whole copies of the host's.
    let status = unsafe {
        match queue {
            GraphicsQueue::D3d12(d3d12) => {
                hwi.functions.context_for_d3d12?(d3d12.as_base(), &mut context)
            }
            GraphicsQueue::Vulkan(vulkan) => {
                hwi.functions.context_for_vulkan?(vulkan.as_base(), &mut context)
            }
        }
    };
    if status != 0 {
        return None;
    }
    let release_context = hwi.functions.release_context?;
    let cleanup = Cleanup::new(move || {
        // SAFETY: the function is NVIDIA's, and its interface is still loaded.
        unsafe { release_context(context) };
        drop(hwi);
    });
    Some((context as Handle, cleanup))
}
