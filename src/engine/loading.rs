//! What a builder can do with its settings: load an engine, or only describe, plan for or convert its model.

use std::path::PathBuf;
use std::sync::Arc;

use super::core::Core;
use super::loaded::{Loaded, base};
use super::{Engine, EngineBuilder, Job, ModelInfo, WeightType, Worker};
use crate::error::{Error, Result};
use crate::models::{self, Task};
use crate::pipeline::{Request, Tiling, in_range};
use crate::placement::{DeviceInfo, Fit, Machine, Options, Params, Wishes};
use crate::plan::Module;
use crate::progress::{Monitor, Stage};
use crate::weights::{Checkpoint, Conversion, ModelSource, Part, Preparing};

impl EngineBuilder {
    /// Loads the model, downloading it first if need be, and waits for it.
    pub fn build(self) -> Result<Engine> {
        self.spawn().wait()
    }

    /// Loads the model in the background, with progress and cancelling.
    pub fn spawn(self) -> Job<Engine> {
        Job::alone(move |monitor| self.load(monitor))
    }

    /// Finds out in the background what the model is. Its files are downloaded, but only their headers are
    /// read, except that a Stable Diffusion 2 file has to be run once to tell which it is.
    pub fn inspect(self) -> Job<ModelInfo> {
        Job::alone(move |monitor| {
            let mut loaded = Loaded::new(self.open(monitor)?, self.prediction)?;
            if loaded.model.is_probed() {
                loaded.probe(&self.machine(None)?, monitor)?;
            }
            ModelInfo::new(self.model.name(), &loaded.checkpoint, &loaded.defaults)
        })
    }

    /// [`Engine::fit`] without an engine. Nothing is loaded, and no card is started.
    pub fn fit(self, request: Request) -> Job<Fit> {
        Job::alone(move |monitor| self.plan(&self.machine(None)?, &self.models(monitor)?, &request, true, monitor))
    }

    /// The same for another machine, whose devices and their free GiB are given as in `cuda0=8,cuda1=8,cpu=32`.
    pub fn fit_on(self, devices: impl Into<String>, request: Request) -> Job<Fit> {
        let devices = Some(devices.into());
        Job::alone(move |monitor| self.plan(&self.machine(devices)?, &self.models(monitor)?, &request, true, monitor))
    }

    /// Writes the model's networks, in the background, to one `.gguf` or `.safetensors` file of the given
    /// type. They need not make a whole model. Tensors that are never used are left out.
    pub fn convert(self, weight_type: WeightType, path: impl Into<PathBuf>) -> Job<()> {
        let path = path.into();
        Job::alone(move |monitor| {
            let (conversion, cpu) =
                (Conversion::to(&path, weight_type.encoding())?, self.clone().backend("cpu").machine(None)?.cpu);
            let checkpoint = self.open(monitor)?;
            models::visit(&checkpoint)?;
            warn_of_unused(&checkpoint);
            cpu.install(|| conversion.write(&checkpoint, monitor))
        })
    }

    fn machine(&self, devices: Option<String>) -> Result<Machine> {
        let cores = DeviceInfo::cpu().cores;
        let threads = in_range("threads", self.threads.unwrap_or(cores - cores / 4), 1..=1024)?;
        self.habits.tiling.iter().try_for_each(Tiling::validate)?;
        let mut options = Options { devices, ..self.placement.clone() };
        options.manner.exact = self.weight_type == Some(WeightType::F32);
        let machine = Machine::new(&options, threads)?;
        tracing::info!("running on {} ({}) with {threads} threads", machine.home().name, machine.home().description);
        Ok(machine)
    }

    fn open(&self, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        let baked = self.baked.as_ref().map(|source| source.open_baked(monitor)).transpose()?;
        let main = |texts: bool| {
            self.model.open(
                &|part| (texts || !part.encodes_text()) && self.parts.iter().all(|named| named.0 != part),
                monitor,
            )
        };
        // With baked prompts, text encoders that are at hand are opened to be compared. They are never downloaded.
        let mut checkpoint = match &baked {
            Some(_) => self.model.is_local().then(|| main(true).ok()).flatten().map_or_else(|| main(false), Ok)?,
            None => main(true)?,
        };
        let open = |(part, source): &(Part, ModelSource)| {
            Ok((*part, source.open(&|found| found == *part, monitor)?.into_part(*part)?))
        };
        let mut components = self.parts.iter().map(open).collect::<Result<Vec<_>>>()?;
        // A file counts as what it is, whatever it was named as. But it displaces nothing that it was not named for.
        components.sort_by_key(|(named, component)| component.part != *named);
        for (named, component) in components {
            if component.part != named {
                let mistake = component.error(format!("this is a {}, not a {named}", component.part));
                if checkpoint.parts.contains_key(&component.part) {
                    return Err(mistake);
                }
                tracing::warn!("{mistake}, and is used as one");
            }
            checkpoint.parts.insert(component.part, component);
        }
        if let Some(baked) = baked {
            baked.check(models::family(&checkpoint)?, &checkpoint)?;
            checkpoint.parts.retain(|part, _| !part.encodes_text());
            checkpoint.baked = Some(baked.into());
        }
        Ok(checkpoint)
    }

