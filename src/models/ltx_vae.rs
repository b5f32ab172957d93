//! LTX-Video's 3-D VAE, in its three generations: 0.9, 0.9.1, and 0.9.5 and later.
//!
//! The encoder is causal, and the decoder is not. Both pad in time by repeating the end frames. From
//! 0.9.1 on the decoder also denoises, at a timestep, and is run here at 0. The noise that 0.9.1's
//! can add between its layers is left out.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::embeddings::MlpEmbedder;
use super::video_blocks::{add_table, load_table};
use super::video_resampling::{Stride, add_channel_means, patchify, skip_frames, unpatchify};
use crate::error::Result;
use crate::ops::reference::{channels_first, video_channels_last};
use crate::ops::{Conv, Dims, Epilogue, Linear, Modulation, Norm, Ops};
use crate::weights::{Params, Weight};

const EPS: f32 = 1e-8;
const UPSAMPLING: Stride = Stride { frames: 2, side: 2 };

/// The VAE of LTX-Video.
#[derive(Debug)]
pub struct LtxVae {
    patch_size: usize,
    encoder: Half,
    decoder: Half,
}

impl LtxVae {
    /// Loads the weights of diffusers' `AutoencoderKLLTXVideo`. Its sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights), None)
    }

    /// The mean of the latent of `pixels`, `[batch, 3, 8n + 1, height, width]` in [−1, 1]. It is not
    /// standardised.
    pub fn encode(&self, pixels: &Tensor) -> Result<Tensor> {
        channels_first(&self.run_encoder(&video_channels_last(pixels)?)?)
    }

    /// The pixels of `latent`, `[batch, channels, frames, height, width]`, in about [−1, 1].
    pub fn decode(&self, latent: &Tensor) -> Result<Tensor> {
        channels_first(&self.run_decoder(&video_channels_last(latent)?)?)
    }

    /// No shape shows `upsample_residual`. By default the decoders that take a timestep have it.
    pub(super) fn load(params: &Params, upsample_residual: Option<bool>) -> Result<Self> {
        let decoder = params.at("decoder");
        let channels = params.dim("encoder.conv_out.conv.bias", 0)? - 1;
        let patch_size = (decoder.dim("conv_out.conv.bias", 0)? / 3).isqrt().max(1);
        let has_residual = upsample_residual.unwrap_or(decoder.contains("scale_shift_table"));
        let vae = Self {
            patch_size,
            encoder: Half::load_encoder(&params.at("encoder"), 3 * patch_size * patch_size)?,
            decoder: Half::load_decoder(&decoder, channels, has_residual)?,
        };
        if vae.encoder.stride() != vae.decoder.stride() {
            return Err(params.error("its encoder and its decoder resample differently"));
        }
        Ok(vae)
    }

    pub(super) fn latent_channels(&self) -> usize {
        self.decoder.conv_in.inputs()
    }

    pub(super) fn scale_factor(&self) -> usize {
        self.patch_size * self.decoder.stride().side
    }

    pub(super) fn frame_factor(&self) -> usize {
        self.decoder.stride().frames
    }

    pub(super) fn run_encoder<T: Ops>(&self, pixels: &T) -> Result<T> {
        let moments = self.encoder.forward(&patchify(pixels, self.patch_size)?)?;
        moments.narrow(4, 0..self.latent_channels())
    }

    pub(super) fn run_decoder<T: Ops>(&self, latent: &T) -> Result<T> {
        unpatchify(&self.decoder.forward(latent)?, self.patch_size)
    }
}

/// The copies of the first and of the last frame that a convolution sees.
#[derive(Clone, Copy, Debug)]
enum Padding {
    Causal,
    Centered,
}

impl Padding {
    fn conv<T: Ops>(self, x: &T, layer: &Conv, residual: Option<&T>) -> Result<T> {
        let first = x.narrow(1, 0..1)?;
        let last = skip_frames(x, x.dims()[1] - 1)?;
        let padded = match self {
            Self::Causal => T::concat(&[&first, &first, x], 1)?,
            Self::Centered => T::concat(&[&first, x, &last], 1)?,
        };
        padded.conv_with(layer, Epilogue::none().with_residual(residual))
    }
}

/// It has as many outputs as its bias.
fn load_conv(params: &Params, inputs: usize) -> Result<Conv> {
    let params = params.at("conv");
    Conv::load_3d(&params, inputs, params.dim("bias", 0)?, 3)
}

fn load_time_embedder(params: &Params, dim: usize) -> Result<Option<MlpEmbedder>> {
    let params = params.at("time_embedder.timestep_embedder");
    let load = || MlpEmbedder::load(&params, dim, true);
    params.contains("linear_1.weight").then(load).transpose()
}

fn embed_time<T: Ops>(embedder: Option<&MlpEmbedder>, like: &T) -> Result<Option<T>> {
    let embed = |embedder: &MlpEmbedder| embedder.forward(&embedder.zero_timestep(like)?, None);
    embedder.map(embed).transpose()
}

