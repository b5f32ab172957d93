//! Sorting a file's tensors into networks, by what the names show.

use std::collections::BTreeMap;

use serde_json::Value;

use super::component::has_prefix;
use super::names::Naming;
use super::{Component, Tensors};
use crate::error::{Error, Result};

/// A network's role in a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(crate) enum Part {
    #[strum(to_string = "denoiser")]
    Denoiser,
    #[strum(to_string = "CLIP text encoder")]
    Clip,
    #[strum(to_string = "VAE")]
    Vae,
}

impl Part {
    /// How a user names a separate file for it.
    pub fn option(self) -> &'static str {
        match self {
            Self::Denoiser => "--diffusion-model",
            Self::Clip => "--clip_l",
            Self::Vae => "--vae",
        }
    }
}

/// Where files that hold several networks put each. A tensor belongs to the first that it starts with.
const PREFIXES: &[&str] =
    &["model.diffusion_model.", "first_stage_model.", "vae.", "cond_stage_model.transformer.", ""];

/// Parts of names that mark something we do not run, and what to say about it.
const FOREIGN: &[(&[&str], &str)] = &[
    (&["lora_down", "lora_A", "lora.down", "lora_unet", "hada_w1", "lokr_w"], "a LoRA, which only adjusts a model"),
    (&["input_hint_block", "controlnet_cond_embedding"], "a ControlNet, which only guides a model"),
    (&["double_blocks.", "single_transformer_blocks."], "a FLUX model, which rushlight does not run"),
    (&["joint_blocks.", "pos_embed.proj"], "a Stable Diffusion 3 model, which rushlight does not run"),
    (&["cross_attn.norm_k"], "a Wan video model, which rushlight does not run"),
    (
        &["conditioner.embedders.", "add_embedding.", "label_emb."],
        "an SDXL or SD-Turbo model, which rushlight does not run",
    ),
    (&["cond_stage_model.model."], "a Stable Diffusion 2 model, which rushlight does not run"),
    (&["embed_tokens.", "lm_head.", "wte.weight", "SelfAttention."], "a language model, which makes no pictures"),
];

/// Everything that the files of one model hold.
#[derive(Default)]
pub(crate) struct Checkpoint {
    /// The main file or folder, for errors.
    pub label: String,
    pub parts: BTreeMap<Part, Component>,
    /// Tensors that belong to no network, such as `alphas_cumprod`.
    pub extras: Tensors,
    /// A folder's `scheduler_config.json`.
    pub scheduler: Option<Value>,
}

impl Checkpoint {
    pub(super) fn from_tensors(label: &str, tensors: Tensors) -> Result<Self> {
        let marked = |marks: &[&str]| tensors.keys().any(|name| marks.iter().any(|mark| name.contains(mark)));
        if let Some((_, what)) = FOREIGN.iter().find(|(marks, _)| marked(marks)) {
            return Err(Error::model(label, format!("this is {what}")));
        }
        let mut groups: BTreeMap<&'static str, Tensors> = BTreeMap::new();
        for (name, weight) in tensors {
            if let Some((prefix, rest)) = PREFIXES.iter().find_map(|prefix| Some((prefix, name.strip_prefix(prefix)?)))
            {
                groups.entry(prefix).or_default().insert(rest.to_owned(), weight);
            }
        }
        let mut checkpoint = Self { label: label.into(), ..Self::default() };
        for (prefix, group) in groups {
            match recognise(&group) {
                Some((part, naming)) => {
                    drop(checkpoint.parts.insert(part, Component::new(label, prefix, naming, group)))
                }
                None => checkpoint.extras.extend(group),
            }
        }
        if checkpoint.parts.is_empty() {
            return Err(Error::model(label, "this is not a diffusion model: none of its tensors has a known name"));
        }
        Ok(checkpoint)
    }

    /// What it holds, for errors: "a VAE and a CLIP text encoder".
    pub fn contents(&self) -> String {
        self.parts.keys().map(|part| format!("a {part}")).collect::<Vec<_>>().join(" and ")
    }

    /// Takes one network out of a file that was named for it.
    pub fn into_part(mut self, part: Part) -> Result<Component> {
        let problem = format!("this is not a {part}: it holds {}", self.contents());
        self.parts.remove(&part).ok_or_else(|| Error::model(&self.label, problem))
    }
}

fn recognise(tensors: &Tensors) -> Option<(Part, Naming)> {
    let has = |prefix: &str| has_prefix(tensors, prefix);
    if has("input_blocks.") {
        let per_level = (1..16).find(|block| has(&format!("input_blocks.{block}.0.op."))).unwrap_or(3);
        Some((Part::Denoiser, Naming::OriginalUnet { per_level }))
    } else if has("down_blocks.") {
        Some((Part::Denoiser, Naming::Diffusers))
    } else if has("decoder.up.") {
        let levels = (0..).take_while(|level| has(&format!("decoder.up.{level}."))).count();
        Some((Part::Vae, Naming::OriginalVae { levels }))
    } else if has("decoder.up_blocks.") {
        Some((Part::Vae, Naming::Diffusers))
    } else if has("text_model.encoder.") || has("encoder.layers.0.self_attn.") {
        Some((Part::Clip, Naming::Diffusers))
    } else {
        None
    }
}
