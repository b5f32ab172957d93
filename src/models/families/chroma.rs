//! Chroma.

use super::flux1::{LATENT_FORMAT, axes_dims_rope};
use super::scheduler_config::SchedulerConfig;
use crate::error::Result;
use crate::models::autoencoder::Autoencoders;
use crate::models::chroma::Chroma;
use crate::models::conditioning::Conditioning;
use crate::models::defaults::Defaults;
use crate::models::denoiser::{Denoiser, DenoiserNetwork};
use crate::models::model::{Model, text_encoder};
use crate::models::t5::{Padding, T5PromptEncoder};
use crate::sampling::{NoiseModel, Prediction, Sampler};
use crate::weights::{Checkpoint, Part, Schema};

const SCHEMA: Schema = Schema {
    fixed: &[("patch_size", "1")],
    ignored: "approximator_hidden_dim approximator_layers approximator_num_channels \
              attention_head_dim guidance_embeds in_channels joint_attention_dim \
              num_attention_heads num_layers num_single_layers out_channels pooled_projection_dim",
    ..Schema::EMPTY
};

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let mut chroma = Chroma::load(&weights.params())?;
    if let Some(axes_dim) = axes_dims_rope(weights, &SCHEMA)? {
        chroma = chroma
            .with_axes_dim(&axes_dim)
            .map_err(|error| weights.error(error))?;
    }
    let text_encoder = text_encoder(checkpoint, || {
        let weights = &checkpoint.parts[&Part::T5];
        let t5 = T5PromptEncoder::load(weights)?;
        weights.check_size("width", t5.hidden_size(), chroma.config.context_in_dim)?;
        Ok(Box::new(move |runtime, prompt| {
            t5.encode_whole(runtime, prompt, Padding::OneMasked)
                .map(Conditioning::without_pooled)
        }))
    })?;
    let channels = chroma.latent_channels();
    let autoencoders = Autoencoders::load(checkpoint, channels, LATENT_FORMAT)?;
    let mut defaults = Defaults {
        size: 1024,
        steps: 26,
        guidance: 4.0,
        sampler: Sampler::Euler,
        clip_skip: None,
        noise_model: NoiseModel::new(Prediction::FluxFlow).with_flow_shift_unchecked(1.0),
        ..Defaults::new(family, autoencoders.best()?.scale_factor(), channels)
    };
    let scheduler = SchedulerConfig::of_any_flow(checkpoint)?;
    scheduler.apply_shifts(&mut defaults, 4);
    scheduler.apply(&mut defaults);
    Ok(Model::new(
        defaults,
        text_encoder,
        Denoiser::new(chroma),
        autoencoders,
    ))
}
