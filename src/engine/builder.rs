//! Choosing an engine's files and settings, and loading it.

use std::path::PathBuf;
use std::sync::Arc;

use super::{Adapters, Core, Engine, Job, ModelInfo, WeightType, Worker};
use crate::error::Result;
use crate::exec::Executor;
use crate::models::{self, Defaults, Model};
use crate::pipeline::{Tiling, in_range};
use crate::placement::{self, DeviceInfo, Manner};
use crate::progress::{Monitor, Stage};
use crate::sampling::Prediction;
use crate::weights::{Checkpoint, Conversion, Library, ModelSource, Part};

/// The settings of an [`Engine`]. Start from [`Engine::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineBuilder {
    model: ModelSource,
    parts: Vec<(Part, ModelSource)>,
    loras: Option<Library>,
    inversions: Option<Library>,
    taesd_preview_only: bool,
    backend: Option<String>,
    threads: Option<usize>,
    weight_type: Option<WeightType>,
    prediction: Option<Prediction>,
    profiled: bool,
    tiling: Option<Tiling>,
}

impl EngineBuilder {
    pub(super) fn new(model: ModelSource) -> Self {
        let (parts, loras, inversions, taesd_preview_only, backend, threads, weight_type, prediction, profiled, tiling) =
            Default::default();
        Self {
            model,
            parts,
            loras,
            inversions,
            taesd_preview_only,
            backend,
            threads,
            weight_type,
            prediction,
            profiled,
            tiling,
        }
    }

