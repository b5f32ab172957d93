//! FLUX.2 Klein, which also edits images.

use super::flux1::{SIZE_KEYS, axes_dims_rope};
use super::scheduler_config::{SchedulerConfig, unsupported};
use super::variant::Variant;
use crate::error::Result;
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::conditioning::Conditioning;
use crate::models::defaults::{Defaults, Task};
use crate::models::denoiser::Denoiser;
use crate::models::flux2::Flux2;
use crate::models::model::{Model, text_encoder};
use crate::models::qwen_encoder::QwenEncoder;
use crate::sampling::{NoiseModel, Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Part, Schema};

const SCHEMA: Schema = Schema {
    fixed: &[("eps", "1e-6"), ("patch_size", "1"), ("rope_theta", "2000")],
    ignored: SIZE_KEYS,
    ..Schema::EMPTY
};

const BASE: Variant = Variant {
    assumption: "nothing marks it as the base model",
    header_words: &["base"],
    contrary_header_words: &["distilled", "klein"],
    name_words: &["base", "kleinbase"],
};

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let mut flux = Flux2::load(&weights.params())?;
    if let Some(axes_dim) = axes_dims_rope(weights, &SCHEMA)? {
        flux = flux
            .with_axes_dim(&axes_dim)
            .map_err(|error| weights.error(error))?;
    }
    let config = &flux.config;
    let channels = config.in_channels;
    if config.use_guidance_embed || channels != config.out_channels || !channels.is_multiple_of(4) {
        return Err(weights.error("this is FLUX.2 dev or its like, which rushlight does not run"));
    }
    let text_encoder = text_encoder(checkpoint, || {
        let weights = &checkpoint.parts[&Part::Llm];
        let qwen = QwenEncoder::load_for_klein(weights)?;
        weights.check_size("output's width", qwen.output_dim(), config.context_in_dim)?;
        Ok(Box::new(move |runtime, prompt| {
            qwen.encode_for_klein(runtime, prompt)
                .map(Conditioning::without_pooled)
        }))
    })?;
    let autoencoders = Autoencoders::load(checkpoint, channels / 4, LatentFormat::Patchified)?;
    let mut defaults = Defaults {
        task: Task::Editing,
        size: 1024,
        steps: 4,
        guidance: 1.0,
        sampler: Sampler::Euler,
        scheduler: Scheduler::Flux2,
        clip_skip: None,
        noise_model: NoiseModel::new(Prediction::FluxFlow),
        ..Defaults::new(family, autoencoders.best()?.scale_factor(), channels)
    };
    let scheduler = SchedulerConfig::of(checkpoint, true)?;
    if scheduler.use_dynamic_shifting == Some(false) {
        return Err(unsupported(checkpoint, "use_dynamic_shifting"));
    }
    let index = &checkpoint.index;
    let base = BASE.judge(
        checkpoint,
        index.is_object().then(|| index["is_distilled"] != true),
    );
    defaults.reasons.push(base.reason);
    scheduler.apply(&mut defaults);
    if base.is_variant {
        defaults.family = "FLUX.2 Klein base";
        defaults.steps = 50;
        defaults.guidance = 4.0;
    }
    Ok(Model::new(
        defaults,
        text_encoder,
        Denoiser::new(flux),
        autoencoders,
    ))
}
