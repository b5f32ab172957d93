//! The one wrapper around a context's streams, memory, kernels and graphs, each freed when dropped.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUfunction_attribute, CUresult};

use super::context::{Context, check, output};
use super::cublas::Matmul;
use super::ptx;
use crate::error::{Error, Result};
use crate::exec::gpu::{Cost, LaunchRange};
use crate::exec::tracker::{Reservation, Tracker};
use crate::pace::Scheduling;
use crate::progress::lock;

/// The pinned memory through which data is sent, and the most that one copy sends.
const PINNED_BYTES: usize = 32 << 20;
const COPY_BYTES: usize = 4 << 20;

/// Memory on the GPU.
pub(super) struct Buffer {
    pub address: u64,
    bytes: usize,
    context: Arc<Context>,
    _reservation: Reservation,
}

impl Buffer {
    pub fn new(context: &Arc<Context>, bytes: usize, reservation: Reservation) -> Result<Self> {
        let out_of_memory = Error::OutOfMemory {
            bytes: bytes as u64,
        };
        let address = context.with_current(|| {
            if let Some(allocator) = &context.host.allocator {
                return (allocator.allocate)(bytes).ok_or(out_of_memory);
            }
            let mut address = 0;
            // SAFETY: the output is valid.
            match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(out_of_memory),
                result => check(result).map(|()| address),
            }
        })?;
        if let Some(callback) = &context.host.on_allocation {
            callback(address, bytes, true);
        }
        Ok(Self {
            address,
            bytes,
            context: context.clone(),
            _reservation: reservation,
        })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let host = &self.context.host;
        if let Some(callback) = &host.on_allocation {
            callback(self.address, self.bytes, false);
        }
        // SAFETY: the allocation is ours. Either call waits for any work that still uses it.
        self.context.free(|| unsafe {
            let Some(allocator) = &host.allocator else {
                return sys::cuMemFree_v2(self.address);
            };
            let waited = sys::cuCtxSynchronize();
            (allocator.free)(self.address);
            waited
        });
    }
}

/// A grid of blocks that is within CUDA's limits, and what each block has.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub x: u32,
    pub y: u32,
    pub z: u32,
    threads: u32,
    shared_memory_bytes: u32,
    /// The most blocks along x that are launched. A persistent kernel's go on to do the others.
    max_x: u32,
}

impl Grid {
    pub fn new([x, y, z]: [usize; 3], threads: usize, shared_memory_bytes: usize) -> Result<Self> {
        match (i32::try_from(x), u16::try_from(y), u16::try_from(z)) {
            (Ok(x), Ok(y), Ok(z)) => Ok(Self {
                x: x as u32,
                y: y.into(),
                z: z.into(),
                threads: threads as u32,
                shared_memory_bytes: shared_memory_bytes as u32,
                max_x: u32::MAX,
            }),
            _ => Err(Error::Device(format!(
                "a grid of {x} by {y} by {z} blocks is past CUDA's limits"
            ))),
        }
    }

    pub fn persistent(self, blocks: usize) -> Self {
        let max_x = (blocks as u32 / self.y).max(1);
        Self { max_x, ..self }
    }
}

enum Work {
    /// Its stream keeps the function loaded.
    Kernel {
        function: sys::CUfunction,
        grid: Grid,
        /// The bytes of its argument struct.
        arguments: Vec<u64>,
    },
    Cublas(Matmul),
}

/// One run of a kernel.
pub(super) struct Launch {
    work: Work,
    /// If it has several groups, they are the grid's first axis.
    cost: Cost,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Launch {}

impl Launch {
    pub fn new(
        stream: &Stream,
        kernel: &str,
        arguments: &impl Pod,
        grid: Grid,
        cost: Cost,
    ) -> Result<Self> {
        let work = Work::Kernel {
            function: stream.function(kernel)?,
            grid,
            arguments: bytemuck::cast_slice(std::slice::from_ref(arguments)).to_vec(),
        };
        Ok(Self { work, cost })
    }

    pub fn cublas(matmul: Matmul, flops: f64) -> Self {
        Self {
            work: Work::Cublas(matmul),
            cost: Cost::whole(flops),
        }
    }
}

impl AsRef<Cost> for Launch {
    fn as_ref(&self) -> &Cost {
        &self.cost
    }
}

/// A CUDA graph.
pub(super) struct Graph {
    graph: sys::CUgraphExec,
    context: Arc<Context>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        self.context
            .free(|| unsafe { sys::cuGraphExecDestroy(self.graph) });
    }
}

