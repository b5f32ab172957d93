//! Marigold (Ke et al. 2025): albedo, roughness and metallic from an image, its normals, or its depth.

use super::scheduler_config::unsupported;
use super::sd1::{SCALING_FACTOR, load_clip};
use super::unet_family::{LATENT_CHANNELS, UNetModel};
use super::unet_noise::alphas_cumprod;
use crate::error::{Error, Result};
use crate::models::clip_encoder::ClipOptions;
use crate::models::conditioning::Conditioning;
use crate::models::config::Config;
use crate::models::defaults::{Defaults, Task};
use crate::models::model::{Model, text_encoder};
use crate::models::unet_config::UNetConfig;
use crate::ops::Array;
use crate::sampling::{Ddim, DdimOptions, Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Component};

/// What a checkpoint says, or was named as. Normals, depth and pix2pix have the same shapes.
fn task_of(checkpoint: &Checkpoint) -> Task {
    match checkpoint.index["prediction_type"].as_str() {
        Some("normals") => Task::Normals,
        Some("depth") => Task::Depth,
        _ => Task::Materials,
    }
}

/// It takes the image's latent and those of its targets, and gives the targets'.
pub(super) fn recognizes(checkpoint: &Checkpoint, denoiser: &Component) -> bool {
    let has_several_targets = |config: UNetConfig| {
        config.out_channels > LATENT_CHANNELS
            && config.in_channels == config.out_channels + LATENT_CHANNELS
    };
    task_of(checkpoint) != Task::Materials
        || UNetConfig::of(denoiser).is_ok_and(has_several_targets)
}

fn check_supported(checkpoint: &Checkpoint, model: &UNetModel) -> Result<()> {
    let config = &model.config;
    let error = |problem| Err(Error::model(&checkpoint.label, problem));
    let second_target = checkpoint.index["target_properties"]["target_names"][1].as_str();
    if task_of(checkpoint) != Task::Materials {
        if config.in_channels != 2 * LATENT_CHANNELS || config.out_channels != LATENT_CHANNELS {
            return error(
                "this is not a Marigold normals or depth model, whose UNet takes 8 channels and gives 4",
            );
        }
    } else if config.out_channels != 2 * LATENT_CHANNELS
        || second_target.is_some_and(|name| name != "material")
    {
        return error(
            "this Marigold model does not predict albedo and material: use an appearance model",
        );
    }
    let scheduler = &model.scheduler;
    if scheduler.timestep_spacing.is_some() && !scheduler.is_trailing() {
        return Err(unsupported(checkpoint, "timestep_spacing"));
    }
    if !matches!(scheduler.class.as_str(), "" | "DDIMScheduler") {
        return Err(unsupported(checkpoint, "_class_name"));
    }
    Ok(())
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut model = UNetModel::load(family, checkpoint, SCALING_FACTOR)?;
    check_supported(checkpoint, &model)?;
    let index = &checkpoint.index;
    let scheduler = &model.scheduler;
    // A single file has no JSON, and gets the published model's settings.
    let is_single_file = checkpoint.scheduler.is_null();
    if is_single_file {
        model.defaults.noise_model.prediction = Prediction::V;
    }
    let options = DdimOptions {
        rescale_zero_snr: is_single_file || scheduler.rescale_betas_zero_snr,
        set_alpha_to_one: scheduler.set_alpha_to_one,
    };
    let size = index["default_processing_resolution"].as_u64();
    let steps = index["default_denoising_steps"].as_u64();
    model.defaults = Defaults {
        task: task_of(checkpoint),
        size: size.unwrap_or(768).clamp(64, 4096) as u32,
        steps: steps.unwrap_or(4).clamp(1, 1000) as u32,
        guidance: 1.0,
        sampler: Sampler::DdimTrailing,
        scheduler: Scheduler::Simple,
        ddim: Some(Ddim::new(&alphas_cumprod(checkpoint, scheduler)?, options)),
        linear_albedo: index["target_properties"]["albedo"]["prediction_space"] == "linear",
        ..model.defaults
    };
    let text_encoder = text_encoder(checkpoint, || {
        let clip = load_clip(checkpoint, &model, ClipOptions::SD1)?;
        Ok(Box::new(move |runtime, prompt| {
            // The empty prompt without its padding. CLIP is causal, so that is the padded one's
            // start.
            let mut data = clip.encode(runtime, prompt, 1)?.context().data;
            data.truncate(2 * clip.hidden_size);
            let context = Array::new(&[1, 2, clip.hidden_size], data);
            Ok(Conditioning::without_pooled(context))
        }))
    })?;
    Ok(model.with_text_encoder(text_encoder))
}