/// RMSNorm and SiLU. Between them come the shift and the scale that are pair `index` of `vectors`.
fn norm_silu<T: Ops>(x: &T, vectors: Option<&T>, index: usize) -> Result<T> {
    let dim = x.dims().width();
    let norm = Norm::rms_no_affine(dim, EPS);
    let Some(vectors) = vectors else {
        return x.norm_silu(&norm, None);
    };
    let vector = |index: usize| vectors.narrow(1, index * dim..(index + 1) * dim);
    let shift = &vector(2 * index)?;
    let scale = &vector(2 * index + 1)?;
    x.norm_silu(&norm, Some(Modulation { scale, shift }))
}

/// A timestep embedding plus a module's table.
fn modulation<T: Ops>(temb: Option<&T>, table: Option<&Weight>) -> Result<Option<T>> {
    temb.zip(table)
        .map(|(temb, table)| add_table(temb, table))
        .transpose()
}

#[derive(Debug)]
enum Layer {
    Resnets {
        time_embedder: Option<MlpEmbedder>,
        resnets: Vec<ResnetBlock>,
    },
    StridedConv(Conv),
    Downsampler {
        conv: Conv,
        stride: Stride,
    },
    Upsampler {
        conv: Conv,
        has_residual: bool,
    },
}

/// The layers of an encoder or a decoder, as they are loaded.
struct Layers {
    list: Vec<Layer>,
    channels: usize,
}

impl Layers {
    fn add_resnets(&mut self, block: &Params) -> Result<()> {
        let dim = self.channels;
        let time_embedder = load_time_embedder(block, 4 * dim)?;
        let count = block.count("resnets", &["conv1.conv.weight", "conv2.conv.weight"]);
        let load = |params: &Params, _| ResnetBlock::load(params, dim, time_embedder.is_some());
        self.list.push(Layer::Resnets {
            resnets: block.list("resnets", count, load)?,
            time_embedder,
        });
        Ok(())
    }

    /// The block that changes the channels, if there is one.
    fn add_resnet(&mut self, params: &Params) -> Result<()> {
        if params.contains("conv1.conv.weight") {
            let block = ResnetBlock::load(params, self.channels, false)?;
            self.channels = block.conv2.outputs();
            self.list.push(Layer::Resnets {
                time_embedder: None,
                resnets: vec![block],
            });
        }
        Ok(())
    }

    /// The ratio of the `next` block's channels to its convolution's tells along which axes it works.
    fn add_downsampler(&mut self, params: &Params, next: &Params) -> Result<()> {
        if params.contains("conv.weight") {
            let mut conv = load_conv(params, self.channels)?.with_stride(2);
            conv.time.stride = 2;
            self.channels = conv.outputs();
            self.list.push(Layer::StridedConv(conv));
        } else if params.contains("conv.conv.weight") {
            let conv = load_conv(&params.at("conv"), self.channels)?;
            self.channels = next.dim("resnets.0.conv1.conv.bias", 0)?;
            let stride = match self.channels / conv.outputs() {
                2 => Stride { frames: 2, side: 1 },
                4 => Stride { frames: 1, side: 2 },
                _ => UPSAMPLING,
            };
            self.list.push(Layer::Downsampler { conv, stride });
        }
        Ok(())
    }

    fn add_upsampler(&mut self, params: &Params, has_residual: bool) -> Result<()> {
        if params.contains("conv.conv.weight") {
            let conv = load_conv(&params.at("conv"), self.channels)?;
            self.channels = conv.outputs() / UPSAMPLING.volume();
            self.list.push(Layer::Upsampler { conv, has_residual });
        }
        Ok(())
    }
}

impl Layer {
    fn stride(&self) -> Stride {
        match self {
            Self::Resnets { .. } => Stride { frames: 1, side: 1 },
            Self::Downsampler { stride, .. } => *stride,
            Self::StridedConv(_) | Self::Upsampler { .. } => UPSAMPLING,
        }
    }

    fn forward<T: Ops>(&self, x: T, padding: Padding) -> Result<T> {
        match self {
            Self::Resnets {
                time_embedder,
                resnets,
            } => {
                let temb = embed_time(time_embedder.as_ref(), &x)?;
                let mut resnets = resnets.iter();
                resnets.try_fold(x, |x, block| block.forward(&x, temb.as_ref(), padding))
            }
            Self::StridedConv(conv) => padding.conv(&x, conv, None),
            Self::Downsampler { conv, stride } => {
                let first = x.narrow(1, 0..1)?;
                let mut parts = vec![&first; stride.frames - 1];
                parts.push(&x);
                let x = T::concat(&parts, 1)?;
                let y = stride.space_to_depth(&padding.conv(&x, conv, None)?)?;
                add_channel_means(y, &stride.space_to_depth(&x)?)
            }
            Self::Upsampler { conv, has_residual } => {
                let copies = vec![&x; conv.outputs() / conv.inputs()];
                let residual = has_residual.then(|| T::concat(&copies, 4)).transpose()?;
                let y = padding.conv(&x, conv, residual.as_ref())?;
                skip_frames(&UPSAMPLING.depth_to_space(&y)?, 1)
            }
        }
    }
}

