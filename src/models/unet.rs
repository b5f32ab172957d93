//! The latent diffusion UNet (Rombach et al. 2022).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::blocks::{Embedder, sinusoids};
use super::unet_blocks::Block;
use super::unet_config::{DownBlock, UNetConfig, UpBlock};
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, Conv, Finish, GroupNorm, Ops};
use crate::weights::Params;

/// The denoiser of Stable Diffusion 1 and 2, SDXL and Marigold.
#[derive(Debug)]
pub struct UNet {
    pub(super) descent: Descent,
    up: Vec<Level>,
    norm_out: GroupNorm,
    conv_out: Conv,
}

#[derive(Clone)]
pub(super) struct Inputs<T> {
    pub latent: T,
    /// From [`Descent::embed_time`], with a row for each picture.
    pub time: T,
    pub context: T,
    /// SDXL's pooled text and sizes.
    pub vector: Option<T>,
}

/// The blocks at one resolution, and the change to the next.
#[derive(Debug)]
struct Level {
    blocks: Vec<Block>,
    resample: Option<Conv>,
}

impl UNet {
    /// Loads the weights of diffusers' `UNet2DConditionModel`.
    pub fn new(config: &UNetConfig, weights: &VarBuilder) -> Result<Self> {
        Self::load(config, &Params::new(weights))
    }

    /// The prediction for `latent`, `[batch, channels, height, width]`, given `context`, `[batch, tokens, width]`.
    /// Height and width must halve evenly at each level.
    pub fn forward(&self, latent: &Tensor, timestep: f64, context: &Tensor) -> Result<Tensor> {
        self.forward_with(latent, timestep, context, None)
    }

    /// [`UNet::forward`] with SDXL's `vector`, `[batch, width]`: the pooled text, then the embedded sizes.
    pub fn forward_with(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        vector: Option<&Tensor>,
    ) -> Result<Tensor> {
        let Array { dims, data } = self.descent.embed_time(timestep).repeated(latent.dim(0)?.max(1));
        let time = Tensor::from_vec(data, dims, latent.device())?.to_dtype(latent.dtype())?;
        let inputs = Inputs { latent: channels_last(latent)?, time, context: context.clone(), vector: vector.cloned() };
        channels_first(&self.predict(&inputs, Ok)?)
    }

    pub(super) fn out_channels(&self) -> usize {
        self.conv_out.weight.dims()[0]
    }

    /// `steer` may change what the way down leaves for the way up.
    pub(super) fn predict<T: Ops>(
        &self,
        inputs: &Inputs<T>,
        steer: impl FnOnce(Vec<T>) -> Result<Vec<T>>,
    ) -> Result<T> {
        let time = self.descent.time(inputs)?;
        let skips = steer(self.descent.forward(inputs, &time, None)?)?;
        let (mut x, mut skips) = (skips[skips.len() - 1].clone(), skips.iter().rev().skip(1));
        for level in &self.up {
            for (block, skip) in level.blocks.iter().zip(&mut skips) {
                x = block.forward(&x.concat(skip, 3)?, &time, &inputs.context)?;
            }
            x = level.resample.iter().try_fold(x, |x, upsample| x.conv(upsample))?;
        }
        x.group_norm_silu(&self.norm_out)?.conv(&self.conv_out)
    }

    pub(super) fn load(config: &UNetConfig, params: &Params) -> Result<Self> {
        let (descent, widths) = (Descent::load(config, params)?, &config.block_out_channels);
        if config.up_block_types.len() != widths.len() {
            return Err(params.error("the UNet's lists of widths and of blocks differ in length"));
        }
        let (mut width, mut skips, mut up) =
            (widths[widths.len() - 1], descent.widths.iter().rev().skip(1), Vec::new());
        for (order, level) in (0..widths.len()).rev().enumerate() {
            let (params, attends) =
                (params.at("up_blocks").at(order), config.up_block_types[order] == UpBlock::Attending);
            let mut blocks = Vec::new();
            for (index, skip) in (0..=config.layers_per_block).zip(&mut skips) {
                blocks.push(Block::load(config, &params, index, width + skip, level, attends)?);
                width = widths[level];
            }
            let double = || Conv::load(&params.at("upsamplers.0.conv"), width, width).map(Conv::doubling);
            up.push(Level { blocks, resample: (level > 0).then(double).transpose()? });
        }
        Ok(Self {
            descent,
            up,
            norm_out: GroupNorm::load(&params.at("conv_norm_out"), width, config.norm_num_groups, config.norm_eps)?,
            conv_out: Conv::load(&params.at("conv_out"), width, config.out_channels)?,
        })
    }
}

