//! FLUX.1 dev and schnell, and Fill, Canny and Depth.

use super::scheduler_config::SchedulerConfig;
use crate::error::Result;
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::clip_encoder::{ClipEncoder, ClipOptions};
use crate::models::conditioning::Conditioning;
use crate::models::defaults::{Concat, Defaults};
use crate::models::denoiser::Denoiser;
use crate::models::flux::Flux;
use crate::models::model::{Model, TextEncoder, text_encoder};
use crate::models::t5::T5PromptEncoder;
use crate::sampling::{NoiseModel, Prediction, Sampler, Scheduler};
use crate::text::Syntax;
use crate::weights::{Checkpoint, Component, Part, Schema};

/// As in stable-diffusion.cpp. The padding is not masked, so this changes the image.
const T5_TOKENS: usize = 256;
pub(super) const LATENT_FORMAT: LatentFormat = LatentFormat::Scaled {
    shift: 0.1159,
    scale: 0.3611,
};

/// The keys of FLUX.1's and FLUX.2's configs that say what the shapes show.
pub(super) const SIZE_KEYS: &str = "attention_head_dim guidance_embeds in_channels \
    joint_attention_dim mlp_ratio num_attention_heads num_layers num_single_layers out_channels \
    pooled_projection_dim timestep_guidance_channels";

const SCHEMA: Schema = Schema {
    fixed: &[("patch_size", "1")],
    ignored: SIZE_KEYS,
    ..Schema::EMPTY
};

/// The channels in which Fill takes a latent pixel's 8×8 pixels of the mask.
const MASK_CHANNELS: usize = 64;

/// The RoPE axes, if a folder's config states them.
pub(super) fn axes_dims_rope(weights: &Component, schema: &Schema) -> Result<Option<Vec<usize>>> {
    #[derive(serde::Deserialize)]
    struct Axes {
        #[serde(alias = "axes_dims")]
        axes_dims_rope: Option<Vec<usize>>,
    }
    let axes: Option<Axes> = schema.read_config(weights)?;
    Ok(axes.and_then(|axes| axes.axes_dims_rope))
}

pub(super) fn load(_: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let mut flux = Flux::load(&weights.params())?;
    if let Some(axes_dim) = axes_dims_rope(weights, &SCHEMA)? {
        flux = flux
            .with_axes_dim(&axes_dim)
            .map_err(|error| weights.error(error))?;
    }
    let config = &flux.config;
    // Each token is a 2×2 patch.
    let channels = config.out_channels / 4;
    let concat = match config.in_channels {
        inputs if inputs == 4 * channels => None,
        inputs if inputs == 4 * 2 * channels => Some(Concat::Control),
        inputs if inputs == 4 * (2 * channels + MASK_CHANNELS) => Some(Concat::Fill),
        inputs => {
            let problem = format!("its {inputs} inputs are those of no FLUX.1 that rushlight runs");
            return Err(weights.error(problem));
        }
    };
    let text_encoder = text_encoder(checkpoint, || load_text_encoders(checkpoint, &flux))?;
    let autoencoders = Autoencoders::load(checkpoint, channels, LATENT_FORMAT)?;
    let mut defaults = Defaults {
        concat,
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
    match concat {
        Some(Concat::Fill) => {
            defaults.family = "FLUX.1 Fill";
            defaults.steps = 50;
            defaults.strength = 1.0;
            defaults.distilled_guidance = defaults.distilled_guidance.map(|_| 30.0);
        }
        Some(_) => defaults.family = "FLUX.1 Canny or Depth",
        None => {}
    }
    let scheduler = SchedulerConfig::of_any_flow(checkpoint)?;
    scheduler.apply_shifts(&mut defaults, 4);
    scheduler.apply(&mut defaults);
    Ok(Model::new(
        defaults,
        text_encoder,
        Denoiser::new(flux),
        autoencoders,
    ))
}

fn load_text_encoders(checkpoint: &Checkpoint, flux: &Flux) -> Result<TextEncoder> {
    let clip_weights = &checkpoint.parts[&Part::Clip];
    let t5_weights = &checkpoint.parts[&Part::T5];
    let options = ClipOptions {
        syntax: Syntax::Prose,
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
