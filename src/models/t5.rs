//! The encoder of T5 version 1.1 (Raffel et al. 2020), and of UMT5 (Chung et al. 2023), whose every
//! block has a position bias of its own.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::{Attention, Mlp};
use super::eager::{embed_tokens, f32_tensor};
use crate::error::{Error, Result};
use crate::ops::{Activation, Array, AttentionConfig, Linear, Norm, Ops};
use crate::plan::{DType, Graph, GraphCache, Module, Runtime, Tracer};
use crate::text::{Prompt, Tokenizer, t5_chunks, t5_tokens};
use crate::weights::{Component, Params, Schema, Weight};

const EPS: f32 = 1e-6;
const BUCKETS: usize = 32;

const SCHEMA: Schema = Schema {
    fixed: &[
        ("dense_act_fn", "\"gelu_new\""),
        ("feed_forward_proj", "\"gated-gelu\""),
        ("layer_norm_epsilon", "1e-6"),
        ("relative_attention_max_distance", "128"),
    ],
    is_open: true,
    ..Schema::EMPTY
};

/// The text encoder of Stable Diffusion 3, FLUX.1, Chroma, LTX-Video and Wan. Its activations overflow f16.
#[derive(Debug)]
pub struct T5Encoder {
    shared: Weight,
    /// `[buckets, heads]` for each block, or one that all use.
    relative_attention_bias: Vec<Weight>,
    blocks: Vec<Block>,
    final_layer_norm: Norm,
}

impl T5Encoder {
    /// Loads the weights of transformers' `T5EncoderModel`, for T5 1.1 or Flan-T5, or of its
    /// `UMT5EncoderModel`. Its sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Encodes integer `ids`, `[batch, tokens]`, as `[batch, tokens, width]`. Padding is not
    /// masked.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let mut tables = Vec::new();
        for table in &self.relative_attention_bias {
            let table = table
                .tensor(ids.device())?
                .to_dtype(candle_core::DType::F32)?;
            tables.push(table.flatten_all()?.to_vec1()?);
        }
        let len = ids.dim(1)?;
        let biases = f32_tensor(biases_by_offset(&tables, len), ids)?;
        self.run(embed_tokens(&self.shared, ids)?, &biases, len)
    }

    fn load(params: &Params) -> Result<Self> {
        let bias = |block: usize| {
            format!("encoder.block.{block}.layer.0.SelfAttention.relative_attention_bias.weight")
        };
        let vocab_size = params.dim("shared.weight", 0)?;
        let d_model = params.dim("shared.weight", 1)?;
        let heads = params.dim(&bias(0), 1)?;
        let probes = ["layer.0.layer_norm.weight", "layer.1.layer_norm.weight"];
        let depth = params.count("encoder.block", &probes);
        let tables = if params.contains(&bias(1)) { depth } else { 1 };
        let tables = (0..tables).map(|block| params.get(&bias(block), &[BUCKETS, heads]));
        let block = |params: &Params, _| Block::load(params, d_model, heads);
        Ok(Self {
            shared: params.get("shared.weight", &[vocab_size, d_model])?,
            relative_attention_bias: tables.collect::<Result<_>>()?,
            blocks: params.list("encoder.block", depth, block)?,
            final_layer_norm: Norm::rms(&params.at("encoder.final_layer_norm"), d_model, EPS)?,
        })
    }

    /// `biases` are [`biases_by_offset`]. Only the first `keys` tokens are attended to.
    fn run<T: Ops>(&self, embeddings: T, biases: &T, keys: usize) -> Result<T> {
        let bias_of = |table: usize| position_bias(&biases.narrow(0, table..table + 1)?, keys);
        let mut x = embeddings.keep_f32();
        let mut bias = bias_of(0)?;
        for (index, block) in self.blocks.iter().enumerate() {
            if (1..biases.dims()[0]).contains(&index) {
                bias = bias_of(index)?;
            }
            x = block.forward(&x, &bias)?;
        }
        Ok(x.norm(&self.final_layer_norm)?.keep_f32())
    }
}