    /// The main model, and the materials and normals models if there are any.
    fn models(&self, monitor: &Arc<Monitor>) -> Result<[Option<Loaded>; 3]> {
        self.habits.loras.iter().chain(&self.habits.inversions).try_for_each(|library| library.entries().map(drop))?;
        let main = Loaded::new(self.open(monitor)?, self.prediction)?;
        let companion = |source: &Option<ModelSource>, name, task| {
            let Some(source) = source else { return Ok(None) };
            let mut checkpoint = source.open(&|_| true, monitor)?;
            if task == Task::Normals && checkpoint.index.is_null() {
                checkpoint.index = serde_json::json!({"prediction_type": "normals"});
            }
            let loaded = Loaded::new(checkpoint, None)?;
            let problem = format!("{} is not a Marigold model of that kind", source.name());
            if loaded.defaults.task == task { Ok(Some(loaded)) } else { Err(Error::setting(name, problem)) }
        };
        Ok([
            Some(main),
            companion(&self.materials, "materials_model", Task::Materials)?,
            companion(&self.normals, "normals_model", Task::Normals)?,
        ])
    }

    fn bringing(&self) -> Result<impl Fn(Module) -> Preparing> {
        let (params, target) = (
            Wishes::parse("", &self.placement.params_backend, false)?.params,
            self.weight_type.map(WeightType::encoding),
        );
        Ok(move |module| Preparing {
            target,
            mapped: !self.unmapped || params[module as usize] == Some(Params::Disk),
            rehearsal: false,
        })
    }

    fn plan(
        &self,
        machine: &Machine,
        models: &[Option<Loaded>],
        request: &Request,
        adapted: bool,
        monitor: &Arc<Monitor>,
    ) -> Result<Fit> {
        let how = self.bringing()?;
        let rehearsed = models
            .iter()
            .flatten()
            .map(|loaded| loaded.rehearsed(&how, machine, monitor))
            .collect::<Result<Vec<_>>>()?;
        let sized: Vec<&Loaded> =
            models.iter().flatten().zip(&rehearsed).map(|(own, other)| other.as_ref().unwrap_or(own)).collect();
        machine.fit(&self.habits.survey(sized[0], request, adapted, monitor)?, base(sized, false))
    }

    fn load(self, monitor: &Arc<Monitor>) -> Result<Engine> {
        let machine = self.machine(None)?;
        machine.start()?;
        let mut models = self.models(monitor)?;
        let least = Request::new("").size(64, 64).guidance(1.0);
        self.plan(&machine, &models, self.planned.as_ref().unwrap_or(&least), false, monitor)?.check()?;

        monitor.begin(Stage::Loading, models.iter().flatten().map(Loaded::weight_bytes).sum());
        for loaded in models.iter_mut().flatten() {
            warn_of_unused(&loaded.checkpoint);
            loaded.read(&self.bringing()?, &machine, monitor)?;
        }
        let [Some(main), materials, normals] = models else { return Err(Error::Cancelled) };
        if self.habits.inversions.is_some() && !main.checkpoint.parts.contains_key(&Part::Clip) {
            tracing::warn!("textual inversions have no effect on a model without CLIP");
        }
        let info = ModelInfo::new(self.model.name(), &main.checkpoint, &main.defaults)?;
        tracing::info!("{} is {}", info.name, info.family);
        let core = Core { main, materials, normals, info, habits: self.habits, machine };
        if self.eager {
            core.preload(&self.planned.unwrap_or_else(|| Request::new("")), monitor)?;
        }
        Ok(Engine { core: Arc::new(core), worker: Arc::new(Worker::start()?), budget: None })
    }
}

fn warn_of_unused(checkpoint: &Checkpoint) {
    for component in checkpoint.parts.values() {
        if let unused @ [first, ..] = &component.unused()[..] {
            tracing::warn!("{}: {} tensors are not used, such as {first}", component.label, unused.len());
        }
    }
}
