//! Wan 2.1 and 2.2: from text, from a picture, or from a first and a last frame, with one denoiser or
//! with one for high noise and one for low.

use serde::Deserialize;

use super::scheduler_config::SchedulerConfig;
use crate::error::Result;
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::conditioning::Conditioning;
use crate::models::defaults::{Defaults, StartFrame, Task, VideoDefaults};
use crate::models::denoiser::{Denoiser, DenoiserNetwork};
use crate::models::model::{Model, TextEncoder, text_encoder};
use crate::models::t5::{Padding, T5PromptEncoder};
use crate::models::video_vae::VideoVaeKind;
use crate::models::vit::{ImageFeatureEncoder, Vit};
use crate::models::wan::{TEXT_TOKENS, Wan};
use crate::sampling::{NoiseModel, Prediction, Sampler};
use crate::weights::{Checkpoint, Component, Part, Schema};

/// A prompt keeps its padding up to a multiple of this, so that most prompts share one graph.
const TEXT_BUCKET: usize = 64;
/// The latent channels of Wan 2.2's VAE, which only TI2V 5B has.
const TI2V_CHANNELS: usize = 48;

/// It covers diffusers' config, and that of Wan's own folders.
const SCHEMA: Schema = Schema {
    fixed: &[
        ("eps", "1e-6"),
        ("qk_norm", "\"rms_norm_across_heads\""),
        ("text_len", "512"),
    ],
    ignored: "added_kv_proj_dim cross_attn_norm dim ffn_dim freq_dim image_dim in_channels in_dim \
              model_type num_attention_heads num_heads num_layers out_channels out_dim patch_size \
              pos_embed_seq_len rope_max_seq_len text_dim",
    ..Schema::EMPTY
};

pub(super) fn load_denoiser(weights: &Component) -> Result<Wan> {
    #[derive(Deserialize)]
    struct Heads {
        attention_head_dim: Option<usize>,
    }
    let config: Option<Heads> = SCHEMA.read_config(weights)?;
    let head_dim = config.and_then(|config| config.attention_head_dim);
    // Some of diffusers' folders have these, which nothing uses.
    weights.skip_where(|name| name.contains(".norm_added_q."));
    let wan = Wan::load(&weights.params())?.with_head_dim(head_dim.unwrap_or(128));
    wan.map_err(|error| weights.error(error))
}

