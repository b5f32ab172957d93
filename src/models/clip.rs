//! CLIP's text transformer (Radford et al. 2021).

use candle_core::Tensor;
use candle_nn::VarBuilder;
use serde::Deserialize;

use super::blocks::Attention;
use super::config::Config;
use crate::error::Result;
use crate::ops::{Activation, Finish, Heads, Linear, Norm, Ops};
use crate::weights::{Component, Params, Weight};

/// The sizes of a [`Clip`]. The default is Stable Diffusion 1.5's.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct ClipConfig {
    vocab_size: usize,
    max_position_embeddings: usize,
    pub(super) hidden_size: usize,
    intermediate_size: usize,
    pub(super) num_hidden_layers: usize,
    num_attention_heads: usize,
    hidden_act: String,
    layer_norm_eps: f32,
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
    const FIXED: &[(&str, &str)] = &[];

    fn from_shapes(weights: &Component) -> Result<Self> {
        let tokens = "text_model.embeddings.token_embedding.weight";
        let hidden_size = weights.length(tokens, 1)?;
        Ok(Self {
            vocab_size: weights.length(tokens, 0)?,
            hidden_size,
            intermediate_size: weights.length("text_model.encoder.layers.0.mlp.fc1.weight", 0)?,
            num_hidden_layers: weights.count(|layer| format!("text_model.encoder.layers.{layer}")),
            num_attention_heads: hidden_size.div_ceil(64),
            // OpenCLIP's models are the wider ones.
            hidden_act: if hidden_size > 768 { "gelu" } else { "quick_gelu" }.into(),
            ..Self::default()
        })
    }
}

/// CLIP's text encoder.
#[derive(Debug)]
pub struct Clip {
    pub(super) tokens: Weight,
    pub(super) positions: Weight,
    layers: Vec<Layer>,
    final_norm: Norm,
}

impl Clip {
    /// Loads the weights of transformers' `CLIPTextModel`.
    pub fn new(config: &ClipConfig, weights: &VarBuilder) -> Result<Self> {
        Self::load(config, &Params::new(weights))
    }

    /// Encodes whole-number `ids`, `[batch, tokens]`, as `[batch, tokens, width]`.
    pub fn forward(&self, ids: &Tensor) -> Result<Tensor> {
        let ((batch, len), device) = (ids.dims2()?, ids.device());
        let tokens = self.tokens.tensor(device)?.index_select(&ids.flatten_all()?, 0)?.reshape((batch, len, ()))?;
        let layers = self.layers(tokens.broadcast_add(&self.positions.rows(0..len)?.tensor(device)?)?)?;
        self.normalise(&layers[self.layers.len()])
    }

    pub(super) fn load(config: &ClipConfig, params: &Params) -> Result<Self> {
        let (params, width) = (params.at("text_model"), config.hidden_size);
        let embeddings = params.at("embeddings");
        Ok(Self {
            tokens: embeddings.get("token_embedding.weight", &[config.vocab_size, width])?,
            positions: embeddings.get("position_embedding.weight", &[config.max_position_embeddings, width])?,
            layers: params.list("encoder.layers", config.num_hidden_layers, |layer, _| Layer::load(config, layer))?,
            final_norm: Norm::layer(&params.at("final_layer_norm"), width, config.layer_norm_eps)?,
        })
    }

    /// The tokens' and positions' embeddings, and then each layer's output.
    pub(super) fn layers<T: Ops>(&self, embedded: T) -> Result<Vec<T>> {
        let mut outputs = vec![embedded];
        for (index, layer) in self.layers.iter().enumerate() {
            outputs.push(layer.forward(&outputs[index])?);
        }
        Ok(outputs)
    }

    pub(super) fn normalise<T: Ops>(&self, hidden: &T) -> Result<T> {
        hidden.norm(&self.final_norm)
    }
}

#[derive(Debug)]
struct Layer {
    norm1: Norm,
    attention: Attention,
    norm2: Norm,
    expand: Linear,
    activation: Activation,
    contract: Linear,
}

impl Layer {
    fn load(config: &ClipConfig, params: &Params) -> Result<Self> {
        let (width, wide, eps) = (config.hidden_size, config.intermediate_size, config.layer_norm_eps);
        let heads = Heads::new(config.num_attention_heads).causal();
        Ok(Self {
            norm1: Norm::layer(&params.at("layer_norm1"), width, eps)?,
            attention: Attention::load(
                &params.at("self_attn"),
                ["q_proj", "k_proj", "v_proj", "out_proj"],
                width,
                heads,
            )?,
            norm2: Norm::layer(&params.at("layer_norm2"), width, eps)?,
            expand: Linear::load(&params.at("mlp.fc1"), width, wide)?,
            activation: match &*config.hidden_act {
                "quick_gelu" => Activation::QuickGelu,
                "gelu" => Activation::Gelu,
                other => return Err(params.error(format!("the activation {other:?} is not supported"))),
            },
            contract: Linear::load(&params.at("mlp.fc2"), wide, width)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let h = x.norm(&self.norm1)?;
        let x = self.attention.forward(&h, &h, x)?;
        x.norm(&self.norm2)?
            .linear_then(&self.expand, Finish::activate(self.activation))?
            .linear_add(&self.contract, &x)
    }
}
