//! The tensors of one network, and what its folder says about it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::names::{Cut, Naming};
use super::params::Store;
use super::{Encoding, Lora, Params, Part, Tensors, Weight, precision};
use crate::error::{Error, Result};
use crate::progress::{Monitor, lock};

/// Parts of names that files carry and no network needs.
const IGNORED: &[&str] = &["position_ids", "logit_scale", "model_ema.", "loss.", "num_batches_tracked"];

/// The vocabulary that came with a text encoder.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Vocabulary {
    /// The text of `vocab.json` and of `merges.txt`.
    Files { tokens: String, merges: String },
    /// The text of `tokenizer.json`.
    Json(String),
    /// A GGUF file's lists: merges for byte pairs, or scores for unigrams.
    Listed { tokens: Vec<String>, merges: Vec<String>, scores: Vec<f64> },
}

/// How weights are brought in.
#[derive(Clone, Copy)]
pub(crate) struct Preparing {
    pub target: Option<Encoding>,
    /// Whether they may stay in their mapped files.
    pub mapped: bool,
    /// Nothing is read, and a weight that would move gets only the size that it would have.
    pub rehearsal: bool,
}

#[derive(Clone)]
pub(crate) struct Component {
    pub part: Part,
    /// The file or folder, for errors.
    pub label: String,
    /// The folder's `config.json`.
    pub config: Option<Value>,
    pub vocabulary: Option<Arc<Vocabulary>>,
    /// What the file has before each name.
    pub prefix: &'static str,
    pub(super) naming: Naming,
    /// Keyed without the prefix.
    pub(super) tensors: Tensors,
    pub(super) loras: Arc<[Lora]>,
    used: Arc<Mutex<BTreeSet<String>>>,
    /// Beginnings of names that a network has declared needless.
    skipped: Arc<Mutex<BTreeSet<String>>>,
}

impl Component {
    pub(super) fn new(part: Part, label: &str, prefix: &'static str, naming: Naming, tensors: Tensors) -> Self {
        let (loras, used, skipped) = Default::default();
        Self {
            part,
            label: label.into(),
            config: None,
            vocabulary: None,
            prefix,
            naming,
            tensors,
            loras,
            used,
            skipped,
        }
    }

