//! What an engine's thread does for each kind of job.

use std::path::Path;
use std::sync::{Arc, Mutex};

use super::info::ModelInfo;
use super::loaded::{LoadedModel, Models, base_bytes};
use super::maps::MaterialMaps;
use super::output::{Report, Upscaled};
use super::runner::{PipelineOptions, Runner};
use crate::error::{Error, Result};
use crate::models::{self, SurfaceNetwork, Task};
use crate::pipeline::{
    EngineRecord, Inversions, MAX_STEPS, MaterialRequest, Pipeline, PromptSchedule, Request,
    Settings, UpscaleRequest,
};
use crate::placement::{BaseMemory, Fit, Machine, Router, Workloads};
use crate::plan::DryRun;
use crate::progress::{Monitor, Phase, Stage};
use crate::text::Prompt;
use crate::weights::BakedHeader;

pub(super) struct Core {
    pub models: Models,
    pub info: ModelInfo,
    pub options: PipelineOptions,
    pub machine: Machine,
    pub surface: SurfaceNetwork,
    pub record: EngineRecord,
    /// The FLOP/s of its last job, which the next one's progress starts from.
    pub speed: Mutex<f64>,
    /// Whether the main model is the built-in one.
    pub is_demo: bool,
}

impl Core {
    pub fn base_memory(&self) -> BaseMemory {
        let mut base = BaseMemory::held(base_bytes(self.models.iter()));
        base.held_bytes += self.models.files().unavailable_bytes();
        base
    }

    pub fn runner<'a>(&'a self, loaded: &'a LoadedModel) -> Runner<'a> {
        Runner::new(loaded, &self.models, &self.options)
    }

    /// Plans `work` by a dry run, and then runs it. The other models' pages go back to the system.
    pub fn run<T>(
        &self,
        runner: &Runner,
        monitor: &Monitor,
        work: impl Fn(&mut Pipeline) -> Result<T>,
    ) -> Result<(T, Report)> {
        for loaded in self.models.iter() {
            let is_used = std::ptr::eq(loaded, runner.loaded) || loaded.model.classifier.is_some();
            if !is_used || self.machine.has_ram_budget() {
                loaded.release_pages();
            }
        }
        let workloads = runner.workloads(monitor, &work);
        let release_pages = || self.models.iter().for_each(LoadedModel::release_pages);
        let base = runner.add_loras_to(self.base_memory());
        let mut router = Router::new(&self.machine, &workloads, base, monitor)?;
        router.adapter_strengths = runner.adapter_strengths();
        router.release_pages = &release_pages;
        monitor.start(Phase::Device(router.planned_cost()));
        runner.run(&router, monitor, |pipeline| {
            let result = work(pipeline)?;
            let used = router.report();
            let report = Report {
                stages: std::mem::take(&mut pipeline.times),
                ops: used.ops,
                slices: monitor.take_slices(),
                fit: used.fit,
                card_peaks: used.gpu_peaks,
                created: used.created,
            };
            Ok((result, report))
        })
    }

