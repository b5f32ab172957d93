//! The blocks of the UNet.

use super::UNetConfig;
use super::blocks::{Attention, GatedMlp, ResBlock};
use crate::error::Result;
use crate::ops::{Activation, GroupNorm, Heads, Linear, Norm, Ops};
use crate::weights::Params;

/// A residual block that takes the timestep, and at most levels a transformer.
#[derive(Debug)]
pub(super) struct Block {
    time: Linear,
    residual: ResBlock,
    transformer: Option<Transformer>,
}

impl Block {
    pub fn load(
        config: &UNetConfig,
        params: &Params,
        index: usize,
        inputs: usize,
        level: usize,
        attends: bool,
    ) -> Result<Self> {
        let (residual, outputs) = (params.at("resnets").at(index), config.block_out_channels[level]);
        Ok(Self {
            residual: ResBlock::load(&residual, inputs, outputs, config.norm_num_groups, config.norm_eps)?,
            time: Linear::load(&residual.at("time_emb_proj"), 4 * config.block_out_channels[0], outputs)?,
            transformer: attends
                .then(|| Transformer::load(config, &params.at("attentions").at(index), level))
                .transpose()?,
        })
    }

    /// `time` has been through its SiLU.
    pub fn forward<T: Ops>(&self, x: &T, time: &T, context: &T) -> Result<T> {
        let x = self.residual.forward(x, Some(&time.linear(&self.time)?))?;
        self.transformer.iter().try_fold(x, |x, transformer| transformer.forward(&x, context))
    }
}

/// A transformer over the pixels.
#[derive(Debug)]
struct Transformer {
    norm: GroupNorm,
    project_in: Linear,
    layers: Vec<TransformerLayer>,
    project_out: Linear,
}

impl Transformer {
    fn load(config: &UNetConfig, params: &Params, level: usize) -> Result<Self> {
        let (width, heads) = (config.block_out_channels[level], Heads::new(config.attention_head_dim.at(level)));
        let layer = |params: &Params, _| TransformerLayer::load(params, width, config.cross_attention_dim, heads);
        Ok(Self {
            norm: GroupNorm::load(&params.at("norm"), width, config.norm_num_groups, 1e-6)?,
            project_in: Linear::load(&params.at("proj_in"), width, width)?,
            layers: params.list("transformer_blocks", config.transformer_layers_per_block.at(level), layer)?,
            project_out: Linear::load(&params.at("proj_out"), width, width)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, context: &T) -> Result<T> {
        let h = x.group_norm(&self.norm)?.linear(&self.project_in)?;
        self.layers.iter().try_fold(h, |h, layer| layer.forward(&h, context))?.linear_add(&self.project_out, x)
    }
}

/// Self-attention, attention to the text, and a GEGLU feed-forward (Shazeer 2020).
#[derive(Debug)]
struct TransformerLayer {
    norms: [Norm; 3],
    own: Attention,
    cross: Attention,
    mlp: GatedMlp,
}

impl TransformerLayer {
    fn load(params: &Params, width: usize, context: usize, heads: Heads) -> Result<Self> {
        let norm = |name| Norm::layer(&params.at(name), width, 1e-5);
        let attention = |params: Params, context| -> Result<_> {
            Ok(Attention {
                query: Linear::load_unbiased(&params.at("to_q"), width, width)?,
                key: Linear::load_unbiased(&params.at("to_k"), context, width)?,
                value: Linear::load_unbiased(&params.at("to_v"), context, width)?,
                out: Linear::load(&params.at("to_out.0"), width, width)?,
                heads,
            })
        };
        let wide = params.length("ff.net.2.weight", 1)?;
        let halves = Linear::load(&params.at("ff.net.0.proj"), width, 2 * wide)?.split(2)?;
        let contract = Linear::load(&params.at("ff.net.2"), wide, width)?;
        Ok(Self {
            norms: [norm("norm1")?, norm("norm2")?, norm("norm3")?],
            own: attention(params.at("attn1"), width)?,
            cross: attention(params.at("attn2"), context)?,
            mlp: GatedMlp { value: halves[0].clone(), gate: halves[1].clone(), contract, activation: Activation::Gelu },
        })
    }

    fn forward<T: Ops>(&self, x: &T, context: &T) -> Result<T> {
        let h = x.norm(&self.norms[0])?;
        let x = self.own.forward(&h, &h, x)?;
        let x = self.cross.forward(&x.norm(&self.norms[1])?, context, &x)?;
        self.mlp.forward(&x.norm(&self.norms[2])?, &x)
    }
}
