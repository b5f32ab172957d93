//! A GPU as an [`Executor`].

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use super::context::{GpuContext, SharedArena};
use super::device::Gpu;
use super::program::GpuProgram;
use super::slicer::Slicer;
use crate::error::Result;
use crate::exec::executor::{Executor, JobContext, Program, WeightResidency, usable_dtypes};
use crate::exec::footprint::ArenaSize;
use crate::exec::tracker::Tracker;
use crate::exec::weight_cache::{WeightCache, WeightKey};
use crate::pace::Scheduling;
use crate::plan::{DType, Graph};
use crate::progress::lock;

pub(in crate::exec) fn start(gpu: impl Gpu, profiled: bool) -> Arc<dyn Executor> {
    Arc::new(GpuContext {
        resident: WeightCache::default(),
        shared_arena: Mutex::new(SharedArena::None),
        slicer: Slicer::new(gpu.set_scheduling(Scheduling::default())),
        gpu,
        profiled,
    })
}

impl<G: Gpu> Executor for GpuContext<G> {
    fn dtypes(&self, graph: &Graph) -> &[DType] {
        usable_dtypes(self.gpu.target().dtypes, graph)
    }

    fn compile(
        self: Arc<Self>,
        graph: &Arc<Graph>,
        dtype: DType,
        residency: WeightResidency,
        job: &JobContext,
    ) -> Result<Box<dyn Program>> {
        let program = GpuProgram::compile(self, graph, dtype, residency, job.monitor)?;
        Ok(Box::new(program))
    }

    fn tracker(&self) -> &Tracker {
        self.gpu.tracker()
    }

    fn evict_weights(&self, wanted: &HashSet<WeightKey>, spare: u64) {
        self.resident.evict(wanted, spare);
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
        *lock(&self.slicer.max_submission) = self.gpu.set_scheduling(mode);
    }

    #[cfg(feature = "cuda")]
    fn cuda_stream(&self) -> Option<usize> {
        self.gpu.cuda_stream()
    }
}
