//! Qwen3 (Yang et al. 2025) as FLUX.2 Klein's text encoder.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::Mlp;
use super::eager::{embed_tokens, f32_tensor};
use super::embeddings::{RopeAxis, rope_table};
use crate::error::Result;
use crate::ops::{Activation, Array, AttentionConfig, Dims, Linear, Norm, Ops, RopeLayout};
use crate::plan::{DType, Graph, GraphCache, Module, Runtime, Tracer};
use crate::text::{Prompt, Tokenizer, qwen_chat_chunk};
use crate::weights::{Component, Params, Schema, Weight};

const EPS: f32 = 1e-6;
const ROPE_THETA: f64 = 1e6;
/// The layers whose outputs are used, counted from 1. Those after the last are never loaded.
const OUTPUT_LAYERS: [usize; 3] = [9, 18, 27];
const DEPTH: usize = OUTPUT_LAYERS[2];
/// Prompts are padded to this many tokens, and the denoiser sees the padding.
const MIN_TOKENS: usize = 512;
/// Keys are computed for a multiple of this many tokens, so that most prompts share one graph.
const KEY_BUCKET: usize = 64;
/// Added to a padding key's score. It is finite in every dtype.
const MASKED: f32 = -30_000.0;

const SCHEMA: Schema = Schema {
    fixed: &[
        ("hidden_act", "\"silu\""),
        ("rms_norm_eps", "1e-6"),
        (
            "rope_parameters",
            r#"{"rope_theta": 1e6, "rope_type": "default"}"#,
        ),
        ("rope_scaling", "null"),
        ("rope_theta", "1e6"),
        ("use_sliding_window", "false"),
    ],
    is_open: true,
    ..Schema::EMPTY
};

/// The text encoder of FLUX.2 Klein. Its activations overflow f16.
#[derive(Debug)]
pub struct Qwen3Encoder {
    embed_tokens: Weight,
    layers: Vec<DecoderLayer>,
    head_dim: usize,
}

impl Qwen3Encoder {
    /// Loads the first 27 layers of transformers' `Qwen3ForCausalLM`. Its sizes are taken from the
    /// weights' shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// The outputs of layers 9, 18 and 27 side by side, `[batch, tokens, 3 · hidden size]`.
    ///
    /// `ids` are integers, `[batch, tokens]`. `attention_mask` has the same shape, with 1 for a
    /// token and 0 for the padding that follows.
    pub fn forward(&self, ids: &Tensor, attention_mask: &Tensor) -> Result<Tensor> {
        let (batch, tokens) = ids.dims2()?;
        let masked = f64::from(MASKED);
        let mask = attention_mask
            .to_dtype(candle_core::DType::F32)?
            .affine(-masked, masked)?;
        let mask = Tensor::reshape(&mask, (batch, 1, 1, tokens))?;
        let rope = f32_tensor(self.rope_table(tokens), ids)?;
        self.run(embed_tokens(&self.embed_tokens, ids)?, &rope, &mask)
    }

    fn load(params: &Params) -> Result<Self> {
        let table = "model.embed_tokens.weight";
        let vocab_size = params.dim(table, 0)?;
        let hidden_size = params.dim(table, 1)?;
        let head_dim = params.dim("model.layers.0.self_attn.q_norm.weight", 0)?;
        let layer = |params: &Params, _| DecoderLayer::load(params, hidden_size, head_dim);
        Ok(Self {
            embed_tokens: params.get(table, &[vocab_size, hidden_size])?,
            layers: params.list("model.layers", DEPTH, layer)?,
            head_dim,
        })
    }

    fn rope_table(&self, tokens: usize) -> Array {
        let ids: Vec<[usize; 1]> = (0..tokens).map(|position| [position]).collect();
        let axis = RopeAxis {
            dim: self.head_dim,
            period: None,
        };
        rope_table(&ids, &[axis], ROPE_THETA)
    }

    /// `mask` is `[batch, 1, 1, keys]`. The tokens after the first `keys` are all padding.
    fn run<T: Ops>(&self, embeddings: T, rope: &T, mask: &T) -> Result<T> {
        let mut x = embeddings.keep_f32();
        let mut outputs = Vec::new();
        for (number, layer) in (1..).zip(&self.layers) {
            x = layer.forward(&x, rope, mask)?;
            if OUTPUT_LAYERS.contains(&number) {
                outputs.push(x.clone());
            }
        }
        T::concat(&Vec::from_iter(&outputs), 2)
    }
}

#[derive(Debug)]
struct DecoderLayer {
    input_layernorm: Norm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    q_norm: Norm,
    k_norm: Norm,
    o_proj: Linear,
    attention: AttentionConfig,
    post_attention_layernorm: Norm,
    mlp: Mlp,
}

