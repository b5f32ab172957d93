//! The CUDA context, stream or allocator that a host application shares.

use std::ffi::c_void;
use std::sync::Arc;

pub(super) struct Allocator {
    pub allocate: Box<dyn Fn(usize) -> Option<u64> + Send + Sync>,
    pub free: Box<dyn Fn(u64) + Send + Sync>,
}

#[derive(Clone, Copy)]
pub(super) struct GraphicsQueue {
    /// The driver's `CUcigDataType`.
    pub kind: u32,
    pub data: usize,
}

const CIG_D3D12_COMMAND_QUEUE: u32 = 1;
const CIG_NV_BLOB: u32 = 2;

/// Called with an address, a size, and whether the memory was allocated or is being freed.
type AllocationCallback = dyn Fn(u64, usize, bool) + Send + Sync;

/// What a renderer that already uses CUDA shares, for
/// [`EngineBuilder::cuda_host`](crate::EngineBuilder::cuda_host). The engine never destroys any of
/// it, and leaves the calling thread's current context as it was.
#[derive(Clone, Default)]
#[must_use]
pub struct CudaHost {
    pub(super) ordinal: usize,
    pub(super) context: Option<usize>,
    pub(super) stream: Option<usize>,
    pub(super) graphics: Option<GraphicsQueue>,
    pub(super) allocator: Option<Arc<Allocator>>,
    pub(super) on_allocation: Option<Arc<AllocationCallback>>,
}

impl CudaHost {
    /// The primary context of the GPU `cuda<ordinal>`.
    pub fn new(ordinal: usize) -> Self {
        Self {
            ordinal,
            ..Self::default()
        }
    }

    /// A `CUcontext` to use instead, on whichever GPU it is.
    ///
    /// # Safety
    /// It must be valid for as long as the engine, or any of its jobs, is.
    pub unsafe fn context(self, context: *mut c_void) -> Self {
        Self {
            context: Some(context.expose_provenance()),
            ..self
        }
    }

    /// A `CUstream` for the kernels. Its priority is the host's to choose.
    ///
    /// # Safety
    /// It must belong to the context in use, and be valid for as long as that. The host must not
    /// capture it in a graph.
    pub unsafe fn stream(self, stream: *mut c_void) -> Self {
        Self {
            stream: Some(stream.expose_provenance()),
            ..self
        }
    }

    /// Asks for a CUDA-in-Graphics context on an `ID3D12CommandQueue`. If the driver refuses, the
    /// engine warns and falls back to the context that it would otherwise use.
    ///
    /// # Safety
    /// The queue must be valid for as long as the engine, or any of its jobs, is.
    pub unsafe fn in_d3d12(self, queue: *mut c_void) -> Self {
        let graphics = Some(GraphicsQueue {
            kind: CIG_D3D12_COMMAND_QUEUE,
            data: queue.expose_provenance(),
        });
        Self { graphics, ..self }
    }

    /// The same for Vulkan, with what `vkGetExternalComputeQueueDataNV` gives.
    ///
    /// # Safety
    /// The data, and its queue, must be valid for as long as the engine, or any of its jobs, is.
    pub unsafe fn in_vulkan(self, data: *mut c_void) -> Self {
        let graphics = Some(GraphicsQueue {
            kind: CIG_NV_BLOB,
            data: data.expose_provenance(),
        });
        Self { graphics, ..self }
    }

    /// Replaces `cuMemAlloc` and `cuMemFree`. Both are called with the context current, and `None`
    /// is a failure.
    ///
    /// # Safety
    /// An address must be aligned to 256 bytes, and point to the requested number of bytes in the
    /// context until it is freed.
    pub unsafe fn allocator(
        self,
        allocate: impl Fn(usize) -> Option<u64> + Send + Sync + 'static,
        free: impl Fn(u64) + Send + Sync + 'static,
    ) -> Self {
        let allocator = Allocator {
            allocate: Box::new(allocate),
            free: Box::new(free),
        };
        Self {
            allocator: Some(Arc::new(allocator)),
            ..self
        }
    }

    /// Sets a callback that gets each allocation's address and size: with `true` once it is made,
    /// and with `false` before it is freed.
    pub fn report(self, report: impl Fn(u64, usize, bool) + Send + Sync + 'static) -> Self {
        Self {
            on_allocation: Some(Arc::new(report)),
            ..self
        }
    }
}

impl std::fmt::Debug for CudaHost {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CudaHost")
            .field("ordinal", &self.ordinal)
            .finish_non_exhaustive()
    }
}
