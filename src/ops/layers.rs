//! The weights and settings of the operations that have any.

use crate::error::Result;
use crate::weights::{Params, Weight};

/// `x · weightᵀ + bias`, with `weight` as `[outputs, inputs]`.
#[derive(Clone, Debug)]
pub(crate) struct Linear {
    pub weight: Weight,
    pub bias: Option<Weight>,
}

impl Linear {
    /// Also takes a 1×1 convolution, which is the same thing on channels-last data.
    pub fn load(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self { bias: Some(params.get("bias", &[outputs])?), ..Self::load_unbiased(params, inputs, outputs)? })
    }

    pub fn load_unbiased(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self { weight: params.get("weight", &[outputs, inputs])?, bias: None })
    }

    pub fn load_if(biased: bool, params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        if biased { Self::load(params, inputs, outputs) } else { Self::load_unbiased(params, inputs, outputs) }
    }

    /// Cuts a fused layer into equal shares of its outputs, without copying.
    pub fn split(&self, count: usize) -> Result<Vec<Self>> {
        let share = self.weight.dims()[0] / count;
        let part = |index| {
            let cut = |weight: &Weight| weight.rows(index * share..(index + 1) * share);
            Ok(Self { weight: cut(&self.weight)?, bias: self.bias.as_ref().map(cut).transpose()? })
        };
        (0..count).map(part).collect()
    }
}

/// A 3×3 convolution, with `weight` as `[outputs, inputs, 3, 3]`.
#[derive(Clone, Debug)]
pub(crate) struct Conv {
    pub weight: Weight,
    pub bias: Option<Weight>,
    pub stride: usize,
    /// Zeros added above and to the left: one, or none. One is always added below and to the right.
    pub lead: usize,
    /// Doubles the input's size, by repeating pixels, before convolving.
    pub upsample: bool,
    /// Down and across: pads with the far edge, and not with zeros.
    pub wraps: [bool; 2],
}

impl Conv {
    /// A convolution that keeps the size.
    pub fn load(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self { bias: Some(params.get("bias", &[outputs])?), ..Self::load_unbiased(params, inputs, outputs)? })
    }

    pub fn load_unbiased(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            weight: params.get("weight", &[outputs, inputs, 3, 3])?,
            bias: None,
            stride: 1,
            lead: 1,
            upsample: false,
            wraps: [false; 2],
        })
    }

    pub fn halving(self, lead: usize) -> Self {
        Self { stride: 2, lead, ..self }
    }

    pub fn doubling(self) -> Self {
        Self { upsample: true, ..self }
    }

    /// The output's length along an axis where the input has `length`; zero if the kernel does not fit.
    pub fn output_length(&self, length: usize) -> usize {
        ((length << usize::from(self.upsample)) + self.lead + 1 + self.stride).saturating_sub(3) / self.stride
    }
}

/// Group normalisation (Wu and He 2018), over all positions of each picture.
#[derive(Clone, Debug)]
pub(crate) struct GroupNorm {
    pub weight: Weight,
    pub bias: Weight,
    pub groups: usize,
    pub eps: f32,
}

impl GroupNorm {
    pub fn load(params: &Params, channels: usize, groups: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: params.get("weight", &[channels])?, bias: params.get("bias", &[channels])?, groups, eps })
    }
}

/// Normalisation of each run of `width` features: a whole row, or each head in it.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub width: usize,
    /// Whether the mean is taken off first.
    pub centred: bool,
    pub weight: Option<Weight>,
    pub bias: Option<Weight>,
    pub eps: f32,
}

impl Norm {
    /// Layer normalisation (Ba et al. 2016) with no weights of its own.
    pub fn plain(width: usize, eps: f32) -> Self {
        Self { width, centred: true, weight: None, bias: None, eps }
    }

    pub fn layer(params: &Params, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { centred: true, bias: Some(params.get("bias", &[width])?), ..Self::rms(params, width, eps)? })
    }

    /// Zhang and Sennrich 2019.
    pub fn rms(params: &Params, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { centred: false, weight: Some(params.get("weight", &[width])?), ..Self::plain(width, eps) })
    }
}
