//! A CUDA context, stream or allocator that the host lends.

use std::ffi::c_void;
use std::sync::Arc;

type Allocate = dyn Fn(usize) -> Option<u64> + Send + Sync;
type Free = dyn Fn(u64) + Send + Sync;
type Report = dyn Fn(u64, usize, bool) + Send + Sync;

/// What a renderer that already uses CUDA shares, for [`EngineBuilder::cuda_host`](crate::EngineBuilder::cuda_host).
/// The engine never destroys any of it, and leaves the calling thread's current context as it was.
#[derive(Clone, Default)]
#[must_use]
pub struct CudaHost {
    pub(super) ordinal: usize,
    pub(super) context: Option<usize>,
    pub(super) stream: Option<usize>,
    /// The driver's number for the kind of data, and its address.
    pub(super) graphics: Option<(u32, usize)>,
    pub(super) allocator: Option<(Arc<Allocate>, Arc<Free>)>,
    pub(super) report: Option<Arc<Report>>,
}

impl CudaHost {
    /// The primary context of the card `cuda<ordinal>`.
    pub fn new(ordinal: usize) -> Self {
        Self { ordinal, ..Self::default() }
    }

    /// A `CUcontext` to use instead, on whichever card it is.
    ///
    /// # Safety
    /// It must be valid for as long as the engine, or any of its jobs, is.
    pub unsafe fn context(self, context: *mut c_void) -> Self {
        Self { context: Some(context.expose_provenance()), ..self }
    }

    /// A `CUstream` for the kernels. Its priority is the host's to choose.
    ///
    /// # Safety
    /// It must belong to the context in use, and be valid for as long as that. The host must not capture it in a graph.
    pub unsafe fn stream(self, stream: *mut c_void) -> Self {
        Self { stream: Some(stream.expose_provenance()), ..self }
    }

    /// Asks for a CUDA-in-Graphics context on an `ID3D12CommandQueue`. If the driver refuses, the context that would
    /// otherwise be used is, with a warning.
    ///
    /// # Safety
    /// The queue must be valid for as long as the engine, or any of its jobs, is.
    pub unsafe fn in_d3d12(self, queue: *mut c_void) -> Self {
        Self { graphics: Some((1, queue.expose_provenance())), ..self }
    }

    /// The same for Vulkan, with what `vkGetExternalComputeQueueDataNV` gives.
    ///
    /// # Safety
    /// The data, and its queue, must be valid for as long as the engine, or any of its jobs, is.
    pub unsafe fn in_vulkan(self, data: *mut c_void) -> Self {
        Self { graphics: Some((2, data.expose_provenance())), ..self }
    }

    /// Replaces `cuMemAlloc` and `cuMemFree`. Both are called with the context current, and `None` is a failure.
    ///
    /// # Safety
    /// An address must be aligned to 256 bytes, and have that many bytes of the context's until it is freed.
    pub unsafe fn allocator(
        self,
        allocate: impl Fn(usize) -> Option<u64> + Send + Sync + 'static,
        free: impl Fn(u64) + Send + Sync + 'static,
    ) -> Self {
        Self { allocator: Some((Arc::new(allocate), Arc::new(free))), ..self }
    }

    /// Is told each allocation's address and size: with `true` once it is made, and with `false` before it is freed.
    pub fn report(self, report: impl Fn(u64, usize, bool) + Send + Sync + 'static) -> Self {
        Self { report: Some(Arc::new(report)), ..self }
    }
}

impl std::fmt::Debug for CudaHost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CudaHost").field("ordinal", &self.ordinal).finish_non_exhaustive()
    }
}
