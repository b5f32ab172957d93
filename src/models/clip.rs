//! CLIP's text transformer (Radford et al. 2021).

use candle_core::Tensor;
use candle_nn::VarBuilder;
use serde::Deserialize;

use super::blocks::{Attention, Mlp, MlpIn};
use super::config::Config;
use super::eager::embed_tokens;
use crate::error::Result;
use crate::ops::{Activation, AttentionConfig, Linear, Norm, Ops};
use crate::weights::{Component, Params, Schema, Weight};

/// The sizes of a [`Clip`]. The default is Stable Diffusion 1.5's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct ClipConfig {
    pub(super) vocab_size: usize,
    pub(super) max_position_embeddings: usize,
    pub(super) hidden_size: usize,
    pub(super) intermediate_size: usize,
    pub(super) num_hidden_layers: usize,
    pub(super) num_attention_heads: usize,
    pub(super) hidden_act: String,
    pub(super) layer_norm_eps: f32,
}

impl Default for ClipConfig {
    fn default() -> Self {
        Self {
            vocab_size: 49408,
            max_position_embeddings: 77,
            hidden_size: 768,
            intermediate_size: 3072,
            num_hidden_layers: 12,
            num_attention_heads: 12,
            hidden_act: "quick_gelu".into(),
            layer_norm_eps: 1e-5,
        }
    }
}

impl ClipConfig {
    /// Reads the text of a transformers `config.json`.
    pub fn from_json(json: &str) -> Result<Self> {
        Self::from_text(json)
    }
}

impl Config for ClipConfig {
    const SCHEMA: Schema = Schema {
        is_open: true,
        ..Schema::EMPTY
    };

    fn from_shapes(weights: &Component) -> Result<Self> {
        let tokens = "text_model.embeddings.token_embedding.weight";
        let hidden_size = weights.dim(tokens, 1)?;
        Ok(Self {
            vocab_size: weights.dim(tokens, 0)?,
            hidden_size,
            intermediate_size: weights.dim("text_model.encoder.layers.0.mlp.fc1.weight", 0)?,
            num_hidden_layers: weights.count(|layer| format!("text_model.encoder.layers.{layer}")),
            num_attention_heads: hidden_size.div_ceil(64),
            // OpenCLIP's models are the wider ones.
            hidden_act: if hidden_size > 768 {
                "gelu"
            } else {
                "quick_gelu"
            }
            .into(),
            ..Self::default()
        })
    }
}

/// CLIP's text encoder.
#[derive(Debug)]
pub struct Clip {
    pub(super) token_embedding: Weight,
    pub(super) position_embedding: Weight,
    layers: Vec<EncoderLayer>,
    pub(super) final_layer_norm: Norm,
}

impl Clip {
    /// Loads the weights of transformers' `CLIPTextModel`.
    pub fn new(config: &ClipConfig, weights: &VarBuilder) -> Result<Self> {
        Self::load(config, &Params::new(weights))
    }

    /// Encodes integer `ids`, `[batch, tokens]`, as `[batch, tokens, width]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let hidden_states = self.hidden_states(ids)?;
        Ops::norm(&hidden_states[self.layers.len()], &self.final_layer_norm)
    }

    /// The embeddings and then each layer's output, without the final norm, as transformers gives
    /// them. SDXL and Stable Diffusion 3 take the last but one.
    pub fn hidden_states(&self, ids: &Tensor) -> Result<Vec<Tensor>> {
        let tokens = embed_tokens(&self.token_embedding, ids)?;
        let positions = self.position_embedding.rows(0..ids.dim(1)?)?;
        self.run_layers(tokens.broadcast_add(&positions.tensor(ids.device())?)?)
    }

    pub(super) fn load(config: &ClipConfig, params: &Params) -> Result<Self> {
        let params = params.at("text_model");
        let dim = config.hidden_size;
        let table = |name, rows| params.at("embeddings").at(name).get("weight", &[rows, dim]);
        let layer =
            |params: &Params, _| EncoderLayer::load(config, params, &LayerNames::CLIP, true);
        Ok(Self {
            token_embedding: table("token_embedding", config.vocab_size)?,
            position_embedding: table("position_embedding", config.max_position_embeddings)?,
            layers: params.list("encoder.layers", config.num_hidden_layers, layer)?,
            final_layer_norm: Norm::layer(
                &params.at("final_layer_norm"),
                dim,
                config.layer_norm_eps,
            )?,
        })
    }

    /// `embeddings`, and then each layer's output.
    pub(super) fn run_layers<T: Ops>(&self, embeddings: T) -> Result<Vec<T>> {
        let mut hidden_states = vec![embeddings.keep_f32()];
        for (index, layer) in self.layers.iter().enumerate() {
            hidden_states.push(layer.forward(&hidden_states[index])?);
        }
        Ok(hidden_states)
    }
}

#[derive(Debug)]
pub(super) struct EncoderLayer {
    layer_norm1: Norm,
    self_attn: Attention,
    layer_norm2: Norm,
    mlp: Mlp,
}

/// What a layer's modules are called.
pub(super) struct LayerNames {
    norms: [&'static str; 2],
    /// The queries', keys', values' and output's.
    projections: [&'static str; 4],
    mlp: [&'static str; 2],
}

impl LayerNames {
    pub const CLIP: Self = Self {
        norms: ["layer_norm1", "layer_norm2"],
        projections: [
            "self_attn.q_proj",
            "self_attn.k_proj",
            "self_attn.v_proj",
            "self_attn.out_proj",
        ],
        mlp: ["mlp.fc1", "mlp.fc2"],
    };
    pub const VIT: Self = Self {
        norms: ["layernorm_before", "layernorm_after"],
        projections: [
            "attention.attention.query",
            "attention.attention.key",
            "attention.attention.value",
            "attention.output.dense",
        ],
        mlp: ["intermediate.dense", "output.dense"],
    };
}

impl EncoderLayer {
    pub fn load(
        config: &ClipConfig,
        params: &Params,
        names: &LayerNames,
        causal: bool,
    ) -> Result<Self> {
        let dim = config.hidden_size;
        let inner_dim = config.intermediate_size;
        let activation = match &*config.hidden_act {
            "quick_gelu" => Activation::QuickGelu,
            "gelu" => Activation::Gelu,
            other => return Err(params.error(format!("the activation {other:?} is not supported"))),
        };
        let projection =
            |index: usize| Linear::load(&params.at(names.projections[index]), dim, dim);
        let norm =
            |index: usize| Norm::layer(&params.at(names.norms[index]), dim, config.layer_norm_eps);
        Ok(Self {
            layer_norm1: norm(0)?,
            self_attn: Attention {
                to_q: projection(0)?,
                to_k: projection(1)?,
                to_v: projection(2)?,
                to_out: projection(3)?,
                config: AttentionConfig {
                    causal,
                    ..AttentionConfig::new(config.num_attention_heads)
                },
            },
            layer_norm2: norm(1)?,
            mlp: Mlp {
                mlp_in: MlpIn {
                    gate_proj: Linear::load(&params.at(names.mlp[0]), dim, inner_dim)?,
                    up_proj: None,
                    activation,
                },
                down_proj: Linear::load(&params.at(names.mlp[1]), inner_dim, dim)?,
            },
        })
    }

    pub fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let h = x.norm(&self.layer_norm1)?;
        let x = self.self_attn.forward(&h, &h, None, x)?;
        self.mlp.forward(&x.norm(&self.layer_norm2)?, &x)
    }
}
