//! Sorting a file's tensors into networks, by what the names show.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::component::has_prefix;
use super::file::Contents;
use super::names::Naming;
use super::{Component, Lora, Tensors, convert};
use crate::error::{Error, Result};

/// A network's role in a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub(crate) enum Part {
    #[strum(to_string = "denoiser")]
    Denoiser,
    #[strum(to_string = "CLIP text encoder")]
    Clip,
    #[strum(to_string = "CLIP-G text encoder")]
    ClipG,
    #[strum(to_string = "T5 text encoder")]
    T5,
    #[strum(to_string = "Qwen3 language model")]
    Llm,
    #[strum(to_string = "VAE")]
    Vae,
    #[strum(to_string = "TAESD")]
    Taesd,
    #[strum(to_string = "ControlNet")]
    ControlNet,
}

impl Part {
    /// How a user names a separate file for it, and where the files that we write keep it.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Denoiser => ("--diffusion-model", "model.diffusion_model."),
            Self::Clip => ("--clip_l", "text_encoders.clip_l.transformer."),
            Self::ClipG => ("--clip_g", "text_encoders.clip_g.transformer."),
            Self::T5 => ("--t5xxl", "text_encoders.t5xxl.transformer."),
            Self::Llm => ("--llm", "text_encoders.llm."),
            Self::Vae => ("--vae", "first_stage_model."),
            Self::Taesd => ("--taesd", "tae."),
            Self::ControlNet => ("--control-net", "control_model."),
        }
    }

    pub fn option(self) -> &'static str {
        self.names().0
    }

    pub(super) fn prefix(self) -> &'static str {
        self.names().1
    }

    pub fn encodes_text(self) -> bool {
        matches!(self, Self::Clip | Self::ClipG | Self::T5 | Self::Llm)
    }
}

/// Where files that hold several networks put each. A tensor belongs to the first that it starts with.
const PREFIXES: &[&str] = &[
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

/// Parts of names that mark a file that only adjusts a model, and what to say about it.
const ADAPTERS: &[(&[&str], &str)] = &[
    (
        &["lora_down", "lora_A", "lora.down", "_lora1.down", "_lora.down", "hada_w1", "lokr_w"],
        "a LoRA, which only adjusts a model: put it in --lora-model-dir, and <lora:name:1> in the prompt",
    ),
    (&["emb_params", "string_to_param"], "a textual inversion: put it in --embd-dir, and its name in the prompt"),
];

/// The same for the models that we do not run.
const FOREIGN: &[(&[&str], &str)] = &[
    (
        &["cross_attn.norm_k", "condition_embedder.time_proj.", "decoder.upsamples.0.residual"],
        "part of Wan, a video model that rushlight does not run",
    ),
    (
        &["encoder.block.1.layer.0.SelfAttention.relative", "enc.blk.1.attn_rel_b", "blocks.1.pos_embedding"],
        "UMT5, the text encoder of Wan, which rushlight does not run",
    ),
    (&["distilled_guidance_layer."], "Chroma, which rushlight does not run"),
    (
        &["individual_token_refiner.", "context_embedder.token_refiner."],
        "Hunyuan Video or Image, which rushlight does not run",
    ),
    (&["patchify_proj.", "transformer_blocks.0.attn1.norm_q."], "LTX-Video, a video model that rushlight does not run"),
    (
        &["time_stack.", "temporal_transformer_blocks."],
        "Stable Video Diffusion, a video model that rushlight does not run",
    ),
    (&["transformer_blocks.0.img_mod."], "Qwen-Image, which rushlight does not run"),
    (&["cap_embedder."], "Z-Image or Lumina, which rushlight does not run"),
    (
        &["controlnet_blocks.", "control_add_embedding.", "task_embedding"],
        "a kind of ControlNet that rushlight does not run",
    ),
];

/// Everything that the files of one model hold.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint {
    /// The main file or folder, for errors.
    pub label: String,
    /// Its last word. Only this tells some distilled models from their teachers.
    pub name: String,
    pub parts: BTreeMap<Part, Component>,
    /// Tensors that belong to no network, such as `alphas_cumprod`.
    pub extras: Tensors,
    /// A folder's `scheduler_config.json` and `model_index.json`, or null.
    pub scheduler: Value,
    pub index: Value,
    /// Prompts that take the place of its text encoders.
    pub baked: Option<Arc<super::Baked>>,
}

