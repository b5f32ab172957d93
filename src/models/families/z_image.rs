//! Z-Image Turbo, and the Z-Image that it was distilled from.

use super::flux1::{LATENT_FORMAT, axes_dims_rope};
use super::scheduler_config::SchedulerConfig;
use super::variant::Variant;
use crate::error::Result;
use crate::models::autoencoder::Autoencoders;
use crate::models::conditioning::Conditioning;
use crate::models::defaults::Defaults;
use crate::models::denoiser::{Denoiser, DenoiserNetwork};
use crate::models::model::{Model, text_encoder};
use crate::models::qwen_encoder::QwenEncoder;
use crate::models::z_image::ZImage;
use crate::sampling::{NoiseModel, Prediction, Sampler};
use crate::weights::{Checkpoint, Part, Schema};

const SCHEMA: Schema = Schema {
    fixed: &[
        ("all_f_patch_size", "1"),
        ("all_patch_size", "2"),
        ("norm_eps", "1e-5"),
        ("rope_theta", "256"),
        ("t_scale", "1000"),
    ],
    ignored: "axes_lens cap_feat_dim dim in_channels n_heads n_kv_heads n_layers n_refiner_layers \
              qk_norm",
    ..Schema::EMPTY
};

const BASE: Variant = Variant {
    assumption: "nothing marks it as the base model",
    header_words: &["base"],
    contrary_header_words: &["turbo"],
    name_words: &["base", "zimagebase", "zimagebf"],
};

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let mut z_image = ZImage::load(&weights.params())?;
    if let Some(axes_dim) = axes_dims_rope(weights, &SCHEMA)? {
        z_image = z_image
            .with_axes_dim(&axes_dim)
            .map_err(|error| weights.error(error))?;
    }
    let text_encoder = text_encoder(checkpoint, || {
        let weights = &checkpoint.parts[&Part::Llm];
        let qwen = QwenEncoder::load_to_penultimate_layer(weights)?;
        weights.check_size("width", qwen.output_dim(), z_image.cap_norm.size)?;
        Ok(Box::new(move |runtime, prompt| {
            qwen.encode_message(runtime, prompt)
                .map(Conditioning::without_pooled)
        }))
    })?;
    let channels = z_image.latent_channels();
    let autoencoders = Autoencoders::load(checkpoint, channels, LATENT_FORMAT)?;
    let scale_factor = autoencoders.best()?.scale_factor();
    let mut defaults = Defaults {
        size: 1024,
        steps: 8,
        guidance: 1.0,
        sampler: Sampler::Euler,
        clip_skip: None,
        noise_model: NoiseModel::new(Prediction::Flow).with_flow_shift_unchecked(3.0),
        size_multiple: 2 * scale_factor as u32,
        ..Defaults::new(family, scale_factor, channels)
    };
    let scheduler = SchedulerConfig::of_any_flow(checkpoint)?;
    // The two folders differ in nothing else.
    let base = BASE.judge(checkpoint, scheduler.shift.map(|shift| shift == 6.0));
    defaults.reasons.push(base.reason);
    if base.is_variant {
        defaults.family = "Z-Image";
        defaults.steps = 30;
        defaults.guidance = 5.0;
    }
    scheduler.apply_shifts(&mut defaults, 4);
    scheduler.apply(&mut defaults);
    Ok(Model::new(
        defaults,
        text_encoder,
        Denoiser::new(z_image),
        autoencoders,
    ))
}