/// The way down and the middle, which a ControlNet has too.
#[derive(Debug)]
pub(super) struct Descent {
    time: Embedder,
    vector: Option<Embedder>,
    conv_in: Conv,
    levels: Vec<Level>,
    middle: [Block; 2],
    /// The widths of what [`Descent::forward`] gives.
    pub widths: Vec<usize>,
    context_width: usize,
}

impl Descent {
    pub fn load(config: &UNetConfig, params: &Params) -> Result<Self> {
        let (outputs, layers) = (&config.block_out_channels, config.layers_per_block);
        if outputs.is_empty() || layers == 0 || config.down_block_types.len() != outputs.len() {
            return Err(params.error("the UNet's lists of widths and of blocks differ in length, or are empty"));
        }
        let (first, deepest) = (outputs[0], outputs.len() - 1);
        let conv_in = Conv::load(&params.at("conv_in"), config.in_channels, first)?;
        let (mut widths, mut levels) = (vec![first], Vec::new());
        for (level, &width) in outputs.iter().enumerate() {
            let (params, attends) =
                (params.at("down_blocks").at(level), config.down_block_types[level] == DownBlock::Attending);
            let inputs = |index| if index == 0 { outputs[level.saturating_sub(1)] } else { width };
            let blocks = (0..layers).map(|index| Block::load(config, &params, index, inputs(index), level, attends));
            let halve = || Conv::load(&params.at("downsamplers.0.conv"), width, width).map(|conv| conv.halving(1));
            levels.push(Level {
                blocks: blocks.collect::<Result<_>>()?,
                resample: (level < deepest).then(halve).transpose()?,
            });
            // Each block's, and then the downsampler's or the middle's.
            widths.extend(vec![width; layers + 1]);
        }
        let middle = |index| Block::load(config, &params.at("mid_block"), index, outputs[deepest], deepest, index == 0);
        let embedder = |name| Embedder::load(&params.at(name), 4 * first, true);
        Ok(Self {
            time: embedder("time_embedding")?,
            vector: config.addition_embed_type.as_ref().map(|_| embedder("add_embedding")).transpose()?,
            conv_in,
            levels,
            middle: [middle(0)?, middle(1)?],
            widths,
            context_width: config.cross_attention_dim,
        })
    }

    /// Whether both take the same conditions and give the same shapes.
    pub fn matches(&self, other: &Self) -> bool {
        (&self.widths, self.context_width, self.vector_width())
            == (&other.widths, other.context_width, other.vector_width())
    }

    pub fn vector_width(&self) -> Option<usize> {
        self.vector.as_ref().map(Embedder::inputs)
    }

    pub fn embed_time(&self, timestep: f64) -> Array {
        sinusoids(timestep, self.time.inputs())
    }

    /// The features that every block takes.
    pub fn time<T: Ops>(&self, inputs: &Inputs<T>) -> Result<T> {
        let vector = match (&self.vector, &inputs.vector) {
            (Some(embedder), Some(vector)) => Some(embedder.forward(vector, None)?),
            (None, None) => None,
            _ => return Err(Error::Shape("SDXL's UNet takes a vector, and no other does".into())),
        };
        self.time.forward(&inputs.time, vector.as_ref())?.activate(Activation::Silu)
    }

    /// Every value that the way up joins in, and last the middle's. `hint` is added to the first.
    pub fn forward<T: Ops>(&self, inputs: &Inputs<T>, time: &T, hint: Option<&T>) -> Result<Vec<T>> {
        let mut x = inputs.latent.conv_then(&self.conv_in, Finish { addend: hint, ..Finish::none() })?;
        let mut skips = vec![x.clone()];
        for level in &self.levels {
            for block in &level.blocks {
                x = block.forward(&x, time, &inputs.context)?;
                skips.push(x.clone());
            }
            if let Some(downsample) = &level.resample {
                x = x.conv(downsample)?;
                skips.push(x.clone());
            }
        }
        skips.push(self.middle.iter().try_fold(x, |x, block| block.forward(&x, time, &inputs.context))?);
        Ok(skips)
    }
}
