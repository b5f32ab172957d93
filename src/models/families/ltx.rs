//! LTX-Video 0.9 to 0.9.8, from text or from a picture.

use serde::Deserialize;

use super::scheduler_config::SchedulerConfig;
use super::variant::Variant;
use crate::error::Result;
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::conditioning::Conditioning;
use crate::models::defaults::{Defaults, StartFrame, Task, VideoDefaults};
use crate::models::denoiser::{Denoiser, DenoiserNetwork};
use crate::models::ltx::Ltx;
use crate::models::model::{Model, text_encoder};
use crate::models::t5::{Padding, T5PromptEncoder};
use crate::models::video_vae::VideoVaeKind;
use crate::sampling::{NoiseModel, Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, Component, Part, Schema};

const SCHEMA: Schema = Schema {
    fixed: &[
        ("activation_fn", "\"gelu-approximate\""),
        ("norm_elementwise_affine", "false"),
        ("norm_eps", "1e-6"),
        ("patch_size", "1"),
        ("patch_size_t", "1"),
        ("qk_norm", "\"rms_norm_across_heads\""),
    ],
    ignored: "attention_bias attention_head_dim attention_out_bias caption_channels \
              cross_attention_dim in_channels num_layers out_channels",
    ..Schema::EMPTY
};

const DISTILLED: Variant = Variant {
    assumption: "nothing marks it as distilled",
    header_words: &["distilled"],
    contrary_header_words: &[],
    name_words: &["distilled"],
};

pub(super) fn load_denoiser(weights: &Component) -> Result<Ltx> {
    #[derive(Deserialize)]
    struct Heads {
        num_attention_heads: Option<usize>,
    }
    let config: Option<Heads> = SCHEMA.read_config(weights)?;
    let heads = config.and_then(|config| config.num_attention_heads);
    let ltx = Ltx::load(&weights.params())?.with_heads(heads.unwrap_or(32));
    ltx.map_err(|error| weights.error(error))
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let ltx = load_denoiser(&checkpoint.parts[&Part::Denoiser])?;
    let channels = ltx.latent_channels();
    let format = LatentFormat::Video(VideoVaeKind::Ltx);
    let autoencoders = Autoencoders::load(checkpoint, channels, format)?;
    // A folder runs as the pipeline that it names does. diffusers' first two do not mask T5's padding,
    // and place the frames as version 0.9 does.
    let pipeline = checkpoint.index["_class_name"].as_str();
    let is_first_pipeline = matches!(pipeline, Some("LTXPipeline" | "LTXImageToVideoPipeline"));
    let is_0_9_5 = checkpoint.parts[&Part::Vae].has("encoder.down_blocks.3.downsamplers.0");
    let ltx = ltx.with_causal_positions(!is_first_pipeline && (is_0_9_5 || pipeline.is_some()));
    let padding = if is_first_pipeline {
        Padding::Unmasked(128)
    } else {
        Padding::None
    };
    let text_encoder = text_encoder(checkpoint, || {
        let weights = &checkpoint.parts[&Part::T5];
        let t5 = T5PromptEncoder::load(weights)?;
        weights.check_size("width", t5.hidden_size(), ltx.caption_projection.inputs())?;
        Ok(Box::new(move |runtime, prompt| {
            t5.encode_whole(runtime, prompt, padding)
                .map(Conditioning::without_pooled)
        }))
    })?;

    let vae = autoencoders.best()?;
    let mut defaults = Defaults {
        task: Task::Video,
        video: Some(VideoDefaults {
            size: (704, 480),
            frames: 121,
            fps: 25,
            frame_factor: vae.frame_factor(),
            start_frame: Some(StartFrame::Latent),
            takes_end_frame: false,
            moe_boundary: None,
        }),
        steps: 30,
        guidance: 3.0,
        sampler: Sampler::Euler,
        scheduler: Scheduler::Ltx2,
        clip_skip: None,
        noise_model: NoiseModel::new(Prediction::Flow),
        ..Defaults::new(family, vae.scale_factor(), channels)
    };
    let distilled = DISTILLED.judge(checkpoint, None);
    defaults.reasons.push(distilled.reason);
    if distilled.is_variant {
        defaults.family = "LTX-Video distilled";
        defaults.steps = 8;
        defaults.guidance = 1.0;
    }
    let scheduler = SchedulerConfig::of_any_flow(checkpoint)?;
    scheduler.apply_shifts(&mut defaults, 1);
    scheduler.apply(&mut defaults);
    Ok(Model::new(
        defaults,
        text_encoder,
        Denoiser::new(ltx),
        autoencoders,
    ))
}
