//! What a union ControlNet adds to a plain one: it is told which kind of picture it follows.

use super::blocks::{Mlp, MlpIn};
use super::embeddings::{MlpEmbedder, timestep_embedding};
use crate::error::{Error, Result};
use crate::ops::{Activation, Array, AttentionConfig, Linear, Norm, Ops};
use crate::plan::Runtime;
use crate::weights::{Params, Weight};

/// The kind of picture that a union ControlNet follows.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum ControlType {
    /// An OpenPose skeleton.
    Pose,
    /// A depth map.
    Depth,
    /// Thick lines: a scribble, or soft edges.
    Scribble,
    /// Thin lines: Canny edges, line art, or straight lines.
    Canny,
    /// A normal map.
    Normal,
    /// A segmentation map.
    Segment,
    /// A blurred or smaller copy of the result. Only the ProMax model has it.
    Tile,
    /// The result, black where it is to be redrawn. Only the ProMax model has it.
    Repaint,
}

/// A [`ControlType`], as the network takes it.
#[derive(Clone, PartialEq)]
pub(super) struct EmbeddedType<T> {
    /// `[1, 1, channels]`.
    pub task: T,
    /// A sinusoidal embedding of each element of its one-hot vector.
    pub one_hot: T,
}

#[derive(Debug)]
pub(super) struct Union {
    task_embedding: Weight,
    control_add_embedding: MlpEmbedder,
    layers: Vec<Layer>,
    spatial_ch_projs: Linear,
}

impl Union {
    pub fn load(params: &Params, channels: usize, time_embed_dim: usize) -> Result<Self> {
        let types = params.dim("task_embedding", 0)?;
        let embedder = params.at("control_add_embedding");
        // The misspelling is the authors'.
        let list = "transformer_layes";
        let depth = params.count(list, &["ln_1.weight"]);
        Ok(Self {
            task_embedding: params.get("task_embedding", &[types, channels])?,
            control_add_embedding: MlpEmbedder::load(&embedder, time_embed_dim, true)?,
            layers: params.list(list, depth, |params, _| Layer::load(params, channels))?,
            spatial_ch_projs: Linear::load(&params.at("spatial_ch_projs"), channels, channels)?,
        })
    }

    pub fn embed_type(
        &self,
        runtime: &dyn Runtime,
        kind: ControlType,
    ) -> Result<EmbeddedType<Array>> {
        let types = self.task_embedding.dims()[0];
        let index = kind as usize;
        if index >= types {
            let problem = format!("this union ControlNet was not trained for {kind}");
            return Err(Error::setting("control_type", problem));
        }
        let dim = self.control_add_embedding.in_dim() / types;
        let embed = |other| timestep_embedding(f64::from(other == index), dim);
        Ok(EmbeddedType {
            task: runtime.gather_rows(&self.task_embedding, &[index])?,
            one_hot: Array::concat(&Vec::from_iter((0..types).map(embed)), 1),
        })
    }

    /// What is added to the timestep's features.
    pub fn time_features<T: Ops>(&self, kind: &EmbeddedType<T>) -> Result<T> {
        self.control_add_embedding.forward(&kind.one_hot, None)
    }

    /// Shifts each channel of one embedded control picture.
    pub fn shift_hint<T: Ops>(&self, hint: &T, kind: &EmbeddedType<T>) -> Result<T> {
        let [_, height, width, channels] = hint.image_dims()?;
        let pixels = hint.reshape(&[1, height * width, channels])?;
        // A query of zeros attends to all pixels alike.
        let query = kind.task.zeros_like()?;
        let mean = query.attention(&pixels, &pixels, None, AttentionConfig::new(1))?;
        let mut x = mean.add_broadcast(&kind.task)?;
        for layer in &self.layers {
            x = layer.forward(&x)?;
        }
        hint.add_broadcast(&x.linear(&self.spatial_ch_projs)?)
    }
}

/// A transformer layer. The original attends along the batch, whose items have the same picture, so
/// its attention returns the value.
#[derive(Debug)]
struct Layer {
    ln_1: Norm,
    to_v: Linear,
    out_proj: Linear,
    ln_2: Norm,
    mlp: Mlp,
}

impl Layer {
    fn load(params: &Params, dim: usize) -> Result<Self> {
        let in_proj = Linear {
            weight: params.get("attn.in_proj_weight", &[3 * dim, dim])?,
            bias: Some(params.get("attn.in_proj_bias", &[3 * dim])?),
        };
        Ok(Self {
            ln_1: Norm::layer(&params.at("ln_1"), dim, 1e-5)?,
            to_v: in_proj.chunk(2, 3)?,
            out_proj: Linear::load(&params.at("attn.out_proj"), dim, dim)?,
            ln_2: Norm::layer(&params.at("ln_2"), dim, 1e-5)?,
            mlp: Mlp {
                mlp_in: MlpIn {
                    gate_proj: Linear::load(&params.at("mlp.c_fc"), dim, 4 * dim)?,
                    up_proj: None,
                    activation: Activation::QuickGelu,
                },
                down_proj: Linear::load(&params.at("mlp.c_proj"), 4 * dim, dim)?,
            },
        })
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let value = x.norm(&self.ln_1)?.linear(&self.to_v)?;
        let x = value.linear_add(&self.out_proj, x)?;
        self.mlp.forward(&x.norm(&self.ln_2)?, &x)
    }
}
