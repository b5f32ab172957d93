//! Stable Diffusion 1.

use super::unet_based::Base;
use crate::error::Result;
use crate::models::clip_encoder::{ClipEncoder, Usage};
use crate::models::model::text_encoder;
use crate::models::{Condition, Model};
use crate::weights::{Checkpoint, Part};

pub(super) const LATENT_SCALE: f32 = 0.18215;

/// The one text encoder of a model whose context is CLIP's output alone.
pub(super) fn clip(checkpoint: &Checkpoint, base: &Base, usage: Usage) -> Result<ClipEncoder> {
    let weights = &checkpoint.parts[&Part::Clip];
    let clip = ClipEncoder::load(weights, usage)?;
    weights.expect("width", clip.width, base.config.cross_attention_dim)?;
    Ok(clip)
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let base = Base::for_pictures(family, checkpoint, LATENT_SCALE)?;
    let text = text_encoder(checkpoint, || {
        let clip = clip(checkpoint, &base, Usage::SD1)?;
        Ok(Box::new(move |device, prompt| {
            Ok(Condition { context: clip.encode(device, prompt, prompt.clip_skip)?.context(), pooled: None })
        }))
    })?;
    Ok(base.with_text(text))
}
