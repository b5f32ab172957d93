//! The latent diffusion UNet (Rombach et al. 2022).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::eager::batch_tensor;
use super::embeddings::{MlpEmbedder, timestep_embedding};
use super::unet_blocks::{Layer, LayerSpec};
use super::unet_config::{DownBlock, UNetConfig, UpBlock};
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, Conv, Epilogue, GroupNorm, Ops};
use crate::weights::Params;

/// The denoiser of Stable Diffusion 1 and 2, SDXL and Marigold.
#[derive(Debug)]
pub struct UNet {
    pub(super) encoder: UNetEncoder,
    up_blocks: Vec<Block>,
    conv_norm_out: GroupNorm,
    conv_out: Conv,
}

#[derive(Clone)]
pub(super) struct UNetInputs<T> {
    pub latent: T,
    /// From [`UNetEncoder::embed_timestep`], with a row for each item of the batch.
    pub timestep: T,
    pub context: T,
    /// SDXL's pooled text and sizes.
    pub vector: Option<T>,
}

/// The layers at one resolution, and the downsampler or upsampler to the next.
#[derive(Debug)]
struct Block {
    layers: Vec<Layer>,
    resampler: Option<Conv>,
}

impl UNet {
    /// Loads the weights of diffusers' `UNet2DConditionModel`.
    pub fn new(config: &UNetConfig, weights: &VarBuilder) -> Result<Self> {
        Self::load(config, &Params::new(weights))
    }

    /// The prediction for `latent`, `[batch, channels, height, width]`, given `context`,
    /// `[batch, tokens, width]`. Height and width must halve evenly at each level.
    pub fn forward(&self, latent: &Tensor, timestep: f64, context: &Tensor) -> Result<Tensor> {
        self.forward_with(latent, timestep, context, None)
    }

    /// [`UNet::forward`] with SDXL's `vector`, `[batch, width]`: the pooled text, and then the
    /// embedded sizes.
    pub fn forward_with(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        vector: Option<&Tensor>,
    ) -> Result<Tensor> {
        let inputs = self
            .encoder
            .eager_inputs(latent, timestep, context, vector)?;
        channels_first(&self.predict(&inputs, Ok)?)
    }

    /// [`UNet::forward_with`], with the `residuals` of a [`ControlNet`](super::ControlNet).
    pub fn forward_with_residuals(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        vector: Option<&Tensor>,
        residuals: &[Tensor],
    ) -> Result<Tensor> {
        let needed = self.encoder.skip_channels.len();
        if residuals.len() != needed {
            let found = residuals.len();
            return Err(Error::Shape(format!(
                "the UNet takes {needed} residuals, not {found}"
            )));
        }
        let add_residuals = |skips: Vec<Tensor>| {
            let pairs = skips.iter().zip(residuals);
            pairs
                .map(|(skip, residual)| Ok((skip + channels_last(residual)?)?))
                .collect()
        };
        let inputs = self
            .encoder
            .eager_inputs(latent, timestep, context, vector)?;
        channels_first(&self.predict(&inputs, add_residuals)?)
    }

    pub(super) fn out_channels(&self) -> usize {
        self.conv_out.outputs()
    }

    /// `control` may change what the encoder gives.
    pub(super) fn predict<T: Ops>(
        &self,
        inputs: &UNetInputs<T>,
        control: impl FnOnce(Vec<T>) -> Result<Vec<T>>,
    ) -> Result<T> {
        let temb = self.encoder.time_features(inputs)?;
        let mut skips = control(self.encoder.forward(inputs, &temb, None)?)?;
        let mut x = skips.remove(skips.len() - 1);
        let mut skips = skips.into_iter().rev();
        for block in &self.up_blocks {
            for (layer, skip) in block.layers.iter().zip(&mut skips) {
                x = layer.forward(&T::concat(&[&x, &skip], 3)?, &temb, &inputs.context)?;
            }
            if let Some(upsampler) = &block.resampler {
                x = x.conv(upsampler)?;
            }
        }
        let x = x.group_norm_silu(&self.conv_norm_out)?;
        Ok(x.conv(&self.conv_out)?.keep_f32())
    }

    pub(super) fn load(config: &UNetConfig, params: &Params) -> Result<Self> {
        let encoder = UNetEncoder::load(config, params)?;
        let levels = config.block_out_channels.len();
        if config.up_block_types.len() != levels {
            return Err(params.error("the UNet's lists of widths and of blocks differ in length"));
        }
        let mut channels = config.block_out_channels[levels - 1];
        let mut skip_channels = encoder.skip_channels.iter().rev().skip(1);
        let mut up_blocks = Vec::new();
        for (position, level) in (0..levels).rev().enumerate() {
            let block = params.at("up_blocks").at(position);
            let mut layers = Vec::new();
            for (index, skip) in (0..=config.layers_per_block).zip(&mut skip_channels) {
                let spec = LayerSpec {
                    index,
                    level,
                    in_channels: channels + skip,
                    has_attention: config.up_block_types[position] == UpBlock::CrossAttn,
                };
                layers.push(Layer::load(config, &block, spec)?);
                channels = config.block_out_channels[level];
            }
            let mut resampler = None;
            if level > 0 {
                let conv = Conv::load(&block.at("upsamplers.0.conv"), channels, channels)?;
                resampler = Some(conv.with_upsampling());
            }
            up_blocks.push(Block { layers, resampler });
        }
        Ok(Self {
            encoder,
            up_blocks,
            conv_norm_out: config
                .group_norm()
                .load(&params.at("conv_norm_out"), channels)?,
            conv_out: Conv::load(&params.at("conv_out"), channels, config.out_channels)?,
        })
    }
}