impl Checkpoint {
    pub(super) fn from_contents(label: &str, contents: Contents) -> Result<Self> {
        let marked = |marks: &[&str]| contents.tensors.keys().any(|name| marks.iter().any(|mark| name.contains(mark)));
        if let Some((_, what)) = ADAPTERS.iter().find(|(marks, _)| marked(marks)) {
            return Err(Error::Incomplete { file: label.into(), description: format!("this is {what}") });
        }
        if let Some((_, what)) = FOREIGN.iter().find(|(marks, _)| marked(marks)) {
            return Err(Error::model(label, format!("this is {what}")));
        }
        let is_language_model = marked(&["embed_tokens.", "lm_head.", "wte.weight", "token_embd.", "word_embeddings."]);
        let mut groups: BTreeMap<&'static str, Tensors> = BTreeMap::new();
        for (name, weight) in contents.tensors {
            if let Some((prefix, rest)) = PREFIXES.iter().find_map(|prefix| Some((prefix, name.strip_prefix(prefix)?)))
            {
                groups.entry(prefix).or_default().insert(rest.to_owned(), weight);
            }
        }
        let (mut checkpoint, vocabulary) =
            (Self { label: label.into(), ..Self::default() }, contents.vocabulary.map(Arc::new));
        for (prefix, group) in groups {
            let Some((part, naming)) = recognise(prefix, &group) else {
                checkpoint.extras.extend(group);
                continue;
            };
            let mut component = Component::new(part, label, prefix, naming, group);
            component.vocabulary = vocabulary.clone().filter(|_| matches!(part, Part::T5 | Part::Llm));
            checkpoint.parts.insert(part, component);
        }
        if checkpoint.parts.is_empty() {
            let what = if is_language_model {
                "a language model, and not one that rushlight uses"
            } else {
                "no model that rushlight knows"
            };
            return Err(Error::model(label, format!("this is {what}")));
        }
        contents.notes.iter().try_for_each(|notes| convert::restore(&mut checkpoint, notes))?;
        Ok(checkpoint)
    }

    /// What it holds, for errors: "a VAE and a CLIP text encoder".
    pub fn contents(&self) -> String {
        self.parts.keys().map(|part| format!("a {part}")).collect::<Vec<_>>().join(" and ")
    }

    /// Whether its name has `word` in it, whatever the case and the punctuation.
    pub fn is_named(&self, word: &str) -> bool {
        self.name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "").contains(word)
    }

    /// Takes the network that a file was named for, or else its only one.
    pub fn into_part(mut self, part: Part) -> Result<Component> {
        let error = Error::model(&self.label, format!("this is not a {part}: it holds {}", self.contents()));
        let only = self.parts.len() == 1;
        self.parts.remove(&part).or_else(|| self.parts.into_values().next().filter(|_| only)).ok_or(error)
    }

    /// Lets go of the files that only its extras keep mapped.
    pub fn own_extras(&mut self) -> Result<()> {
        self.extras.retain(|_, weight| weight.byte_len() < 1 << 20);
        for weight in self.extras.values_mut().filter(|weight| weight.mapped_len() > 0) {
            *weight = weight.owned(weight.stored()?.encoding, true)?;
        }
        Ok(())
    }

    /// The same files, with `loras` applied to each weight as it is asked for.
    pub fn adapted(&self, loras: &Arc<[Lora]>) -> Self {
        let mut adapted = self.clone();
        adapted.parts.values_mut().for_each(|component| component.loras = loras.clone());
        adapted
    }
}

fn recognise(prefix: &str, tensors: &Tensors) -> Option<(Part, Naming)> {
    let has = |start: &str| has_prefix(tensors, start);
    let unet = || {
        if has("input_hint_block.") || has("controlnet_cond_embedding.") { Part::ControlNet } else { Part::Denoiser }
    };
    let clip = || {
        let wide =
            tensors.iter().any(|(name, table)| name.ends_with("token_embedding.weight") && table.columns() == 1280);
        if wide || prefix.contains(".1.") || prefix.contains("clip_g") { Part::ClipG } else { Part::Clip }
    };
    Some(if has("input_blocks.") {
        let per_level = (1..16).find(|block| has(&format!("input_blocks.{block}.0.op."))).unwrap_or(3);
        (unet(), Naming::OriginalUnet { per_level })
    } else if has("down_blocks.") || has("transformer_blocks.") {
        (unet(), Naming::Diffusers)
    } else if has("double_blocks.") {
        (Part::Denoiser, Naming::Flux)
    } else if has("joint_blocks.") {
        (Part::Denoiser, Naming::Mmdit)
    } else if has("decoder.up.") {
        let levels = (0..).take_while(|level| has(&format!("decoder.up.{level}."))).count();
        (Part::Vae, Naming::OriginalVae { levels })
    } else if has("decoder.up_blocks.") {
        (Part::Vae, Naming::Diffusers)
    } else if has("decoder.layers.2.conv.") {
        (Part::Taesd, Naming::Diffusers)
    } else if has("text_model.encoder.") || has("encoder.layers.0.self_attn.") {
        (clip(), Naming::Diffusers)
    } else if has("transformer.resblocks.") {
        (clip(), Naming::OpenClip)
    } else if has("encoder.block.") {
        (Part::T5, Naming::Diffusers)
    } else if has("enc.blk.") {
        (Part::T5, Naming::LlamaCpp)
    } else if has("model.layers.0.self_attn.q_norm.") || has("layers.0.self_attn.q_norm.") {
        (Part::Llm, Naming::Diffusers)
    } else if has("blk.0.attn_q_norm.") {
        (Part::Llm, Naming::LlamaCpp)
    } else {
        return None;
    })
}
