//! The tensors of one network, and what its folder says about it.

use std::collections::BTreeSet;
use std::sync::Mutex;

use serde_json::Value;

use super::names::Naming;
use super::params::Store;
use super::{Bytes, Encoding, Params, Tensors, Weight};
use crate::error::{Error, Result};
use crate::progress::{Monitor, lock};

/// Names, or parts of names, that files carry and no network needs.
const IGNORED: &[&str] =
    &["position_ids", "logit_scale", "model_ema.", "loss.", "text_projection", "num_batches_tracked"];

pub(crate) struct Component {
    /// The file or folder, for errors.
    pub label: String,
    /// The folder's `config.json`.
    pub config: Option<Value>,
    /// The `vocab.json` and `merges.txt` that came with a text encoder.
    pub vocabulary: Option<(Bytes, Bytes)>,
    /// What the file has before each name.
    prefix: &'static str,
    naming: Naming,
    tensors: Tensors,
    used: Mutex<BTreeSet<String>>,
}

impl Component {
    /// `tensors` are keyed without `prefix`.
    pub(super) fn new(label: &str, prefix: &'static str, naming: Naming, tensors: Tensors) -> Self {
        Self { label: label.into(), config: None, vocabulary: None, prefix, naming, tensors, used: Mutex::default() }
    }

    pub fn params(&self) -> Params<'_> {
        Params::new(self)
    }

    /// Whether any tensor lies under `module`. One missing tensor therefore never hides a whole block.
    pub fn has(&self, module: &str) -> bool {
        self.naming.candidates(module).iter().any(|name| has_prefix(&self.tensors, &format!("{name}.")))
    }

    /// How many of `module(0)`, `module(1)` and so on there are.
    pub fn count(&self, module: impl Fn(usize) -> String) -> usize {
        (0..).take_while(|&index| self.has(&module(index))).count()
    }

    /// See [`Params::length`].
    pub fn length(&self, name: &str, axis: usize) -> Result<usize> {
        self.params().length(name, axis)
    }

    /// Fails unless a size of this network is the one that the denoiser needs.
    pub fn expect(&self, what: &str, found: usize, needed: usize) -> Result<()> {
        let problem =
            format!("it belongs to another kind of model: {what} is {found}, and the denoiser needs {needed}");
        if found == needed { Ok(()) } else { Err(Error::model(&self.label, problem)) }
    }

    /// The weights that a network has asked for.
    pub fn used(&self) -> Vec<Weight> {
        lock(&self.used).iter().map(|name| self.tensors[name].clone()).collect()
    }

    /// The names of tensors that no network asked for, less those known to be of no use.
    pub fn unused(&self) -> Vec<&str> {
        let used = lock(&self.used);
        let unexplained = |name: &String| !used.contains(name) && !IGNORED.iter().any(|word| name.contains(word));
        self.tensors.iter().filter(|(name, _)| unexplained(name)).map(|(_, weight)| weight.name()).collect()
    }

    /// Reads each used weight once, on the current rayon pool: refuses NaN and infinity, and converts
    /// the matrices that `encoding` makes smaller. Networks loaded afterwards get the converted ones.
    pub fn prepare(&mut self, encoding: Option<Encoding>, monitor: &Monitor) -> Result<()> {
        for name in lock(&self.used).iter() {
            monitor.check()?;
            let stored = self.tensors[name].clone();
            let mut problem = (!stored.is_finite()?).then(|| "holds NaN or infinity, so the file is damaged".into());
            let shrinks = |to: &Encoding| stored.dims().len() > 1 && to.bytes(stored.count()) < stored.byte_len();
            if let Some(to) = encoding.filter(shrinks).filter(|_| problem.is_none()) {
                let converted = stored.converted(to)?;
                problem = (!converted.is_finite()?).then(|| format!("has values too large for {to}"));
                self.tensors.insert(name.clone(), converted);
            }
            if let Some(problem) = problem {
                return Err(Error::model(&self.label, format!("the tensor {} {problem}", stored.name())));
            }
            stored.release();
            monitor.advance(stored.byte_len());
        }
        Ok(())
    }
}

impl Store for Component {
    fn label(&self) -> &str {
        &self.label
    }

    fn find(&self, name: &str) -> Result<Weight> {
        let candidates = self.naming.candidates(name);
        let Some((stored, weight)) = candidates.iter().find_map(|name| self.tensors.get_key_value(name)) else {
            // Of several spellings, name the one whose module the file has.
            let has_module = |name: &&String| name.rsplit_once('.').is_some_and(|n| has_prefix(&self.tensors, n.0));
            let name = candidates.iter().find(has_module).or(candidates.first()).map_or(name, String::as_str);
            return Err(Error::model(&self.label, format!("the tensor {}{name} is missing", self.prefix)));
        };
        lock(&self.used).insert(stored.clone());
        Ok(weight.clone())
    }
}

pub(super) fn has_prefix(tensors: &Tensors, prefix: &str) -> bool {
    tensors.range(prefix.to_owned()..).next().is_some_and(|(name, _)| name.starts_with(prefix))
}
