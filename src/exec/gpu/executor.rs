//! A GPU as an [`Executor`].

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use super::context::{GpuContext, SharedArena};
use super::device::Gpu;
use super::program::GpuProgram;
use super::slicer::Slicer;
use crate::error::Result;
use crate::exec::executor::{Executor, JobContext, KernelCheck, Program, WeightResidency};
use crate::exec::footprint::ArenaSize;
use crate::exec::hardware::ExecutorOptions;
use crate::exec::tracker::Tracker;
use crate::exec::weight_cache::{WeightCache, WeightKey};
use crate::pace::Scheduling;
use crate::plan::{DType, Graph};
use crate::progress::lock;

pub(in crate::exec) fn start(gpu: impl Gpu, options: &ExecutorOptions) -> Arc<dyn Executor> {
    for failure in gpu.target().verdicts.failures() {
        tracing::warn!("{failure}");
    }
    Arc::new(GpuContext {
        resident: WeightCache::default(),
        shared_arena: Mutex::new(SharedArena::None),
        slicer: Slicer::new(gpu.set_scheduling(Scheduling::default())),
        scheduling: Mutex::default(),
        tuning_limit: options.autotune.unwrap_or(gpu.default_tuning_limit()),
        gpu,
        profiled: options.profiled,
    })
}

impl<G: Gpu> Executor for GpuContext<G> {
    fn dtypes(&self, graph: &Graph) -> Result<Vec<DType>> {
        self.gpu.target().working_dtypes(graph)
    }

    fn self_check(self: Arc<Self>, graph: &Graph, dtype: DType, job: &JobContext) -> Result<bool> {
        self.check_graph(graph, dtype, job)
    }

    fn check_every_kernel(self: Arc<Self>, job: &JobContext) -> Result<Option<Vec<KernelCheck>>> {
        self.check_all(job)
    }

    fn measure_speed(self: Arc<Self>, job: &JobContext) -> Result<()> {
        GpuContext::measure_speed(&self, job)
    }

    fn is_lost(&self) -> bool {
        self.gpu.check_alive().is_err()
    }

    fn compile(
        self: Arc<Self>,
        graph: &Arc<Graph>,
        dtype: DType,
        residency: WeightResidency,
        job: &JobContext,
    ) -> Result<Box<dyn Program>> {
        let program = GpuProgram::compile(&self, self.gpu.target(), graph, dtype, residency, job)?;
        Ok(Box::new(program))
    }

    fn tracker(&self) -> &Tracker {
        self.gpu.tracker()
    }

    fn evict_weights(&self, wanted: &HashSet<WeightKey>, spare: u64) -> bool {
        self.resident.evict(wanted, spare)
    }

    fn shared_arena(&self) -> Option<ArenaSize> {
        match &*lock(&self.shared_arena) {
            SharedArena::Allocated(arena) => Some(arena.size.clone()),
            _ => None,
        }
    }

    fn reset_shared_arena(&self, size: Option<ArenaSize>) {
        *lock(&self.shared_arena) = size.map_or(SharedArena::None, SharedArena::Planned);
    }

    fn set_scheduling(&self, mode: Scheduling) {
        *lock(&self.scheduling) = mode;
        *lock(&self.slicer.max_submission) = self.gpu.set_scheduling(mode);
    }

    #[cfg(feature = "cuda")]
    fn cuda_stream(&self) -> Option<usize> {
        self.gpu.cuda_stream()
    }
}
