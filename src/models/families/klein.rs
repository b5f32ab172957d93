//! FLUX.2 Klein, which also edits pictures.

use crate::error::Result;
use crate::models::codec::Space;
use crate::models::flux::Flux;
use crate::models::model::text_encoder;
use crate::models::qwen3::Qwen3;
use crate::models::{Codec, Condition, Defaults, Model, Task};
use crate::sampling::{NoiseModel, Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Part};

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let flux = Flux::load(weights)?;
    let [inputs, outputs, context, _] = flux.widths();
    if flux.takes_guidance() || inputs != outputs || inputs % 4 != 0 {
        return Err(weights.error("this is FLUX.2 dev or its like, which rushlight does not run"));
    }
    let text = text_encoder(checkpoint, || {
        let language = &checkpoint.parts[&Part::Llm];
        let qwen = Qwen3::load(language)?;
        language.expect("output's width", qwen.width(), context)?;
        Ok(Box::new(move |device, prompt| Ok(Condition { context: qwen.encode(device, prompt)?, pooled: None })))
    })?;
    let codec = Codec::load(checkpoint, Space::Patched { channels: inputs / 4 })?;
    let (scale, channels) = codec.geometry()?;
    // The base model's file differs from the distilled one's only in its name.
    let distilled = checkpoint.index["is_distilled"]
        .as_bool()
        .unwrap_or(checkpoint.index.is_null() && !checkpoint.is_named("base"));
    let defaults = Defaults {
        task: Task::Editing,
        size: 1024,
        steps: if distilled { 4 } else { 50 },
        guidance: if distilled { 1.0 } else { 4.0 },
        sampler: Sampler::Euler,
        scheduler: Scheduler::Flux2,
        clip_skip: None,
        noise: NoiseModel::new(Prediction::FluxFlow),
        ..Defaults::new(if distilled { family } else { "FLUX.2 Klein base" }, scale, channels)
    };
    Ok(Model { defaults, probe: None, text, denoiser: Box::new(flux), codec })
}
