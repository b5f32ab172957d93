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

    /// Cuts a fused layer into equal shares of its outputs, without copying.
    pub fn split<const N: usize>(&self) -> Result<[Self; N]> {
        let share = self.weight.dims()[0] / N;
        let mut shares = std::array::from_fn(|_| self.clone());
        for (index, part) in shares.iter_mut().enumerate() {
            let rows = index * share..(index + 1) * share;
            part.weight = self.weight.rows(rows.clone())?;
            part.bias = self.bias.as_ref().map(|bias| bias.rows(rows)).transpose()?;
        }
        Ok(shares)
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
}

impl Conv {
    /// A convolution that keeps the size.
    pub fn load(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        let weight = params.get("weight", &[outputs, inputs, 3, 3])?;
        Ok(Self { weight, bias: Some(params.get("bias", &[outputs])?), stride: 1, lead: 1, upsample: false })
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

/// Layer normalisation (Ba et al. 2016) of each row.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub weight: Weight,
    pub bias: Weight,
    pub eps: f32,
}

impl Norm {
    pub fn layer(params: &Params, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: params.get("weight", &[width])?, bias: params.get("bias", &[width])?, eps })
    }
}
