//! The one wrapper around NVIDIA's driver: a context, a stream, memory, kernels and graphs, each freed when dropped.
//!
//! The driver's library is opened at run time. The context is pushed around each call, so a host's own
//! current context is never disturbed.

use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::error::{Error, Result};
use crate::progress::lock;

/// The PTX is from CUDA 12.4, and uses the instructions of compute capability 8.0.
const OLDEST_DRIVER: i32 = 12_040;
const OLDEST_CARD: i32 = 8;
/// The size of each half of the pinned memory through which data is sent.
const STAGE: usize = 16 << 20;

fn check(result: CUresult) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(Error::Device("no NVIDIA card found".into())),
        other => Err(Error::Device(format!("the NVIDIA driver reported {other:?}"))),
    }
}

/// The value that `call` writes.
fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: a driver call that succeeds has written its output.
    Ok(unsafe { value.assume_init() })
}

/// The number of cards, or why there are none to be had.
pub(super) fn card_count() -> Result<usize> {
    // SAFETY: this loads the driver's library. No other call is made unless it is there, and new enough to have them all.
    unsafe {
        if !sys::is_culib_present() {
            return Err(Error::Device("no NVIDIA driver found".into()));
        }
        let version = output(|version| sys::cuDriverGetVersion(version))?;
        if version < OLDEST_DRIVER {
            let release = release(version);
            return Err(Error::OldDriver(format!(
                "the NVIDIA driver is for CUDA {release}: update it to one for 12.4 or later"
            )));
        }
        check(sys::cuInit(0))?;
        Ok(output(|count| sys::cuDeviceGetCount(count))? as usize)
    }
}

/// The CUDA release that the driver is for. [`card_count`] must have succeeded.
pub(super) fn version() -> Result<String> {
    // SAFETY: the library is loaded.
    output(|version| unsafe { sys::cuDriverGetVersion(version) }).map(release)
}

fn release(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// A card's primary context.
pub(super) struct Context {
    card: sys::CUdevice,
    context: sys::CUcontext,
    pub name: String,
    pub processors: usize,
    /// The most shared memory that a block may have.
    pub shared_bytes: usize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above, and its calls are thread-safe.
unsafe impl Sync for Context {}

impl Context {
    /// `ordinal` must be under [`card_count`].
    pub fn open(ordinal: usize) -> Result<Self> {
        // SAFETY: the driver is initialised, and the name's buffer is as long as it is said to be.
        unsafe {
            let (card, mut name) = (output(|card| sys::cuDeviceGet(card, ordinal as i32))?, [0u8; 256]);
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, card))?;
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
            let attribute = |attribute| output(|value| sys::cuDeviceGetAttribute(value, attribute, card));
            if attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < OLDEST_CARD {
                return Err(Error::Device(format!(
                    "{name} is too old: the kernels need an RTX 30 series card or later"
                )));
            }
            let processors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
            let shared_bytes = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK)? as usize;
            Ok(Self {
                card,
                context: output(|context| sys::cuDevicePrimaryCtxRetain(context, card))?,
                name,
                processors,
                shared_bytes,
            })
        }
    }

    /// Runs `calls` with this context current.
    fn with<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        // SAFETY: the context is retained, and is popped by the thread that pushed it.
        unsafe {
            check(sys::cuCtxPushCurrent_v2(self.context))?;
            let result = calls();
            output(|popped: *mut sys::CUcontext| sys::cuCtxPopCurrent_v2(popped)).and(result)
        }
    }

    /// For a `Drop`, which can do nothing about a lost device.
    fn free(&self, call: impl FnOnce() -> CUresult) {
        let _ = self.with(|| check(call()));
    }

    /// The bytes that are free, and the bytes in all.
    pub fn memory(&self) -> Result<[u64; 2]> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both outputs are valid.
        self.with(|| check(unsafe { sys::cuMemGetInfo_v2(&mut free, &mut total) }))?;
        Ok([free as u64, total as u64])
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it was retained once, and whatever was made in it held it until now.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.card) };
    }
}

/// Memory on the card.
pub(super) struct Buffer {
    pub address: u64,
    context: Arc<Context>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours. The call waits for any work that still uses it.
        self.context.free(|| unsafe { sys::cuMemFree_v2(self.address) });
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
    stream: sys::CUstream,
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
    pub fn new(context: Context) -> Result<Self> {
        let mut this = Self {
            context: Arc::new(context),
            stream: null_mut(),
            pinned: null_mut(),
            staged: Mutex::new(0),
            modules: Mutex::default(),
        };
        // SAFETY: the outputs are valid, and whatever was made is freed by `drop`.
        unsafe {
            this.stream = this.context.with(|| {
                output(|stream| sys::cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))
            })?;
            this.pinned = this.context.with(|| output(|memory| sys::cuMemHostAlloc(memory, 2 * STAGE, 0)))?.cast();
        }
        Ok(this)
    }

    pub fn allocate(&self, bytes: usize) -> Result<Buffer> {
        let mut address = 0;
        // SAFETY: the output is valid.
        self.context.with(|| match unsafe { sys::cuMemAlloc_v2(&mut address, bytes.max(1)) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { bytes: bytes as u64 }),
            other => check(other),
        })?;
        Ok(Buffer { address, context: self.context.clone() })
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
                    self.stream,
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
        let copy = self.context.with(|| check(unsafe { sys::cuMemcpyDtoHAsync_v2(to, address, len, self.stream) }));
        self.wait().and(copy)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is ours.
        self.context.with(|| check(unsafe { sys::cuStreamSynchronize(self.stream) }))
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
    fn submit(&self, launches: &[Launch], record: bool) -> Result<Option<Graph>> {
        // SAFETY: a launch's parameters are its kernel's, and point into buffers that the caller keeps.
        self.context.with(|| unsafe {
            let functions = launches.iter().map(|launch| self.function(&launch.kernel)).collect::<Result<Vec<_>>>()?;
            if record {
                check(sys::cuStreamBeginCapture_v2(
                    self.stream,
                    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                ))?;
            }
            let queued = launches.iter().zip(functions).try_for_each(|(launch, function)| {
                let ([x, y, z], mut params) = (
                    launch.grid.map(|count| u32::try_from(count).unwrap_or(0)),
                    [launch.params.as_ptr().cast_mut().cast()],
                );
                check(sys::cuLaunchKernel(
                    function,
                    x,
                    y,
                    z,
                    launch.threads,
                    1,
                    1,
                    0,
                    self.stream,
                    params.as_mut_ptr(),
                    null_mut(),
                ))
            });
            if !record {
                return queued.map(|()| None);
            }
            let recorded = output(|graph| sys::cuStreamEndCapture(self.stream, graph))?;
            let graph = queued.and_then(|()| output(|graph| sys::cuGraphInstantiateWithFlags(graph, recorded, 0)));
            sys::cuGraphDestroy(recorded);
            Ok(Some(Graph { graph: graph?, context: self.context.clone() }))
        })
    }

    pub fn launch(&self, launches: &[Launch]) -> Result<()> {
        self.submit(launches, false).map(drop)
    }

    /// `None` if there is nothing to record.
    pub fn record(&self, launches: &[Launch]) -> Result<Option<Graph>> {
        self.submit(launches, !launches.is_empty())
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the buffers that the graph's launches point into are kept by its owner.
        self.context.with(|| check(unsafe { sys::cuGraphLaunch(graph.graph, self.stream) }))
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
            if !self.stream.is_null() {
                self.context.free(|| sys::cuStreamDestroy_v2(self.stream));
            }
        }
    }
}
