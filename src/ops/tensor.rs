//! The trait that networks are generic over.

use std::ops::Range;

use super::conv::Conv;
use super::dims::Dims;
use super::layers::{GroupNorm, Linear, Norm};
use super::movement::Movement;
use super::op::{Activation, AttentionConfig, Epilogue, Modulation, Op, RopeLayout};
use crate::error::{Error, Result};
use crate::weights::Weight;

/// A tensor that ops can be applied to: a candle tensor, or a traced one.
pub(crate) trait Ops: Clone {
    fn dims(&self) -> &[usize];

    fn compute(op: Op<&Self>) -> Result<Self>;

    fn rearrange(movement: Movement<&Self>) -> Result<Self>;

    /// Asks that this tensor be stored as f32 even where GEMMs run in 16 bits. Whatever adds it as
    /// a residual is f32 too, so marking the start of a residual stream marks all of it.
    fn keep_f32(self) -> Self;

    /// A small weight as a tensor on this one's device, such as a table of modulations.
    fn parameter(&self, weight: &Weight) -> Result<Self>;

    /// A tensor of one value on this one's device.
    fn filled(&self, dims: &[usize], value: f32) -> Result<Self>;

    fn linear(&self, layer: &Linear) -> Result<Self> {
        self.linear_with(layer, Epilogue::none())
    }

    fn linear_add(&self, layer: &Linear, residual: &Self) -> Result<Self> {
        self.linear_with(layer, Epilogue::none().with_residual(residual))
    }

    fn linear_with(&self, layer: &Linear, epilogue: Epilogue<&Self>) -> Result<Self> {
        Self::compute(Op::Linear {
            x: self,
            layer: layer.clone(),
            epilogue,
        })
    }

    fn conv(&self, layer: &Conv) -> Result<Self> {
        self.conv_with(layer, Epilogue::none())
    }

    fn conv_add(&self, layer: &Conv, residual: &Self) -> Result<Self> {
        self.conv_with(layer, Epilogue::none().with_residual(residual))
    }

    fn conv_with(&self, layer: &Conv, epilogue: Epilogue<&Self>) -> Result<Self> {
        Self::compute(Op::Conv {
            x: self,
            layer: layer.clone(),
            epilogue,
        })
    }

    /// `self` holds the queries. See [`Op::Attention`].
    fn attention(
        &self,
        key: &Self,
        value: &Self,
        mask: Option<&Self>,
        config: AttentionConfig,
    ) -> Result<Self> {
        Self::compute(Op::Attention {
            query: self,
            key,
            value,
            mask,
            config,
        })
    }

    fn group_norm(&self, layer: &GroupNorm) -> Result<Self> {
        Self::compute(Op::GroupNorm {
            x: self,
            layer: layer.clone(),
            activation: None,
        })
    }

    fn group_norm_silu(&self, layer: &GroupNorm) -> Result<Self> {
        Self::compute(Op::GroupNorm {
            x: self,
            layer: layer.clone(),
            activation: Some(Activation::Silu),
        })
    }

    fn norm(&self, layer: &Norm) -> Result<Self> {
        Self::compute(Op::Norm {
            x: self,
            layer: layer.clone(),
            modulation: None,
            activation: None,
        })
    }

    fn norm_silu(&self, layer: &Norm, modulation: Option<Modulation<&Self>>) -> Result<Self> {
        Self::compute(Op::Norm {
            x: self,
            layer: layer.clone(),
            modulation,
            activation: Some(Activation::Silu),
        })
    }

    fn norm_modulated(&self, layer: &Norm, scale: &Self, shift: &Self) -> Result<Self> {
        Self::compute(Op::Norm {
            x: self,
            layer: layer.clone(),
            modulation: Some(Modulation { scale, shift }),
            activation: None,
        })
    }

    fn rope(&self, table: &Self, layout: RopeLayout) -> Result<Self> {
        Self::compute(Op::Rope {
            x: self,
            table,
            layout,
        })
    }

