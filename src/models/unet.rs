//! The latent diffusion UNet (Rombach et al. 2022).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::{Attention, ResBlock, sinusoids};
use super::unet_config::{DownBlock, UNetConfig, UpBlock};
use crate::error::Result;
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, Conv, Finish, GroupNorm, Heads, Linear, Norm, Ops};
use crate::weights::Params;

/// The denoiser of Stable Diffusion.
#[derive(Debug)]
pub struct UNet {
    time: [Linear; 2],
    conv_in: Conv,
    down: Vec<Level>,
    middle: [Block; 2],
    up: Vec<Level>,
    norm_out: GroupNorm,
    conv_out: Conv,
}

impl UNet {
    /// Loads the weights of diffusers' `UNet2DConditionModel`.
    pub fn new(config: &UNetConfig, weights: &VarBuilder) -> Result<Self> {
        Self::load(config, &Params::new(weights))
    }

    /// The prediction for `latent`, `[batch, channels, height, width]`, given `context`, `[batch, tokens, width]`.
    /// Height and width must halve evenly at each level.
    pub fn forward(&self, latent: &Tensor, timestep: f64, context: &Tensor) -> Result<Tensor> {
        let Array { dims, data } = self.embed_time(timestep);
        let time = Tensor::from_vec(data, dims, latent.device())?.to_dtype(latent.dtype())?;
        channels_first(&self.predict(&channels_last(latent)?, &time, context)?)
    }

    pub(super) fn embed_time(&self, timestep: f64) -> Array {
        sinusoids(timestep, self.time[0].weight.dims()[1])
    }

    /// `time` is from [`UNet::embed_time`].
    pub(super) fn predict<T: Ops>(&self, latent: &T, time: &T, context: &T) -> Result<T> {
        let silu = || Finish::activate(Activation::Silu);
        let time = &time.linear_then(&self.time[0], silu())?.linear_then(&self.time[1], silu())?;
        let mut x = latent.conv(&self.conv_in)?;
        let mut skips = vec![x.clone()];
        for level in &self.down {
            for block in &level.blocks {
                x = block.forward(&x, time, context)?;
                skips.push(x.clone());
            }
            if let Some(downsample) = &level.resample {
                x = x.conv(downsample)?;
                skips.push(x.clone());
            }
        }
        for block in &self.middle {
            x = block.forward(&x, time, context)?;
        }
        let mut skips = skips.into_iter().rev();
        for level in &self.up {
            for (block, skip) in level.blocks.iter().zip(&mut skips) {
                x = block.forward(&x.concat(&skip, 3)?, time, context)?;
            }
            if let Some(upsample) = &level.resample {
                x = x.conv(upsample)?;
            }
        }
        x.group_norm_silu(&self.norm_out)?.conv(&self.conv_out)
    }

    pub(super) fn load(config: &UNetConfig, params: &Params) -> Result<Self> {
        let (widths, layers) = (&config.block_out_channels, config.layers_per_block);
        if widths.is_empty()
            || config.down_block_types.len() != widths.len()
            || config.up_block_types.len() != widths.len()
        {
            return Err(params.error("the UNet's lists of widths and of blocks differ in length, or are empty"));
        }
        let (first, deepest) = (widths[0], widths.len() - 1);
        let conv_in = Conv::load(&params.at("conv_in"), config.in_channels, first)?;
        // The widths of the values that the way down leaves for the way up.
        let (mut width, mut skips) = (first, vec![first]);
        let mut down = Vec::new();
        for (level, &outputs) in widths.iter().enumerate() {
            let (params, attends) =
                (params.at("down_blocks").at(level), config.down_block_types[level] == DownBlock::Attending);
            let inputs = |index| if index == 0 { width } else { outputs };
            let blocks = (0..layers).map(|index| Block::load(config, &params, index, inputs(index), level, attends));
            let halve = || Conv::load(&params.at("downsamplers.0.conv"), outputs, outputs).map(|conv| conv.halving(1));
            down.push(Level {
                blocks: blocks.collect::<Result<_>>()?,
                resample: (level < deepest).then(halve).transpose()?,
            });
            width = outputs;
            skips.extend(vec![width; layers + usize::from(level < deepest)]);
        }
        let middle = |index| Block::load(config, &params.at("mid_block"), index, width, deepest, index == 0);
        let middle = [middle(0)?, middle(1)?];
        let mut up = Vec::new();
        for (order, level) in (0..=deepest).rev().enumerate() {
            let (params, attends) =
                (params.at("up_blocks").at(order), config.up_block_types[order] == UpBlock::Attending);
            let mut blocks = Vec::new();
            for (index, skip) in skips.drain(skips.len() - layers - 1..).rev().enumerate() {
                blocks.push(Block::load(config, &params, index, width + skip, level, attends)?);
                width = widths[level];
            }
            let double = || Conv::load(&params.at("upsamplers.0.conv"), width, width).map(Conv::doubling);
            up.push(Level { blocks, resample: (level > 0).then(double).transpose()? });
        }
        Ok(Self {
            time: [
                Linear::load(&params.at("time_embedding.linear_1"), first, 4 * first)?,
                Linear::load(&params.at("time_embedding.linear_2"), 4 * first, 4 * first)?,
            ],
            conv_in,
            down,
            middle,
            up,
            norm_out: GroupNorm::load(&params.at("conv_norm_out"), first, config.norm_num_groups, config.norm_eps)?,
            conv_out: Conv::load(&params.at("conv_out"), first, config.out_channels)?,
        })
    }
}

/// The blocks at one resolution, and the change to the next.
#[derive(Debug)]
struct Level {
    blocks: Vec<Block>,
    resample: Option<Conv>,
}

#[derive(Debug)]
struct Block {
    time: Linear,
    residual: ResBlock,
    transformer: Option<Transformer>,
}

impl Block {
    fn load(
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
    fn forward<T: Ops>(&self, x: &T, time: &T, context: &T) -> Result<T> {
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
    value: Linear,
    gate: Linear,
    contract: Linear,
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
        let [value, gate] = Linear::load(&params.at("ff.net.0.proj"), width, 2 * wide)?.split()?;
        Ok(Self {
            norms: [norm("norm1")?, norm("norm2")?, norm("norm3")?],
            own: attention(params.at("attn1"), width)?,
            cross: attention(params.at("attn2"), context)?,
            value,
            gate,
            contract: Linear::load(&params.at("ff.net.2"), wide, width)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, context: &T) -> Result<T> {
        let h = x.norm(&self.norms[0])?;
        let x = self.own.forward(&h, &h, x)?;
        let x = self.cross.forward(&x.norm(&self.norms[1])?, context, &x)?;
        let h = x.norm(&self.norms[2])?;
        let gated = h.linear_then(&self.gate, Finish::activate(Activation::Gelu).times(&h.linear(&self.value)?))?;
        gated.linear_add(&self.contract, &x)
    }
}