    /// A VAE to use in place of the model's own.
    pub fn vae(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Vae, source.into())
    }

    /// A CLIP text encoder to use in place of the model's own.
    pub fn clip_l(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Clip, source.into())
    }

    /// A denoiser to use in place of the model's own.
    pub fn diffusion_model(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Denoiser, source.into())
    }

    /// The larger CLIP text encoder of SDXL and SD3.
    pub fn clip_g(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::ClipG, source.into())
    }

    /// The T5 text encoder of FLUX.1 and SD3.
    pub fn t5xxl(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::T5, source.into())
    }

    /// The Qwen3 text encoder of FLUX.2 Klein.
    pub fn llm(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Llm, source.into())
    }

    /// A ControlNet, for requests with a [control picture](crate::Request::control_image).
    pub fn control_net(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::ControlNet, source.into())
    }

    /// A tiny autoencoder, which stands in for the VAE and makes [previews](crate::Request::previews). It is
    /// several times faster, and loses fine detail.
    pub fn taesd(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Taesd, source.into())
    }

    /// Keeps the TAESD for previews, and the VAE for the finished pictures.
    pub fn taesd_preview_only(self, only: bool) -> Self {
        Self { taesd_preview_only: only, ..self }
    }

    /// The folder whose files, and whose subfolders' files, a prompt may name as `<lora:name:0.8>`.
    pub fn lora_model_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { loras: Some(Library(folder.into())), ..self }
    }

    /// The folder of textual inversions. A file's name, as a word in a prompt, stands for its learnt tokens.
    pub fn embd_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { inversions: Some(Library(folder.into())), ..self }
    }

    fn part(mut self, part: Part, source: ModelSource) -> Self {
        self.parts.retain(|named| named.0 != part);
        self.parts.push((part, source));
        self
    }

    /// The device to run on, by its name in [`devices`](crate::devices). The default, `auto`, is the CPU.
    pub fn backend(self, name: impl Into<String>) -> Self {
        Self { backend: Some(name.into()), ..self }
    }

    /// The number of threads that compute, from 1 to 1,024. It does not change the picture. The default
    /// leaves a quarter of the cores to the host.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// The precision of the weights. By default they stay as they are stored.
    pub fn weight_type(self, weight_type: WeightType) -> Self {
        Self { weight_type: Some(weight_type), ..self }
    }

    /// What the denoiser predicts, for a file that does not say or says wrongly.
    pub fn prediction(self, prediction: Prediction) -> Self {
        Self { prediction: Some(prediction), ..self }
    }

    /// Always runs the VAE in tiles. By default it is tiled only when memory is short.
    pub fn vae_tiling(self, tiling: Tiling) -> Self {
        Self { tiling: Some(tiling), ..self }
    }

    /// Times each operation on a card too, for [`Output::op_times`](crate::Output::op_times), which slows it. The CPU always does.
    pub fn profiled(self, profiled: bool) -> Self {
        Self { profiled, ..self }
    }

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
            let ((_, executor), checkpoint) = (self.device()?, self.open(monitor)?);
            ModelInfo::new(
                self.model.name(),
                &checkpoint,
                &self.defaults(&models::load(&checkpoint)?, &executor, monitor)?,
            )
        })
    }

    /// Writes the model's networks, in the background, to one `.gguf` or `.safetensors` file of the given
    /// type. They need not make a whole model. Tensors that are never used are left out.
    pub fn convert(self, weight_type: WeightType, path: impl Into<PathBuf>) -> Job<()> {
        let path = path.into();
        Job::alone(move |monitor| {
            let (conversion, (_, executor)) = (Conversion::to(&path, weight_type.encoding())?, self.device()?);
            let checkpoint = self.open(monitor)?;
            models::visit(&checkpoint)?;
            warn_of_unused(&checkpoint);
            executor.cpu.install(|| conversion.write(&checkpoint, monitor))
        })
    }

    fn device(&self) -> Result<(DeviceInfo, Executor)> {
        let cores = DeviceInfo::cpu().cores;
        let threads = in_range("threads", self.threads.unwrap_or(cores - cores / 4), 1..=1024)?;
        let manner = Manner { exact: self.weight_type == Some(WeightType::F32), profiled: self.profiled };
        let (device, executor) = placement::start(self.backend.as_deref(), threads, manner)?;
        tracing::info!("running on {} ({}) with {threads} threads", device.name, device.description);
        Ok((device, executor))
    }

    fn open(&self, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        let mut checkpoint = self.model.open(&|part| self.parts.iter().all(|named| named.0 != part), monitor)?;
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
        Ok(checkpoint)
    }

    fn defaults(&self, model: &Model, executor: &Executor, monitor: &Monitor) -> Result<Defaults> {
        let mut defaults = model.defaults(&*executor.run(monitor))?;
        defaults.noise.prediction = self.prediction.unwrap_or(defaults.noise.prediction);
        Ok(defaults)
    }

    fn load(self, monitor: &Arc<Monitor>) -> Result<Engine> {
        let (device, executor) = self.device()?;
        self.tiling.iter().try_for_each(Tiling::validate)?;
        self.loras.iter().chain(&self.inversions).try_for_each(|library| library.entries().map(drop))?;
        let mut checkpoint = self.open(monitor)?;
        let mut model = models::load(&checkpoint)?;
        warn_of_unused(&checkpoint);
        if self.inversions.is_some() && !checkpoint.parts.contains_key(&Part::Clip) {
            tracing::warn!("textual inversions have no effect on a model without CLIP");
        }

        let weights = checkpoint.parts.values().flat_map(|component| component.used());
        monitor.begin(Stage::Loading, weights.map(|(_, weight)| weight.byte_len()).sum());
        let (encoding, mut converted) = (self.weight_type.map(WeightType::encoding), false);
        for component in checkpoint.parts.values_mut() {
            converted |= executor.cpu.install(|| component.prepare(encoding, monitor))?;
        }
        if converted {
            model = models::load(&checkpoint)?;
        }

        let defaults = self.defaults(&model, &executor, monitor)?;
        let info = ModelInfo::new(self.model.name(), &checkpoint, &defaults)?;
        tracing::info!("{} is {}", info.name, info.family);
        let Self { tiling, inversions, taesd_preview_only, .. } = self;
        let (adapters, prompts) = (Adapters { library: self.loras, last: Default::default() }, Default::default());
        let core = Core {
            checkpoint,
            model,
            adapters,
            inversions,
            taesd_preview_only,
            defaults,
            info,
            device,
            executor,
            tiling,
            prompts,
        };
        Ok(Engine { core: Arc::new(core), worker: Arc::new(Worker::start()?) })
    }
}

fn warn_of_unused(checkpoint: &Checkpoint) {
    for component in checkpoint.parts.values() {
        if let unused @ [first, ..] = &component.unused()[..] {
            tracing::warn!("{}: {} tensors are not used, such as {first}", component.label, unused.len());
        }
    }
}
