//! The weights and settings of linear layers and norms.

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
        Ok(Self {
            weight: params.get("weight", &[outputs, inputs])?,
            bias: Some(params.get("bias", &[outputs])?),
        })
    }

    pub fn load_no_bias(params: &Params, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            weight: params.get("weight", &[outputs, inputs])?,
            bias: params.added_bias(outputs)?,
        })
    }

    pub fn inputs(&self) -> usize {
        self.weight.dims()[1]
    }

    pub fn outputs(&self) -> usize {
        self.weight.dims()[0]
    }

    /// Chunk `index` of `count` equal chunks of its outputs, without a copy.
    pub fn chunk(&self, index: usize, count: usize) -> Result<Self> {
        let len = self.outputs() / count;
        let rows = index * len..(index + 1) * len;
        let bias = self.bias.as_ref().map(|bias| bias.rows(rows.clone()));
        Ok(Self {
            weight: self.weight.rows(rows)?,
            bias: bias.transpose()?,
        })
    }
}

/// Group normalisation (Wu and He 2018), over all positions of each batch item.
#[derive(Clone, Debug)]
pub(crate) struct GroupNorm {
    pub weight: Weight,
    pub bias: Weight,
    pub groups: usize,
    pub eps: f32,
}

impl GroupNorm {
    pub fn load(params: &Params, channels: usize, groups: usize, eps: f32) -> Result<Self> {
        Ok(Self {
            weight: params.get("weight", &[channels])?,
            bias: params.get("bias", &[channels])?,
            groups,
            eps,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NormKind {
    /// LayerNorm (Ba et al. 2016), which subtracts the mean.
    Layer,
    /// RMSNorm (Zhang and Sennrich 2019), which does not.
    Rms,
}

/// Normalisation of every `size` features: a whole row, or each head in it.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub kind: NormKind,
    pub size: usize,
    pub weight: Option<Weight>,
    pub bias: Option<Weight>,
    pub eps: f32,
}

impl Norm {
    /// LayerNorm with `elementwise_affine=False`.
    pub fn layer_no_affine(size: usize, eps: f32) -> Self {
        Self {
            kind: NormKind::Layer,
            size,
            weight: None,
            bias: None,
            eps,
        }
    }

    pub fn layer(params: &Params, size: usize, eps: f32) -> Result<Self> {
        Ok(Self {
            weight: Some(params.get("weight", &[size])?),
            bias: Some(params.get("bias", &[size])?),
            ..Self::layer_no_affine(size, eps)
        })
    }

    pub fn rms_no_affine(size: usize, eps: f32) -> Self {
        Self {
            kind: NormKind::Rms,
            ..Self::layer_no_affine(size, eps)
        }
    }

    pub fn rms(params: &Params, size: usize, eps: f32) -> Result<Self> {
        Ok(Self {
            weight: Some(params.get("weight", &[size])?),
            ..Self::rms_no_affine(size, eps)
        })
    }
}
