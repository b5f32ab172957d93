//! What a builder can do with its settings: load an engine, or only describe, plan for or convert
//! its model.

use std::path::PathBuf;
use std::sync::Arc;

use super::builder::EngineBuilder;
use super::core::Core;
use super::handle::Engine;
use super::info::ModelInfo;
use super::job::Job;
use super::loaded::{LoadedModel, Models, base_bytes};
use super::runner::Runner;
use super::weight_type::WeightType;
use crate::error::Result;
use crate::models::{self, SurfaceNetwork};
use crate::picture::MAX_SIDE;
use crate::pipeline::{MIN_UPSCALE_TILE_SIZE, Request, in_range};
use crate::placement::{
    BaseMemory, DeviceInfo, DeviceKind, Fit, Machine, ParamsBackend, PlacementSpec,
};
use crate::plan::Module;
use crate::progress::{Monitor, Stage};
use crate::weights::{Conversion, LoadOptions, Part};

/// Whether a plan counts a request's LoRAs, for which it has to open them.
#[derive(Clone, Copy, PartialEq)]
enum Loras {
    Counted,
    Ignored,
}

/// The FLOP/s that the first job's progress starts from. It is measured from then on.
fn assumed_speed(device: &DeviceInfo, threads: usize) -> f64 {
    match device.kind {
        DeviceKind::Cpu | DeviceKind::Candle => 50e9 * threads as f64,
        _ => 10e12,
    }
}

impl EngineBuilder {
    /// Loads the model, downloading it first if need be, and waits for it.
    pub fn build(self) -> Result<Engine> {
        self.spawn().wait()
    }

    /// Loads the model in the background, with progress and cancelling.
    pub fn spawn(self) -> Job<Engine> {
        Job::paced_on_new_thread(self.budget.clone(), move |monitor| self.load(monitor))
    }

    /// Finds out in the background what the model is. Its files are downloaded, but only their
    /// headers are read, except that a Stable Diffusion 2 file has to be run once to tell which it
    /// is.
    pub fn inspect(self) -> Job<ModelInfo> {
        Job::on_new_thread(move |monitor| {
            let mut loaded = LoadedModel::new(self.open_checkpoint(monitor)?, self.prediction)?;
            if loaded.model.needs_probe() {
                loaded.probe(&self.machine()?, monitor)?;
            }
            ModelInfo::new(self.model.name(), &loaded.checkpoint, &loaded.defaults)
        })
    }

    /// [`Engine::fit`] without an engine. Nothing is loaded, and no GPU is started.
    pub fn fit(self, request: Request) -> Job<Fit> {
        Job::on_new_thread(move |monitor| {
            let machine = self.machine()?;
            let models = self.open_models(self.open_checkpoint(monitor)?, monitor)?;
            self.plan(&machine, &models, &request, Loras::Counted, monitor)
        })
    }

    /// The same for another machine, whose devices and their free GiB are given as in
    /// `cuda0=8,cuda1=8,cpu=32`.
    pub fn fit_on(mut self, devices: impl Into<String>, request: Request) -> Job<Fit> {
        self.placement.devices = Some(devices.into());
        self.fit(request)
    }

    /// Writes the model's networks, in the background, to one `.gguf` or `.safetensors` file of the
    /// given type. They need not make a whole model. Tensors that cannot change the picture are
    /// left out. The file may not be one of the model's own.
    pub fn convert(self, weight_type: WeightType, path: impl Into<PathBuf>) -> Job<()> {
        let path = path.into();
        Job::on_new_thread(move |monitor| {
            let conversion = Conversion::new(&path, weight_type.encoding())?;
            let cpu = self.clone().backend("cpu").machine()?.cpu;
            let checkpoint = self.open_checkpoint(monitor)?;
            models::load_each_network(&checkpoint)?;
            cpu.install(|| conversion.write(&checkpoint, monitor))
        })
    }

    fn thread_count(&self) -> usize {
        let cores = DeviceInfo::cpu().cores;
        self.threads.unwrap_or(cores - cores / 4)
    }