/// Distances under 8 have a bucket each, and from there each is √2 times as wide as the last.
fn relative_position_bucket(query: usize, key: usize) -> usize {
    let distance = query.abs_diff(key);
    let bucket = match distance {
        0..8 => distance,
        _ => (8 + (distance * distance / 64).ilog2() as usize).min(BUCKETS / 2 - 1),
    };
    if key > query {
        bucket + BUCKETS / 2
    } else {
        bucket
    }
}

/// `[tables, heads, 2 · len]`, from tables of `[buckets, heads]`. A key's bias is at its offset from
/// the query, plus `len − 1`.
fn biases_by_offset(tables: &[Vec<f32>], len: usize) -> Array {
    let heads = tables[0].len() / BUCKETS;
    let bucket = |key: usize| relative_position_bucket(len.saturating_sub(1), key);
    let mut biases = Vec::new();
    for table in tables {
        for head in 0..heads {
            biases.extend((0..2 * len).map(|key| table[bucket(key) * heads + head]));
        }
    }
    Array::new(&[tables.len(), heads, 2 * len], biases)
}

/// `[1, heads, len, keys]`, from one table's [`biases_by_offset`]. It is made on the device, since
/// all of UMT5's would take 1.6 GB: each query has a copy, and rows that are one shorter than a copy
/// shift by one each.
fn position_bias<T: Ops>(by_offset: &T, keys: usize) -> Result<T> {
    let heads = by_offset.dims()[1];
    let len = by_offset.dims()[2] / 2;
    let row_len = 2 * len - 1;
    let mut copies = by_offset.clone();
    while copies.dims()[2] < 2 * len * len {
        copies = T::concat(&[&copies, &copies], 2)?;
    }
    copies
        .narrow(2, len - 1..len - 1 + len * row_len)?
        .reshape(&[1, heads, len, row_len])?
        .narrow(3, 0..keys)
}

#[derive(Debug)]
struct Block {
    attention_norm: Norm,
    self_attention: Attention,
    mlp_norm: Norm,
    dense_relu_dense: Mlp,
}

