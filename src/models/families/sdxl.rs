//! SDXL (Podell et al. 2023), and its Turbo.

use super::unet_family::UNetModel;
use crate::error::{Error, Result};
use crate::models::autoencoder::SDXL_SCALING_FACTOR;
use crate::models::clip_encoder::{ClipEncoder, ClipOptions};
use crate::models::conditioning::Conditioning;
use crate::models::model::{Model, TextEncoder, text_encoder};
use crate::ops::Array;
use crate::sampling::AYS_SDXL;
use crate::weights::{Checkpoint, Part};

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut model = UNetModel::load_generator(family, checkpoint, SDXL_SCALING_FACTOR)?;
    model.defaults.clip_skip = Some(2);
    model.defaults.ays_sigmas = AYS_SDXL;
    if checkpoint.is_named("sdxlturbo") {
        model.use_turbo_defaults("SDXL Turbo");
    }
    let context_dim = model.config.cross_attention_dim;
    let text_encoder = text_encoder(checkpoint, || load_clips(checkpoint, context_dim))?;
    Ok(model.with_text_encoder(text_encoder))
}

fn load_clips(checkpoint: &Checkpoint, context_dim: usize) -> Result<TextEncoder> {
    let weights_l = &checkpoint.parts[&Part::Clip];
    let weights_g = &checkpoint.parts[&Part::ClipG];
    let clip_l = ClipEncoder::load(weights_l, ClipOptions::SDXL_CLIP_L)?;
    let clip_g = ClipEncoder::load(weights_g, ClipOptions::SDXL_CLIP_G)?;
    let remaining_dim = context_dim.saturating_sub(clip_g.hidden_size);
    weights_l.check_size("width", clip_l.hidden_size, remaining_dim)?;
    if !clip_g.has_projection() {
        return Err(weights_g.error("the tensor text_projection is missing"));
    }
    Ok(Box::new(move |runtime, prompt| {
        let mut output = clip_l.encode(runtime, prompt, prompt.clip_skip)?;
        let output_g = clip_g.encode(runtime, prompt, prompt.clip_skip)?;
        if output.chunks.len() != output_g.chunks.len() {
            return Err(Error::setting(
                "prompt",
                "the two text encoders split it differently",
            ));
        }
        for (chunk, chunk_g) in output.chunks.iter_mut().zip(&output_g.chunks) {
            chunk.hidden = Array::concat([&chunk.hidden, &chunk_g.hidden], 2);
        }
        let mut context = output.context();
        if prompt.negative && prompt.text.is_empty() {
            // The model was trained on zeros where it had no prompt.
            context.data.fill(0.0);
        }
        Ok(Conditioning {
            context,
            pooled: Some(output_g.pooled),
        })
    }))
}
