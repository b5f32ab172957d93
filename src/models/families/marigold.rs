//! Marigold (Ke et al. 2025): albedo, roughness and metallic from a picture, or its normals.

use super::sd1::{self, LATENT_SCALE};
use super::unet_based::{Base, CHANNELS, alphas};
use crate::error::{Error, Result};
use crate::models::clip_encoder::Usage;
use crate::models::config::Config;
use crate::models::model::text_encoder;
use crate::models::{Condition, Defaults, Model, Task, UNetConfig};
use crate::ops::Array;
use crate::sampling::{Ddim, Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Component};

/// Whether a checkpoint is, or was named as, a normals model. Its shapes alone could be those of pix2pix or of depth.
fn predicts_normals(checkpoint: &Checkpoint) -> bool {
    checkpoint.index["prediction_type"] == "normals"
}

/// It takes the picture's latent and those of its targets, and gives the targets'.
pub(super) fn recognises(checkpoint: &Checkpoint, denoiser: &Component) -> bool {
    predicts_normals(checkpoint)
        || UNetConfig::of(denoiser)
            .is_ok_and(|config| config.out_channels > CHANNELS && config.in_channels == config.out_channels + CHANNELS)
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut base = Base::load(family, checkpoint, LATENT_SCALE)?;
    let (index, scheduler) = (&checkpoint.index, &checkpoint.scheduler);
    let targets = &index["target_properties"];
    let (normals, channels) = (predicts_normals(checkpoint), [base.config.in_channels, base.config.out_channels]);
    if normals && channels != [2 * CHANNELS, CHANNELS] {
        return Err(Error::model(
            &checkpoint.label,
            "this is not a Marigold normals model, whose UNet takes 8 channels and gives 4",
        ));
    }
    if !normals
        && (channels[1] != 2 * CHANNELS || targets["target_names"][1].as_str().is_some_and(|name| name != "material"))
    {
        return Err(Error::model(
            &checkpoint.label,
            "this Marigold model does not predict albedo and material: use an appearance model",
        ));
    }
    // A lone file has no JSON, and gets the published model's.
    let flag = |key: &str, published| scheduler[key].as_bool().unwrap_or(published && scheduler.is_null());
    if scheduler["timestep_spacing"].as_str().is_some_and(|spacing| spacing != "trailing") {
        return Err(Error::model(
            &checkpoint.label,
            "its scheduler's timestep_spacing is not \"trailing\", which is not supported",
        ));
    }
    if scheduler.is_null() {
        base.defaults.noise.prediction = Prediction::V;
    }
    base.defaults = Defaults {
        task: if normals { Task::Normals } else { Task::Materials },
        size: index["default_processing_resolution"].as_u64().unwrap_or(768).clamp(64, 4096) as u32,
        steps: index["default_denoising_steps"].as_u64().unwrap_or(4).clamp(1, 1000) as u32,
        guidance: 1.0,
        sampler: Sampler::DdimTrailing,
        scheduler: Scheduler::Simple,
        ddim: Some(Ddim::new(
            &alphas(checkpoint),
            flag("rescale_betas_zero_snr", true),
            flag("set_alpha_to_one", false),
        )),
        linear_albedo: targets["albedo"]["prediction_space"] == "linear",
        ..base.defaults
    };
    let text = text_encoder(checkpoint, || {
        let clip = sd1::clip(checkpoint, &base, Usage::SD1)?;
        Ok(Box::new(move |device, prompt| {
            // The empty prompt without its padding. CLIP is causal, so that is the start of the padded one.
            let padded = clip.encode(device, prompt, 1)?.context();
            Ok(Condition {
                context: Array::new(&[1, 2, clip.width], padded.data[..2 * clip.width].to_vec()),
                pooled: None,
            })
        }))
    })?;
    Ok(base.with_text(text))
}
