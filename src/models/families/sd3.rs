//! Stable Diffusion 3 and 3.5. Any of the three text encoders may be left out, and counts as zeros.

use super::scheduler_config::{SchedulerConfig, unsupported};
use super::variant::Variant;
use crate::error::Result;
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::clip_encoder::{ClipEncoder, ClipOptions};
use crate::models::conditioning::Conditioning;
use crate::models::defaults::Defaults;
use crate::models::denoiser::{Denoiser, DenoiserNetwork};
use crate::models::mmdit::Mmdit;
use crate::models::model::{Model, text_encoder};
use crate::models::t5::T5PromptEncoder;
use crate::ops::Array;
use crate::plan::Runtime;
use crate::sampling::{NoiseModel, Prediction, Sampler};
use crate::text::{ClipChunker, Prompt, Syntax};
use crate::weights::{Checkpoint, Part, Schema};

/// As in stable-diffusion.cpp.
const T5_TOKENS: usize = 77;
/// Where CLIP-G's features begin when there is no CLIP-L to measure.
const CLIP_L_WIDTH: usize = 768;
const LATENT_FORMAT: LatentFormat = LatentFormat::Scaled {
    shift: 0.0609,
    scale: 1.5305,
};

const SCHEMA: Schema = Schema {
    fixed: &[("patch_size", "2"), ("qk_norm", "\"rms_norm\"")],
    ignored: "caption_projection_dim dual_attention_layers in_channels joint_attention_dim \
              num_attention_heads num_layers out_channels pooled_projection_dim \
              pos_embed_max_size sample_size",
    ..Schema::EMPTY
};

const TURBO: Variant = Variant {
    assumption: "nothing marks it as Turbo",
    header_words: &["turbo"],
    contrary_header_words: &["base"],
    name_words: &["largeturbo", "mediumturbo"],
};

/// Without norms of the queries and keys, no shape shows this.
#[derive(serde::Deserialize)]
struct Heads {
    attention_head_dim: Option<usize>,
}

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let weights = &checkpoint.parts[&Part::Denoiser];
    let mmdit = Mmdit::load(&weights.params())?;
    let heads: Option<Heads> = SCHEMA.read_config(weights)?;
    if let Some(head_dim) = heads.and_then(|heads| heads.attention_head_dim)
        && head_dim != mmdit.head_dim
    {
        return Err(weights.error(format!("attention_head_dim = {head_dim} is not supported")));
    }
    let text_encoder = text_encoder(checkpoint, || {
        let encoders = TextEncoders::load(checkpoint, &mmdit)?;
        Ok(Box::new(move |runtime, prompt| {
            encoders.encode(runtime, prompt)
        }))
    })?;
    let channels = mmdit.latent_channels();
    let autoencoders = Autoencoders::load(checkpoint, channels, LATENT_FORMAT)?;
    let scheduler = SchedulerConfig::of(checkpoint, true)?;
    if scheduler.use_dynamic_shifting == Some(true) {
        return Err(unsupported(checkpoint, "use_dynamic_shifting"));
    }
    let shift = scheduler.shift.unwrap_or(3.0);
    let turbo = TURBO.judge(checkpoint, None);
    let is_turbo = turbo.is_variant;
    let mut defaults = Defaults {
        reasons: vec![turbo.reason],
        size: 1024,
        steps: if is_turbo { 4 } else { 28 },
        guidance: if is_turbo { 1.0 } else { 4.5 },
        sampler: Sampler::Euler,
        clip_skip: Some(2),
        noise_model: NoiseModel::new(Prediction::Flow).with_flow_shift_unchecked(shift),
        ..Defaults::new(family, autoencoders.best()?.scale_factor(), channels)
    };
    if is_turbo {
        defaults.family = "Stable Diffusion 3 Turbo";
    }
    scheduler.apply(&mut defaults);
    Ok(Model::new(
        defaults,
        text_encoder,
        Denoiser::new(mmdit),
        autoencoders,
    ))
}

struct PlacedClip {
    encoder: ClipEncoder,
    first_feature: usize,
}

struct TextEncoders {
    clips: Vec<PlacedClip>,
    t5: Option<T5PromptEncoder>,
    context_dim: usize,
    pooled_dim: usize,
}

impl TextEncoders {
    fn load(checkpoint: &Checkpoint, mmdit: &Mmdit) -> Result<Self> {
        let context_dim = mmdit.context_embedder.inputs();
        let pooled_dim = mmdit.y_embedder.in_dim();
        let mut clips = Vec::new();
        let mut first_feature = 0;
        for (part, sdxl) in [
            (Part::Clip, ClipOptions::SDXL_CLIP_L),
            (Part::ClipG, ClipOptions::SDXL_CLIP_G),
        ] {
            let Some(weights) = checkpoint.parts.get(&part) else {
                first_feature += CLIP_L_WIDTH;
                continue;
            };
            let options = ClipOptions {
                text_projection: true,
                syntax: Syntax::Weights,
                ..sdxl
            };
            let encoder = ClipEncoder::load(weights, options)?;
            let width = encoder.hidden_size;
            let room = pooled_dim.min(context_dim).saturating_sub(first_feature);
            weights.check_size("width", width, width.min(room))?;
            weights.check_size("pooled width", encoder.pooled_dim(), width)?;
            clips.push(PlacedClip {
                encoder,
                first_feature,
            });
            first_feature += width;
        }
        let mut t5 = None;
        if let Some(weights) = checkpoint.parts.get(&Part::T5) {
            let encoder = T5PromptEncoder::load(weights)?;
            weights.check_size("width", encoder.hidden_size(), context_dim)?;
            t5 = Some(encoder);
        }
        Ok(Self {
            clips,
            t5,
            context_dim,
            pooled_dim,
        })
    }

    /// The two CLIPs' rows side by side and padded with zeros, and then T5's rows.
    fn encode(&self, runtime: &dyn Runtime, prompt: &Prompt) -> Result<Conditioning> {
        let dim = self.context_dim;
        let mut rows = vec![0.0; ClipChunker::LEN * dim];
        let mut pooled = Array::filled(&[1, self.pooled_dim], 0.0);
        for clip in &self.clips {
            let output = clip.encoder.encode(runtime, prompt, prompt.clip_skip)?;
            let context = output.context();
            let features = clip.first_feature..clip.first_feature + context.width();
            rows.resize(rows.len().max(context.dims[1] * dim), 0.0);
            for (row, token) in rows
                .chunks_mut(dim)
                .zip(context.data.chunks(context.width()))
            {
                row[features.clone()].copy_from_slice(token);
            }
            pooled.data[features].copy_from_slice(&output.pooled.data);
        }
        match &self.t5 {
            Some(t5) => rows.extend(t5.encode(runtime, prompt, T5_TOKENS)?.data),
            None => rows.resize(rows.len() + T5_TOKENS * dim, 0.0),
        }
        Ok(Conditioning {
            context: Array::new(&[1, rows.len() / dim, dim], rows),
            pooled: Some(pooled),
        })
    }
}
