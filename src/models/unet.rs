//! The latent diffusion UNet (Rombach et al. 2022).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::eager::batch_tensor;
use super::embeddings::{MlpEmbedder, lcm_guidance_embedding, timestep_embedding};
use super::ip_adapter::ImageAttention;
use super::unet_blocks::{Context, Layer};
use super::unet_config::UNetConfig;
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, Conv, Epilogue, GroupNorm, Linear, Ops};
use crate::weights::Params;

/// Step caching keeps what is concatenated with this skip connection, counted from the input.
const DEEP_FEATURES_DEPTH: usize = 1;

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
    pub context: Context<T>,
    /// SDXL's pooled text and sizes.
    pub vector: Option<T>,
    /// From [`UNetEncoder::embed_guidance`], with a row for each item of the batch.
    pub guidance: Option<T>,
}

/// The layers at one resolution, and the downsampler or upsampler to the next.
#[derive(Debug)]
struct Block {
    layers: Vec<Layer>,
    resampler: Option<Conv>,
}

impl UNet {
    /// Loads the weights of diffusers' `UNet2DConditionModel`. One that takes its guidance as an
    /// input runs only in an [`Engine`](crate::Engine).
    pub fn new(config: &UNetConfig, weights: &VarBuilder) -> Result<Self> {
        let params = Params::new(weights);
        if config.time_cond_proj_dim.is_some() {
            return Err(params.error("a UNet with a time_cond_proj_dim runs only in an engine"));
        }
        Self::load(config, &params)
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
        channels_first(&self.predict(&inputs, Ok, Ok)?)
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
        channels_first(&self.predict(&inputs, add_residuals, Ok)?)
    }

    pub(super) fn out_channels(&self) -> usize {
        self.conv_out.outputs()
    }

    /// Gives each cross-attention layer one of an IP-Adapter's. Returns whether they all fit.
    pub(super) fn add_image_attention(&mut self, attentions: Vec<ImageAttention>) -> bool {
        let blocks = self
            .encoder
            .down_blocks
            .iter_mut()
            .chain(&mut self.up_blocks);
        let layers = blocks.flat_map(|block| &mut block.layers);
        let layers = layers.chain(&mut self.encoder.mid_block);
        let transformer_blocks: Vec<_> = layers.flat_map(Layer::transformer_blocks).collect();
        transformer_blocks.len() == attentions.len()
            && std::iter::zip(transformer_blocks, attentions)
                .all(|(block, attention)| block.add_image_attention(attention))
    }

    /// `control` may change what the encoder gives, and `deep_features` what reaches the last
    /// layers.
    pub(super) fn predict<T: Ops>(
        &self,
        inputs: &UNetInputs<T>,
        control: impl FnOnce(Vec<T>) -> Result<Vec<T>>,
        mut deep_features: impl FnMut(T) -> Result<T>,
    ) -> Result<T> {
        let temb = self.encoder.time_features(inputs, None)?;
        let mut skips = control(self.encoder.forward(inputs, &temb, None)?)?;
        let mut x = skips.remove(skips.len() - 1);
        let mut skips = skips.into_iter().enumerate().rev();
        for block in &self.up_blocks {
            for (layer, (depth, skip)) in block.layers.iter().zip(&mut skips) {
                if depth == DEEP_FEATURES_DEPTH {
                    x = deep_features(x)?;
                }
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
            for (index, skip) in (0..=config.layers_per_block.at(level)).zip(&mut skip_channels) {
                let spec = config.up_layer(level, index);
                layers.push(Layer::load(config, &block, &spec, channels + skip)?);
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
    cond_proj: Option<Linear>,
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
        let has_empty_block = (0..levels).any(|level| config.layers_per_block.at(level) == 0);
        if levels == 0 || has_empty_block || config.down_block_types.len() != levels {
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
            for index in 0..config.layers_per_block.at(level) {
                let spec = config.down_layer(level, index);
                layers.push(Layer::load(config, &block, &spec, channels)?);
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
        for spec in config.mid_layers() {
            mid_block.push(Layer::load(
                config,
                &params.at("mid_block"),
                &spec,
                channels,
            )?);
        }
        let embedder = |name| MlpEmbedder::load(&params.at(name), config.time_embed_dim(), true);
        let time_embedding = embedder("time_embedding")?;
        let mut cond_proj = None;
        if let Some(dim) = config.time_cond_proj_dim {
            let params = params.at("time_embedding.cond_proj");
            cond_proj = Some(Linear::load_no_bias(&params, dim, time_embedding.in_dim())?);
        }
        Ok(Self {
            time_embedding,
            cond_proj,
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

    /// `None` unless it takes its guidance as an input.
    pub fn embed_guidance(&self, guidance: f32) -> Option<Array> {
        Some(lcm_guidance_embedding(
            guidance,
            self.cond_proj.as_ref()?.inputs(),
        ))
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
            context: Context {
                text: context.clone(),
                image: None,
            },
            vector: vector.cloned(),
            guidance: None,
        })
    }

    /// The features that every layer takes, after their SiLU. `addend` is added before that.
    pub fn time_features<T: Ops>(&self, inputs: &UNetInputs<T>, addend: Option<&T>) -> Result<T> {
        let added = match (&self.add_embedding, &inputs.vector) {
            (Some(add_embedding), Some(vector)) => Some(add_embedding.forward(vector, addend)?),
            (None, None) => addend.cloned(),
            _ => {
                return Err(Error::Shape(
                    "SDXL's UNet takes a vector, and no other does".into(),
                ));
            }
        };
        let mut timestep = inputs.timestep.clone();
        if let (Some(cond_proj), Some(guidance)) = (&self.cond_proj, &inputs.guidance) {
            timestep = guidance.linear_add(cond_proj, &timestep)?;
        }
        let temb = self.time_embedding.forward(&timestep, added.as_ref())?;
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
