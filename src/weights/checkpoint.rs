//! A model's tensors, grouped into networks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::architecture;
use super::baked::BakedPrompts;
use super::component::Component;
use super::formats::WeightFile;
use super::lora::Lora;
use super::metadata::ModelMetadata;
use super::part::Part;
use super::tensor_map::TensorMap;
use crate::error::{Error, Result};

/// The prefixes of the networks in a single-file checkpoint. The first match applies.
const NETWORK_PREFIXES: &[&str] = &[
    "model.diffusion_model.",
    "diffusion_model.",
    "first_stage_model.",
    "vae.",
    "tae.",
    "control_model.",
    "cond_stage_model.transformer.",
    "cond_stage_model.model.",
    "cond_stage_model.1.transformer.",
    "conditioner.embedders.0.transformer.",
    "conditioner.embedders.0.model.",
    "conditioner.embedders.1.model.",
    "text_encoders.clip_l.transformer.",
    "text_encoders.clip_g.transformer.",
    "text_encoders.t5xxl.transformer.",
    "text_encoders.qwen3_4b.transformer.",
    "text_encoders.qwen3_8b.transformer.",
    "text_encoders.llm.",
    "",
];

/// [`Checkpoint::unmap_extras`] keeps only the extras that are smaller than this.
const MAX_EXTRA_BYTES: usize = 1 << 20;

/// Everything that the files of one model contain.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint {
    /// The main file or folder, for error messages.
    pub label: String,
    /// The last component of its path. Nothing else tells some distilled models from their
    /// teachers.
    pub name: String,
    pub parts: BTreeMap<Part, Component>,
    /// Tensors that belong to no network, such as `alphas_cumprod`.
    pub extras: TensorMap,
    /// A diffusers folder's `scheduler_config.json`, or null.
    pub scheduler: Value,
    /// A diffusers folder's `model_index.json`, or null.
    pub index: Value,
    /// Baked prompts, which replace the text encoders.
    pub baked: Option<Arc<BakedPrompts>>,
}

impl Checkpoint {
    pub(super) fn from_file(label: &str, file: WeightFile) -> Result<Self> {
        architecture::reject_unsupported(label, &file.tensors)?;
        let is_language_model = architecture::is_language_model(&file.tensors);
        let vocabulary = file.vocabulary.map(Arc::new);
        let mut checkpoint = Self {
            label: label.into(),
            ..Self::default()
        };
        for (prefix, tensors) in group_by_prefix(file.tensors) {
            let Some((part, naming)) = architecture::identify(prefix, &tensors) else {
                checkpoint.extras.extend(tensors);
                continue;
            };
            let mut component = Component::new(part, label, prefix, naming, tensors);
            if matches!(part, Part::T5 | Part::Llm) {
                component.vocabulary = vocabulary.clone();
            }
            checkpoint.parts.insert(part, component);
        }
        if checkpoint.parts.is_empty() {
            let problem = if is_language_model {
                "this is a language model, and not one that rushlight uses"
            } else {
                "this is not a model that rushlight recognizes"
            };
            return Err(Error::model(label, problem));
        }
        if let Some(json) = &file.metadata {
            checkpoint.apply_metadata(ModelMetadata::parse(label, json)?);
        }
        Ok(checkpoint)
    }

    fn apply_metadata(&mut self, mut metadata: ModelMetadata) {
        self.name = metadata.name;
        self.scheduler = metadata.scheduler;
        self.index = metadata.index;
        for (part, component) in &mut self.parts {
            let (config, vocabulary) = metadata.parts.remove(part.prefix()).unwrap_or_default();
            component.config = config;
            component.vocabulary = vocabulary.map(Arc::new);
        }
    }

    /// Lists the networks for an error message: "a CLIP text encoder and a VAE".
    pub fn describe_parts(&self) -> String {
        let parts: Vec<_> = self.parts.keys().map(|part| format!("a {part}")).collect();
        parts.join(" and ")
    }

    /// Whether the name contains `word`, ignoring the name's case and punctuation.
    pub fn is_named(&self, word: &str) -> bool {
        let mut name = self.name.to_lowercase();
        name.retain(char::is_alphanumeric);
        name.contains(word)
    }

    /// Takes the network with the role `part`, or else the only network, whatever its role.
    pub fn into_part(mut self, part: Part) -> Result<Component> {
        if let Some(component) = self.parts.remove(&part) {
            return Ok(component);
        }
        if self.parts.len() == 1
            && let Some((_, component)) = self.parts.pop_first()
        {
            return Ok(component);
        }
        let problem = format!("this is not a {part}: it holds {}", self.describe_parts());
        Err(Error::model(&self.label, problem))
    }

    /// Copies the small extras into memory and drops the rest, so that none keeps a file mapped.
    pub fn unmap_extras(&mut self) -> Result<()> {
        self.extras
            .retain(|_, weight| weight.byte_len() < MAX_EXTRA_BYTES);
        for weight in self.extras.values_mut() {
            if weight.mapped_len() > 0 {
                *weight = weight.copy_to_memory()?;
            }
        }
        Ok(())
    }

    /// A copy that applies `loras` to each weight when a network requests it.
    pub fn with_loras(&self, loras: &Arc<[Lora]>) -> Self {
        let mut checkpoint = self.clone();
        for component in checkpoint.parts.values_mut() {
            component.loras = loras.clone();
        }
        checkpoint
    }
}

/// Groups tensors by their entry in [`NETWORK_PREFIXES`], and strips it from their names.
fn group_by_prefix(tensors: TensorMap) -> BTreeMap<&'static str, TensorMap> {
    let mut groups: BTreeMap<_, TensorMap> = BTreeMap::new();
    for (name, weight) in tensors {
        for &prefix in NETWORK_PREFIXES {
            if let Some(rest) = name.strip_prefix(prefix) {
                groups
                    .entry(prefix)
                    .or_default()
                    .insert(rest.to_owned(), weight);
                break;
            }
        }
    }
    groups
}
