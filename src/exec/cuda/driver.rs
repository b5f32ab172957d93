//! The one wrapper around a context's streams, memory, kernels and graphs, each freed when dropped.

use std::collections::HashMap;
use std::ffi::CString;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUresult};

use super::context::{Context, check, output};
use crate::error::{Error, Result};
use crate::exec::gpu::{Effort, Lease};
use crate::progress::lock;

/// The size of each half of the pinned memory through which data is sent.
const STAGE: usize = 16 << 20;

/// Memory on the card.
pub(super) struct Buffer {
    pub address: u64,
    bytes: usize,
    context: Arc<Context>,
    _lease: Lease,
}

impl Buffer {
    pub fn new(context: &Arc<Context>, bytes: usize, lease: Lease) -> Result<Self> {
        let (mut address, lack) = (0, Error::OutOfMemory { bytes: bytes as u64 });
        let address = context.with(|| match &context.host.allocator {
            Some((allocate, _)) => allocate(bytes).ok_or(lack),
            // SAFETY: the output is valid.
            None => match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(lack),
                other => check(other).map(|()| address),
            },
        })?;
        context.host.report.iter().for_each(|report| report(address, bytes, true));
        Ok(Self { address, bytes, context: context.clone(), _lease: lease })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let host = &self.context.host;
        host.report.iter().for_each(|report| report(self.address, self.bytes, false));
        // SAFETY: the allocation is ours. Either call waits for any work that still uses it.
        self.context.free(|| unsafe {
            let Some((_, free)) = &host.allocator else { return sys::cuMemFree_v2(self.address) };
            let waited = sys::cuCtxSynchronize();
            free(self.address);
            waited
        });
    }
}

/// A kernel: its module's PTX, which ends with a zero byte, and its name.
pub(super) type Kernel = (&'static str, String);

/// One run of a kernel.
pub(super) struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub threads: u32,
    /// The bytes of its one parameter.
    pub params: Vec<u64>,
    /// If it has several groups they are the grid's first axis, and the parameter ends with the first block to run.
    pub effort: Effort,
}

impl Launch {
    pub fn whole(&self) -> (&Self, Range<usize>) {
        (self, 0..self.effort.groups)
    }
}

impl AsRef<Effort> for Launch {
    fn as_ref(&self) -> &Effort {
        &self.effort
    }
}

/// Launches that were recorded, to be run with one call.
pub(super) struct Graph {
    graph: sys::CUgraphExec,
    context: Arc<Context>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours.
        self.context.free(|| unsafe { sys::cuGraphExecDestroy(self.graph) });
    }
}

/// A queue of work on a card, and the kernels that it has needed so far.
pub(super) struct Stream {
    pub context: Arc<Context>,
    /// Ours, from the highest priority to the lowest.
    lanes: Vec<sys::CUstream>,
    lane: AtomicUsize,
    /// The host's, which is used in their place.
    lent: Option<sys::CUstream>,
    pinned: *mut u8,
    /// How much of the pinned memory holds data that may not have been sent yet.
    staged: Mutex<usize>,
    /// By the address of their PTX.
    modules: Mutex<HashMap<usize, sys::CUmodule>>,
}

