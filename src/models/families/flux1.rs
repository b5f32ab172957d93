//! FLUX.1 dev and schnell.

use crate::error::Result;
use crate::models::clip_encoder::{ClipEncoder, Usage};
use crate::models::codec::Space;
use crate::models::flux::Flux;
use crate::models::model::text_encoder;
use crate::models::t5::T5;
use crate::models::{Codec, Condition, Defaults, Model};
use crate::sampling::{NoiseModel, Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Part};

/// As in stable-diffusion.cpp. The padding is not masked, so this changes the picture.
const T5_TOKENS: usize = 256;

pub(super) fn load(_: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let flux = Flux::load(weights)?;
    let [inputs, outputs, context, pooled] = flux.widths();
    if inputs != outputs || inputs % 4 != 0 {
        return Err(weights.error("this is FLUX.1 Fill, Canny or Depth, which rushlight does not run"));
    }
    let text = text_encoder(checkpoint, || {
        let [clip_weights, t5_weights] = [Part::Clip, Part::T5].map(|part| &checkpoint.parts[&part]);
        let (clip, t5) =
            (ClipEncoder::load(clip_weights, Usage { breaks: false, ..Usage::SD1 })?, T5::load(t5_weights)?);
        clip_weights.expect("width", clip.width, pooled)?;
        t5_weights.expect("width", t5.width, context)?;
        Ok(Box::new(move |device, prompt| {
            Ok(Condition {
                context: t5.encode(device, prompt, T5_TOKENS)?,
                pooled: Some(clip.encode(device, prompt, 1)?.pooled),
            })
        }))
    })?;
    let codec = Codec::load(checkpoint, Space::Scaled { channels: inputs / 4, shift: 0.1159, scale: 0.3611 })?;
    let ((scale, channels), dev) = (codec.geometry()?, flux.takes_guidance());
    let defaults = Defaults {
        size: 1024,
        steps: if dev { 28 } else { 4 },
        guidance: 1.0,
        distilled_guidance: dev.then_some(3.5),
        sampler: Sampler::Euler,
        scheduler: if dev { Scheduler::Flux1 } else { Scheduler::Linear },
        clip_skip: None,
        noise: NoiseModel::new(Prediction::FluxFlow).shifted_by(if dev { 1.15 } else { 1.0 }),
        ..Defaults::new(if dev { "FLUX.1 dev" } else { "FLUX.1 schnell" }, scale, channels)
    };
    Ok(Model { defaults, probe: None, text, denoiser: Box::new(flux), codec })
}