pub(super) fn load(_: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let wan = load_denoiser(weights)?;
    let channels = wan.latent_channels();
    let format = LatentFormat::Video(VideoVaeKind::Wan);
    let autoencoders = Autoencoders::load(checkpoint, channels, format)?;
    let scale_factor = autoencoders.best()?.scale_factor();
    let frame_factor = autoencoders.best()?.frame_factor();
    let is_ti2v = channels == TI2V_CHANNELS || checkpoint.index["expand_timesteps"] == true;
    let start_frame = match wan.in_channels() {
        inputs if inputs == channels => is_ti2v.then_some(StartFrame::Latent),
        inputs if inputs == 2 * channels + frame_factor => Some(StartFrame::Concat),
        inputs => {
            let problem = format!("its {inputs} inputs are those of no Wan that rushlight runs");
            return Err(weights.error(problem));
        }
    };
    let high_noise = load_high_noise_denoiser(checkpoint, &wan)?;
    let image_encoder = load_image_encoder(checkpoint, &wan)?;
    let text_encoder = text_encoder(checkpoint, || load_text_encoder(checkpoint, &wan))?;

    let takes_pictures = start_frame == Some(StartFrame::Concat);
    let takes_last_frame = image_encoder
        .as_ref()
        .is_none_or(|encoder| encoder.takes_last_frame);
    let family = match (takes_pictures, &high_noise) {
        _ if is_ti2v => "Wan 2.2 TI2V",
        (false, Some(_)) => "Wan 2.2 text to video",
        (false, None) => "Wan 2.1 text to video",
        (true, _) if image_encoder.is_none() => "Wan 2.2 picture to video",
        (true, _) if takes_last_frame => "Wan 2.1 first and last frame to video",
        (true, _) => "Wan 2.1 picture to video",
    };
    let stated_boundary = checkpoint.index["boundary_ratio"].as_f64();
    let mut video = VideoDefaults {
        size: (832, 480),
        frames: 81,
        fps: 16,
        frame_factor,
        start_frame,
        takes_end_frame: takes_pictures && takes_last_frame,
        moe_boundary: high_noise
            .as_ref()
            .map(|_| stated_boundary.unwrap_or(0.875) as f32),
    };
    if is_ti2v {
        video.size = (1280, 704);
        video.frames = 121;
        video.fps = 24;
    }
    let mut defaults = Defaults {
        task: Task::Video,
        video: Some(video),
        guidance: if high_noise.is_some() { 3.5 } else { 5.0 },
        sampler: Sampler::Euler,
        clip_skip: None,
        noise_model: NoiseModel::new(Prediction::Flow).with_flow_shift_unchecked(5.0),
        size_multiple: 2 * scale_factor as u32,
        ..Defaults::new(family, scale_factor, channels)
    };
    let scheduler = SchedulerConfig::of_any_flow(checkpoint)?;
    scheduler.apply_shifts(&mut defaults, 4);
    scheduler.apply(&mut defaults);
    let mut model = Model::new(defaults, text_encoder, Denoiser::new(wan), autoencoders);
    model.high_noise_denoiser = high_noise.map(Denoiser::new);
    model.image_feature_encoder = image_encoder;
    Ok(model)
}

fn load_high_noise_denoiser(checkpoint: &Checkpoint, low: &Wan) -> Result<Option<Wan>> {
    let Some(weights) = checkpoint.parts.get(&Part::HighNoiseDenoiser) else {
        return Ok(None);
    };
    let high = load_denoiser(weights)?;
    weights.check_size("number of inputs", high.in_channels(), low.in_channels())?;
    weights.check_size(
        "number of outputs",
        high.latent_channels(),
        low.latent_channels(),
    )?;
    Ok(Some(high))
}

fn load_image_encoder(checkpoint: &Checkpoint, wan: &Wan) -> Result<Option<ImageFeatureEncoder>> {
    match (&wan.image_embedder, checkpoint.parts.get(&Part::ClipVision)) {
        (None, None) => Ok(None),
        (Some(embedder), Some(weights)) => {
            let vision = Vit::load_clip(weights)?;
            weights.check_size("width", vision.hidden_size(), embedder.inputs())?;
            Ok(Some(ImageFeatureEncoder::new(
                vision,
                embedder.takes_last_frame(),
            )))
        }
        (Some(_), None) => Err(checkpoint.lacks("Wan 2.1 for pictures", &[Part::ClipVision])),
        (None, Some(weights)) => {
            Err(weights.error("this is a CLIP image encoder, which this Wan has no use for"))
        }
    }
}

fn load_text_encoder(checkpoint: &Checkpoint, wan: &Wan) -> Result<TextEncoder> {
    let weights = &checkpoint.parts[&Part::T5];
    // The two have the same sizes, and a folder says what it means to have.
    if !weights.is_umt5() && weights.config.is_none() {
        return Err(weights.error("this is T5, and Wan needs UMT5"));
    }
    let t5 = T5PromptEncoder::load_any(weights)?;
    weights.check_size("width", t5.hidden_size(), wan.text_embedder.inputs())?;
    Ok(Box::new(move |runtime, prompt| {
        let mut context = t5.encode_whole(runtime, prompt, Padding::None)?;
        let len = (context.dims[1] + 1)
            .next_multiple_of(TEXT_BUCKET)
            .min(TEXT_TOKENS);
        context.dims[1] = len;
        context.data.resize(len * t5.hidden_size(), 0.0);
        Ok(Conditioning::without_pooled(context))
    }))
}