    fn machine(&self) -> Result<Machine> {
        let threads = in_range("threads", self.thread_count(), 1..=1024)?;
        if let Some(tiling) = &self.pipeline.tiling {
            tiling.validate()?;
        }
        if let Some(tiling) = &self.pipeline.temporal_tiling {
            tiling.validate()?;
        }
        if let Some(side) = self.pipeline.upscale_tile_size {
            in_range("upscale_tile_size", side, MIN_UPSCALE_TILE_SIZE..=MAX_SIDE)?;
        }
        let mut options = self.placement.clone();
        options.executor.exact = self.weight_type == Some(WeightType::F32);
        let machine = Machine::new(&options, threads)?;
        let DeviceInfo {
            name,
            description,
            kind,
            ..
        } = machine.main_device();
        tracing::info!("running on {name} ({description}) with {threads} threads");
        let candle_threads = candle_core::utils::get_num_threads();
        if *kind == DeviceKind::Candle && self.threads.is_some_and(|n| n != candle_threads) {
            tracing::warn!(
                "candle's own ops run on {candle_threads} threads, not {threads}: set \
                 RAYON_NUM_THREADS"
            );
        }
        Ok(machine)
    }

    fn load_policy(&self) -> Result<impl Fn(Module) -> LoadOptions> {
        let params = PlacementSpec::parse("", &self.placement.params_backend)?.params;
        Ok(move |module| LoadOptions {
            target: self.weight_type.map(WeightType::encoding),
            mapped: self.mmap || params.get(&module) == Some(&ParamsBackend::Disk),
            dry_run: false,
        })
    }

    /// The fit of a request to models whose weights are not loaded yet.
    fn plan(
        &self,
        machine: &Machine,
        models: &Models,
        request: &Request,
        loras: Loras,
        monitor: &Arc<Monitor>,
    ) -> Result<Fit> {
        let policy = self.load_policy()?;
        let resize = |loaded: &LoadedModel| loaded.with_loaded_sizes(&policy, machine, monitor);
        let resized: Vec<_> = models.iter().map(resize).collect::<Result<_>>()?;
        let pairs = models.iter().zip(&resized);
        let sized: Vec<&LoadedModel> = pairs
            .map(|(loaded, resized)| resized.as_ref().unwrap_or(loaded))
            .collect();
        let mut runner = Runner::new(sized[0], models, &self.pipeline);
        if loras == Loras::Counted {
            runner = runner.with_loras_of(request, monitor)?;
        }
        let base = BaseMemory {
            bytes: base_bytes(sized),
            held_bytes: 0,
        };
        let base = runner.add_loras_to(base);
        machine.fit(&runner.request_workloads(request, monitor), base)
    }

    fn load(self, monitor: &Arc<Monitor>) -> Result<Engine> {
        let machine = self.machine()?;
        machine.start(monitor)?;
        let mut models = self.open_models(self.open_runnable_checkpoint(monitor)?, monitor)?;
        let smallest = Request::new("").size(64, 64).guidance(1.0).frames(1);
        let planned = self.planned_request.as_ref();
        let planned = planned
            .map(|request| request.before_loras(&models.main.defaults))
            .transpose()?;
        let request = planned.as_ref().unwrap_or(&smallest);
        self.plan(&machine, &models, request, Loras::Ignored, monitor)?
            .check()?;
        machine.forget_dropped_graphs();

        let bytes = models.iter().map(LoadedModel::weight_bytes).sum();
        monitor.begin_share(
            Stage::Loading,
            bytes,
            if self.eager_load { 0.5 } else { 1.0 },
        );
        let policy = self.load_policy()?;
        models.files().while_unchanged(|| {
            models
                .iter_mut()
                .try_for_each(|loaded| loaded.read(&policy, &machine, monitor))
        })?;
        drop(policy);
        let main = &models.main;
        if self.pipeline.inversions.is_some() && !main.checkpoint.parts.contains_key(&Part::Clip) {
            tracing::warn!("textual inversions have no effect on a model without CLIP");
        }
        if self.pipeline.upscale_tile_size.is_some() && main.defaults.upscale_factor.is_none() {
            tracing::warn!("the upscaler's tile size has no effect without an upscaler");
        }
        if self.pipeline.temporal_tiling.is_some() && main.defaults.video.is_none() {
            tracing::warn!("temporal tiling has no effect on a model that makes no video");
        }
        let mut info = ModelInfo::new(self.model.name(), &main.checkpoint, &main.defaults)?;
        let record = self.record(&main.checkpoint, machine.main_device());
        info.hash = Some(record.model_hash.clone());
        tracing::info!("{} is {}", info.name, info.family);
        let core = Core {
            models,
            info,
            surface: SurfaceNetwork::load()?,
            record,
            speed: assumed_speed(machine.main_device(), self.thread_count()).into(),
            is_demo: self.model.stored_path().is_none(),
            options: self.pipeline,
            machine,
        };
        if self.eager_load {
            core.preload(&planned.unwrap_or_default(), monitor)?;
        }
        Engine::start(core)
    }
}