/// The context must be current. Every kernel takes its struct and the first block to run, and
/// Hopper's also the end of those. A dependent launch may start before the kernel before it ends.
fn launch(range: &LaunchRange<Launch>, stream: sys::CUstream, is_dependent: bool) -> Result<()> {
    let (function, grid, arguments) = match &range.launch.work {
        Work::Kernel {
            function,
            grid,
            arguments,
        } => (*function, *grid, arguments),
        Work::Cublas(matmul) => return matmul.launch(stream),
    };
    let first_block = range.groups.start as u32;
    let end_block = match range.launch.cost.groups {
        1 => grid.x,
        _ => range.groups.end as u32,
    };
    let mut parameters: [*const c_void; 3] = [
        arguments.as_ptr().cast(),
        std::ptr::from_ref(&first_block).cast(),
        std::ptr::from_ref(&end_block).cast(),
    ];
    let mut dependent = sys::CUlaunchAttribute {
        id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        pad: [0; 4],
        value: sys::CUlaunchAttributeValue {
            programmaticStreamSerializationAllowed: 1,
        },
    };
    let config = sys::CUlaunchConfig {
        gridDimX: (end_block - first_block).min(grid.max_x),
        gridDimY: grid.y,
        gridDimZ: grid.z,
        blockDimX: grid.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: grid.shared_memory_bytes,
        hStream: stream,
        attrs: &mut dependent,
        numAttrs: is_dependent.into(),
    };
    // SAFETY: the driver only reads the parameters. They are the kernel's own, and point into
    // buffers that the launch's program keeps.
    check(unsafe {
        sys::cuLaunchKernelEx(
            &config,
            function,
            parameters.as_mut_ptr().cast(),
            null_mut(),
        )
    })
}

#[derive(Default)]
struct LoadedKernels {
    ptx: ptx::Ptx,
    modules: Vec<sys::CUmodule>,
    functions: HashMap<String, sys::CUfunction>,
}

/// A queue of work on a GPU, and the kernels that it has needed so far.
pub(super) struct Stream {
    pub context: Arc<Context>,
    tracker: Tracker,
    /// Our own streams, from the highest priority to the lowest, or the host's single stream.
    streams: Vec<sys::CUstream>,
    owns_streams: bool,
    current: AtomicUsize,
    pinned: *mut u8,
    /// How much of the pinned memory holds data that may not have been sent yet.
    pinned_in_use: Mutex<usize>,
    kernels: Mutex<LoadedKernels>,
}

