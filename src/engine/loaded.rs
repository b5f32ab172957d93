//! One model of an engine, from its headers to its checked weights.

use std::collections::BTreeMap;

use super::adapters::Adapters;
use crate::error::Result;
use crate::models::{self, Defaults, Model};
use crate::pipeline::PromptCache;
use crate::placement::{Base, Machine, Router};
use crate::plan::{Device, Module, Recorder, Workload};
use crate::progress::Monitor;
use crate::sampling::Prediction;
use crate::weights::{self, Checkpoint, Component, Part, Preparing};

/// The RAM of the program, its threads, its tables, and the pages that are mapped along with a weight's.
const PROGRAM: u64 = 80 << 20;

pub(super) struct Loaded {
    pub checkpoint: Checkpoint,
    pub model: Model,
    /// The model's, with the builder's overrides.
    pub defaults: Defaults,
    pub prompts: PromptCache,
    pub adapters: Adapters,
    /// Those of its text encoders, as their files have them.
    pub fingerprints: BTreeMap<String, u32>,
    prediction: Option<Prediction>,
}

/// How each module's weights are brought in.
pub(super) type Bringing<'a> = &'a dyn Fn(Module) -> Preparing;

fn module(part: Part) -> Module {
    match part {
        Part::Denoiser => Module::Denoiser,
        Part::ControlNet => Module::ControlNet,
        Part::Vae | Part::Taesd => Module::Vae,
        _ => Module::Text,
    }
}

/// Says whether any weight has moved.
fn prepare(checkpoint: &mut Checkpoint, how: Bringing, machine: &Machine, monitor: &Monitor) -> Result<bool> {
    checkpoint.parts.values_mut().try_fold(false, |moved, component| {
        let preparing = how(module(component.part));
        Ok(machine.cpu.install(|| component.prepare(preparing, monitor))? || moved)
    })
}

impl Loaded {
    /// From the headers alone, so a default that has to be probed for is not yet right.
    pub fn new(checkpoint: Checkpoint, prediction: Option<Prediction>) -> Result<Self> {
        let model = models::load(&checkpoint)?;
        let (defaults, (prompts, adapters, fingerprints)) = (model.defaults(&Recorder::default())?, Default::default());
        let mut loaded = Self { checkpoint, model, defaults, prompts, adapters, fingerprints, prediction };
        loaded.defaults.noise.prediction = prediction.unwrap_or(loaded.defaults.noise.prediction);
        Ok(loaded)
    }

    /// The model with the sizes that loading would give it, if those differ from its files'.
    pub fn rehearsed(&self, how: Bringing, machine: &Machine, monitor: &Monitor) -> Result<Option<Self>> {
        let mut checkpoint = self.checkpoint.clone();
        let moved = prepare(&mut checkpoint, &|module| Preparing { rehearsal: true, ..how(module) }, machine, monitor)?;
        moved.then(|| Self::new(checkpoint, self.prediction)).transpose()
    }

    /// Reads and checks every weight.
    pub fn read(&mut self, how: Bringing, machine: &Machine, monitor: &Monitor) -> Result<()> {
        self.fingerprints = weights::fingerprints(&self.checkpoint);
        if !how(Module::Denoiser).mapped {
            self.checkpoint.own_extras()?;
        }
        if prepare(&mut self.checkpoint, how, machine, monitor)? {
            self.model = models::load(&self.checkpoint)?;
        }
        self.probe(machine, monitor)
    }

    /// Runs the model, if its files do not say what it predicts.
    pub fn probe(&mut self, machine: &Machine, monitor: &Monitor) -> Result<()> {
        if self.model.is_probed() {
            let (recorder, router) = (Recorder::default(), Router::new(machine, monitor, base([&*self], true), &|| ()));
            self.model.defaults(&recorder)?;
            router.expect(Workload::of(recorder.take()))?;
            self.defaults = self.model.defaults(&router)?;
            self.defaults.noise.prediction = self.prediction.unwrap_or(self.defaults.noise.prediction);
        }
        Ok(())
    }

    pub fn weight_bytes(&self) -> usize {
        self.checkpoint.parts.values().flat_map(Component::used).map(|(_, weight)| weight.byte_len()).sum()
    }

    pub fn release(&self) {
        self.checkpoint.parts.values().for_each(Component::release);
    }
}

/// The RAM that these models take while nothing runs: the weights that are not mapped, and the vocabularies as measured.
pub(super) fn base<'a>(models: impl IntoIterator<Item = &'a Loaded>, taken: bool) -> Base {
    let of = |component: &Component| {
        let vocabulary = match component.part {
            Part::Llm => 96 << 20,
            Part::T5 => 32 << 20,
            Part::Clip | Part::ClipG => 16 << 20,
            _ => 0,
        };
        vocabulary
            + component.used().iter().map(|(_, weight)| (weight.byte_len() - weight.mapped_len()) as u64).sum::<u64>()
    };
    Base {
        bytes: PROGRAM + models.into_iter().flat_map(|loaded| loaded.checkpoint.parts.values()).map(of).sum::<u64>(),
        taken,
    }
}
