//! The Qwen language models, as text encoders: Qwen3 (Yang et al. 2025), and Qwen2.5, which has biases
//! on its queries, keys and values in place of their norms.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::{Mlp, load_linear};
use super::eager::{embed_tokens, f32_tensor};
use super::embeddings::{RopeAxis, rope_table};
use crate::error::Result;
use crate::ops::{Activation, Array, AttentionConfig, Dims, Linear, Norm, Ops, RopeLayout};
use crate::weights::{Params, Weight};

pub(super) const EPS: f32 = 1e-6;
/// The layers whose outputs FLUX.2 Klein takes, counted from 1.
pub(super) const KLEIN_LAYERS: [usize; 3] = [9, 18, 27];
/// Added to a padding key's score. It is finite in every dtype.
pub(super) const MASKED: f32 = -30_000.0;

/// The text encoder of FLUX.2 Klein. Its activations overflow f16.
#[derive(Debug)]
pub struct Qwen3Encoder(LanguageModel);

impl Qwen3Encoder {
    /// Loads the first 27 layers of transformers' `Qwen3ForCausalLM`. Its sizes are taken from the
    /// weights' shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        LanguageModel::load(&Params::new(weights), KLEIN_LAYERS[2], None).map(Self)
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
        let rope = f32_tensor(self.0.rope_table(0..tokens), ids)?;
        let embeddings = embed_tokens(&self.0.embed_tokens, ids)?;
        self.0.run(embeddings, &rope, Some(&mask), &KLEIN_LAYERS)
    }
}

/// A model's embeddings and its first layers.
#[derive(Debug)]
pub(super) struct LanguageModel {
    pub embed_tokens: Weight,
    layers: Vec<DecoderLayer>,
    pub head_dim: usize,
}

impl LanguageModel {
    /// No shape shows Qwen2.5's `head_dim`, so it has to be given.
    pub fn load(params: &Params, depth: usize, head_dim: Option<usize>) -> Result<Self> {
        let table = "model.embed_tokens.weight";
        let vocab_size = params.dim(table, 0)?;
        let hidden_size = params.dim(table, 1)?;
        let is_qwen3 = head_dim.is_none();
        let head_dim = match head_dim {
            Some(head_dim) => head_dim,
            None => params.dim("model.layers.0.self_attn.q_norm.weight", 0)?,
        };
        let layer =
            |params: &Params, _| DecoderLayer::load(params, hidden_size, head_dim, is_qwen3);
        Ok(Self {
            embed_tokens: params.get(table, &[vocab_size, hidden_size])?,
            layers: params.list("model.layers", depth, layer)?,
            head_dim,
        })
    }

    pub fn hidden_size(&self) -> usize {
        self.embed_tokens.columns()
    }

    pub fn rope_table(&self, positions: impl IntoIterator<Item = usize>) -> Array {
        let ids = Vec::from_iter(positions.into_iter().map(|position| [position as isize]));
        let axis = RopeAxis {
            dim: self.head_dim,
            period: None,
        };
        rope_table(&ids, &[axis], 1e6)
    }

    /// The outputs of `output_layers`, counted from 1, side by side.
    ///
    /// `mask` is `[batch, 1, 1, keys]`. The tokens after the first `keys` are all padding.
    pub fn run<T: Ops>(
        &self,
        embeddings: T,
        rope: &T,
        mask: Option<&T>,
        output_layers: &[usize],
    ) -> Result<T> {
        let mut x = embeddings.keep_f32();
        let mut outputs = Vec::new();
        for (number, layer) in (1..).zip(&self.layers) {
            x = layer.forward(&x, rope, mask)?;
            if output_layers.contains(&number) {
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
    q_norm: Option<Norm>,
    k_norm: Option<Norm>,
    o_proj: Linear,
    attention: AttentionConfig,
    post_attention_layernorm: Norm,
    mlp: Mlp,
}

impl DecoderLayer {
    fn load(params: &Params, hidden_size: usize, head_dim: usize, is_qwen3: bool) -> Result<Self> {
        let attention = params.at("self_attn");
        let mlp = params.at("mlp");
        let q_dim = attention.dim("o_proj.weight", 1)?;
        let kv_dim = attention.dim("k_proj.weight", 0)?;
        let projection = |name, dim| load_linear(&attention.at(name), hidden_size, dim, !is_qwen3);
        let head_norm = |name| is_qwen3.then(|| Norm::rms(&attention.at(name), head_dim, EPS));
        let layernorm = |name| Norm::rms(&params.at(name), hidden_size, EPS);
        Ok(Self {
            input_layernorm: layernorm("input_layernorm")?,
            q_proj: projection("q_proj", q_dim)?,
            k_proj: projection("k_proj", kv_dim)?,
            v_proj: projection("v_proj", kv_dim)?,
            q_norm: head_norm("q_norm").transpose()?,
            k_norm: head_norm("k_norm").transpose()?,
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

    fn forward<T: Ops>(&self, x: &T, rope: &T, mask: Option<&T>) -> Result<T> {
        let rotated = |x: T, norm: &Option<Norm>, rope: &T| match norm {
            Some(norm) => x.norm(norm)?.rope(rope, RopeLayout::HalfSplit),
            None => x.rope(rope, RopeLayout::HalfSplit),
        };
        let h = x.norm(&self.input_layernorm)?;
        let q = rotated(h.linear(&self.q_proj)?, &self.q_norm, rope)?;

        let keys = 0..mask.map_or(x.dims()[1], |mask| mask.dims().width());
        let h = h.narrow(1, keys.clone())?;
        let k = rotated(
            h.linear(&self.k_proj)?,
            &self.k_norm,
            &rope.narrow(0, keys)?,
        )?;
        let v = h.linear(&self.v_proj)?;

        let attn = q.attention(&k, &v, mask, self.attention)?;
        let x = attn.linear_add(&self.o_proj, x)?;
        self.mlp
            .forward(&x.norm(&self.post_attention_layernorm)?, &x)
    }
}