    pub fn params(&self) -> Params<'_> {
        Params::new(self)
    }

    /// Whether any tensor lies under `module`. One missing tensor therefore never hides a whole block.
    pub fn has(&self, module: &str) -> bool {
        self.naming.candidates(module).iter().any(|(name, _)| has_prefix(&self.tensors, &format!("{name}.")))
    }

    /// How many of `module(0)`, `module(1)` and so on there are.
    pub fn count(&self, module: impl Fn(usize) -> String) -> usize {
        (0..).take_while(|&index| self.has(&module(index))).count()
    }

    /// See [`Params::length`].
    pub fn length(&self, name: &str, axis: usize) -> Result<usize> {
        self.params().length(name, axis)
    }

    /// Notes that what lies under `module`, unless it is asked for, is left out on purpose.
    pub fn skip(&self, module: &str) {
        lock(&self.skipped).extend(self.naming.candidates(module).into_iter().map(|(name, _)| name + "."));
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::model(&self.label, problem)
    }

    /// Fails unless a size of this network is the one that the denoiser needs.
    pub fn expect(&self, what: &str, found: usize, needed: usize) -> Result<()> {
        let problem = format!("its {} is for another kind of model: its {what} is {found}, not {needed}", self.part);
        if found == needed { Ok(()) } else { Err(self.error(problem)) }
    }

    /// The weights that a network has asked for, by their names without the prefix.
    pub fn used(&self) -> Vec<(String, Weight)> {
        lock(&self.used).iter().map(|name| (name.clone(), self.tensors[name].clone())).collect()
    }

    /// The names of tensors that no network asked for, less those known to be of no use.
    pub fn unused(&self) -> Vec<&str> {
        let (used, skipped) = (lock(&self.used), lock(&self.skipped));
        let explained = |name: &String| {
            used.contains(name)
                || skipped.iter().any(|start| format!("{name}.").starts_with(start))
                || IGNORED.iter().any(|word| name.contains(word))
        };
        self.tensors.iter().filter(|(name, _)| !explained(name)).map(|(_, weight)| weight.name()).collect()
    }

    /// Fails if a weight holds NaN or infinity. Runs on the current rayon pool.
    pub(super) fn check(&self, weight: &Weight) -> Result<()> {
        let problem = || format!("the tensor {} holds NaN or infinity, so the file is damaged", weight.name());
        if weight.is_finite()? { Ok(()) } else { Err(self.error(problem())) }
    }

    /// Reads each used weight once: checks it, and converts it if that makes it smaller or no kernel can read it as
    /// it is. Says whether any has moved, in which case networks must be loaded again.
    pub fn prepare(&mut self, Preparing { target, mapped, rehearsal }: Preparing, monitor: &Monitor) -> Result<bool> {
        let mut changed = false;
        for (name, weight) in self.used() {
            monitor.check()?;
            if !rehearsal {
                self.check(&weight)?;
            }
            let moved = match precision::in_memory(self.part, &weight, target)? {
                Some(to) if rehearsal => Some(weight.owned(to, false)?.scaled(Vec::new())),
                Some(to) => Some(Weight::new(weight.name(), weight.dims(), to, weight.encoded(to)?)),
                None if !mapped && weight.mapped_len() > 0 => {
                    Some(weight.owned(weight.stored()?.encoding, !rehearsal)?)
                }
                None => None,
            };
            changed |= moved.and_then(|moved| self.tensors.insert(name, moved)).is_some();
            if !rehearsal {
                weight.release();
                monitor.advance(weight.byte_len());
            }
        }
        for weight in self.tensors.values_mut().filter(|weight| !mapped && (weight.mapped_len() > 0)) {
            *weight = Weight::of_other_type(weight.name(), weight.dims(), "unread".into());
        }
        Ok(changed)
    }

    /// A number that tells a text encoder from another: from the first row of each matrix of its first layer, as f16.
    pub(super) fn fingerprint(&self) -> u32 {
        let sum = |(_, weight): (&String, &Weight)| {
            let (mut crc, row) = (flate2::Crc::new(), weight.rows(0..1).and_then(|row| row.to_vec()));
            crc.update(&Encoding::F16.encode(&row.unwrap_or_default()).unwrap_or_default());
            crc.sum()
        };
        let is_first =
            |name: &str| ["layers.0.", "block.0.", "blocks.0.", "blk.0."].iter().any(|layer| name.contains(layer));
        self.tensors
            .iter()
            .filter(|tensor| is_first(tensor.0) && tensor.1.dims().len() == 2)
            .map(sum)
            .fold(0, u32::wrapping_add)
    }

    /// Gives its mapped weights' memory back to the system until they are next used.
    pub fn release(&self) {
        self.tensors.values().for_each(Weight::release);
    }
}

impl Store for Component {
    fn label(&self) -> &str {
        &self.label
    }

    fn find(&self, name: &str) -> Result<(Weight, Cut)> {
        let candidates = self.naming.candidates(name);
        let Some((stored, cut)) = candidates.iter().find(|(name, _)| self.tensors.contains_key(name)) else {
            // Of several spellings, name the one whose module the file has.
            let mut names = candidates.iter().map(|(name, _)| name.as_str());
            let has_module =
                |name: &&str| name.rsplit_once('.').is_some_and(|(module, _)| has_prefix(&self.tensors, module));
            let name = names.clone().find(has_module).or(names.next()).unwrap_or(name);
            return Err(self.error(format!("the tensor {}{name} is missing", self.prefix)));
        };
        lock(&self.used).insert(stored.clone());
        Ok((self.tensors[stored].clone(), *cut))
    }

    fn adapt(&self, name: &str, weight: Weight) -> Result<Weight> {
        self.loras.iter().try_fold(weight, |weight, lora| lora.adapt(self, name, weight))
    }
}

pub(super) fn has_prefix(tensors: &Tensors, prefix: &str) -> bool {
    tensors.range(prefix.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(prefix))
}
