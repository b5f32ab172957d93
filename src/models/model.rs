//! What the pipeline needs of a model, whatever its family.

use super::autoencoder::Autoencoders;
use super::conditioning::Conditioning;
use super::defaults::Defaults;
use super::denoiser::Denoiser;
use super::ip_adapter::ImagePromptEncoder;
use crate::error::{Error, Result};
use crate::ops::Array;
use crate::plan::Runtime;
use crate::text::Prompt;
use crate::weights::{BakedPrompts, BakedTensors, Checkpoint, Weight};

pub(super) type TextEncoder =
    Box<dyn Fn(&dyn Runtime, &Prompt) -> Result<Conditioning> + Send + Sync>;

/// What `load` gives, unless the model's prompts come baked and it has no text encoders.
pub(super) fn text_encoder(
    checkpoint: &Checkpoint,
    load: impl FnOnce() -> Result<TextEncoder>,
) -> Result<TextEncoder> {
    match checkpoint.baked.clone() {
        Some(baked) => Ok(Box::new(move |_, prompt| read_baked(&baked, prompt))),
        None => load(),
    }
}

fn read_baked(baked: &BakedPrompts, prompt: &Prompt) -> Result<Conditioning> {
    let key = prompt.baked();
    let index = baked.header.prompts.iter().position(|known| *known == key);
    let Some(BakedTensors { context, pooled }) =
        index.and_then(|index| baked.prompt_tensors(index))
    else {
        let kind = if prompt.negative {
            "negative prompt"
        } else {
            "prompt"
        };
        let text = &prompt.text;
        let problem = format!(
            "the {kind} {text:?} was not baked, or not with this clip skip and literal mode"
        );
        return Err(Error::model(&baked.label, problem));
    };
    let read = |weight: &Weight| -> Result<Array> {
        let data = weight.to_vec()?;
        weight.release();
        Ok(Array::new(weight.dims(), data))
    };
    Ok(Conditioning {
        context: read(context)?,
        pooled: pooled.map(read).transpose()?,
    })
}

/// Finds defaults that the files do not state, by running the model.
pub(super) type Probe = fn(&Model, &dyn Runtime) -> Result<Defaults>;

/// A loaded model.
pub(crate) struct Model {
    pub(super) defaults: Defaults,
    pub(super) probe: Option<Probe>,
    pub(super) text_encoder: TextEncoder,
    pub denoiser: Denoiser,
    pub autoencoders: Autoencoders,
    pub image_prompt_encoder: Option<ImagePromptEncoder>,
}

impl Model {
    pub(super) fn new(
        defaults: Defaults,
        text_encoder: TextEncoder,
        denoiser: Denoiser,
        autoencoders: Autoencoders,
    ) -> Self {
        Self {
            defaults,
            probe: None,
            text_encoder,
            denoiser,
            autoencoders,
            image_prompt_encoder: None,
        }
    }

    /// `defaults`, with the inputs that this model takes. A Control LoRA adds one.
    pub fn adapt_defaults(&self, defaults: &Defaults) -> Defaults {
        Defaults {
            concat: self.defaults.concat,
            ..defaults.clone()
        }
    }

    /// Whether [`Model::defaults`] runs it.
    pub fn needs_probe(&self) -> bool {
        self.probe.is_some()
    }

    pub fn defaults(&self, runtime: &dyn Runtime) -> Result<Defaults> {
        let mut defaults = match self.probe {
            Some(probe) => probe(self, runtime)?,
            None => self.defaults.clone(),
        };
        defaults.has_taesd = self.autoencoders.taesd.is_some();
        Ok(defaults)
    }

    pub fn encode_prompt(&self, runtime: &dyn Runtime, prompt: &Prompt) -> Result<Conditioning> {
        let conditioning = (self.text_encoder)(runtime, prompt)?;
        if conditioning.arrays().all(Array::is_finite) {
            Ok(conditioning)
        } else {
            Err(Error::NotFinite {
                stage: "text encoder",
            })
        }
    }
}
