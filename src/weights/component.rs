//! One network of a model: its tensors, config and vocabulary.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::adapters::LoraSet;
use super::encoding::Encoding;
use super::names::{Naming, Slice};
use super::params::{Params, Store};
use super::part::Part;
use super::precision;
use super::tensor_map::{TensorMap, contains_any, has_prefix};
use super::vocabulary::Vocabulary;
use super::weight::Weight;
use crate::error::{Error, Result};
use crate::progress::{Monitor, lock};

/// Substrings of the names of tensors that files carry and no network needs.
const IGNORED_PATTERNS: &[&str] = &[
    "position_ids",
    "logit_scale",
    "model_ema.",
    "loss.",
    "num_batches_tracked",
    "attn_mask",
    "rotary_emb.inv_freq",
    "spiece_model",
];

/// The starts of the names of training state, which a file without prefixes has beside its network.
const TRAINING_STATE: &[&str] = &[
    "alphas_cumprod_prev",
    "betas",
    "denoiser.sigmas",
    "epoch",
    "global_step",
    "log_one_minus_alphas_cumprod",
    "logvar",
    "model_sampling.",
    "optimizer",
    "posterior_",
    "sqrt_",
];

/// How [`Component::prepare`] loads weights.
#[derive(Clone, Copy)]
pub(crate) struct LoadOptions {
    /// The dtype to convert weights to, where that makes them smaller.
    pub target: Option<Encoding>,
    /// Whether weights may stay in their memory-mapped files.
    pub mapped: bool,
    /// Read no data. A weight that would be converted or copied gets a placeholder of its size.
    pub dry_run: bool,
}

#[derive(Clone)]
pub(crate) struct Component {
    pub part: Part,
    /// The file or folder, for error messages.
    pub label: String,
    /// The `config.json` of a diffusers folder.
    pub config: Option<Value>,
    pub vocabulary: Option<Arc<Vocabulary>>,
    /// The prefix of this network's tensor names in the file.
    pub prefix: &'static str,
    /// That of its used weights as their file has them, once they are [read](Self::prepare).
    pub checksum: u32,
    /// The fingerprint of the text encoder that this one was converted from.
    pub(super) original_fingerprint: Option<u32>,
    naming: Naming,
    /// Keyed by name without the prefix.
    pub(super) tensors: TensorMap,
    pub(super) loras: Option<Arc<LoraSet>>,
    /// The keys of the tensors that a network has requested.
    used: Arc<Mutex<BTreeSet<String>>>,
    /// The prefixes of the modules that a network leaves out on purpose.
    skipped: Arc<Mutex<BTreeSet<String>>>,
}

impl Component {
    pub(super) fn new(
        part: Part,
        label: &str,
        prefix: &'static str,
        naming: Naming,
        tensors: TensorMap,
    ) -> Self {
        Self {
            part,
            label: label.into(),
            config: None,
            vocabulary: None,
            prefix,
            checksum: 0,
            original_fingerprint: None,
            naming,
            tensors,
            loras: None,
            used: Arc::default(),
            skipped: Arc::default(),
        }
    }

