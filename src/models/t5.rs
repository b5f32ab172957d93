//! The encoder of T5 version 1.1 (Raffel et al. 2020).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::{Attention, Mlp};
use super::eager::{embed_tokens, f32_tensor};
use crate::error::Result;
use crate::ops::{Activation, Array, AttentionConfig, Linear, Norm, Ops};
use crate::plan::{DType, Graph, GraphCache, Module, Runtime, Tracer};
use crate::text::{Prompt, Tokenizer, t5_chunks};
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

/// The text encoder of Stable Diffusion 3 and FLUX.1. Its activations overflow f16.
#[derive(Debug)]
pub struct T5Encoder {
    shared: Weight,
    /// `[buckets, heads]`. The first block holds it, and all use it.
    relative_attention_bias: Weight,
    blocks: Vec<Block>,
    final_layer_norm: Norm,
}

impl T5Encoder {
    /// Loads the weights of transformers' `T5EncoderModel`, for T5 1.1 or Flan-T5. Its sizes are
    /// taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Encodes integer `ids`, `[batch, tokens]`, as `[batch, tokens, width]`. Padding is not
    /// masked, as in the diffusion models that use it.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let table = self.relative_attention_bias.tensor(ids.device())?;
        let table = table
            .to_dtype(candle_core::DType::F32)?
            .flatten_all()?
            .to_vec1()?;
        let position_bias = f32_tensor(position_bias(&table, ids.dim(1)?), ids)?;
        self.run(embed_tokens(&self.shared, ids)?, &position_bias)
    }

    fn load(params: &Params) -> Result<Self> {
        let bias = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight";
        let vocab_size = params.dim("shared.weight", 0)?;
        let d_model = params.dim("shared.weight", 1)?;
        let heads = params.dim(bias, 1)?;
        let probes = ["layer.0.layer_norm.weight", "layer.1.layer_norm.weight"];
        let depth = params.count("encoder.block", &probes);
        let block = |params: &Params, _| Block::load(params, d_model, heads);
        Ok(Self {
            shared: params.get("shared.weight", &[vocab_size, d_model])?,
            relative_attention_bias: params.get(bias, &[BUCKETS, heads])?,
            blocks: params.list("encoder.block", depth, block)?,
            final_layer_norm: Norm::rms(&params.at("encoder.final_layer_norm"), d_model, EPS)?,
        })
    }

    fn run<T: Ops>(&self, embeddings: T, position_bias: &T) -> Result<T> {
        let mut x = embeddings.keep_f32();
        for block in &self.blocks {
            x = block.forward(&x, position_bias)?;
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

/// `[1, heads, len, len]`, from a table of `[buckets, heads]`.
fn position_bias(table: &[f32], len: usize) -> Array {
    let heads = table.len() / BUCKETS;
    let buckets: Vec<usize> = (0..len * len)
        .map(|i| relative_position_bucket(i / len, i % len))
        .collect();
    let mut bias = Vec::with_capacity(heads * buckets.len());
    for head in 0..heads {
        bias.extend(buckets.iter().map(|bucket| table[bucket * heads + head]));
    }
    Array::new(&[1, heads, len, len], bias)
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
        let x = self
            .self_attention
            .forward(&h, &h, Some(position_bias), x)?;
        self.dense_relu_dense.forward(&x.norm(&self.mlp_norm)?, &x)
    }
}

/// A prompt through T5.
pub(super) struct T5PromptEncoder {
    tokenizer: Tokenizer,
    t5: T5Encoder,
    /// By chunk length.
    graphs: GraphCache<usize>,
}

impl T5PromptEncoder {
    pub fn load(weights: &Component) -> Result<Self> {
        SCHEMA.check_config(weights)?;
        for module in ["decoder", "lm_head", "shared"] {
            weights.skip(module);
        }
        Ok(Self {
            t5: T5Encoder::load(&weights.params())?,
            tokenizer: Tokenizer::t5(&weights.label, weights.vocabulary.as_deref())?,
            graphs: GraphCache::default(),
        })
    }

    pub fn hidden_size(&self) -> usize {
        self.t5.shared.columns()
    }

    /// The prompt in chunks of `len` tokens.
    pub fn encode(&self, runtime: &dyn Runtime, prompt: &Prompt, len: usize) -> Result<Array> {
        let graph = self.graphs.get_or_trace(len, |_| self.trace(len))?;
        let table = &self.t5.relative_attention_bias;
        let table = runtime.gather_rows(table, &Vec::from_iter(0..BUCKETS))?;
        let mut session = runtime.bind(&graph, vec![position_bias(&table.data, len)])?;
        let mut encoded = Vec::new();
        for chunk in t5_chunks(&self.tokenizer, prompt, len)? {
            let rows: Vec<usize> = chunk.ids.iter().map(|&id| id as usize).collect();
            let embeddings = runtime.gather_rows(&self.t5.shared, &rows)?;
            encoded.push(session.call(0, &[&embeddings])?);
        }
        Ok(Array::concat(&encoded, 1))
    }

    fn trace(&self, len: usize) -> Result<Graph> {
        let tracer = Tracer::new(Module::TEXT_ENCODER);
        tracer.set_min_dtype(DType::Bf16);
        let heads = self.t5.relative_attention_bias.columns();
        let position_bias = tracer.constant(&[1, heads, len, len]).keep_f32();
        let embeddings = tracer.input(&[1, len, self.hidden_size()]);
        tracer.end_entry_point(&[&self.t5.run(embeddings, &position_bias)?]);
        tracer.finish()
    }
}