// SAFETY: the driver's handles may be used from any thread, and the pinned memory is guarded by `staged`.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(context: &Arc<Context>, lent: Option<usize>) -> Result<Self> {
        let (lanes, lane, staged, modules) = Default::default();
        let lent = lent.map(std::ptr::with_exposed_provenance_mut);
        let mut this = Self { context: context.clone(), lanes, lane, lent, pinned: null_mut(), staged, modules };
        // SAFETY: the outputs are valid, and whatever was made is freed by `drop`.
        context.with(|| unsafe {
            let (mut lowest, mut highest, flags) = (0, 0, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
            check(sys::cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            for priority in [highest, (highest + lowest) / 2, lowest].into_iter().filter(|_| lent.is_none()) {
                this.lanes.push(output(|stream| sys::cuStreamCreateWithPriority(stream, flags, priority))?);
            }
            this.pinned = output(|memory| sys::cuMemHostAlloc(memory, 2 * STAGE, 0))?.cast();
            Ok(())
        })?;
        Ok(this)
    }

    pub fn lane(&self) -> sys::CUstream {
        self.lent.or_else(|| self.lanes.get(self.lane.load(Ordering::Relaxed)).copied()).unwrap_or_default()
    }

    /// It must be idle.
    pub fn take_lane(&self, lane: usize) {
        self.lane.store(lane, Ordering::Relaxed);
    }

    /// Queues a copy to the card. Each piece is sent while the next is copied into pinned memory.
    pub fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let mut staged = lock(&self.staged);
        for (index, piece) in bytes.chunks(STAGE / 4).enumerate() {
            if *staged + piece.len() > 2 * STAGE {
                self.wait()?;
                *staged = 0;
            }
            // SAFETY: this part of the pinned memory is in bounds, and no queued copy reads it.
            self.context.with(|| unsafe {
                let stage = self.pinned.add(*staged);
                stage.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                check(sys::cuMemcpyHtoDAsync_v2(
                    address + (index * STAGE / 4) as u64,
                    stage.cast(),
                    piece.len(),
                    self.lane(),
                ))
            })?;
            *staged += piece.len().next_multiple_of(256);
        }
        Ok(())
    }

    /// Waits for the queued work, and reads its result.
    pub fn download(&self, address: u64, values: &mut [f32]) -> Result<()> {
        let (to, len) = (values.as_mut_ptr().cast(), size_of_val(values));
        // SAFETY: `values` has that size, and the copy has ended before the borrow does.
        let copy = self.context.with(|| check(unsafe { sys::cuMemcpyDtoHAsync_v2(to, address, len, self.lane()) }));
        self.wait().and(copy)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.context.with(|| check(unsafe { sys::cuStreamSynchronize(self.lane()) }))
    }

    /// The driver compiles a module when it is first needed, and caches the result on disk.
    fn function(&self, (ptx, name): &Kernel) -> Result<sys::CUfunction> {
        let (mut modules, name) = (lock(&self.modules), CString::new(name.as_str()).unwrap_or_default());
        // SAFETY: both strings end with a zero byte.
        unsafe {
            let module = match modules.get(&ptx.as_ptr().addr()) {
                Some(&module) => module,
                None => *modules
                    .entry(ptx.as_ptr().addr())
                    .or_insert(output(|module| sys::cuModuleLoadData(module, ptx.as_ptr().cast()))?),
            };
            output(|function| sys::cuModuleGetFunction(function, module, name.as_ptr()))
        }
    }

    /// Queues the launches or, if `record`, makes a graph of them.
    pub fn submit(&self, launches: &[(&Launch, Range<usize>)], record: bool) -> Result<Option<Graph>> {
        // SAFETY: a launch's parameters are its kernel's, and point into buffers that the caller keeps.
        self.context.with(|| unsafe {
            let functions =
                launches.iter().map(|launch| self.function(&launch.0.kernel)).collect::<Result<Vec<_>>>()?;
            if record {
                check(sys::cuStreamBeginCapture_v2(
                    self.lane(),
                    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                ))?;
            }
            let queued = launches.iter().zip(functions).try_for_each(|((launch, blocks), function)| {
                let (mut grid, mut words) = (launch.grid, launch.params.clone());
                if launch.effort.groups > 1 {
                    (grid[0], words[launch.params.len() - 1]) = (blocks.len(), blocks.start as u64);
                }
                let ([x, y, z], mut params) =
                    (grid.map(|count| u32::try_from(count).unwrap_or(0)), [words.as_mut_ptr().cast()]);
                check(sys::cuLaunchKernel(
                    function,
                    x,
                    y,
                    z,
                    launch.threads,
                    1,
                    1,
                    0,
                    self.lane(),
                    params.as_mut_ptr(),
                    null_mut(),
                ))
            });
            if !record {
                return queued.map(|()| None);
            }
            let recorded = output(|graph| sys::cuStreamEndCapture(self.lane(), graph))?;
            let graph = queued.and_then(|()| output(|graph| sys::cuGraphInstantiateWithFlags(graph, recorded, 0)));
            sys::cuGraphDestroy(recorded);
            Ok(Some(Graph { graph: graph?, context: self.context.clone() }))
        })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the buffers that the graph's launches point into are kept by its owner.
        self.context.with(|| check(unsafe { sys::cuGraphLaunch(graph.graph, self.lane()) }))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: all are ours, and no work is left that uses them.
        unsafe {
            lock(&self.modules).values().for_each(|&module| self.context.free(|| sys::cuModuleUnload(module)));
            if !self.pinned.is_null() {
                self.context.free(|| sys::cuMemFreeHost(self.pinned.cast()));
            }
            self.lanes.iter().for_each(|&lane| self.context.free(|| sys::cuStreamDestroy_v2(lane)));
        }
    }
}
