//! CUDA as a [`Gpu`].

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use super::context::{Context, Driver};
use super::cublas::{self, Cublas};
use super::driver::{Buffer, Graph, Launch, Stream};
use super::host::CudaHost;
use super::launches::{self, LaunchBuilder};
use super::ptx;
use super::target::{GpuModel, target};
use crate::error::Result;
use crate::exec::executor::Executor;
use crate::exec::footprint::Sizing;
use crate::exec::gpu::{
    self, Gpu, Kernel, KernelWeights, LaunchRange, Memory, Repack, Target, Verdicts,
};
use crate::exec::hardware::{DeviceProperties, ExecutorOptions, Hardware};
use crate::exec::tracker::Tracker;
use crate::pace::Scheduling;
use crate::plan::View;
use crate::progress::lock;

/// A GPU, with a context on it.
pub(crate) struct CudaDevice {
    host: CudaHost,
    ordinal: usize,
    name: String,
    driver_version: String,
    model: GpuModel,
    /// `None` from when it is lost until it is next needed.
    context: Mutex<Option<Arc<Context>>>,
    verdicts: OnceLock<Arc<Verdicts>>,
}

/// Each GPU, or why it cannot be used; or why there are none.
pub(crate) fn devices() -> Result<impl Iterator<Item = Result<CudaDevice>>> {
    let ordinals = 0..Driver::start()?.device_count;
    Ok(ordinals.map(|ordinal| CudaDevice::open(&CudaHost::new(ordinal))))
}

impl CudaDevice {
    pub fn open(host: &CudaHost) -> Result<Self> {
        let context = Context::open(host)?;
        Ok(Self {
            host: host.clone(),
            ordinal: context.ordinal(),
            name: context.name.clone(),
            driver_version: context.driver_version.clone(),
            model: context.model,
            context: Mutex::new(Some(Arc::new(context))),
            verdicts: OnceLock::new(),
        })
    }

    /// Its place among [`devices`].
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    fn context(&self) -> Result<Arc<Context>> {
        let mut slot = lock(&self.context);
        let context = match slot.take() {
            Some(context) => context,
            None => Arc::new(Context::open(&self.host)?),
        };
        Ok(slot.insert(context).clone())
    }

    pub(in crate::exec) fn target(&self, options: &ExecutorOptions) -> Target {
        let open = || {
            let GpuModel {
                capability,
                multiprocessors,
                ..
            } = self.model;
            let driver = format!(
                "CUDA {} sm_{capability} {multiprocessors}",
                self.driver_version
            );
            Arc::new(Verdicts::open(options, &self.name, &driver, &ptx::FILES))
        };
        let has_cublas = options.cublas && cublas::is_installed();
        target(
            self.model,
            options.exact,
            has_cublas,
            self.verdicts.get_or_init(open).clone(),
        )
    }

    pub(in crate::exec) fn start_with(
        &self,
        target: Target,
        options: &ExecutorOptions,
    ) -> Result<Arc<dyn Executor>> {
        let context = &self.context()?;
        let tracker = Tracker::default();
        let has_cublas = options.cublas && cublas::is_installed();
        if options.cublas && !has_cublas {
            tracing::warn!("cuBLASLt is not installed, so rushlight's own GEMM is used");
        }
        let cuda = Cuda {
            cublas: has_cublas.then(|| Cublas::new(context)).transpose()?,
            stream: Stream::new(context, self.host.stream, &tracker)?,
            copy_stream: Stream::new(context, None, &tracker)?,
            target,
            tracker,
        };
        Ok(gpu::start(cuda, options))
    }
}

impl Hardware for CudaDevice {
    fn properties(&self) -> Result<DeviceProperties> {
        let context = self.context()?;
        Ok(DeviceProperties {
            name: self.name.clone(),
            vendor: 0x10de,
            driver: self.driver_version.clone(),
            processors: self.model.multiprocessors,
            luid: context.luid(),
            memory: context.memory()?,
            ..DeviceProperties::default()
        })
    }

    fn sizing(&self, options: &ExecutorOptions) -> Arc<dyn Sizing> {
        Arc::new(self.target(options))
    }

    fn start(&self, options: &ExecutorOptions) -> Result<Arc<dyn Executor>> {
        self.start_with(self.target(options), options)
    }

    /// A fault stays with its context, which the driver destroys once nobody retains it.
    fn reset(&self) {
        *lock(&self.context) = None;
    }
}

struct Cuda {
    cublas: Option<Cublas>,
    stream: Stream,
    /// For streamed weights, which travel while kernels run, and for capturing graphs.
    copy_stream: Stream,
    target: Target,
    tracker: Tracker,
}

impl Gpu for Cuda {
    type Buffer = Buffer;
    type Launch = Launch;
    type Graph = Graph;
    type Canvas = ();

    fn target(&self) -> &Target {
        &self.target
    }

    fn tracker(&self) -> &Tracker {
        &self.tracker
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        Buffer::new(&self.stream.context, bytes, self.tracker.reserve(bytes)?)
    }

    fn upload(&self, to: &Buffer, offset: usize, bytes: &[u8], prefetch: bool) -> Result<()> {
        let stream = if prefetch {
            &self.copy_stream
        } else {
            &self.stream
        };
        stream.upload(to.address + offset as u64, bytes)
    }

    fn download(&self, from: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.stream.download(from.address + offset as u64, bytes)
    }

    fn launches(
        &self,
        kernel: &Kernel,
        out: &View,
        weights: &KernelWeights<Buffer>,
        memory: &Memory<Buffer>,
    ) -> Result<Vec<Launch>> {
        let builder = LaunchBuilder {
            stream: &self.stream,
            cublas: self.cublas.as_ref(),
            busy_workgroups: self.target.busy_workgroups,
            memory,
            weights,
            out,
        };
        builder.build(kernel)
    }

    fn repack_launches(&self, repack: &Repack<Buffer>) -> Result<Vec<Launch>> {
        Ok(vec![launches::repack(&self.stream, repack)?])
    }

    fn submit(&self, launches: &[LaunchRange<Launch>]) -> Result<()> {
        self.stream.submit(launches)
    }

    fn wait(&self) -> Result<()> {
        let copies = self.copy_stream.wait();
        self.stream.wait().and(copies)
    }

    fn wait_for_host(&self) -> Result<()> {
        self.stream.wait()
    }

    fn capture(&self, launches: &[Launch]) -> Result<Option<Graph>> {
        if launches.is_empty() {
            return Ok(None);
        }
        self.copy_stream.wait()?;
        self.copy_stream.capture(launches).map(Some)
    }

    fn replay(&self, graph: &Graph) -> Result<()> {
        self.stream.replay(graph)
    }

    /// The driver preempts kernels by itself, so only graphics first gives up the CUDA graphs.
    fn set_scheduling(&self, mode: Scheduling) -> Option<Duration> {
        self.stream.set_priority(mode);
        (mode == Scheduling::GraphicsFirst).then_some(Duration::from_millis(4))
    }

    fn cuda_stream(&self) -> Option<usize> {
        Some(self.stream.raw().expose_provenance())
    }
}