    /// The main model with a request's LoRAs.
    pub fn adapted_runner(&self, request: &Request, monitor: &Arc<Monitor>) -> Result<Runner<'_>> {
        self.runner(&self.models.main)
            .with_loras_of(request, monitor)?
            .merge_loras(request, &self.machine, self.base_memory(), monitor)
    }

    pub fn upscale(&self, request: &UpscaleRequest, monitor: &Monitor) -> Result<Upscaled> {
        let runner = self.runner(&self.models.main);
        let (image, report) = self.run(&runner, monitor, |pipeline| {
            pipeline.upscale_request(request)
        })?;
        Ok(Upscaled { image, report })
    }

    pub fn materials(
        &self,
        request: &MaterialRequest,
        monitor: &Arc<Monitor>,
    ) -> Result<MaterialMaps> {
        let runner = self.runner(self.models.materials.as_ref().unwrap_or(&self.models.main));
        let work = |pipeline: &mut Pipeline| pipeline.estimate(request, Task::Materials);
        let (estimate, report) = self.run(&runner, monitor, work)?;
        Ok(MaterialMaps::new(
            estimate.into_maps(request, monitor)?,
            report,
        ))
    }

    pub fn fit(&self, request: &Request, monitor: &Arc<Monitor>) -> Result<Fit> {
        let runner = self
            .runner(&self.models.main)
            .with_loras_of(request, monitor)?;
        let base = runner.add_loras_to(self.base_memory());
        self.machine
            .fit(&runner.request_workloads(request, monitor), base)
    }

    /// Brings in what would stay for this request.
    pub fn preload(&self, request: &Request, monitor: &Monitor) -> Result<()> {
        let runner = self.runner(&self.models.main);
        let workloads = runner.request_workloads(request, monitor);
        Router::new(&self.machine, &workloads, self.base_memory(), monitor)?.preload()
    }

    /// Frees what a lowered budget has no room for.
    pub fn trim(&self) {
        if let Err(error) = self.machine.trim() {
            tracing::warn!("{error}");
        }
        if self.machine.has_ram_budget() {
            for loaded in self.models.iter() {
                loaded.release_pages();
            }
        }
    }

    pub fn bake(&self, requests: &[Request], path: &Path, monitor: &Arc<Monitor>) -> Result<()> {
        let loaded = &self.models.main;
        if loaded.checkpoint.baked.is_some() {
            let problem = "an engine with baked prompts has no text encoder to bake others with";
            return Err(Error::setting("baked", problem));
        }
        let files = self.models.files();
        files.check_not_replaced_by(path)?;
        let prompts = self.prompts_to_bake(requests)?;
        let mut shapes = Vec::new();
        for prompt in &prompts {
            monitor.check()?;
            let conditioning = loaded.model.encode_prompt(&DryRun::default(), prompt)?;
            shapes.push(
                conditioning
                    .arrays()
                    .map(|array| array.dims.clone())
                    .collect(),
            );
        }
        let workloads = Workloads::new(|runtime| {
            for prompt in &prompts {
                monitor.check()?;
                loaded.model.encode_prompt(runtime, prompt)?;
            }
            Ok(())
        });
        let router = Router::new(&self.machine, &workloads, self.base_memory(), monitor)?;

        monitor.begin_share(Stage::EncodingText, prompts.len(), 1.0);
        let header = BakedHeader::new(
            models::family_name(&loaded.checkpoint)?,
            loaded.defaults.family,
            loaded.fingerprints.clone(),
            prompts.iter().map(Prompt::baked).collect(),
        );
        header.write(path, &shapes, |index| {
            let conditioning = loaded.model.encode_prompt(&router, &prompts[index])?;
            files.check_unchanged()?;
            monitor.check()?;
            monitor.advance(1);
            Ok(conditioning
                .arrays()
                .flat_map(|array| &array.data)
                .copied()
                .collect())
        })
    }

    /// Each prompt and negative prompt, once.
    fn prompts_to_bake(&self, requests: &[Request]) -> Result<Vec<Prompt>> {
        let mut prompts = Vec::new();
        // An engine checks itself, and warms up, with the empty prompt.
        for request in [&Request::new("")].into_iter().chain(requests) {
            if request.has_loras()? {
                let problem = "leave LoRAs out of a list to bake, and name them when it is used";
                return Err(Error::setting("prompt", problem));
            }
            let with_cfg = request.clone().guidance(2.0);
            let settings = Settings::checked(&with_cfg, &self.models.main.defaults)?;
            let inversions = Inversions {
                folder: self.options.inversions.as_ref(),
                bundled: &[],
            };
            // The longest run has every text that a prompt becomes at a fraction of its steps.
            for steps in [settings.steps, MAX_STEPS] {
                for prompt in
                    PromptSchedule::new(&settings, inversions, steps as usize, None)?.prompts
                {
                    if !prompts.contains(&prompt) {
                        prompts.push(prompt);
                    }
                }
            }
        }
        Ok(prompts)
    }
}