    fn activate(&self, activation: Activation) -> Result<Self> {
        Self::compute(Op::Elementwise {
            x: self,
            epilogue: Epilogue::activation(activation),
        })
    }

    /// `other` is broadcast as an [`Epilogue`]'s residual is.
    fn add_broadcast(&self, other: &Self) -> Result<Self> {
        Self::compute(Op::Elementwise {
            x: self,
            epilogue: Epilogue::none().with_residual(other),
        })
    }

    /// `residual + factor · self`.
    fn scale_add(&self, factor: f32, residual: Option<&Self>) -> Result<Self> {
        let gate = self.filled(&[1, self.dims().width()], factor)?;
        Self::compute(Op::Elementwise {
            x: self,
            epilogue: Epilogue::none().with_gate(&gate).with_residual(residual),
        })
    }

    fn zeros_like(&self) -> Result<Self> {
        let len = self.dims()[0];
        self.pad(0, len, 0)?.narrow(0, 0..len)
    }

    fn reshape(&self, dims: &[usize]) -> Result<Self> {
        Self::rearrange(Movement::Reshape {
            x: self,
            dims: dims.to_vec(),
        })
    }

    fn permute(&self, axes: &[usize]) -> Result<Self> {
        Self::rearrange(Movement::Permute {
            x: self,
            axes: axes.to_vec(),
        })
    }

    fn narrow(&self, axis: usize, range: Range<usize>) -> Result<Self> {
        Self::rearrange(Movement::Narrow {
            x: self,
            axis,
            range,
        })
    }

    fn concat(parts: &[&Self], axis: usize) -> Result<Self> {
        if let [only] = parts {
            return Ok((*only).clone());
        }
        Self::rearrange(Movement::Concat {
            parts: parts.to_vec(),
            axis,
        })
    }

    /// A batch of one, `count` times.
    fn repeat_batch(&self, count: usize) -> Result<Self> {
        Self::concat(&vec![self; count], 0)
    }

    /// Pads with zeros.
    fn pad(&self, axis: usize, before: usize, after: usize) -> Result<Self> {
        if before + after == 0 {
            return Ok(self.clone());
        }
        Self::rearrange(Movement::Pad {
            x: self,
            axis,
            before,
            after,
        })
    }

    /// The batch, height, width and channels of an image.
    fn image_dims(&self) -> Result<[usize; 4]> {
        let dims = self.dims();
        let error = |_| Error::Shape(format!("an image has four axes, not {dims:?}"));
        dims.try_into().map_err(error)
    }

    /// The batch, frames, height, width and channels of a video.
    fn video_dims(&self) -> Result<[usize; 5]> {
        let dims = self.dims();
        let error = |_| Error::Shape(format!("a video has five axes, not {dims:?}"));
        dims.try_into().map_err(error)
    }

    /// PyTorch's `pixel_unshuffle`: each `factor`×`factor` patch becomes one position.
    fn pixel_unshuffle(&self, factor: usize) -> Result<Self> {
        let [batch, height, width, channels] = self.image_dims()?;
        if factor == 1 {
            return Ok(self.clone());
        }
        let height = height / factor;
        let width = width / factor;
        self.reshape(&[batch, height, factor, width, factor, channels])?
            .permute(&[0, 1, 3, 5, 2, 4])?
            .reshape(&[batch, height, width, channels * factor * factor])
    }

    /// The inverse of [`Ops::pixel_unshuffle`].
    fn pixel_shuffle(&self, factor: usize) -> Result<Self> {
        let [batch, height, width, channels] = self.image_dims()?;
        if factor == 1 {
            return Ok(self.clone());
        }
        let channels = channels / (factor * factor);
        self.reshape(&[batch, height, width, channels, factor, factor])?
            .permute(&[0, 1, 4, 2, 5, 3])?
            .reshape(&[batch, height * factor, width * factor, channels])
    }
}