/// The encoder or the decoder.
#[derive(Debug)]
struct Half {
    padding: Padding,
    conv_in: Conv,
    layers: Vec<Layer>,
    time_embedder: Option<MlpEmbedder>,
    scale_shift_table: Option<Weight>,
    conv_out: Conv,
}

fn blocks<'a>(params: &Params<'a>, name: &str) -> Vec<Params<'a>> {
    let blocks = (0..).map(|index| params.at(name).at(index));
    blocks
        .take_while(|block| block.contains("resnets.0.conv1.conv.weight"))
        .collect()
}

impl Half {
    fn load_encoder(params: &Params, inputs: usize) -> Result<Self> {
        Self::load(params, inputs, Padding::Causal, |layers| {
            let mut blocks = blocks(params, "down_blocks");
            blocks.push(params.at("mid_block"));
            for [block, next] in blocks.array_windows() {
                layers.add_resnets(block)?;
                layers.add_downsampler(&block.at("downsamplers.0"), next)?;
                layers.add_resnet(&block.at("conv_out"))?;
            }
            layers.add_resnets(&params.at("mid_block"))
        })
    }

    fn load_decoder(params: &Params, inputs: usize, has_residual: bool) -> Result<Self> {
        Self::load(params, inputs, Padding::Centered, |layers| {
            layers.add_resnets(&params.at("mid_block"))?;
            for block in blocks(params, "up_blocks") {
                layers.add_resnet(&block.at("conv_in"))?;
                layers.add_upsampler(&block.at("upsamplers.0"), has_residual)?;
                layers.add_resnets(&block)?;
            }
            Ok(())
        })
    }

    fn load(
        params: &Params,
        inputs: usize,
        padding: Padding,
        add_layers: impl FnOnce(&mut Layers) -> Result<()>,
    ) -> Result<Self> {
        let conv_in = load_conv(&params.at("conv_in"), inputs)?;
        let mut layers = Layers {
            list: Vec::new(),
            channels: conv_in.outputs(),
        };
        add_layers(&mut layers)?;
        let dim = layers.channels;
        let time_embedder = load_time_embedder(params, 2 * dim)?;
        let table = time_embedder.as_ref().map(|_| load_table(params, 2, dim));
        Ok(Self {
            padding,
            conv_in,
            layers: layers.list,
            scale_shift_table: table.transpose()?,
            time_embedder,
            conv_out: load_conv(&params.at("conv_out"), dim)?,
        })
    }

    fn stride(&self) -> Stride {
        Stride::product(self.layers.iter().map(Layer::stride))
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let mut x = self.padding.conv(x, &self.conv_in, None)?;
        for layer in &self.layers {
            x = layer.forward(x, self.padding)?;
        }
        let temb = embed_time(self.time_embedder.as_ref(), &x)?;
        let vectors = modulation(temb.as_ref(), self.scale_shift_table.as_ref())?;
        let x = norm_silu(&x, vectors.as_ref(), 0)?;
        self.padding.conv(&x, &self.conv_out, None)
    }
}

#[derive(Debug)]
struct ResnetBlock {
    scale_shift_table: Option<Weight>,
    conv1: Conv,
    conv2: Conv,
    /// `norm3` and `conv_shortcut`.
    shortcut: Option<(Norm, Linear)>,
}

impl ResnetBlock {
    fn load(params: &Params, inputs: usize, is_modulated: bool) -> Result<Self> {
        let conv1 = load_conv(&params.at("conv1"), inputs)?;
        let outputs = conv1.outputs();
        let shortcut = || -> Result<_> {
            let norm3 = Norm::layer(&params.at("norm3"), inputs, 1e-6)?;
            Ok((
                norm3,
                Linear::load(&params.at("conv_shortcut.conv"), inputs, outputs)?,
            ))
        };
        Ok(Self {
            scale_shift_table: is_modulated
                .then(|| load_table(params, 4, inputs))
                .transpose()?,
            conv1,
            conv2: load_conv(&params.at("conv2"), outputs)?,
            shortcut: (inputs != outputs).then(shortcut).transpose()?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, temb: Option<&T>, padding: Padding) -> Result<T> {
        let vectors = modulation(temb, self.scale_shift_table.as_ref())?;
        let h = padding.conv(&norm_silu(x, vectors.as_ref(), 0)?, &self.conv1, None)?;
        let skip = match &self.shortcut {
            Some((norm3, conv_shortcut)) => x.norm(norm3)?.linear(conv_shortcut)?,
            None => x.clone(),
        };
        padding.conv(
            &norm_silu(&h, vectors.as_ref(), 1)?,
            &self.conv2,
            Some(&skip),
        )
    }
}
