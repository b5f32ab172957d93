//! Stable Diffusion 2, and SD-Turbo.

use super::sd1::{SCALING_FACTOR, load_clip};
use super::unet_family::{LATENT_CHANNELS, TURBO, UNetModel};
use super::variant::Verdict;
use crate::error::{Error, Result};
use crate::models::clip_encoder::ClipOptions;
use crate::models::conditioning::{Branch, Conditioning, DenoiserInputs};
use crate::models::config::Config;
use crate::models::defaults::{Concat, Defaults};
use crate::models::model::{Model, text_encoder};
use crate::models::unet_config::UNetConfig;
use crate::ops::{Array, Circular, Size};
use crate::plan::Runtime;
use crate::sampling::Prediction;
use crate::weights::{Checkpoint, Component, Part};

const CONTEXT_DIM: usize = 1024;
/// Single files have all of OpenCLIP's layers. Folders leave out the last, which is never used.
const TEXT_LAYERS: usize = 24;
const SD_TURBO: &str = "SD-Turbo";

pub(super) fn recognizes(denoiser: &Component) -> bool {
    UNetConfig::of(denoiser).is_ok_and(|config| config.cross_attention_dim == CONTEXT_DIM)
}

fn judge_turbo(checkpoint: &Checkpoint, model: &UNetModel) -> Verdict {
    let clip = checkpoint.parts.get(&Part::Clip);
    let baked = checkpoint.baked.as_ref();
    let reason = if clip.is_some_and(|clip| clip.prefix.starts_with("conditioner.")) {
        "by its tensors' names"
    } else if baked.is_some_and(|baked| baked.header.model == SD_TURBO) {
        "by its baked prompts"
    } else {
        return TURBO.judge(checkpoint, model.configured_as_turbo(true));
    };
    Verdict {
        is_variant: true,
        reason: reason.into(),
    }
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut model = UNetModel::load_generator(family, checkpoint, SCALING_FACTOR)?;
    if model.defaults.concat == Some(Concat::Edit) {
        let problem = "this is a Marigold depth or normals model, which makes no pictures";
        return Err(Error::model(&checkpoint.label, problem));
    }
    model.defaults.clip_skip = Some(2);
    let turbo = judge_turbo(checkpoint, &model);
    if turbo.is_variant {
        model.use_turbo_defaults(SD_TURBO);
    }
    model.defaults.reasons.insert(0, turbo.reason);
    let text_encoder = text_encoder(checkpoint, || {
        let options = ClipOptions {
            pad_with_zero: true,
            ..ClipOptions::SD1
        };
        let clip = load_clip(checkpoint, &model, options)?;
        let missing_layers = usize::from(clip.layers == TEXT_LAYERS - 1);
        if missing_layers > 0 {
            let last_layer = format!("text_model.encoder.layers.{}", TEXT_LAYERS - 1);
            checkpoint.parts[&Part::Clip].skip(&last_layer);
        }
        Ok(Box::new(move |runtime, prompt| {
            let clip_skip = (prompt.clip_skip - missing_layers).max(1);
            let output = clip.encode(runtime, prompt, clip_skip)?;
            Ok(Conditioning::without_pooled(output.context()))
        }))
    })?;
    let mut model = model.with_text_encoder(text_encoder);
    let is_unmarked = model.defaults.noise_model.prediction == Prediction::Eps;
    if is_unmarked && checkpoint.scheduler.is_null() && !turbo.is_variant {
        model.probe = Some(detect_v_prediction);
    }
    Ok(model)
}

/// A single file does not say whether it is the 512 model, which predicts noise, or the 768 one,
/// which predicts v. At full noise the first echoes its input and the second does not. This is
/// stable-diffusion.cpp's test.
fn detect_v_prediction(model: &Model, runtime: &dyn Runtime) -> Result<Defaults> {
    let mut defaults = model.defaults.clone();
    let size = Size::image(8, 8);
    let latent = Array::filled(&size.dims(1, LATENT_CHANNELS), 0.5);
    let prompt = Conditioning::without_pooled(Array::filled(&[1, 2, CONTEXT_DIM], 0.5));
    let mut inputs = DenoiserInputs::new(size);
    if defaults.concat == Some(Concat::Inpaint) {
        inputs.concat = Some(Array::filled(&size.dims(1, 1 + LATENT_CHANNELS), 0.0));
    }
    let branches = vec![Branch::positive(&prompt)];
    let mut denoiser = model
        .denoiser()?
        .bind(runtime, branches, &inputs, Circular::default())?;
    let output = denoiser.predict(&latent, 999.0)?;
    let mean = output.data.iter().sum::<f32>() / output.data.len() as f32;
    if mean - 0.5 < -1.0 {
        defaults.noise_model.prediction = Prediction::V;
        defaults.size = 768;
    }
    let prediction = defaults.noise_model.prediction;
    defaults
        .reasons
        .push(format!("predicts {prediction} by a test run"));
    Ok(defaults)
}
