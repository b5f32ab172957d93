//! An engine's models, from their headers to their checked weights.

use std::collections::BTreeMap;

use super::adapters::Adapters;
use crate::error::Result;
use crate::filter::{LabelRule, WordList};
use crate::models::{self, Defaults, Model};
use crate::pipeline::{PictureFilter, PromptCache};
use crate::placement::{BaseMemory, Machine, Router, Workloads};
use crate::plan::{DryRun, Module, Runtime};
use crate::progress::Monitor;
use crate::sampling::Prediction;
use crate::weights::{self, Checkpoint, Component, LoadOptions, Part, SourceFiles};

/// The RAM of the program, its threads, its tables, and the pages that are mapped along with a
/// weight's.
const PROGRAM_BYTES: u64 = 80 << 20;

/// How each module's weights are loaded.
pub(super) type LoadPolicy<'a> = &'a dyn Fn(Module) -> LoadOptions;

pub(super) struct LoadedModel {
    pub checkpoint: Checkpoint,
    pub model: Model,
    /// The model's, with the builder's overrides.
    pub defaults: Defaults,
    pub prompt_cache: PromptCache,
    pub adapters: Adapters,
    /// Those of its text encoders, as their files have them.
    pub fingerprints: BTreeMap<String, u32>,
    prediction: Option<Prediction>,
}

fn module_of(part: Part) -> Module {
    match part {
        Part::Denoiser | Part::HighNoiseDenoiser | Part::IpAdapter => Module::DENOISER,
        Part::ControlNet => Module::CONTROL_NET,
        Part::Vae | Part::Taesd => Module::VAE,
        Part::Clip
        | Part::ClipG
        | Part::T5
        | Part::Llm
        | Part::LlmVision
        | Part::ClipVision
        | Part::Classifier => Module::TEXT_ENCODER,
        Part::Upscaler => Module::UPSCALER,
    }
}

/// Says whether any weight was replaced.
fn prepare(
    checkpoint: &mut Checkpoint,
    policy: LoadPolicy,
    machine: &Machine,
    monitor: &Monitor,
) -> Result<bool> {
    let mut changed = false;
    for component in checkpoint.parts.values_mut() {
        let options = policy(module_of(component.part));
        changed |= machine
            .cpu
            .install(|| component.prepare(options, monitor))?;
    }
    Ok(changed)
}

fn defaults_of(
    model: &Model,
    runtime: &dyn Runtime,
    prediction: Option<Prediction>,
) -> Result<Defaults> {
    let mut defaults = model.defaults(runtime)?;
    if let Some(prediction) = prediction {
        defaults.noise_model.prediction = prediction;
        defaults
            .reasons
            .retain(|reason| !reason.starts_with("predicts"));
    }
    Ok(defaults)
}

impl LoadedModel {
    /// From the headers alone, so a default that has to be probed for is not yet right.
    pub fn new(checkpoint: Checkpoint, prediction: Option<Prediction>) -> Result<Self> {
        let model = models::load(&checkpoint)?;
        Ok(Self {
            defaults: defaults_of(&model, &DryRun::default(), prediction)?,
            checkpoint,
            model,
            prompt_cache: PromptCache::default(),
            adapters: Adapters::default(),
            fingerprints: BTreeMap::new(),
            prediction,
        })
    }

    /// The model with the sizes that loading would give it, if those differ from its files'.
    pub fn with_loaded_sizes(
        &self,
        policy: LoadPolicy,
        machine: &Machine,
        monitor: &Monitor,
    ) -> Result<Option<Self>> {
        let mut checkpoint = self.checkpoint.clone();
        let dry_run = |module| LoadOptions {
            dry_run: true,
            ..policy(module)
        };
        if !prepare(&mut checkpoint, &dry_run, machine, monitor)? {
            return Ok(None);
        }
        Self::new(checkpoint, self.prediction).map(Some)
    }

    /// Reads and checks every weight.
    pub fn read(&mut self, policy: LoadPolicy, machine: &Machine, monitor: &Monitor) -> Result<()> {
        self.fingerprints = weights::fingerprints(&self.checkpoint);
        if prepare(&mut self.checkpoint, policy, machine, monitor)? {
            self.model = models::load(&self.checkpoint)?;
            machine.forget_dropped_graphs();
        }
        self.probe(machine, monitor)
    }

    /// Runs the model, if its files do not say what it predicts.
    pub fn probe(&mut self, machine: &Machine, monitor: &Monitor) -> Result<()> {
        if !self.model.needs_probe() {
            return Ok(());
        }
        let base = BaseMemory::held(base_bytes([&*self]));
        let workloads = Workloads::new(|runtime| self.model.defaults(runtime).map(drop));
        let router = Router::new(machine, &workloads, base, monitor)?;
        self.defaults = defaults_of(&self.model, &router, self.prediction)?;
        Ok(())
    }

    pub fn weight_bytes(&self) -> usize {
        let weights = self.checkpoint.parts.values().flat_map(Component::used);
        weights.map(|(_, weight)| weight.byte_len()).sum()
    }

    /// Gives its mapped weights' pages back to the system.
    pub fn release_pages(&self) {
        for component in self.checkpoint.parts.values() {
            component.release();
        }
    }
}

/// The main model, those for a texture's maps, and the filter.
pub(super) struct Models {
    pub main: LoadedModel,
    pub materials: Option<LoadedModel>,
    /// A normals model or a depth model.
    pub geometry: Option<LoadedModel>,
    pub words: WordList,
    pub classifier: Option<(LoadedModel, LabelRule)>,
}

impl Models {
    /// The main one first.
    pub fn iter(&self) -> impl Iterator<Item = &LoadedModel> {
        [&self.main]
            .into_iter()
            .chain(&self.materials)
            .chain(&self.geometry)
            .chain(self.classifier.iter().map(|(loaded, _)| loaded))
    }

    pub fn picture_filter(&self) -> Option<PictureFilter<'_>> {
        let (loaded, rule) = self.classifier.as_ref()?;
        let classifier = loaded.model.classifier.as_ref()?;
        Some(PictureFilter { classifier, rule })
    }

    pub fn files(&self) -> SourceFiles {
        let mut files = SourceFiles::default();
        for loaded in self.iter() {
            files.extend(&loaded.checkpoint.files);
        }
        files
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut LoadedModel> {
        [&mut self.main]
            .into_iter()
            .chain(&mut self.materials)
            .chain(&mut self.geometry)
            .chain(self.classifier.iter_mut().map(|(loaded, _)| loaded))
    }
}

/// The RAM that these models take while nothing runs: the weights that are not mapped, and the
/// vocabularies as measured.
pub(super) fn base_bytes<'a>(models: impl IntoIterator<Item = &'a LoadedModel>) -> u64 {
    let mut bytes = PROGRAM_BYTES;
    for component in models
        .into_iter()
        .flat_map(|loaded| loaded.checkpoint.parts.values())
    {
        bytes += match component.part {
            Part::Llm => 96 << 20,
            Part::T5 if component.is_umt5() => 320 << 20,
            Part::T5 => 32 << 20,
            Part::Clip | Part::ClipG => 16 << 20,
            _ => 0,
        };
        for (_, weight) in component.used() {
            bytes += (weight.byte_len() - weight.mapped_len()) as u64;
        }
    }
    bytes
}