// SAFETY: the driver's handles may be used from any thread, and `pinned_in_use` guards the pinned
// memory.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(
        context: &Arc<Context>,
        host_stream: Option<usize>,
        tracker: &Tracker,
    ) -> Result<Self> {
        let mut stream = Self {
            context: context.clone(),
            tracker: tracker.clone(),
            streams: Vec::from_iter(host_stream.map(std::ptr::with_exposed_provenance_mut)),
            owns_streams: host_stream.is_none(),
            current: AtomicUsize::new(0),
            pinned: null_mut(),
            pinned_in_use: Mutex::new(0),
            kernels: Mutex::default(),
        };
        // SAFETY: the outputs are valid, and whatever was made is freed by `drop`.
        context.with_current(|| unsafe {
            if stream.owns_streams {
                let mut lowest = 0;
                let mut highest = 0;
                check(sys::cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
                let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
                for priority in [highest, (highest + lowest) / 2, lowest] {
                    let raw = output(|raw| sys::cuStreamCreateWithPriority(raw, flags, priority))?;
                    stream.streams.push(raw);
                }
            }
            stream.pinned = output(|memory| sys::cuMemHostAlloc(memory, PINNED_BYTES, 0))?.cast();
            Ok(())
        })?;
        Ok(stream)
    }

    pub fn raw(&self) -> sys::CUstream {
        let current = self.current.load(Ordering::Relaxed);
        self.streams[current.min(self.streams.len() - 1)]
    }

    /// It must be idle. A host's stream keeps the priority that the host gave it.
    pub fn set_priority(&self, mode: Scheduling) {
        let index = match mode {
            Scheduling::ComputeFirst => 0,
            Scheduling::Balance => 1,
            Scheduling::GraphicsFirst => 2,
        };
        self.current.store(index, Ordering::Relaxed);
    }

    /// Queues a copy to the GPU. Each chunk is sent while the next is copied into pinned memory.
    pub fn upload(&self, mut address: u64, bytes: &[u8]) -> Result<()> {
        let mut in_use = lock(&self.pinned_in_use);
        for chunk in bytes.chunks(COPY_BYTES) {
            let len = chunk.len();
            if *in_use + len > PINNED_BYTES {
                self.wait()?;
                *in_use = 0;
            }
            // SAFETY: this part of the pinned memory is in bounds, and no queued copy reads it.
            self.context.with_current(|| unsafe {
                let staging = self.pinned.add(*in_use);
                staging.copy_from_nonoverlapping(chunk.as_ptr(), len);
                check(sys::cuMemcpyHtoDAsync_v2(
                    address,
                    staging.cast(),
                    len,
                    self.raw(),
                ))
            })?;
            *in_use += len.next_multiple_of(256);
            address += len as u64;
        }
        Ok(())
    }

    /// Waits for the queued work, and reads its result.
    pub fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let to = bytes.as_mut_ptr().cast();
        let len = bytes.len();
        // SAFETY: `bytes` has that length, and the copy has ended before the borrow does.
        let copied = self.context.with_current(|| unsafe {
            check(sys::cuMemcpyDtoHAsync_v2(to, address, len, self.raw()))
        });
        self.wait().and(copied)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is valid.
        self.context
            .with_current(|| check(unsafe { sys::cuStreamSynchronize(self.raw()) }))
    }

    /// The driver compiles a kernel when it is first needed, and caches the result on disk.
    fn function(&self, name: &str) -> Result<sys::CUfunction> {
        let mut kernels = lock(&self.kernels);
        if let Some(&function) = kernels.functions.get(name) {
            return Ok(function);
        }
        let model = self.context.model;
        let Some(ptx) = kernels.ptx.module(name, model.capability) else {
            return Err(Error::Device(format!("this GPU has no kernel {name}")));
        };
        let c_name = CString::new(name).unwrap_or_default();
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: both strings end with a zero byte.
        let function = self.context.with_current(|| unsafe {
            let module = output(|module| sys::cuModuleLoadData(module, ptx.as_ptr().cast()))?;
            kernels.modules.push(module);
            let function =
                output(|function| sys::cuModuleGetFunction(function, module, c_name.as_ptr()))?;
            check(sys::cuFuncSetAttribute(
                function,
                attribute,
                model.shared_memory_bytes as i32,
            ))?;
            Ok(function)
        })?;
        kernels.functions.insert(name.into(), function);
        self.tracker.count(|created| created.pipelines += 1);
        Ok(function)
    }

    pub fn submit(&self, launches: &[LaunchRange<Launch>]) -> Result<()> {
        self.context.with_current(|| {
            for range in launches {
                launch(range, self.raw(), false)?;
            }
            Ok(())
        })
    }

    /// It must be an idle stream of our own. The legacy stream cannot be captured, and on a host's
    /// the graph would swallow whatever the host queued meanwhile.
    pub fn capture(&self, launches: &[Launch]) -> Result<Graph> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let is_dependent = ptx::has_dependent_launch(self.context.model.capability);
        // SAFETY: the capture is ended even if a launch fails, and its graph is destroyed.
        let graph = self.context.with_current(|| unsafe {
            check(sys::cuStreamBeginCapture_v2(self.raw(), mode))?;
            let mut ranges = launches.iter().map(LaunchRange::whole);
            let launched = ranges.try_for_each(|range| launch(&range, self.raw(), is_dependent));
            let captured = output(|graph| sys::cuStreamEndCapture(self.raw(), graph))?;
            let instantiate = |graph| sys::cuGraphInstantiateWithFlags(graph, captured, 0);
            let graph = launched.and_then(|()| output(instantiate));
            sys::cuGraphDestroy(captured);
            graph
        })?;
        self.tracker.count(|created| created.pipelines += 1);
        Ok(Graph {
            graph,
            context: self.context.clone(),
        })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the graph's program keeps the buffers that its launches point into.
        self.context
            .with_current(|| check(unsafe { sys::cuGraphLaunch(graph.graph, self.raw()) }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if !self.streams.is_empty() {
            let _ = self.wait();
        }
        // SAFETY: all are ours, and no work is left that uses them.
        unsafe {
            for &module in &lock(&self.kernels).modules {
                self.context.free(|| sys::cuModuleUnload(module));
            }
            if !self.pinned.is_null() {
                self.context.free(|| sys::cuMemFreeHost(self.pinned.cast()));
            }
            if self.owns_streams {
                for &stream in &self.streams {
                    self.context.free(|| sys::cuStreamDestroy_v2(stream));
                }
            }
        }
    }
}
