//! The tiny autoencoder for Stable Diffusion (TAESD), which has convolutions only.

use candle_core::Tensor;
use candle_nn::VarBuilder;

use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Conv, Epilogue, Ops};
use crate::weights::{Params, Schema};

/// The decoder's input is soft-clamped to this.
pub(super) const LATENT_MAGNITUDE: f32 = 3.0;

pub(super) const SCHEMA: Schema = Schema {
    fixed: &[
        ("act_fn", "\"relu\""),
        ("latent_magnitude", "3"),
        ("scaling_factor", "1"),
        ("shift_factor", "0"),
        ("upsample_fn", "\"nearest\""),
        ("upsampling_scaling_factor", "2"),
    ],
    ignored: "block_out_channels decoder_block_out_channels encoder_block_out_channels \
              force_upcast in_channels latent_channels latent_shift num_decoder_blocks \
              num_encoder_blocks out_channels",
    ..Schema::EMPTY
};

/// A fast approximation of a [`Vae`](super::Vae). Its latents are the denoiser's own, already
/// scaled, and an eighth of the image's size.
#[derive(Debug)]
pub struct Taesd {
    /// Empty if its file has only the decoder.
    encoder: Vec<Layer>,
    decoder_in: Conv,
    decoder: Vec<Layer>,
}

#[derive(Debug)]
enum Layer {
    Conv(Box<Conv>),
    Block(Vec<Conv>),
}

impl From<Conv> for Layer {
    fn from(conv: Conv) -> Self {
        Self::Conv(Box::new(conv))
    }
}

impl Taesd {
    /// Loads the weights of diffusers' `AutoencoderTiny`. Its sizes are taken from their shapes.
    pub fn new(weights: &VarBuilder) -> Result<Self> {
        Self::load(&Params::new(weights))
    }

    /// Takes `[batch, 3, height, width]` in [−1, 1].
    pub fn encode(&self, pixels: &Tensor) -> Result<Tensor> {
        let pixels = channels_last(&pixels.affine(0.5, 0.5)?)?;
        channels_first(&self.run_encoder(&pixels)?)
    }

    /// Takes `[batch, channels, height, width]`. Gives pixels in about [−1, 1].
    pub fn decode(&self, latent: &Tensor) -> Result<Tensor> {
        let magnitude = f64::from(LATENT_MAGNITUDE);
        let clamped = ((latent / magnitude)?.tanh()? * magnitude)?;
        let pixels = self.run_decoder(&channels_last(&clamped)?)?;
        channels_first(&pixels.affine(2.0, -1.0)?)
    }

    pub(super) fn load(params: &Params) -> Result<Self> {
        let width = params.dim("decoder.layers.0.weight", 0)?;
        let channels = params.dim("decoder.layers.0.weight", 1)?;
        let block = |layer: &Params| -> Result<Layer> {
            let conv = |index| Conv::load(&layer.at("conv").at(index), width, width);
            Ok(Layer::Block(vec![conv(0)?, conv(2)?, conv(4)?]))
        };
        // The numbers are places in the original's lists, which also hold activations and
        // upsampling.
        let has_encoder = params.has_module("encoder", &["layers.0.weight", "layers.0.bias"]);
        let encoder_len = if has_encoder { 15 } else { 0 };
        let encoder = params.list("encoder.layers", encoder_len, |layer, index| match index {
            0 => Ok(Conv::load(layer, 3, width)?.into()),
            2 | 6 | 10 => Ok(Conv::load_no_bias(layer, width, width)?
                .with_stride(2)
                .into()),
            14 => Ok(Conv::load(layer, width, channels)?.into()),
            _ => block(layer),
        })?;
        let decoder_in = Conv::load(&params.at("decoder.layers.0"), channels, width)?;
        let mut decoder = Vec::new();
        for index in 2..=18 {
            let layer = &params.at("decoder.layers").at(index);
            decoder.push(match index {
                5 | 10 | 15 => continue,
                6 | 11 | 16 => Conv::load_no_bias(layer, width, width)?
                    .with_upsampling()
                    .into(),
                18 => Conv::load(layer, width, 3)?.into(),
                _ => block(layer)?,
            });
        }
        Ok(Self {
            encoder,
            decoder_in,
            decoder,
        })
    }

    pub(super) fn latent_channels(&self) -> usize {
        self.decoder_in.inputs()
    }

    pub(super) fn has_encoder(&self) -> bool {
        !self.encoder.is_empty()
    }

    /// Takes pixels in [0, 1].
    pub(super) fn run_encoder<T: Ops>(&self, pixels: &T) -> Result<T> {
        if !self.has_encoder() {
            let problem = "it has only a decoder, so a starting picture needs a VAE too";
            return Err(Error::setting("taesd", problem));
        }
        run(&self.encoder, pixels.clone())
    }

    /// Takes a clamped latent, and gives pixels in [0, 1].
    pub(super) fn run_decoder<T: Ops>(&self, latent: &T) -> Result<T> {
        run(&self.decoder, conv_relu(latent, &self.decoder_in)?)
    }
}

fn conv_relu<T: Ops>(x: &T, conv: &Conv) -> Result<T> {
    x.conv_with(conv, Epilogue::activation(Activation::Relu))
}

fn run<T: Ops>(layers: &[Layer], mut x: T) -> Result<T> {
    for layer in layers {
        x = match layer {
            Layer::Conv(conv) => x.conv(conv)?,
            Layer::Block(convs) => {
                let h = conv_relu(&x, &convs[0])?;
                let h = conv_relu(&h, &convs[1])?;
                h.conv_add(&convs[2], &x)?.activate(Activation::Relu)?
            }
        };
    }
    Ok(x)
}
