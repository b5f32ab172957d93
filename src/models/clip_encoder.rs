//! A prompt through CLIP: its tokenizer, its chunks, and any textual inversions.

use super::clip::{Clip, ClipConfig};
use super::config::Config;
use crate::error::{Error, Result};
use crate::ops::{Array, Linear, Ops};
use crate::plan::{Graph, GraphCache, Io, Module, Runtime, Tracer};
use crate::text::{ClipChunker, FIRST_INVERSION_TOKEN, Prompt, Syntax, Tokenizer, apply_weights};
use crate::weights::Component;

/// How a family uses its CLIP.
#[derive(Clone, Copy)]
pub(super) struct ClipOptions {
    /// Chunks are padded with token 0 in place of the end token.
    pub pad_with_zero: bool,
    /// The chosen layer's output goes through the final norm.
    pub final_layer_norm: bool,
    /// The pooled output is projected, if the file has a projection.
    pub text_projection: bool,
    pub syntax: Syntax,
}

impl ClipOptions {
    pub const SD1: Self = Self {
        pad_with_zero: false,
        final_layer_norm: true,
        text_projection: false,
        syntax: Syntax::WeightsAndBreak,
    };
    pub const SDXL_CLIP_L: Self = Self {
        final_layer_norm: false,
        ..Self::SD1
    };
    pub const SDXL_CLIP_G: Self = Self {
        pad_with_zero: true,
        text_projection: true,
        ..Self::SDXL_CLIP_L
    };
}

pub(super) struct EncodedChunk {
    pub hidden: Array,
    pub token_weights: Vec<f32>,
}

pub(super) struct ClipOutput {
    pub chunks: Vec<EncodedChunk>,
    /// The last layer's output at the first end token, `[1, width]`.
    pub pooled: Array,
}

impl ClipOutput {
    /// The chunks, weighted and joined.
    pub fn context(&self) -> Array {
        let weigh =
            |chunk: &EncodedChunk| apply_weights(chunk.hidden.clone(), &chunk.token_weights);
        let weighted: Vec<Array> = self.chunks.iter().map(weigh).collect();
        Array::concat(&weighted, 1)
    }
}

/// A prompt's textual inversions, as tokens from [`FIRST_INVERSION_TOKEN`] on.
#[derive(Default)]
struct Inversions<'a> {
    triggers: Vec<(&'a str, Vec<u32>)>,
    embeddings: Vec<&'a [f32]>,
}

impl<'a> Inversions<'a> {
    fn of(prompt: &'a Prompt, hidden_size: usize) -> Result<Self> {
        let mut all = Self::default();
        for (word, inversion) in &prompt.inversions {
            let mut tables = inversion.embeddings.iter();
            let Some(table) = tables.find(|table| table.hidden_size == hidden_size) else {
                let problem = "this textual inversion is for another kind of model";
                return Err(Error::model(&inversion.label, problem));
            };
            let first = FIRST_INVERSION_TOKEN + all.embeddings.len() as u32;
            all.embeddings.extend(table.data.chunks(hidden_size));
            let end = FIRST_INVERSION_TOKEN + all.embeddings.len() as u32;
            all.triggers.push((word, (first..end).collect()));
        }
        Ok(all)
    }

    fn embedding(&self, id: u32) -> Option<&'a [f32]> {
        let index = id.checked_sub(FIRST_INVERSION_TOKEN)?;
        self.embeddings.get(index as usize).copied()
    }
}

pub(super) struct ClipEncoder {
    tokenizer: Tokenizer,
    clip: Clip,
    text_projection: Option<Linear>,
    options: ClipOptions,
    /// By clip skip.
    graphs: GraphCache<usize>,
    pub hidden_size: usize,
    pub layers: usize,
}

impl ClipEncoder {
    pub fn load(weights: &Component, options: ClipOptions) -> Result<Self> {
        let config = ClipConfig::of(weights)?;
        let clip = Clip::load(&config, &weights.params())?;
        // A file may hold all of CLIP, with its image encoder.
        for module in [
            "text_projection",
            "vision_model",
            "visual_projection",
            "visual",
        ] {
            weights.skip(module);
        }
        let params = weights.params().at("text_projection");
        let mut text_projection = None;
        if options.text_projection && params.contains("weight") {
            let outputs = params.dim("weight", 0)?;
            text_projection = Some(Linear::load_no_bias(&params, config.hidden_size, outputs)?);
        }
        Ok(Self {
            tokenizer: Tokenizer::clip(&weights.label, weights.vocabulary.as_deref())?,
            clip,
            text_projection,
            options,
            graphs: GraphCache::default(),
            hidden_size: config.hidden_size,
            layers: config.num_hidden_layers,
        })
    }