impl DecoderLayer {
    fn load(params: &Params, hidden_size: usize, head_dim: usize) -> Result<Self> {
        let attention = params.at("self_attn");
        let mlp = params.at("mlp");
        let q_dim = attention.dim("o_proj.weight", 1)?;
        let kv_dim = attention.dim("k_proj.weight", 0)?;
        let projection = |name, dim| Linear::load_no_bias(&attention.at(name), hidden_size, dim);
        let layernorm = |name| Norm::rms(&params.at(name), hidden_size, EPS);
        Ok(Self {
            input_layernorm: layernorm("input_layernorm")?,
            q_proj: projection("q_proj", q_dim)?,
            k_proj: projection("k_proj", kv_dim)?,
            v_proj: projection("v_proj", kv_dim)?,
            q_norm: Norm::rms(&attention.at("q_norm"), head_dim, EPS)?,
            k_norm: Norm::rms(&attention.at("k_norm"), head_dim, EPS)?,
            o_proj: Linear::load_no_bias(&attention.at("o_proj"), q_dim, hidden_size)?,
            attention: AttentionConfig::new(q_dim / head_dim).causal(),
            post_attention_layernorm: layernorm("post_attention_layernorm")?,
            mlp: Mlp::load_gated(
                &mlp.at("gate_proj"),
                &mlp.at("up_proj"),
                &mlp.at("down_proj"),
                hidden_size,
                Activation::Silu,
            )?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, rope: &T, mask: &T) -> Result<T> {
        let h = x.norm(&self.input_layernorm)?;
        let q = h.linear(&self.q_proj)?.norm(&self.q_norm)?;
        let q = q.rope(rope, RopeLayout::HalfSplit)?;

        let keys = 0..mask.dims().width();
        let h = h.narrow(1, keys.clone())?;
        let k = h.linear(&self.k_proj)?.norm(&self.k_norm)?;
        let k = k.rope(&rope.narrow(0, keys)?, RopeLayout::HalfSplit)?;
        let v = h.linear(&self.v_proj)?;

        let attn = q.attention(&k, &v, Some(mask), self.attention)?;
        let x = attn.linear_add(&self.o_proj, x)?;
        self.mlp
            .forward(&x.norm(&self.post_attention_layernorm)?, &x)
    }
}

#[derive(PartialEq)]
struct GraphKey {
    tokens: usize,
    keys: usize,
}

/// A prompt through Qwen3.
pub(super) struct Qwen3PromptEncoder {
    tokenizer: Tokenizer,
    qwen: Qwen3Encoder,
    graphs: GraphCache<GraphKey>,
}

impl Qwen3PromptEncoder {
    pub fn load(weights: &Component) -> Result<Self> {
        SCHEMA.check_config(weights)?;
        for index in DEPTH..weights.count(|index| format!("model.layers.{index}")) {
            weights.skip(&format!("model.layers.{index}"));
        }
        weights.skip("model.norm");
        weights.skip("lm_head");
        Ok(Self {
            qwen: Qwen3Encoder::load(&weights.params())?,
            tokenizer: Tokenizer::qwen(&weights.label, weights.vocabulary.as_deref())?,
            graphs: GraphCache::default(),
        })
    }

    pub fn output_dim(&self) -> usize {
        OUTPUT_LAYERS.len() * self.qwen.embed_tokens.columns()
    }

    pub fn encode(&self, runtime: &dyn Runtime, prompt: &Prompt) -> Result<Array> {
        let (chunk, unpadded_len) = qwen_chat_chunk(&self.tokenizer, prompt, MIN_TOKENS)?;
        let tokens = chunk.ids.len();
        let keys = unpadded_len.next_multiple_of(KEY_BUCKET).min(tokens);
        let graph = self
            .graphs
            .get_or_trace(GraphKey { tokens, keys }, |key| self.trace(key))?;
        let mut mask = Array::filled(&[1, 1, 1, keys], 0.0);
        mask.data[unpadded_len..].fill(MASKED);
        let mut session = runtime.bind(&graph, vec![self.qwen.rope_table(tokens), mask])?;

        let rows: Vec<usize> = chunk.ids.iter().map(|&id| id as usize).collect();
        let embeddings = runtime.gather_rows(&self.qwen.embed_tokens, &rows)?;
        session.call(0, &[&embeddings])
    }

    fn trace(&self, key: &GraphKey) -> Result<Graph> {
        let tracer = Tracer::new(Module::TEXT_ENCODER);
        tracer.set_min_dtype(DType::Bf16);
        let rope = tracer
            .constant(&[key.tokens, self.qwen.head_dim / 2 * 2])
            .keep_f32();
        let mask = tracer.constant(&[1, 1, 1, key.keys]);
        let embeddings = tracer.input(&[1, key.tokens, self.qwen.embed_tokens.columns()]);
        tracer.end_entry_point(&[&self.qwen.run(embeddings, &rope, &mask)?]);
        tracer.finish()
    }
}
