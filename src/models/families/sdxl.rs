//! SDXL (Podell et al. 2023), its refiner, and its Turbo.

use super::unet_family::{TURBO, UNetModel};
use crate::error::{Error, Result};
use crate::models::autoencoder::SDXL_SCALING_FACTOR;
use crate::models::clip_encoder::{ClipEncoder, ClipOptions, ClipOutput};
use crate::models::conditioning::Conditioning;
use crate::models::config::Config;
use crate::models::model::{Model, TextEncoder, text_encoder};
use crate::models::unet_config::UNetConfig;
use crate::ops::Array;
use crate::sampling::AYS_SDXL;
use crate::text::Prompt;
use crate::weights::{Checkpoint, Component, Part};

/// Whether the model was trained on zeros where it had no prompt, in `model_index.json`.
const ZEROS_KEY: &str = "force_zeros_for_empty_prompt";
/// The side of Turbo's latent in training, which is half the base model's.
const TURBO_SAMPLE_SIZE: usize = 64;

/// Its context is CLIP-G's alone, and its vector has five numbers after that encoder's pooled
/// output.
pub(super) fn is_refiner(denoiser: &Component) -> bool {
    let Ok(vector_dim) = denoiser.dim("add_embedding.linear_1.weight", 1) else {
        return false;
    };
    UNetConfig::of(denoiser).is_ok_and(|config| {
        vector_dim == config.cross_attention_dim + 5 * config.addition_time_embed_dim
    })
}

fn load_unet(family: &'static str, checkpoint: &Checkpoint) -> Result<UNetModel> {
    let mut model = UNetModel::load_generator(family, checkpoint, SDXL_SCALING_FACTOR)?;
    model.defaults.clip_skip = Some(2);
    model.defaults.ays_sigmas = AYS_SDXL;
    Ok(model)
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut model = load_unet(family, checkpoint)?;
    let has_turbo_settings = model.config.sample_size.at(0) == TURBO_SAMPLE_SIZE
        || model.scheduler.class == "EulerAncestralDiscreteScheduler";
    let turbo = TURBO.judge(checkpoint, model.configured_as_turbo(has_turbo_settings));
    if turbo.is_variant {
        model.use_turbo_defaults("SDXL Turbo");
    }
    model.defaults.reasons.insert(0, turbo.reason);
    let context_dim = model.config.cross_attention_dim;
    let text_encoder = text_encoder(checkpoint, || load_clips(checkpoint, context_dim))?;
    Ok(model.with_text_encoder(text_encoder))
}

pub(super) fn load_refiner(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut model = load_unet(family, checkpoint)?;
    model.denoiser.is_refiner = true;
    model.defaults.strength = 0.3;
    let context_dim = model.config.cross_attention_dim;
    let text_encoder = text_encoder(checkpoint, || {
        let weights = &checkpoint.parts[&Part::ClipG];
        let clip = load_clip_g(weights)?;
        weights.check_size("width", clip.hidden_size, context_dim)?;
        let zeros_for_no_prompt = checkpoint.index[ZEROS_KEY] == true;
        Ok(Box::new(move |runtime, prompt| {
            let output = clip.encode(runtime, prompt, prompt.clip_skip)?;
            Ok(conditioning(output, prompt, zeros_for_no_prompt))
        }))
    })?;
    Ok(model.with_text_encoder(text_encoder))
}

fn load_clip_g(weights: &Component) -> Result<ClipEncoder> {
    let clip = ClipEncoder::load(weights, ClipOptions::SDXL_CLIP_G)?;
    if !clip.has_projection() {
        return Err(weights.error("the tensor text_projection is missing"));
    }
    Ok(clip)
}

fn conditioning(output: ClipOutput, prompt: &Prompt, zeros_for_no_prompt: bool) -> Conditioning {
    let mut context = output.context();
    if zeros_for_no_prompt && prompt.negative && prompt.text.is_empty() {
        context.data.fill(0.0);
    }
    Conditioning {
        context,
        pooled: Some(output.pooled),
    }
}

fn load_clips(checkpoint: &Checkpoint, context_dim: usize) -> Result<TextEncoder> {
    let weights_l = &checkpoint.parts[&Part::Clip];
    let clip_l = ClipEncoder::load(weights_l, ClipOptions::SDXL_CLIP_L)?;
    let clip_g = load_clip_g(&checkpoint.parts[&Part::ClipG])?;
    let remaining_dim = context_dim.saturating_sub(clip_g.hidden_size);
    weights_l.check_size("width", clip_l.hidden_size, remaining_dim)?;
    let zeros_for_no_prompt = checkpoint.index[ZEROS_KEY] != false;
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
        output.pooled = output_g.pooled;
        Ok(conditioning(output, prompt, zeros_for_no_prompt))
    }))
}