/// The down blocks and the mid block, which a ControlNet has too.
#[derive(Debug)]
pub(super) struct UNetEncoder {
    time_embedding: MlpEmbedder,
    add_embedding: Option<MlpEmbedder>,
    conv_in: Conv,
    down_blocks: Vec<Block>,
    mid_block: Vec<Layer>,
    /// The channels of what [`UNetEncoder::forward`] gives.
    pub skip_channels: Vec<usize>,
    context_dim: usize,
}

impl UNetEncoder {
    pub fn load(config: &UNetConfig, params: &Params) -> Result<Self> {
        let levels = config.block_out_channels.len();
        if levels == 0 || config.layers_per_block == 0 || config.down_block_types.len() != levels {
            let problem = "the UNet's lists of widths and of blocks differ in length, or are empty";
            return Err(params.error(problem));
        }
        let mut channels = config.block_out_channels[0];
        let conv_in = Conv::load(&params.at("conv_in"), config.in_channels, channels)?;
        let mut skip_channels = vec![channels];
        let mut down_blocks = Vec::new();
        for level in 0..levels {
            let block = params.at("down_blocks").at(level);
            let mut layers = Vec::new();
            for index in 0..config.layers_per_block {
                let spec = LayerSpec {
                    index,
                    level,
                    in_channels: channels,
                    has_attention: config.down_block_types[level] == DownBlock::CrossAttn,
                };
                layers.push(Layer::load(config, &block, spec)?);
                channels = config.block_out_channels[level];
                skip_channels.push(channels);
            }
            let mut resampler = None;
            if level + 1 < levels {
                let conv = Conv::load(&block.at("downsamplers.0.conv"), channels, channels)?;
                resampler = Some(conv.with_stride(2));
            }
            // The downsampler's, or the mid block's.
            skip_channels.push(channels);
            down_blocks.push(Block { layers, resampler });
        }
        let mut mid_block = Vec::new();
        for index in 0..2 {
            let spec = LayerSpec {
                index,
                level: levels - 1,
                in_channels: channels,
                has_attention: index == 0,
            };
            mid_block.push(Layer::load(config, &params.at("mid_block"), spec)?);
        }
        let embedder = |name| MlpEmbedder::load(&params.at(name), config.time_embed_dim(), true);
        Ok(Self {
            time_embedding: embedder("time_embedding")?,
            add_embedding: match config.addition_embed_type {
                Some(_) => Some(embedder("add_embedding")?),
                None => None,
            },
            conv_in,
            down_blocks,
            mid_block,
            skip_channels,
            context_dim: config.cross_attention_dim,
        })
    }

    /// Whether both take the same conditions and give the same shapes.
    pub fn matches(&self, other: &Self) -> bool {
        self.skip_channels == other.skip_channels
            && self.context_dim == other.context_dim
            && self.vector_dim() == other.vector_dim()
    }

    pub fn vector_dim(&self) -> Option<usize> {
        self.add_embedding.as_ref().map(MlpEmbedder::in_dim)
    }

    pub fn embed_timestep(&self, timestep: f64) -> Array {
        timestep_embedding(timestep, self.time_embedding.in_dim())
    }

    pub fn eager_inputs(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        vector: Option<&Tensor>,
    ) -> Result<UNetInputs<Tensor>> {
        Ok(UNetInputs {
            latent: channels_last(latent)?,
            timestep: batch_tensor(&self.embed_timestep(timestep), latent)?,
            context: context.clone(),
            vector: vector.cloned(),
        })
    }

    /// The features that every layer takes, after their SiLU.
    pub fn time_features<T: Ops>(&self, inputs: &UNetInputs<T>) -> Result<T> {
        let added = match (&self.add_embedding, &inputs.vector) {
            (Some(add_embedding), Some(vector)) => Some(add_embedding.forward(vector, None)?),
            (None, None) => None,
            _ => {
                return Err(Error::Shape(
                    "SDXL's UNet takes a vector, and no other does".into(),
                ));
            }
        };
        let temb = self
            .time_embedding
            .forward(&inputs.timestep, added.as_ref())?;
        temb.activate(Activation::Silu)
    }

    /// The skip connections, and last the mid block's output. `hint` is added to the first.
    pub fn forward<T: Ops>(
        &self,
        inputs: &UNetInputs<T>,
        temb: &T,
        hint: Option<&T>,
    ) -> Result<Vec<T>> {
        let epilogue = Epilogue::none().with_residual(hint);
        let mut x = inputs.latent.conv_with(&self.conv_in, epilogue)?;
        let mut skips = vec![x.clone()];
        for block in &self.down_blocks {
            for layer in &block.layers {
                x = layer.forward(&x, temb, &inputs.context)?;
                skips.push(x.clone());
            }
            if let Some(downsampler) = &block.resampler {
                x = x.conv(downsampler)?;
                skips.push(x.clone());
            }
        }
        for layer in &self.mid_block {
            x = layer.forward(&x, temb, &inputs.context)?;
        }
        skips.push(x);
        Ok(skips)
    }
}
