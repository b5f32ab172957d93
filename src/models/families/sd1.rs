//! Stable Diffusion 1.

use super::unet_family::UNetModel;
use crate::error::Result;
use crate::models::clip_encoder::{ClipEncoder, ClipOptions};
use crate::models::conditioning::Conditioning;
use crate::models::model::{Model, text_encoder};
use crate::weights::{Checkpoint, Part};

pub(super) const SCALING_FACTOR: f32 = 0.18215;

/// The one text encoder of a model whose context is CLIP's output alone.
pub(super) fn load_clip(
    checkpoint: &Checkpoint,
    model: &UNetModel,
    options: ClipOptions,
) -> Result<ClipEncoder> {
    let weights = &checkpoint.parts[&Part::Clip];
    let clip = ClipEncoder::load(weights, options)?;
    weights.check_size("width", clip.hidden_size, model.config.cross_attention_dim)?;
    Ok(clip)
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let model = UNetModel::load_generator(family, checkpoint, SCALING_FACTOR)?;
    let text_encoder = text_encoder(checkpoint, || {
        let clip = load_clip(checkpoint, &model, ClipOptions::SD1)?;
        Ok(Box::new(move |runtime, prompt| {
            let output = clip.encode(runtime, prompt, prompt.clip_skip)?;
            Ok(Conditioning::without_pooled(output.context()))
        }))
    })?;
    Ok(model.with_text_encoder(text_encoder))
}
