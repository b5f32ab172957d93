//! ControlNet (Zhang et al. 2023): a copy of a UNet's way down that also sees a picture, and adds to the UNet's skips.

use super::UNetConfig;
use super::config::Config;
use super::unet::{Descent, Inputs};
use crate::error::Result;
use crate::ops::{Activation, Conv, Finish, Linear, Ops};
use crate::weights::Component;

pub(super) struct ControlNet {
    /// From pixels to the first level's features, at an eighth of the size.
    hint: Vec<Conv>,
    pub descent: Descent,
    /// One for each skip, and one for the middle.
    outputs: Vec<Linear>,
}

impl ControlNet {
    pub fn load(weights: &Component) -> Result<Self> {
        let (params, embedding) = (weights.params(), weights.params().at("controlnet_cond_embedding"));
        let descent = Descent::load(&UNetConfig::of(weights)?, &params)?;
        let (mut hint, mut inputs) = (Vec::new(), 3);
        for index in 0..8 {
            let layer = match index {
                0 => embedding.at("conv_in"),
                7 => embedding.at("conv_out"),
                _ => embedding.at("blocks").at(index - 1),
            };
            let outputs = layer.length("weight", 0)?;
            let conv = Conv::load(&layer, std::mem::replace(&mut inputs, outputs), outputs)?;
            hint.push(if [2, 4, 6].contains(&index) { conv.halving(1) } else { conv });
        }
        let (skips, middle) = descent.widths.split_at(descent.widths.len() - 1);
        let mut outputs =
            params.list("controlnet_down_blocks", skips.len(), |layer, i| Linear::load(layer, skips[i], skips[i]))?;
        outputs.push(Linear::load(&params.at("controlnet_mid_block"), middle[0], middle[0])?);
        Ok(Self { hint, descent, outputs })
    }

    /// Adds to `skips`, which are from the UNet's own descent. `strength` gives a row of that value, of a given width.
    pub fn steer<T: Ops>(
        &self,
        inputs: &Inputs<T>,
        picture: &T,
        strength: impl Fn(usize) -> T,
        skips: &[T],
    ) -> Result<Vec<T>> {
        let (inner, last) = self.hint.split_at(self.hint.len() - 1);
        let hint =
            inner.iter().try_fold(picture.clone(), |x, conv| x.conv_then(conv, Finish::activate(Activation::Silu)))?;
        let own = self.descent.forward(inputs, &self.descent.time(inputs)?, Some(&hint.conv(&last[0])?))?;
        let add = |((own, layer), skip): ((&T, &Linear), &T)| {
            own.linear_then(layer, Finish::none().times(&strength(layer.weight.columns())).plus(skip))
        };
        own.iter().zip(&self.outputs).zip(skips).map(add).collect()
    }
}