    pub fn pooled_dim(&self) -> usize {
        self.text_projection
            .as_ref()
            .map_or(self.hidden_size, Linear::outputs)
    }

    pub fn has_projection(&self) -> bool {
        self.text_projection.is_some()
    }

    /// `clip_skip` counts the layers from the end, the last being 1.
    pub fn encode(
        &self,
        runtime: &dyn Runtime,
        prompt: &Prompt,
        clip_skip: usize,
    ) -> Result<ClipOutput> {
        if clip_skip > self.layers {
            let layers = self.layers;
            let problem = format!("{clip_skip} is more than the text encoder's {layers} layers");
            return Err(Error::setting("clip_skip", problem));
        }
        let inversions = Inversions::of(prompt, self.hidden_size)?;
        let chunker = ClipChunker {
            tokenizer: &self.tokenizer,
            pad: if self.options.pad_with_zero {
                0
            } else {
                self.tokenizer.end
            },
            syntax: self.options.syntax,
            inversions: &inversions.triggers,
        };
        let chunks = chunker.split(prompt)?;
        let graph = self
            .graphs
            .get_or_trace(clip_skip, |_| self.trace(clip_skip))?;
        let mut session = runtime.bind(&graph, Vec::new())?;

        let pooled_dim = self.pooled_dim();
        let mut output = ClipOutput {
            chunks: Vec::new(),
            pooled: Array::filled(&[1, pooled_dim], 0.0),
        };
        for chunk in chunks {
            let embeddings = self.embed(runtime, &chunk.ids, &inversions)?;
            let io = Io {
                inputs: &[&embeddings],
                ..Io::default()
            };
            let mut outputs = session.run(0, io)?;
            if output.chunks.is_empty() {
                let end = chunk.ids.iter().position(|&id| id == self.tokenizer.end);
                let row = &outputs[1].data[end.unwrap_or(0) * pooled_dim..][..pooled_dim];
                output.pooled.data.copy_from_slice(row);
            }
            output.chunks.push(EncodedChunk {
                hidden: outputs.swap_remove(0),
                token_weights: chunk.weights,
            });
        }
        Ok(output)
    }

    /// Each token's embedding plus its position's.
    fn embed(&self, runtime: &dyn Runtime, ids: &[u32], inversions: &Inversions) -> Result<Array> {
        let row = |&id: &u32| inversions.embedding(id).map_or(id as usize, |_| 0);
        let rows: Vec<usize> = ids.iter().map(row).collect();
        let mut embeddings = runtime.gather_rows(&self.clip.token_embedding, &rows)?;
        for (embedding, &id) in embeddings.data.chunks_mut(self.hidden_size).zip(ids) {
            if let Some(learned) = inversions.embedding(id) {
                embedding.copy_from_slice(learned);
            }
        }
        let positions: Vec<usize> = (0..ids.len()).collect();
        let positions = runtime.gather_rows(&self.clip.position_embedding, &positions)?;
        for (value, position) in embeddings.data.iter_mut().zip(positions.data) {
            *value += position;
        }
        Ok(embeddings)
    }

    /// Its outputs are the chosen layer's, and the pooled output of every token.
    fn trace(&self, clip_skip: usize) -> Result<Graph> {
        let tracer = Tracer::new(Module::TEXT_ENCODER);
        let embeddings = tracer.input(&[1, ClipChunker::LEN, self.hidden_size]);
        let hidden_states = self.clip.run_layers(embeddings)?;
        let mut hidden = hidden_states[self.layers + 1 - clip_skip].clone();
        if self.options.final_layer_norm {
            hidden = hidden.norm(&self.clip.final_layer_norm)?;
        }
        let mut pooled = hidden_states[self.layers].norm(&self.clip.final_layer_norm)?;
        if let Some(text_projection) = &self.text_projection {
            pooled = pooled.linear(text_projection)?;
        }
        tracer.end_entry_point(&[&hidden.keep_f32(), &pooled.keep_f32()]);
        tracer.finish()
    }
}
