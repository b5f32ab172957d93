//! Stable Diffusion 3 and 3.5. Any of the three text encoders may be left out, and counts as zeros.

use super::sdxl::{CLIP_G, CLIP_L};
use crate::error::Result;
use crate::models::clip_encoder::{ClipEncoder, Usage};
use crate::models::codec::Space;
use crate::models::mmdit::Mmdit;
use crate::models::model::text_encoder;
use crate::models::t5::T5;
use crate::models::{Codec, Condition, Defaults, Model};
use crate::ops::Array;
use crate::plan::Device;
use crate::sampling::{NoiseModel, Prediction, Sampler};
use crate::text::{ClipChunks, Prompt};
use crate::weights::{Checkpoint, Part};

/// As in stable-diffusion.cpp.
const T5_TOKENS: usize = 77;
/// Where CLIP-G's features begin when there is no CLIP-L to measure.
const CLIP_L_WIDTH: usize = 768;

pub(super) fn load(family: &'static str, checkpoint: &Checkpoint) -> Result<Model> {
    let mmdit = Mmdit::load(&checkpoint.parts[&Part::Denoiser])?;
    let [channels, context, pooled] = mmdit.widths();
    let (mut clips, mut offset) = (Vec::new(), 0);
    for (part, usage) in [(Part::Clip, CLIP_L), (Part::ClipG, CLIP_G)] {
        let Some(weights) = checkpoint.parts.get(&part) else {
            offset += CLIP_L_WIDTH;
            continue;
        };
        let clip = ClipEncoder::load(weights, Usage { projects: true, breaks: false, ..usage })?;
        weights.expect(
            "pooled width",
            clip.pooled_width(),
            clip.width.min(pooled.min(context).saturating_sub(offset)),
        )?;
        offset += clip.width;
        clips.push((offset - clip.width, clip));
    }
    let t5 = checkpoint
        .parts
        .get(&Part::T5)
        .map(|weights| T5::load(weights).and_then(|t5| weights.expect("width", t5.width, context).map(|()| t5)));
    let encoders = Encoders { clips, t5: t5.transpose()?, context, pooled };
    let codec = Codec::load(checkpoint, Space::Scaled { channels, shift: 0.0609, scale: 1.5305 })?;
    let turbo = checkpoint.is_named("largeturbo");
    let defaults = Defaults {
        size: 1024,
        steps: if turbo { 4 } else { 28 },
        guidance: if turbo { 1.0 } else { 4.5 },
        sampler: Sampler::Euler,
        clip_skip: Some(2),
        noise: NoiseModel::new(Prediction::Flow).shifted_by(checkpoint.scheduler["shift"].as_f64().unwrap_or(3.0)),
        ..Defaults::new(family, codec.geometry()?.0, channels)
    };
    let text = text_encoder(checkpoint, || Ok(Box::new(move |device, prompt| encoders.encode(device, prompt))))?;
    Ok(Model { defaults, probe: None, text, denoiser: Box::new(mmdit), codec })
}

struct Encoders {
    /// Each with the place of its first feature.
    clips: Vec<(usize, ClipEncoder)>,
    t5: Option<T5>,
    /// The widths that the denoiser takes.
    context: usize,
    pooled: usize,
}

impl Encoders {
    /// The two CLIPs' rows side by side and padded with zeros, then T5's rows.
    fn encode(&self, device: &dyn Device, prompt: &Prompt) -> Result<Condition> {
        let (mut rows, mut pooled) = (vec![0.0; ClipChunks::LEN * self.context], Array::filled(&[1, self.pooled], 0.0));
        for (offset, clip) in &self.clips {
            let encoded = clip.encode(device, prompt, prompt.clip_skip)?;
            let own = encoded.context();
            rows.resize(rows.len().max(own.dims[1] * self.context), 0.0);
            for (row, own) in rows.chunks_mut(self.context).zip(own.data.chunks(clip.width)) {
                row[*offset..][..clip.width].copy_from_slice(own);
            }
            pooled.data[*offset..][..clip.width].copy_from_slice(&encoded.pooled.data);
        }
        rows.extend(match &self.t5 {
            Some(t5) => t5.encode(device, prompt, T5_TOKENS)?.data,
            None => vec![0.0; T5_TOKENS * self.context],
        });
        Ok(Condition { context: Array::new(&[1, rows.len() / self.context, self.context], rows), pooled: Some(pooled) })
    }
}
