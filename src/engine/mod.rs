//! The public face: an engine, how it is built, its jobs and their results.

mod adapters;
mod builder;
mod info;
mod job;
mod maps;
mod output;
mod weight_type;
mod worker;

use std::sync::Arc;
use std::time::Duration;

pub use builder::EngineBuilder;
pub use info::{ModelInfo, PartInfo};
pub use job::Job;
pub use maps::MaterialMaps;
pub use output::Output;
pub use weight_type::WeightType;

use self::adapters::{Adapted, Adapters};
use self::worker::Worker;
use crate::error::Result;
use crate::exec::{Executor, OpTime};
use crate::models::{Defaults, Model};
use crate::pipeline::{MaterialRequest, Pipeline, PromptCache, Request, Settings, Tiling};
use crate::placement::DeviceInfo;
use crate::progress::{Monitor, Stage, lock};
use crate::weights::{Checkpoint, Component, Library, ModelSource};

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
    checkpoint: Checkpoint,
    model: Model,
    adapters: Adapters,
    inversions: Option<Library>,
    taesd_preview_only: bool,
    /// The model's, with the builder's overrides.
    defaults: Defaults,
    info: ModelInfo,
    device: DeviceInfo,
    executor: Executor,
    tiling: Option<Tiling>,
    prompts: PromptCache,
}

#[derive(Clone, Debug)]
struct Timings {
    stages: Vec<(Stage, Duration)>,
    ops: Vec<OpTime>,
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

    /// Says at once whether this model can take the request's settings. It opens no file that the request names.
    pub fn check(&self, request: &Request) -> Result<()> {
        Settings::checked(request, &self.core.defaults).map(drop)
    }

    /// Queues a request, and returns at once.
    pub fn spawn(&self, request: Request) -> Job<Output> {
        let core = self.core.clone();
        Job::on(self.worker.clone(), move |monitor| core.generate(&request, monitor))
    }

    /// Estimates a picture's material maps with a Marigold model, and waits for them.
    pub fn materials(&self, request: &MaterialRequest) -> Result<MaterialMaps> {
        self.spawn_materials(request.clone()).wait()
    }

    /// Queues a request for material maps, and returns at once.
    pub fn spawn_materials(&self, request: MaterialRequest) -> Job<MaterialMaps> {
        let core = self.core.clone();
        Job::on(self.worker.clone(), move |monitor| {
            core.run(None, monitor, |pipeline| pipeline.materials(&request))
                .map(|(maps, timings)| MaterialMaps::new(maps, timings))
        })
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
        lock(&self.core.adapters.last).iter().flat_map(|adapted| &adapted.prompts).for_each(PromptCache::clear);
    }
}

impl Core {
    fn generate(&self, request: &Request, monitor: &Arc<Monitor>) -> Result<Output> {
        request.validate()?;
        let adapted = self.adapters.apply(&self.checkpoint, request, monitor)?;
        let ((images, settings), timings) =
            self.run(adapted.as_deref(), monitor, |pipeline| pipeline.generate(request))?;
        Ok(Output { images, settings, model: self.info.name.clone(), timings })
    }

    fn run<T>(
        &self,
        adapted: Option<&Adapted>,
        monitor: &Monitor,
        work: impl FnOnce(&mut Pipeline) -> Result<T>,
    ) -> Result<(T, Timings)> {
        let (device, model) = (self.executor.run(monitor), adapted.map_or(&self.model, |adapted| &adapted.model));
        let mut pipeline = Pipeline {
            model,
            defaults: &self.defaults,
            coder: model.codec.coder(self.taesd_preview_only)?,
            tiling: self.tiling.as_ref(),
            prompts: adapted.and_then(|adapted| adapted.prompts.as_ref()).unwrap_or(&self.prompts),
            inversions: self.inversions.as_ref(),
            text_done: &|| {
                self.checkpoint
                    .parts
                    .values()
                    .filter(|weights| weights.part.encodes_text())
                    .for_each(Component::release)
            },
            device: &*device,
            monitor,
            times: Vec::new(),
        };
        let result = work(&mut pipeline)?;
        Ok((result, Timings { stages: pipeline.times, ops: device.take_profile() }))
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("model", &self.model().name).field("device", &self.device().name).finish()
    }
}