    pub fn params(&self) -> Params<'_> {
        Params::new(self)
    }

    /// Whether `module` has any tensor at all, so that one missing tensor never hides a block.
    pub fn has(&self, module: &str) -> bool {
        let candidates = self.naming.candidates(module);
        candidates
            .iter()
            .any(|(name, _)| has_prefix(&self.tensors, &format!("{name}.")))
    }

    /// How many of the modules `module(0)`, `module(1)`, ... exist.
    pub fn count(&self, module: impl Fn(usize) -> String) -> usize {
        (0..).take_while(|&index| self.has(&module(index))).count()
    }

    /// See [`Params::dim`].
    pub fn dim(&self, name: &str, axis: usize) -> Result<usize> {
        self.params().dim(name, axis)
    }

    /// Marks `module` as left out on purpose, because it cannot change the picture.
    pub fn skip(&self, module: &str) {
        if let Some(loras) = &self.loras {
            loras.skip(self.part, module);
        }
        let mut skipped = lock(&self.skipped);
        for (name, _) in self.naming.candidates(module) {
            skipped.insert(format!("{name}."));
        }
    }

    /// The same for each tensor whose name in the file passes `test`.
    pub fn skip_where(&self, test: impl Fn(&str) -> bool) {
        let names = self.tensors.keys().filter(|name| test(name));
        lock(&self.skipped).extend(names.map(|name| format!("{name}.")));
    }

    /// Whether this T5 has a position bias in every block.
    pub fn is_umt5(&self) -> bool {
        self.has("encoder.block.1.layer.0.SelfAttention.relative_attention_bias")
    }

    /// Whether it is a UMT5 that came without its vocabulary, which is too large to be built in.
    pub fn lacks_vocabulary(&self) -> bool {
        const T5_TOKENS: usize = 32_128;
        let is_larger = |tokens| tokens > T5_TOKENS;
        self.vocabulary.is_none()
            && self.is_umt5()
            && self.dim("shared.weight", 0).is_ok_and(is_larger)
    }

    /// An error about the file that this network is in.
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::model(&self.label, problem)
    }

    /// Fails unless a size of this network, described by `what`, is the one the denoiser needs.
    pub fn check_size(&self, what: &str, found: usize, needed: usize) -> Result<()> {
        if found == needed {
            return Ok(());
        }
        let part = self.part;
        Err(self.error(format!(
            "its {part} is for another kind of model: its {what} is {found}, not {needed}"
        )))
    }

    /// The weights that a network has requested, with their names without the prefix.
    pub fn used(&self) -> Vec<(String, Weight)> {
        lock(&self.used)
            .iter()
            .map(|name| (name.clone(), self.tensors[name].clone()))
            .collect()
    }

    /// Call this after loading the network. It fails unless every tensor was requested, skipped, or
    /// is known to be useless.
    pub fn check_all_used(&self) -> Result<()> {
        let used = lock(&self.used);
        let skipped = lock(&self.skipped);
        let mut unused = Vec::new();
        for (name, weight) in &self.tensors {
            let is_training_state = TRAINING_STATE.iter().any(|start| name.starts_with(start));
            if used.contains(name) || is_training_state || contains_any(name, IGNORED_PATTERNS) {
                continue;
            }
            let path = format!("{name}.");
            if !skipped.iter().any(|prefix| path.starts_with(prefix)) {
                unused.push(weight.name());
            }
        }
        let tensors = match unused[..] {
            [] => return Ok(()),
            [only] => format!("the tensor {only}"),
            [first, ..] => format!("{} tensors, such as {first}", unused.len()),
        };
        Err(self.error(format!(
            "its {} is of a kind that rushlight does not run: it has {tensors}",
            self.part
        )))
    }

    /// Gives the matrix `name` as many inputs as its LoRAs have. The new ones start at zero.
    pub(super) fn widen_for_loras(&mut self, name: &str) -> Result<()> {
        const MAX_GROWTH: usize = 16;
        let candidates = self.naming.candidates(name);
        let stored = candidates
            .iter()
            .find(|(stored, _)| self.tensors.contains_key(stored));
        if let Some(weight) = stored.and_then(|(stored, _)| self.tensors.get_mut(stored))
            && let Some(columns) = self
                .loras
                .as_ref()
                .and_then(|set| set.columns(self.part, name))
            && let [rows, old_columns] = *weight.dims()
            && (old_columns + 1..=MAX_GROWTH * old_columns).contains(&columns)
        {
            let mut values = Vec::new();
            for row in weight.to_vec()?.chunks(old_columns) {
                values.extend(row);
                values.resize(values.len() + columns - old_columns, 0.0);
            }
            *weight = Weight::from_f32(weight.name(), &[rows, columns], &values);
        }
        Ok(())
    }

    /// Fails if a weight contains NaN or infinity, and otherwise gives its checksum. Runs on the
    /// current rayon pool.
    pub(super) fn check_finite(&self, weight: &Weight, monitor: &Monitor) -> Result<u32> {
        if let Some(checksum) = weight.checksum(monitor)? {
            return Ok(checksum);
        }
        let name = weight.name();
        Err(self.error(format!(
            "the tensor {name} contains NaN or infinity, so the file is corrupt"
        )))
    }

    /// Reads each used weight once and checks it. Converts it if that makes it smaller, or if no
    /// kernel can read it as stored.
    ///
    /// Returns whether any weight was replaced, in which case the networks must be loaded again.
    pub fn prepare(&mut self, options: LoadOptions, monitor: &Monitor) -> Result<bool> {
        let mut changed = false;
        let mut crc = flate2::Crc::new();
        for (name, weight) in self.used() {
            monitor.check()?;
            if !options.dry_run {
                crc.update(&self.check_finite(&weight, monitor)?.to_le_bytes());
            }
            if let Some(replacement) = self.replacement(&weight, options, monitor)? {
                self.tensors.insert(name, replacement);
                changed = true;
            }
            if !options.dry_run {
                weight.release();
                monitor.advance(weight.byte_len());
            }
        }
        self.checksum = crc.sum();
        if !options.mapped {
            // The unused tensors would keep the file mapped.
            for weight in self.tensors.values_mut() {
                if weight.mapped_len() > 0 {
                    *weight = Weight::unsupported(weight.name(), weight.dims(), "unread".into());
                }
            }
        }
        Ok(changed)
    }

    /// A converted or in-memory copy of `weight`, or `None` if it can be used as it is.
    fn replacement(
        &self,
        weight: &Weight,
        options: LoadOptions,
        monitor: &Monitor,
    ) -> Result<Option<Weight>> {
        if let Some(encoding) = precision::conversion_on_load(self.part, weight, options.target)? {
            let converted = if options.dry_run {
                weight.placeholder(encoding)?.with_scales(Vec::new())
            } else {
                Weight::new(
                    weight.name(),
                    weight.dims(),
                    encoding,
                    weight.encoded(encoding, monitor)?,
                )
            };
            return Ok(Some(converted));
        }
        if !options.mapped && weight.mapped_len() > 0 {
            let copy = if options.dry_run {
                weight.placeholder(weight.stored()?.encoding)?
            } else {
                weight.copy_to_memory(monitor)?
            };
            return Ok(Some(copy));
        }
        Ok(None)
    }

    /// Drops the pages of mapped weights from the resident set until they are next used.
    pub fn release(&self) {
        for weight in self.tensors.values() {
            weight.release();
        }
    }

    /// The error for a weight that is stored under none of `candidates`. It names the candidate
    /// whose module the file has, or else the likeliest.
    fn missing_tensor(&self, name: &str, candidates: &[(String, Slice)]) -> Error {
        let in_existing_module = candidates.iter().find(|(stored, _)| {
            stored
                .rsplit_once('.')
                .is_some_and(|(module, _)| has_prefix(&self.tensors, module))
        });
        let name = match in_existing_module.or(candidates.first()) {
            Some((stored, _)) => stored,
            None => name,
        };
        self.error(format!("the tensor {}{name} is missing", self.prefix))
    }
}

impl Store for Component {
    fn label(&self) -> &str {
        &self.label
    }

    fn has_module(&self, module: &str, _: &str) -> bool {
        self.has(module)
    }

    fn find(&self, name: &str) -> Result<(Weight, Slice)> {
        let candidates = self.naming.candidates(name);
        for (stored, slice) in &candidates {
            if let Some(weight) = self.tensors.get(stored) {
                lock(&self.used).insert(stored.clone());
                // Some merges hold a weight again, under its older name.
                let others = candidates.iter().map(|(other, _)| other);
                let copies =
                    others.filter(|&other| other != stored && self.tensors.contains_key(other));
                lock(&self.skipped).extend(copies.map(|copy| format!("{copy}.")));
                return Ok((weight.clone(), *slice));
            }
        }
        Err(self.missing_tensor(name, &candidates))
    }

    fn adapt(&self, name: &str, weight: Weight) -> Result<Weight> {
        match &self.loras {
            Some(loras) => loras.apply(self.part, name, weight),
            None => Ok(weight),
        }
    }

    fn is_adapted(&self, name: &str) -> bool {
        let loras = self.loras.as_ref();
        loras.is_some_and(|loras| loras.columns(self.part, name).is_some())
    }
}
