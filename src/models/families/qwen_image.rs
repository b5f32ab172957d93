//! Qwen-Image, and Qwen-Image-Edit in its versions.

use super::flux1::axes_dims_rope;
use super::scheduler_config::SchedulerConfig;
use super::variant::Variant;
use crate::error::Result;
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::conditioning::Conditioning;
use crate::models::defaults::{Defaults, Task};
use crate::models::denoiser::{Denoiser, DenoiserNetwork};
use crate::models::model::{Model, text_encoder};
use crate::models::qwen_encoder::{QwenVlEncoder, is_qwen3};
use crate::models::qwen_image::QwenImage;
use crate::models::video_vae::VideoVaeKind;
use crate::sampling::{NoiseModel, Prediction, Sampler};
use crate::weights::{Checkpoint, Part, Schema};

const SCHEMA: Schema = Schema {
    fixed: &[
        ("guidance_embeds", "false"),
        ("patch_size", "2"),
        ("use_additional_t_cond", "false"),
        ("use_layer3d_rope", "false"),
    ],
    ignored: "attention_head_dim in_channels joint_attention_dim num_attention_heads num_layers \
              out_channels pooled_projection_dim zero_cond_t",
    ..Schema::EMPTY
};

const EDIT: Variant = Variant {
    assumption: "nothing marks it as the editing model",
    header_words: &["edit"],
    contrary_header_words: &[],
    name_words: &["edit", "imageedit"],
};

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let zero_cond_t = checkpoint.marks.contains("__index_timestep_zero__")
        || weights
            .config
            .as_ref()
            .is_some_and(|config| config["zero_cond_t"] == true);
    let mut network = QwenImage::load(&weights.params())?.with_zero_cond_t(zero_cond_t);
    if let Some(axes_dim) = axes_dims_rope(weights, &SCHEMA)? {
        network = network
            .with_axes_dim(&axes_dim)
            .map_err(|error| weights.error(error))?;
    }
    let pipeline = checkpoint.index["_class_name"].as_str();
    // The first editing model sees one picture, and that larger.
    let is_first_edit = pipeline == Some("QwenImageEditPipeline");
    let text_encoder = text_encoder(checkpoint, || {
        let weights = &checkpoint.parts[&Part::Llm];
        if is_qwen3(weights) {
            return Err(weights.error("this is Qwen3, and Qwen-Image needs Qwen2.5-VL"));
        }
        let vision = checkpoint.parts.get(&Part::LlmVision);
        let qwen = QwenVlEncoder::load(weights, vision, !is_first_edit)?;
        weights.check_size("width", qwen.text.output_dim(), network.txt_norm.size)?;
        Ok(Box::new(move |runtime, prompt| {
            qwen.encode(runtime, prompt)
                .map(Conditioning::without_pooled)
        }))
    })?;
    let channels = network.latent_channels();
    let format = LatentFormat::Video(VideoVaeKind::Wan);
    let autoencoders = Autoencoders::load(checkpoint, channels, format)?;
    let scale_factor = autoencoders.best()?.scale_factor();
    let mut defaults = Defaults {
        size: 1024,
        guidance: 4.0,
        sampler: Sampler::Euler,
        clip_skip: None,
        noise_model: NoiseModel::new(Prediction::Flow).with_flow_shift_unchecked(3.0),
        size_multiple: 2 * scale_factor as u32,
        prompt_image_side: Some(if is_first_edit { 1024 } else { 384 }),
        rescales_cfg: true,
        ..Defaults::new(family, scale_factor, channels)
    };
    let stated = pipeline.map(|name| name.contains("Edit"));
    let edit = EDIT.judge(checkpoint, stated.or(zero_cond_t.then_some(true)));
    defaults.reasons.push(edit.reason);
    if edit.is_variant {
        defaults.family = "Qwen-Image-Edit";
        defaults.task = Task::Editing;
    }
    let scheduler = SchedulerConfig::of_any_flow(checkpoint)?;
    scheduler.apply_shifts(&mut defaults, 4);
    scheduler.apply(&mut defaults);
    Ok(Model::new(
        defaults,
        text_encoder,
        Denoiser::new(network),
        autoencoders,
    ))
}
