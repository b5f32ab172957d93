//! A prompt through CLIP: its tokenizer, its chunks, and any textual inversions.

use super::config::Config;
use super::{Clip, ClipConfig};
use crate::error::{Error, Result};
use crate::ops::{Array, Linear, Ops};
use crate::plan::{Device, Module, Tracer};
use crate::text::{ClipChunks, LEARNT, Prompt, Tokenizer, apply_weights};
use crate::weights::Component;

/// How a family uses its CLIP.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    /// Chunks are padded with token 0 in place of the end token.
    pub pads_with_zero: bool,
    /// The chosen layer's output goes through the final norm.
    pub normalises: bool,
    /// The pooled output is projected, if the file has a projection.
    pub projects: bool,
    pub breaks: bool,
}

impl Usage {
    pub const SD1: Self = Self { pads_with_zero: false, normalises: true, projects: false, breaks: true };
}

pub(super) struct ClipEncoder {
    tokenizer: Tokenizer,
    clip: Clip,
    projection: Option<Linear>,
    usage: Usage,
    pub width: usize,
    pub layers: usize,
}

pub(super) struct Encoded {
    /// Each chunk's output, and its tokens' weights.
    pub chunks: Vec<(Array, Vec<f32>)>,
    /// The last layer's output at the first end token, `[1, width]`.
    pub pooled: Array,
}

impl Encoded {
    /// The chunks, weighted and joined.
    pub fn context(&self) -> Array {
        let weighted: Vec<_> =
            self.chunks.iter().map(|(hidden, weights)| apply_weights(hidden.clone(), weights)).collect();
        Array::concat(&weighted, 1)
    }
}

impl ClipEncoder {
    pub fn load(weights: &Component, usage: Usage) -> Result<Self> {
        let (config, params) = (ClipConfig::of(weights)?, weights.params().at("text_projection"));
        let width = config.hidden_size;
        weights.skip("text_projection");
        let projection = (usage.projects && params.contains("weight"))
            .then(|| Linear::load_unbiased(&params, width, params.length("weight", 0)?));
        Ok(Self {
            clip: Clip::load(&config, &weights.params())?,
            projection: projection.transpose()?,
            tokenizer: Tokenizer::clip(&weights.label, weights.vocabulary.as_deref())?,
            usage,
            width,
            layers: config.num_hidden_layers,
        })
    }

    /// The width of the pooled output.
    pub fn pooled_width(&self) -> usize {
        self.projection.as_ref().map_or(self.width, |projection| projection.weight.dims()[0])
    }

    pub fn is_projected(&self) -> bool {
        self.projection.is_some()
    }

    /// `skip` counts the layers from the end, the last being 1.
    pub fn encode(&self, device: &dyn Device, prompt: &Prompt, skip: usize) -> Result<Encoded> {
        if skip > self.layers {
            return Err(Error::setting(
                "clip_skip",
                format!("{skip} is more than the text encoder's {} layers", self.layers),
            ));
        }
        let (mut learnt, mut rows) = (Vec::new(), Vec::new());
        for (word, inversion) in &prompt.inversions {
            let problem = || Error::model(&inversion.label, "this textual inversion is for another kind of model");
            let (_, table) = inversion.tables.iter().find(|table| table.0 == self.width).ok_or_else(problem)?;
            let first = LEARNT + rows.len() as u32;
            rows.extend(table.chunks(self.width));
            learnt.push((word.as_str(), (first..LEARNT + rows.len() as u32).collect()));
        }
        let (tokenizer, pad) = (&self.tokenizer, if self.usage.pads_with_zero { 0 } else { self.tokenizer.end });
        let chunks = ClipChunks { tokenizer, pad, breaks: self.usage.breaks, learnt: &learnt }.cut(prompt)?;

        let tracer = Tracer::new(Module::Text);
        let positions = tracer.constant(Array::lookup(&self.clip.positions, 0..ClipChunks::LEN)?);
        let layers = self.clip.layers(tracer.input(&[1, ClipChunks::LEN, self.width]).add(&positions)?)?;
        let (chosen, last) = (&layers[self.layers + 1 - skip], self.clip.normalise(&layers[self.layers])?);
        let hidden = if self.usage.normalises { self.clip.normalise(chosen)? } else { chosen.clone() };
        let last = self.projection.iter().try_fold(last, |last, projection| last.linear(projection))?;
        let mut session = device.start(tracer.finish(&[&hidden, &last]))?;

        let embed = |&id: &u32| match id.checked_sub(LEARNT).and_then(|row| rows.get(row as usize)) {
            Some(row) => Ok(row.to_vec()),
            None => Array::lookup(&self.clip.tokens, [id as usize]).map(|row| row.data),
        };
        let mut encoded = Encoded { chunks: Vec::new(), pooled: Array::filled(&[1, self.pooled_width()], 0.0) };
        for chunk in chunks {
            let embedded = chunk.ids.iter().map(embed).collect::<Result<Vec<_>>>()?.concat();
            let mut outputs = session.run(&[&Array::new(&[1, ClipChunks::LEN, self.width], embedded)])?;
            if encoded.chunks.is_empty() {
                let (end, width) =
                    (chunk.ids.iter().position(|&id| id == tokenizer.end).unwrap_or(0), self.pooled_width());
                encoded.pooled.data.copy_from_slice(&outputs[1].data[end * width..][..width]);
            }
            encoded.chunks.push((outputs.swap_remove(0), chunk.weights));
        }
        Ok(encoded)
    }
}
