//! FLUX.1 dev and schnell.

use crate::error::Result;
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::clip_encoder::{ClipEncoder, ClipOptions};
use crate::models::conditioning::Conditioning;
use crate::models::defaults::Defaults;
use crate::models::denoiser::Denoiser;
use crate::models::flux::Flux;
use crate::models::model::{Model, TextEncoder, text_encoder};
use crate::models::t5::T5PromptEncoder;
use crate::sampling::{NoiseModel, Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Component, Part};

/// As in stable-diffusion.cpp. The padding is not masked, so this changes the image.
const T5_TOKENS: usize = 256;
const LATENT_FORMAT: LatentFormat = LatentFormat::Scaled {
    shift: 0.1159,
    scale: 0.3611,
};

/// The RoPE axes, if a folder's config states them.
pub(super) fn axes_dims_rope(weights: &Component) -> Option<Vec<usize>> {
    serde_json::from_value(weights.config.as_ref()?["axes_dims_rope"].clone()).ok()
}

pub(super) fn load(_: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let mut flux = Flux::load(&weights.params())?;
    if let Some(axes_dim) = axes_dims_rope(weights) {
        flux = flux
            .with_axes_dim(&axes_dim)
            .map_err(|error| weights.error(error))?;
    }
    let config = &flux.config;
    if config.in_channels != config.out_channels || !config.in_channels.is_multiple_of(4) {
        let problem = "this is FLUX.1 Fill, Canny or Depth, which rushlight does not run";
        return Err(weights.error(problem));
    }
    let text_encoder = text_encoder(checkpoint, || load_text_encoders(checkpoint, &flux))?;
    let channels = config.in_channels / 4;
    let autoencoders = Autoencoders::load(checkpoint, channels, LATENT_FORMAT)?;
    let mut defaults = Defaults {
        size: 1024,
        steps: 4,
        guidance: 1.0,
        sampler: Sampler::Euler,
        scheduler: Scheduler::Linear,
        clip_skip: None,
        noise_model: NoiseModel::new(Prediction::FluxFlow).with_flow_shift_unchecked(1.0),
        ..Defaults::new(
            "FLUX.1 schnell",
            autoencoders.best()?.scale_factor(),
            channels,
        )
    };
    if config.use_guidance_embed {
        defaults.family = "FLUX.1 dev";
        defaults.steps = 28;
        defaults.distilled_guidance = Some(3.5);
        defaults.scheduler = Scheduler::Flux1;
        defaults.noise_model = defaults.noise_model.with_flow_shift_unchecked(1.15);
    }
    Ok(Model {
        defaults,
        probe: None,
        text_encoder,
        denoiser: Denoiser::new(flux),
        autoencoders,
    })
}

fn load_text_encoders(checkpoint: &Checkpoint, flux: &Flux) -> Result<TextEncoder> {
    let clip_weights = &checkpoint.parts[&Part::Clip];
    let t5_weights = &checkpoint.parts[&Part::T5];
    let options = ClipOptions {
        allow_break: false,
        ..ClipOptions::SD1
    };
    let clip = ClipEncoder::load(clip_weights, options)?;
    let t5 = T5PromptEncoder::load(t5_weights)?;
    clip_weights.check_size("width", clip.hidden_size, flux.vector_in.in_dim())?;
    t5_weights.check_size("width", t5.hidden_size(), flux.config.context_in_dim)?;
    Ok(Box::new(move |runtime, prompt| {
        Ok(Conditioning {
            context: t5.encode(runtime, prompt, T5_TOKENS)?,
            pooled: Some(clip.encode(runtime, prompt, 1)?.pooled),
        })
    }))
}
