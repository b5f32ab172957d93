//! Choosing an engine's files and settings, and loading it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Core, Engine, Job, ModelInfo, Worker};
use crate::error::Result;
use crate::exec::cpu::Cpu;
use crate::models::{self, Defaults, Model};
use crate::pipeline::{Tiling, in_range};
use crate::placement;
use crate::progress::{Monitor, Stage};
use crate::sampling::Prediction;
use crate::weights::{Checkpoint, Encoding, ModelSource, Part, Weight};

/// The precision in which an engine holds its weights. On the CPU the arithmetic is always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum WeightType {
    /// Exact mode: f32 arithmetic throughout, on the weights as they are stored.
    F32,
    /// Wider matrices are rounded to f16 when they are loaded.
    F16,
    /// Wider matrices are rounded to bf16 when they are loaded.
    Bf16,
}

impl WeightType {
    fn encoding(self) -> Option<Encoding> {
        match self {
            Self::F32 => None,
            Self::F16 => Some(Encoding::F16),
            Self::Bf16 => Some(Encoding::Bf16),
        }
    }
}

/// The settings of an [`Engine`]. Start from [`Engine::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineBuilder {
    model: ModelSource,
    parts: BTreeMap<Part, ModelSource>,
    backend: Option<String>,
    threads: Option<usize>,
    weight_type: Option<WeightType>,
    prediction: Option<Prediction>,
    tiling: Option<Tiling>,
}

impl EngineBuilder {
    pub(super) fn new(model: ModelSource) -> Self {
        let parts = BTreeMap::new();
        Self { model, parts, backend: None, threads: None, weight_type: None, prediction: None, tiling: None }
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

    fn part(mut self, part: Part, source: ModelSource) -> Self {
        self.parts.insert(part, source);
        self
    }

    /// The device to run on, by its name in [`devices`](crate::devices). The default, `auto`, is the best one.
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

    /// Loads the model, downloading it first if need be, and waits for it.
    pub fn build(self) -> Result<Engine> {
        self.spawn().wait()
    }

    /// Loads the model in the background, with progress and cancelling.
    pub fn spawn(self) -> Job<Engine> {
        Job::alone(move |monitor| self.load(monitor))
    }

    /// Finds out in the background what the model is. Its files are downloaded, but only their headers are read.
    pub fn inspect(self) -> Job<ModelInfo> {
        Job::alone(move |monitor| {
            let checkpoint = self.open(monitor)?;
            ModelInfo::new(self.model.name(), &checkpoint, &self.defaults(&*models::load(&checkpoint)?))
        })
    }

    fn open(&self, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        let mut checkpoint = self.model.open(&|part| !self.parts.contains_key(&part), monitor)?;
        for (&part, source) in &self.parts {
            checkpoint.parts.insert(part, source.open(&|found| found == part, monitor)?.into_part(part)?);
        }
        Ok(checkpoint)
    }

    fn defaults(&self, model: &dyn Model) -> Defaults {
        let mut defaults = model.defaults().clone();
        defaults.noise.prediction = self.prediction.unwrap_or(defaults.noise.prediction);
        defaults
    }

    fn load(self, monitor: &Arc<Monitor>) -> Result<Engine> {
        let device = placement::choose(self.backend.as_deref())?;
        let threads = in_range("threads", self.threads.unwrap_or(device.cores - device.cores / 4), 1..=1024)?;
        self.tiling.iter().try_for_each(Tiling::validate)?;
        let mut checkpoint = self.open(monitor)?;
        let mut model = models::load(&checkpoint)?;

        let (cpu, encoding) = (Cpu::new(threads)?, self.weight_type.and_then(WeightType::encoding));
        let weights = checkpoint.parts.values().flat_map(|component| component.used());
        monitor.begin(Stage::Loading, weights.map(|weight| Weight::byte_len(&weight)).sum());
        for component in checkpoint.parts.values_mut() {
            if let unused @ [first, ..] = &component.unused()[..] {
                tracing::warn!("{}: {} tensors are not used, such as {first}", component.label, unused.len());
            }
            cpu.install(|| component.prepare(encoding, monitor))?;
        }
        if encoding.is_some() {
            model = models::load(&checkpoint)?;
        }

        let defaults = self.defaults(&*model);
        let info = ModelInfo::new(self.model.name(), &checkpoint, &defaults)?;
        tracing::info!(
            "{} is {}; it runs on {} ({}) with {threads} threads",
            info.name,
            info.family,
            device.name,
            device.description
        );
        let core = Core { model, defaults, info, device, cpu, tiling: self.tiling, prompts: Default::default() };
        Ok(Engine { core: Arc::new(core), worker: Arc::new(Worker::start()?) })
    }
}
