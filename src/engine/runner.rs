//! Giving a job its pipeline, on the devices or on a dry run.

use std::sync::Arc;

use super::adapters::Adapted;
use super::loaded::{LoadedModel, Models};
use crate::error::{Error, Result};
use crate::models::{Defaults, Task};
use crate::pipeline::{Inversions, MaterialRequest, Pipeline, Request, TemporalTiling, Tiling};
use crate::placement::{BaseMemory, Machine, Workloads};
use crate::plan::Runtime;
use crate::progress::Monitor;
use crate::weights::{AdapterFolder, LoraStrength};

/// The builder's settings that requests use.
#[derive(Clone, Debug, Default)]
pub(super) struct PipelineOptions {
    pub loras: Option<AdapterFolder>,
    pub inversions: Option<AdapterFolder>,
    pub taesd_preview_only: bool,
    pub tiling: Option<Tiling>,
    pub temporal_tiling: Option<TemporalTiling>,
    pub upscale_tile_size: Option<u32>,
}

/// A model, with the LoRAs of a request.
pub(super) struct Runner<'a> {
    pub loaded: &'a LoadedModel,
    /// For their filter.
    models: &'a Models,
    options: &'a PipelineOptions,
    adapted: Option<Adapted>,
}

impl<'a> Runner<'a> {
    pub fn new(loaded: &'a LoadedModel, models: &'a Models, options: &'a PipelineOptions) -> Self {
        Self {
            loaded,
            models,
            options,
            adapted: None,
        }
    }

    /// A Marigold model takes none.
    pub fn with_loras_of(mut self, request: &Request, monitor: &Arc<Monitor>) -> Result<Self> {
        request.validate()?;
        if !self.loaded.defaults.task.estimates_maps() {
            let folder = self.options.loras.as_ref();
            self.adapted = self
                .loaded
                .adapters
                .open(self.loaded, folder, request, monitor)?;
        }
        Ok(self)
    }

    /// Merges the LoRAs that need it, once a plan has shown that there is room. `base` is without
    /// them.
    pub fn merge_loras(
        mut self,
        request: &Request,
        machine: &Machine,
        base: BaseMemory,
        monitor: &Monitor,
    ) -> Result<Self> {
        if self.adapted.as_ref().is_some_and(Adapted::is_unmerged) {
            machine
                .fit(
                    &self.request_workloads(request, monitor),
                    self.add_loras_to(base),
                )?
                .check()?;
            let loaded = self.loaded;
            let merge = |adapted| {
                machine
                    .cpu
                    .install(|| loaded.adapters.merge(loaded, adapted, monitor))
            };
            self.adapted = self.adapted.map(merge).transpose()?;
            machine.forget_dropped_graphs();
        }
        Ok(self)
    }

    /// `base`, with the weights that LoRAs are merged into.
    pub fn add_loras_to(&self, mut base: BaseMemory) -> BaseMemory {
        if let Some(adapted) = &self.adapted {
            base.bytes += adapted.model.merged_bytes;
            if !adapted.is_unmerged() {
                base.held_bytes += adapted.model.merged_bytes;
            }
        }
        base
    }

    fn defaults(&self) -> &Defaults {
        let adapted = self.adapted.as_ref();
        adapted.map_or(&self.loaded.defaults, |adapted| &adapted.model.defaults)
    }

    pub fn adapter_strengths(&self) -> Vec<f32> {
        match &self.adapted {
            Some(adapted) => adapted.strengths.clone(),
            None => LoraStrength::by_adapter(&[]),
        }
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
        let mut pipeline = Pipeline {
            model,
            defaults: self.defaults(),
            taesd_preview_only: self.options.taesd_preview_only,
            tiling: self.options.tiling.as_ref(),
            temporal_tiling: self.options.temporal_tiling,
            upscale_tile_size: self.options.upscale_tile_size,
            prompt_cache: own_cache.unwrap_or(&loaded.prompt_cache),
            inversions: Inversions {
                folder: self.options.inversions.as_ref(),
                bundled: adapted.map_or(&[], |adapted| &adapted.inversions),
            },
            words: &self.models.words,
            picture_filter: self.models.picture_filter(),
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
        monitor: &Monitor,
        work: impl Fn(&mut Pipeline) -> Result<T> + 'b,
    ) -> Workloads<'b> {
        let monitor = monitor.for_dry_run();
        Workloads::new(move |runtime| self.run(runtime, &monitor, &work).map(drop))
    }

    /// Those of a request, in whichever pipeline the model has.
    pub fn request_workloads<'b>(
        &'b self,
        request: &'b Request,
        monitor: &Monitor,
    ) -> Workloads<'b> {
        match self.loaded.defaults.task {
            Task::Pictures | Task::Editing | Task::Classifying => {
                self.workloads(monitor, |pipeline| pipeline.generate(request))
            }
            Task::Video => self.workloads(monitor, |pipeline| pipeline.plan_video(request)),
            Task::Upscaling => {
                self.workloads(monitor, |pipeline| pipeline.plan_upscale_request(request))
            }
            task @ (Task::Materials | Task::Normals | Task::Depth) => {
                let request = MaterialRequest::like(request);
                self.workloads(monitor, move |pipeline| pipeline.estimate(&request, task))
            }
        }
    }
}
