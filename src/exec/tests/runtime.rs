//! One executor as a runtime, without any placement.

use std::sync::Arc;

use crate::error::Result;
use crate::exec::{Executable, Executor, JobContext, Residency, WeightResidency};
use crate::ops::Array;
use crate::plan::{Bindings, Graph, Io, Runtime, Session};
use crate::progress::Monitor;

pub(crate) struct SingleDevice<'a> {
    executor: Arc<dyn Executor>,
    pub(super) job: JobContext<'a>,
    pub(super) residency: Residency,
    pub(super) adapter_strengths: Vec<f32>,
}

impl<'a> SingleDevice<'a> {
    pub fn new(executor: Arc<dyn Executor>, monitor: &'a Monitor) -> Self {
        Self {
            executor,
            job: JobContext::new(monitor),
            residency: Residency::PerPhase,
            adapter_strengths: Vec::new(),
        }
    }

    pub(super) fn compile(&self, graph: &Arc<Graph>) -> Result<Executable> {
        let residency = WeightResidency {
            device: self.residency,
            host: self.residency,
        };
        Executable::compile(self.executor.clone(), graph.clone(), residency, &self.job)
    }
}

impl Runtime for SingleDevice<'_> {
    fn bind(&self, graph: &Arc<Graph>, constants: Vec<Array>) -> Result<Box<dyn Session + '_>> {
        let bindings = Bindings {
            constants,
            adapter_strengths: self.adapter_strengths.clone(),
        };
        let mut executable = self.compile(graph)?;
        executable.bind(Arc::new(bindings), None, &self.job)?;
        Ok(Box::new(SingleSession {
            executable,
            job: &self.job,
        }))
    }

    fn adapter_strengths(&self) -> &[f32] {
        &self.adapter_strengths
    }

    fn vae_tile_size(&self, _: usize) -> Option<u32> {
        None
    }

    fn temporal_tiling(&self) -> bool {
        false
    }

    fn upscale_tile_size(&self, _: usize) -> Option<u32> {
        None
    }

    fn sequential_cfg(&self) -> bool {
        false
    }
}

struct SingleSession<'a> {
    executable: Executable,
    job: &'a JobContext<'a>,
}

impl Session for SingleSession<'_> {
    fn run(&mut self, entry_point: usize, io: Io) -> Result<Vec<Array>> {
        self.executable.run(entry_point, io, self.job)
    }
}
