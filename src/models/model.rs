//! What the pipeline needs of a model, whatever its family.

use super::autoencoder::Autoencoders;
use super::classifier::Classifier;
use super::conditioning::Conditioning;
use super::defaults::Defaults;
use super::denoiser::Denoiser;
use super::ip_adapter::ImagePromptEncoder;
use super::upscaler::UpscalerGraphs;
use super::vit::ImageFeatureEncoder;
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
    if !prompt.images.is_empty() {
        let problem = "this model's text encoder sees the pictures to edit, so it cannot be baked";
        return Err(Error::setting("baked", problem));
    }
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
    /// An upscaler or a classifier by itself has none.
    pub(super) denoiser: Option<Denoiser>,
    pub high_noise_denoiser: Option<Denoiser>,
    pub autoencoders: Autoencoders,
    pub image_prompt_encoder: Option<ImagePromptEncoder>,
    pub image_feature_encoder: Option<ImageFeatureEncoder>,
    pub upscaler: Option<UpscalerGraphs>,
    pub classifier: Option<Classifier>,
}

impl Model {
    pub(super) fn new(
        defaults: Defaults,
        text_encoder: TextEncoder,
        denoiser: Denoiser,
        autoencoders: Autoencoders,
    ) -> Self {
        Self {
            text_encoder,
            denoiser: Some(denoiser),
            autoencoders,
            ..Self::without_networks(defaults)
        }
    }

    pub(super) fn without_networks(defaults: Defaults) -> Self {
        Self {
            defaults,
            probe: None,
            text_encoder: Box::new(|_, _| Err(Error::setting("model", "it has no text encoder"))),
            denoiser: None,
            high_noise_denoiser: None,
            autoencoders: Autoencoders::default(),
            image_prompt_encoder: None,
            image_feature_encoder: None,
            upscaler: None,
            classifier: None,
        }
    }

    pub fn denoiser(&self) -> Result<&Denoiser> {
        self.denoiser
            .as_ref()
            .ok_or_else(|| Error::setting("model", "it has no denoiser"))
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
        defaults.can_preview = self.autoencoders.previewer().is_some();
        defaults.upscale_factor = self
            .upscaler
            .as_ref()
            .map(|upscaler| upscaler.network.scale() as u32);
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
