//! The tiny autoencoder (TAESD): convolutions only, between pixels in [0, 1] and the denoiser's own latents.

use crate::error::Result;
use crate::ops::{Activation, Conv, Finish, Ops};
use crate::weights::{Component, Params};

pub(super) struct Taesd {
    encoder: Vec<Layer>,
    decoder_in: Conv,
    decoder: Vec<Layer>,
}

enum Layer {
    Conv(Box<Conv>),
    Residual(Box<[Conv; 3]>),
}

impl Taesd {
    pub fn load(weights: &Component) -> Result<Self> {
        let first = "decoder.layers.0.weight";
        let (width, channels) = (weights.length(first, 0)?, weights.length(first, 1)?);
        let [encoder, decoder] = ["encoder.layers", "decoder.layers"].map(|list| weights.params().at(list));
        let plain = |conv| Layer::Conv(Box::new(conv));
        let residual = |params: Params| {
            let [a, b, c] = [0, 2, 4].map(|index| Conv::load(&params.at("conv").at(index), width, width));
            Ok(Layer::Residual(Box::new([a?, b?, c?])))
        };
        // The numbers are places in the original's lists, in which activations and upsampling have places too.
        let down = |index| match (encoder.at(index), index) {
            (params, 0) => Conv::load(&params, 3, width).map(plain),
            (params, 2 | 6 | 10) => Conv::load_unbiased(&params, width, width).map(|conv| plain(conv.halving(1))),
            (params, 14) => Conv::load(&params, width, channels).map(plain),
            (params, _) => residual(params),
        };
        let up = |index| match (decoder.at(index), index) {
            (params, 6 | 11 | 16) => Conv::load_unbiased(&params, width, width).map(|conv| plain(conv.doubling())),
            (params, 18) => Conv::load(&params, width, 3).map(plain),
            (params, _) => residual(params),
        };
        Ok(Self {
            encoder: (0..=14).map(down).collect::<Result<_>>()?,
            decoder_in: Conv::load(&decoder.at(0), channels, width)?,
            decoder: (2..=18).filter(|index| index % 5 != 0).map(up).collect::<Result<_>>()?,
        })
    }

    pub fn channels(&self) -> usize {
        self.decoder_in.weight.dims()[1]
    }

    pub fn encode<T: Ops>(&self, pixels: &T) -> Result<T> {
        run(&self.encoder, pixels.clone())
    }

    pub fn decode<T: Ops>(&self, latent: &T) -> Result<T> {
        run(&self.decoder, latent.conv_then(&self.decoder_in, Finish::activate(Activation::Relu))?)
    }
}

fn run<T: Ops>(layers: &[Layer], x: T) -> Result<T> {
    let relu = || Finish::activate(Activation::Relu);
    layers.iter().try_fold(x, |x, layer| match layer {
        Layer::Conv(conv) => x.conv(conv),
        Layer::Residual(convs) => x
            .conv_then(&convs[0], relu())?
            .conv_then(&convs[1], relu())?
            .conv_add(&convs[2], &x)?
            .activate(Activation::Relu),
    })
}
