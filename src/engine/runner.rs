//! Giving a job its pipeline, on the devices or on a dry run.

use std::sync::Arc;

use super::adapters::Adapted;
use super::loaded::LoadedModel;
use crate::error::{Error, Result};
use crate::models::Task;
use crate::pipeline::{MaterialRequest, Pipeline, Request, Tiling};
use crate::placement::Workloads;
use crate::plan::Runtime;
use crate::progress::Monitor;
use crate::weights::AdapterFolder;

/// The builder's settings that requests use.
#[derive(Clone, Debug, Default)]
pub(super) struct PipelineOptions {
    pub loras: Option<AdapterFolder>,
    pub inversions: Option<AdapterFolder>,
    pub taesd_preview_only: bool,
    pub tiling: Option<Tiling>,
}

/// A model, with the LoRAs of a request.
pub(super) struct Runner<'a> {
    pub loaded: &'a LoadedModel,
    options: &'a PipelineOptions,
    adapted: Option<Adapted>,
}

impl<'a> Runner<'a> {
    pub fn new(loaded: &'a LoadedModel, options: &'a PipelineOptions) -> Self {
        Self {
            loaded,
            options,
            adapted: None,
        }
    }

    /// A Marigold model takes none.
    pub fn with_loras_of(mut self, request: &Request, monitor: &Arc<Monitor>) -> Result<Self> {
        request.validate()?;
        if !self.estimates_maps() {
            let LoadedModel {
                adapters,
                checkpoint,
                ..
            } = self.loaded;
            self.adapted =
                adapters.apply(checkpoint, self.options.loras.as_ref(), request, monitor)?;
        }
        Ok(self)
    }

    fn estimates_maps(&self) -> bool {
        matches!(self.loaded.defaults.task, Task::Materials | Task::Normals)
    }

    pub fn adapter_strengths(&self) -> &[f32] {
        self.adapted
            .as_ref()
            .map_or(&[], |adapted| &adapted.strengths)
    }

    pub fn run<T>(
        &self,
        runtime: &dyn Runtime,
        monitor: &Monitor,
        work: impl FnOnce(&mut Pipeline) -> Result<T>,
    ) -> Result<T> {
        let loaded = self.loaded;
        let adapted = self.adapted.as_ref().map(|adapted| &*adapted.model);
        let model = adapted.map_or(&loaded.model, |adapted| &adapted.model);
        let own_cache = adapted.and_then(|adapted| adapted.prompt_cache.as_ref());
        let autoencoder = if self.options.taesd_preview_only {
            model.autoencoders.best()?
        } else {
            model.autoencoders.fastest()?
        };
        let mut pipeline = Pipeline {
            model,
            defaults: &loaded.defaults,
            autoencoder,
            tiling: self.options.tiling.as_ref(),
            prompt_cache: own_cache.unwrap_or(&loaded.prompt_cache),
            inversions: self.options.inversions.as_ref(),
            runtime,
            monitor,
            times: Vec::new(),
            held_bytes: 0,
        };
        match (work(&mut pipeline), &loaded.checkpoint.baked) {
            (Err(Error::Shape(_)), Some(baked)) => Err(baked.mismatch()),
            (result, _) => result,
        }
    }

    /// The dry runs of `work`, which report no progress.
    pub fn workloads<'b, T>(
        &'b self,
        work: impl Fn(&mut Pipeline) -> Result<T> + 'b,
    ) -> Workloads<'b> {
        Workloads::new(move |runtime| self.run(runtime, &Monitor::default(), &work).map(drop))
    }

    /// Those of a request, in whichever pipeline the model has.
    pub fn request_workloads<'b>(&'b self, request: &'b Request) -> Workloads<'b> {
        if !self.estimates_maps() {
            return self.workloads(|pipeline| pipeline.generate(request));
        }
        let request = MaterialRequest::like(request);
        self.workloads(move |pipeline| pipeline.estimate(&request, self.loaded.defaults.task))
    }
}
