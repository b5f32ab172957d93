//! The public face: an engine, how it is built, its jobs and their results.

mod builder;
mod info;
mod job;
mod output;
mod worker;

use std::sync::Arc;

pub use builder::{EngineBuilder, WeightType};
pub use info::{ModelInfo, PartInfo};
pub use job::Job;
pub use output::Output;

use self::worker::Worker;
use crate::error::Result;
use crate::exec::cpu::{Cpu, CpuRun};
use crate::models::{Defaults, Model};
use crate::pipeline::{Pipeline, PromptCache, Request, Tiling};
use crate::placement::DeviceInfo;
use crate::progress::Monitor;
use crate::weights::ModelSource;

/// A loaded model, with the threads that run it.
///
/// Clones share the model, and may be used from any thread. Requests run one at a time, in the order
/// in which they came. The threads end when the last clone and the last [`Job`] are dropped.
#[derive(Clone)]
pub struct Engine {
    core: Arc<Core>,
    worker: Arc<Worker>,
}

struct Core {
    model: Box<dyn Model>,
    /// The model's, with the builder's overrides.
    defaults: Defaults,
    info: ModelInfo,
    device: DeviceInfo,
    cpu: Cpu,
    tiling: Option<Tiling>,
    prompts: PromptCache,
}

impl Engine {
    /// Begins to set up an engine for a model: a file, a diffusers folder, a hub name, or bytes.
    pub fn builder(model: impl Into<ModelSource>) -> EngineBuilder {
        EngineBuilder::new(model.into())
    }

    /// Runs a request, and waits for it.
    pub fn generate(&self, request: &Request) -> Result<Output> {
        self.spawn(request.clone()).wait()
    }

    /// Queues a request, and returns at once.
    pub fn spawn(&self, request: Request) -> Job<Output> {
        let core = self.core.clone();
        Job::on(self.worker.clone(), move |monitor| core.generate(&request, monitor))
    }

    /// What the model is, and its defaults.
    pub fn model(&self) -> &ModelInfo {
        &self.core.info
    }

    /// The device that it runs on.
    pub fn device(&self) -> &DeviceInfo {
        &self.core.device
    }

    /// Forgets the encodings of recent prompts, which the engine otherwise keeps and reuses.
    pub fn forget_prompts(&self) {
        self.core.prompts.clear();
    }
}

impl Core {
    fn generate(&self, request: &Request, monitor: &Monitor) -> Result<Output> {
        let device = CpuRun::new(&self.cpu, monitor);
        let mut pipeline = Pipeline {
            model: &*self.model,
            defaults: &self.defaults,
            tiling: self.tiling.as_ref(),
            prompts: &self.prompts,
            device: &device,
            monitor,
            times: Vec::new(),
        };
        let (images, settings) = pipeline.generate(request)?;
        let stage_times = pipeline.times;
        Ok(Output { images, settings, model: self.info.name.clone(), stage_times, op_times: device.into_profile() })
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("model", &self.model().name).field("device", &self.device().name).finish()
    }
}
