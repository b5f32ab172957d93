//! A model's tensors, grouped into networks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::adapters::{Lora, LoraSet, LoraStrength};
use super::architecture;
use super::baked::BakedPrompts;
use super::component::Component;
use super::formats::{METADATA_KEY, WeightFile};
use super::mapping::SourceFiles;
use super::marks::Marks;
use super::metadata::ModelMetadata;
use super::names;
use super::part::Part;
use super::tensor_map::TensorMap;
use crate::error::{Error, Result};
use crate::progress::Monitor;

/// The prefixes of the networks in a single-file checkpoint. The first match applies.
const NETWORK_PREFIXES: &[&str] = &[
    "model.diffusion_model.",
    "model.high_noise_diffusion_model.",
    "diffusion_model.",
    "first_stage_model.",
    "vae.",
    "tae.",
    "control_model.",
    "image_prompt.",
    "clip_vision.",
    "upscaler.",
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
    "text_encoders.umt5xxl.transformer.",
    "text_encoders.qwen25_7b.transformer.visual.",
    "text_encoders.qwen25_7b.transformer.",
    "text_encoders.llm.visual.",
    "text_encoders.llm.",
    "model.visual.",
    "visual.",
    "",
];

/// Everything that the files of one model contain.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint {
    /// The main file or folder, for error messages.
    pub label: String,
    /// The last component of its path, which is the last hint of whether it is distilled.
    pub name: String,
    pub parts: BTreeMap<Part, Component>,
    pub marks: Marks,
    pub files: SourceFiles,
    /// A diffusers folder's `scheduler_config.json`, or null.
    pub scheduler: Value,
    /// A diffusers folder's `model_index.json`, or null.
    pub index: Value,
    /// Baked prompts, which replace the text encoders.
    pub baked: Option<Arc<BakedPrompts>>,
}

impl Checkpoint {
    pub(super) fn from_file(label: &str, mut file: WeightFile) -> Result<Self> {
        architecture::reject_unsupported(label, &file.tensors)?;
        let metadata = file.header.remove(METADATA_KEY);
        let is_language_model = architecture::is_language_model(&file.tensors);
        let vocabulary = file.vocabulary.map(Arc::new);
        let mut checkpoint = Self {
            label: label.into(),
            marks: Marks::take(label, &mut file.tensors, file.header)?,
            files: file.files,
            ..Self::default()
        };
        // Tensors outside every network are a merge's leftovers, or the state of its training.
        let mut strays = TensorMap::new();
        for (prefix, tensors) in group_by_prefix(file.tensors) {
            let tensors = names::rename_older_esrgan(names::rename_original_taesd(tensors));
            let Some((part, naming)) = architecture::identify(prefix, &tensors) else {
                strays.extend(tensors);
                continue;
            };
            architecture::reject_adapter(label, &tensors)?;
            let mut component = Component::new(part, label, prefix, naming, tensors);
            if matches!(part, Part::T5 | Part::Llm) {
                component.vocabulary = vocabulary.clone();
            }
            checkpoint.parts.insert(part, component);
        }
        if checkpoint.parts.is_empty() {
            architecture::reject_adapter(label, &strays)?;
            let problem = if is_language_model {
                "this is a language model, and not one that rushlight uses"
            } else {
                "this is not a model that rushlight recognizes"
            };
            return Err(Error::model(label, problem));
        }
        if let Some(json) = &metadata {
            checkpoint.apply_metadata(ModelMetadata::parse(label, json)?);
        }
        Ok(checkpoint)
    }

    fn apply_metadata(&mut self, mut metadata: ModelMetadata) {
        self.name = metadata.name;
        self.scheduler = metadata.scheduler;
        self.index = metadata.index;
        self.marks.header = metadata.header;
        for (part, component) in &mut self.parts {
            let (config, vocabulary) = metadata.parts.remove(part.prefix()).unwrap_or_default();
            component.config = config;
            component.original_fingerprint = metadata.encoders.remove(part.flag());
            component.vocabulary = vocabulary.map(Arc::new);
        }
    }

    /// Lists the networks for an error message: "a CLIP text encoder and a VAE".
    pub fn describe_parts(&self) -> String {
        let parts: Vec<_> = self.parts.keys().map(|part| format!("a {part}")).collect();
        parts.join(" and ")
    }

    /// The error for a model of `family` that needs these parts as well.
    pub fn lacks(&self, family: &str, parts: &[Part]) -> Error {
        let describe = |part: &Part| format!("a {part} ({})", part.flag());
        let parts = Vec::from_iter(parts.iter().map(describe)).join(" and ");
        Error::Incomplete {
            file: self.label.clone(),
            description: format!("this is {family}, and it lacks {parts}"),
        }
    }

    /// Takes the network with the role `part`, with the image encoder that a language model's file
    /// also holds. A denoiser is taken as the expert that is asked for.
    pub fn take_network(&mut self, part: Part) -> Result<Vec<Component>> {
        let mut component = self.take_part(part)?;
        if (part, component.part) == (Part::HighNoiseDenoiser, Part::Denoiser) {
            component.part = part;
        }
        let vision = self
            .parts
            .remove(&Part::LlmVision)
            .filter(|_| part == Part::Llm);
        Ok([component].into_iter().chain(vision).collect())
    }

    /// Takes the network with the role `part`, or else the only network, whatever its role.
    fn take_part(&mut self, part: Part) -> Result<Component> {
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

    /// A copy that applies `loras` to each weight when a network requests it.
    pub fn with_loras(
        &self,
        loras: Vec<Lora>,
        strengths: &[LoraStrength],
        monitor: &Arc<Monitor>,
    ) -> Result<(Self, Arc<LoraSet>)> {
        let resnets = self.parts.get(&Part::Denoiser).map_or(0, |denoiser| {
            denoiser.count(|index| format!("down_blocks.0.resnets.{index}.conv1"))
        });
        let loras = Arc::new(LoraSet::new(loras, strengths, resnets + 1, monitor));
        let mut checkpoint = self.clone();
        for component in checkpoint.parts.values_mut() {
            component.loras = Some(loras.clone());
            // FLUX.1's Control LoRAs add the control picture's latent to the input.
            component.widen_for_loras("x_embedder.weight")?;
        }
        Ok((checkpoint, loras))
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