impl Block {
    fn load(params: &Params, d_model: usize, heads: usize) -> Result<Self> {
        let attention = params.at("layer.0.SelfAttention");
        let mlp = params.at("layer.1.DenseReluDense");
        let inner_dim = attention.dim("o.weight", 1)?;
        let projection = |name| Linear::load_no_bias(&attention.at(name), d_model, inner_dim);
        Ok(Self {
            attention_norm: Norm::rms(&params.at("layer.0.layer_norm"), d_model, EPS)?,
            self_attention: Attention {
                to_q: projection("q")?,
                to_k: projection("k")?,
                to_v: projection("v")?,
                to_out: Linear::load_no_bias(&attention.at("o"), inner_dim, d_model)?,
                config: AttentionConfig {
                    scaled: false,
                    ..AttentionConfig::new(heads)
                },
            },
            mlp_norm: Norm::rms(&params.at("layer.1.layer_norm"), d_model, EPS)?,
            dense_relu_dense: Mlp::load_gated(
                &mlp.at("wi_0"),
                &mlp.at("wi_1"),
                &mlp.at("wo"),
                d_model,
                Activation::GeluTanh,
            )?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, position_bias: &T) -> Result<T> {
        let h = x.norm(&self.attention_norm)?;
        let keys = position_bias.dims()[3];
        let context = if keys < h.dims()[1] {
            h.narrow(1, 0..keys)?
        } else {
            h.clone()
        };
        let x = self
            .self_attention
            .forward(&h, &context, Some(position_bias), x)?;
        self.dense_relu_dense.forward(&x.norm(&self.mlp_norm)?, &x)
    }
}

/// What follows the tokens of a prompt that is read as one chunk.
#[derive(Clone, Copy)]
pub(super) enum Padding {
    None,
    /// One token that nothing attends to.
    OneMasked,
    /// Up to this length, with no mask. It is left out of the result.
    Unmasked(usize),
}

#[derive(Clone, Copy, PartialEq)]
struct GraphKey {
    len: usize,
    keys: usize,
}

/// A prompt through T5.
pub(super) struct T5PromptEncoder {
    /// `None` while UMT5's vocabulary is not at hand, which is good enough for planning.
    tokenizer: Option<Tokenizer>,
    t5: T5Encoder,
    graphs: GraphCache<GraphKey>,
}

impl T5PromptEncoder {
    /// The most tokens in a prompt that is read as one chunk.
    pub const MAX_TOKENS: usize = 512;

    /// Fails for UMT5.
    pub fn load(weights: &Component) -> Result<Self> {
        if weights.is_umt5() {
            return Err(weights.error("this is UMT5, which is Wan's text encoder, and not T5"));
        }
        Self::load_any(weights)
    }

    pub fn load_any(weights: &Component) -> Result<Self> {
        SCHEMA.check_config(weights)?;
        for module in ["decoder", "lm_head", "shared"] {
            weights.skip(module);
        }
        let t5 = T5Encoder::load(&weights.params())?;
        let vocabulary = weights.vocabulary.as_deref();
        let tokenizer = || Tokenizer::t5(&weights.label, vocabulary, weights.is_umt5());
        Ok(Self {
            t5,
            tokenizer: (!weights.lacks_vocabulary()).then(tokenizer).transpose()?,
            graphs: GraphCache::default(),
        })
    }

    pub fn hidden_size(&self) -> usize {
        self.t5.shared.columns()
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        let missing = || Error::setting("tokenizer", "the text encoder's vocabulary is missing");
        self.tokenizer.as_ref().ok_or_else(missing)
    }

    /// The prompt in chunks of `len` tokens.
    pub fn encode(&self, runtime: &dyn Runtime, prompt: &Prompt, len: usize) -> Result<Array> {
        let chunks = t5_chunks(self.tokenizer()?, prompt, len)?;
        let chunks = chunks.iter().map(|chunk| &chunk.ids[..]);
        self.run(runtime, chunks, GraphKey { len, keys: len })
    }

    /// The prompt as one chunk of its own length.
    pub fn encode_whole(
        &self,
        runtime: &dyn Runtime,
        prompt: &Prompt,
        padding: Padding,
    ) -> Result<Array> {
        let mut ids = match self.tokenizer {
            // No token is shorter than a character.
            None if runtime.is_dry_run() => {
                vec![0; (prompt.text.chars().count() + 2).min(Self::MAX_TOKENS)]
            }
            _ => t5_tokens(self.tokenizer()?, prompt, Self::MAX_TOKENS)?,
        };
        let count = ids.len();
        let (len, keys, kept) = match padding {
            Padding::None => (count, count, count),
            Padding::OneMasked => (count + 1, count, count + 1),
            Padding::Unmasked(len) => (len.max(count), len.max(count), count),
        };
        ids.resize(len, 0);
        let mut encoded = self.run(runtime, [&ids[..]], GraphKey { len, keys })?;
        encoded.dims[1] = kept;
        encoded.data.truncate(kept * self.hidden_size());
        Ok(encoded)
    }

    fn run<'a>(
        &self,
        runtime: &dyn Runtime,
        chunks: impl IntoIterator<Item = &'a [u32]>,
        key: GraphKey,
    ) -> Result<Array> {
        let mut tables = Vec::new();
        for table in &self.t5.relative_attention_bias {
            tables.push(
                runtime
                    .gather_rows(table, &Vec::from_iter(0..BUCKETS))?
                    .data,
            );
        }
        let biases = biases_by_offset(&tables, key.len);
        let graph = self
            .graphs
            .get_or_trace(key, |&key| self.trace(key, &biases))?;
        let mut session = runtime.bind(&graph, Vec::new())?;
        let mut encoded = Vec::new();
        for ids in chunks {
            let rows: Vec<usize> = ids.iter().map(|&id| id as usize).collect();
            let embeddings = runtime.gather_rows(&self.t5.shared, &rows)?;
            encoded.push(session.call(0, &[&embeddings, &biases])?);
        }
        Ok(Array::concat(&encoded, 1))
    }

    /// The biases are an input, since what follows from a constant is all kept at once.
    fn trace(&self, key: GraphKey, biases: &Array) -> Result<Graph> {
        let tracer = Tracer::new(Module::TEXT_ENCODER);
        tracer.set_min_dtype(DType::Bf16);
        let embeddings = tracer.input(&[1, key.len, self.hidden_size()]);
        let biases = tracer.input(&biases.dims).keep_f32();
        tracer.end_entry_point(&[&self.t5.run(embeddings, &biases, key.keys)?]);
        tracer.finish()
    }
}
