//! CUDA as a [`Gpu`].

use std::sync::Arc;
use std::time::Duration;

use super::context::{Context, Driver};
use super::driver::{Buffer, Graph, Launch, Stream};
use super::host::CudaHost;
use super::launches::{self, LaunchBuilder};
use super::target::target;
use crate::error::Result;
use crate::exec::executor::Executor;
use crate::exec::footprint::Sizing;
use crate::exec::gpu::{self, Gpu, Kernel, KernelWeights, LaunchRange, Memory, Repack, Target};
use crate::exec::hardware::{DeviceProperties, ExecutorOptions, Hardware};
use crate::exec::tracker::Tracker;
use crate::pace::Scheduling;
use crate::plan::View;

/// A GPU, with a context on it.
pub(crate) struct CudaDevice(Arc<Context>);

/// Each GPU, or why it cannot be used; or why there are none.
pub(crate) fn devices() -> Result<impl Iterator<Item = Result<CudaDevice>>> {
    let ordinals = 0..Driver::start()?.device_count;
    Ok(ordinals.map(|ordinal| CudaDevice::open(&CudaHost::new(ordinal))))
}

impl CudaDevice {
    pub fn open(host: &CudaHost) -> Result<Self> {
        Ok(Self(Arc::new(Context::open(host)?)))
    }

    /// Its place among [`devices`].
    pub fn ordinal(&self) -> usize {
        self.0.ordinal()
    }

    pub(in crate::exec) fn target(&self, options: ExecutorOptions) -> Target {
        target(self.0.multiprocessors, self.0.shared_memory_bytes, options)
    }

    pub(in crate::exec) fn start_with(
        &self,
        target: Target,
        profiled: bool,
    ) -> Result<Arc<dyn Executor>> {
        let tracker = Tracker::default();
        let cuda = Cuda {
            stream: Stream::new(&self.0, self.0.host.stream, &tracker)?,
            copy_stream: Stream::new(&self.0, None, &tracker)?,
            target,
            tracker,
        };
        Ok(gpu::start(cuda, profiled))
    }
}

impl Hardware for CudaDevice {
    fn properties(&self) -> Result<DeviceProperties> {
        Ok(DeviceProperties {
            name: self.0.name.clone(),
            vendor: 0x10de,
            driver: self.0.driver_version.clone(),
            processors: self.0.multiprocessors,
            memory: self.0.memory()?,
            ..DeviceProperties::default()
        })
    }

    fn sizing(&self, options: ExecutorOptions) -> Arc<dyn Sizing> {
        Arc::new(self.target(options))
    }

    fn start(&self, options: ExecutorOptions) -> Result<Arc<dyn Executor>> {
        self.start_with(self.target(options), options.profiled)
    }
}

struct Cuda {
    stream: Stream,
    /// For streamed weights, which travel while kernels run.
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
        self.stream.capture(launches).map(Some)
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
