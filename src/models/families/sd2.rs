//! Stable Diffusion 2, and SD-Turbo.

use super::sd1::{self, LATENT_SCALE};
use super::unet_based::{Base, CHANNELS};
use crate::error::Result;
use crate::models::clip_encoder::Usage;
use crate::models::config::Config;
use crate::models::model::text_encoder;
use crate::models::{Condition, Defaults, Guides, Model, UNetConfig};
use crate::ops::Array;
use crate::plan::Device;
use crate::sampling::Prediction;
use crate::weights::{Checkpoint, Component, Part};

const CONTEXT_WIDTH: usize = 1024;
/// Single files have all of OpenCLIP's layers. Folders leave out the last, which is never used.
const TEXT_LAYERS: usize = 24;

pub(super) fn recognises(denoiser: &Component) -> bool {
    UNetConfig::of(denoiser).is_ok_and(|config| config.cross_attention_dim == CONTEXT_WIDTH)
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mut base = Base::for_pictures(family, checkpoint, LATENT_SCALE)?;
    base.defaults.clip_skip = Some(2);
    let is_turbos = |clip: &Component| clip.prefix.starts_with("conditioner.");
    let turbo = checkpoint.parts.get(&Part::Clip).is_some_and(is_turbos)
        || checkpoint.is_named("sdturbo")
        || checkpoint.baked.as_ref().is_some_and(|baked| baked.contents.model == "SD-Turbo");
    if turbo {
        base.turbo("SD-Turbo");
    }
    let unstated = !turbo && checkpoint.scheduler.is_null() && base.defaults.noise.prediction == Prediction::Eps;
    let text = text_encoder(checkpoint, || {
        let clip = sd1::clip(checkpoint, &base, Usage { pads_with_zero: true, ..Usage::SD1 })?;
        let absent = usize::from(clip.layers == TEXT_LAYERS - 1);
        Ok(Box::new(move |device, prompt| {
            Ok(Condition {
                context: clip.encode(device, prompt, (prompt.clip_skip - absent).max(1))?.context(),
                pooled: None,
            })
        }))
    })?;
    Ok(Model { probe: unstated.then_some(probe), ..base.with_text(text) })
}

/// A single file does not say whether it is the 512 model, which predicts noise, or the 768 one, which
/// predicts v. At full noise the first echoes its input and the second does not; this is stable-diffusion.cpp's test.
fn probe(model: &Model, device: &dyn Device) -> Result<Defaults> {
    let (mut defaults, latent) = (model.defaults.clone(), Array::filled(&[1, 8, 8, CHANNELS], 0.5));
    let condition = Condition { context: Array::filled(&[1, 2, CONTEXT_WIDTH], 0.5), pooled: None };
    let inpaint = defaults.inpaints.then(|| Array::filled(&[1, 8, 8, 1 + CHANNELS], 0.0));
    let output =
        model.denoiser.start(device, &[&condition], &Guides { size: [8, 8], inpaint, ..Guides::default() })?(
            &latent, 999.0,
        )?;
    if output.data.iter().sum::<f32>() / output.data.len() as f32 - 0.5 < -1.0 {
        (defaults.noise.prediction, defaults.size) = (Prediction::V, 768);
    }
    Ok(defaults)
}
