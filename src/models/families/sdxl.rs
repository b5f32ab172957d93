//! SDXL (Podell et al. 2023), and its Turbo.

use super::unet_based::Base;
use crate::error::{Error, Result};
use crate::models::clip_encoder::{ClipEncoder, Encoded, Usage};
use crate::models::model::text_encoder;
use crate::models::{Condition, Model, TextEncoder};
use crate::ops::Array;
use crate::sampling::AYS_SDXL;
use crate::weights::{Checkpoint, Component, Part};

pub(super) const CLIP_L: Usage = Usage { normalises: false, ..Usage::SD1 };
pub(super) const CLIP_G: Usage = Usage { pads_with_zero: true, projects: true, ..CLIP_L };

pub(super) fn recognises(denoiser: &Component) -> bool {
    denoiser.has("add_embedding.linear_1")
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut base = Base::for_pictures(family, checkpoint, 0.13025)?;
    (base.defaults.clip_skip, base.defaults.ays) = (Some(2), AYS_SDXL);
    base.codec.vae.iter_mut().for_each(|vae| vae.overflows_f16 = true);
    if checkpoint.is_named("sdxlturbo") {
        base.turbo("SDXL Turbo");
    }
    let text = text_encoder(checkpoint, || both_clips(checkpoint, base.config.cross_attention_dim))?;
    Ok(base.with_text(text))
}

fn both_clips(checkpoint: &Checkpoint, context: usize) -> Result<TextEncoder> {
    let (large, giant) = (&checkpoint.parts[&Part::Clip], &checkpoint.parts[&Part::ClipG]);
    let (clip_l, clip_g) = (ClipEncoder::load(large, CLIP_L)?, ClipEncoder::load(giant, CLIP_G)?);
    large.expect("width", clip_l.width, context.saturating_sub(clip_g.width))?;
    if !clip_g.is_projected() {
        return Err(giant.error("the tensor text_projection is missing"));
    }
    Ok(Box::new(move |device, prompt| {
        let (large, giant) =
            (clip_l.encode(device, prompt, prompt.clip_skip)?, clip_g.encode(device, prompt, prompt.clip_skip)?);
        if large.chunks.len() != giant.chunks.len() {
            return Err(Error::setting("prompt", "the two text encoders cut it differently"));
        }
        let side_by_side = large
            .chunks
            .into_iter()
            .zip(&giant.chunks)
            .map(|((l, weights), (g, _))| (Array::concat([&l, g], 2), weights));
        let both = Encoded { chunks: side_by_side.collect(), pooled: giant.pooled };
        // The model was trained on zeros where it had no prompt.
        let blank = prompt.negative && prompt.text.is_empty();
        Ok(Condition {
            context: both.context().map(|value| if blank { 0.0 } else { value }),
            pooled: Some(both.pooled),
        })
    }))
}
