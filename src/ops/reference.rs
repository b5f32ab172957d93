//! Every operation as plain candle calls, on any candle device.
//!
//! This is what a candle user's tensors run through, and what each kernel is tested against.

use candle_core::{D, DType, Tensor};

use super::{Activation, Conv, Finish, GroupNorm, Heads, Modulation, Norm, Op, Ops, Pairing};
use crate::error::Result;
use crate::weights::Weight;

impl Ops for Tensor {
    fn dims(&self) -> &[usize] {
        Tensor::dims(self)
    }

    fn apply(op: Op<&Self>) -> Result<Self> {
        let shape = op.map(|tensor| tensor.dims()).shape()?;
        let result = match op {
            Op::Linear { x, layer, finish } => {
                let product = as_rows(x)?.matmul(&like(&layer.weight, x)?.t()?)?;
                finished(biased(product, layer.bias.as_ref())?, &finish)?
            }
            Op::Conv { x, layer, finish } => finished(biased(conv(x, &layer)?, layer.bias.as_ref())?, &finish)?,
            Op::Attention { queries, keys, values, bias, heads } => attention(queries, keys, values, bias, heads)?,
            Op::GroupNorm { x, layer, activation } => activated(group_norm(x, &layer)?, activation)?,
            Op::Norm { x, layer, modulation } => norm(x, &layer, modulation)?,
            Op::Rope { x, turns, pairing } => rope(x, turns, pairing)?,
            Op::Narrow { x, range } => x.narrow(1, range.start, range.len())?,
            Op::Elementwise { x, finish } => finished(x.clone(), &finish)?,
            Op::Concat { first, second, axis } => Tensor::cat(&[first, second], axis)?,
        };
        Ok(result.reshape(shape)?)
    }
}

/// candle's `[batch, channels, height, width]` as our `[batch, height, width, channels]`.
pub(crate) fn channels_last(x: &Tensor) -> Result<Tensor> {
    Ok(x.permute((0, 2, 3, 1))?.contiguous()?)
}

/// The inverse of [`channels_last`].
pub(crate) fn channels_first(x: &Tensor) -> Result<Tensor> {
    Ok(x.permute((0, 3, 1, 2))?.contiguous()?)
}

/// A weight on `x`'s device and in its type.
fn like(weight: &Weight, x: &Tensor) -> Result<Tensor> {
    Ok(weight.tensor(x.device())?.to_dtype(x.dtype())?)
}

fn as_rows(x: &Tensor) -> Result<Tensor> {
    Ok(x.reshape(((), x.dim(D::Minus1)?))?)
}

fn biased(y: Tensor, bias: Option<&Weight>) -> Result<Tensor> {
    Ok(match bias {
        Some(bias) => y.broadcast_add(&like(bias, &y)?)?,
        None => y,
    })
}

fn activated(y: Tensor, activation: Option<Activation>) -> Result<Tensor> {
    Ok(match activation {
        None => y,
        Some(Activation::Silu) => y.silu()?,
        Some(Activation::Gelu) => y.gelu_erf()?,
        Some(Activation::GeluTanh) => y.gelu()?,
        Some(Activation::Relu) => y.relu()?,
        Some(Activation::QuickGelu) => (candle_nn::ops::sigmoid(&(&y * 1.702)?)? * y)?,
    })
}

/// Combines each row of `operand` with its run of `y`'s rows.
fn spread(y: Tensor, operand: &Tensor, f: fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>) -> Result<Tensor> {
    let operand = as_rows(operand)?;
    let (runs, width) = operand.dims2()?;
    Ok(f(&y.reshape((runs, (), width))?, &operand.unsqueeze(1)?)?)
}

fn finished(y: Tensor, finish: &Finish<&Tensor>) -> Result<Tensor> {
    let mut y = activated(y, finish.activation)?;
    if let Some(gate) = finish.gate {
        y = spread(y, gate, Tensor::broadcast_mul)?;
    }
    if let Some(addend) = finish.addend {
        y = spread(y, addend, Tensor::broadcast_add)?;
    }
    Ok(y)
}

fn conv(x: &Tensor, layer: &Conv) -> Result<Tensor> {
    let mut x = channels_first(x)?;
    if layer.upsample {
        x = x.upsample_nearest2d(2 * x.dim(2)?, 2 * x.dim(3)?)?;
    }
    let pad = |x: Tensor, (axis, wraps): (usize, bool)| match wraps {
        true => {
            Tensor::cat(&[&x, &x, &x], axis)?.narrow(axis, x.dim(axis)? - layer.lead, layer.lead + x.dim(axis)? + 1)
        }
        false => x.pad_with_zeros(axis, layer.lead, 1),
    };
    let padded = [2, 3].into_iter().zip(layer.wraps).try_fold(x.clone(), pad)?.contiguous()?;
    channels_last(&padded.conv2d(&like(&layer.weight, &x)?, 0, layer.stride, 1, 1)?)
}

fn attention(queries: &Tensor, keys: &Tensor, values: &Tensor, bias: Option<&Tensor>, heads: Heads) -> Result<Tensor> {
    let (batch, size) = (queries.dim(0)?, queries.dim(D::Minus1)? / heads.count);
    let by_head = |x: &Tensor| {
        let own = x.dim(D::Minus1)? / size;
        let repeated = x.reshape((batch, (), own, 1, size))?.repeat((1, 1, 1, heads.count / own, 1))?;
        repeated.reshape((batch, (), heads.count, size))?.transpose(1, 2)?.contiguous()
    };
    let scores = by_head(queries)?.matmul(&by_head(keys)?.t()?)?.to_dtype(DType::F32)?;
    let mut scores = (scores * f64::from(heads.scale(size)))?;
    if let Some(bias) = bias {
        scores = scores.broadcast_add(bias)?;
    }
    if heads.causal {
        let (_, _, rows, columns) = scores.dims4()?;
        let mask = (0..rows * columns).map(|i| if i % columns > i / columns { f32::NEG_INFINITY } else { 0.0 });
        scores = scores.broadcast_add(&Tensor::from_iter(mask, scores.device())?.reshape((rows, columns))?)?;
    }
    let weights = candle_nn::ops::softmax(&scores, D::Minus1)?.to_dtype(values.dtype())?;
    Ok(weights.matmul(&by_head(values)?)?.transpose(1, 2)?)
}

fn rope(x: &Tensor, turns: &Tensor, pairing: Pairing) -> Result<Tensor> {
    let ((batch, positions, _), size) = (x.dims3()?, turns.dim(D::Minus1)?);
    let (heads, turns) =
        (x.reshape((batch, positions, (), size))?.transpose(1, 2)?.contiguous()?, as_rows(turns)?.chunk(2, 1)?);
    let rotate = if pairing == Pairing::Halves { candle_nn::rotary_emb::rope } else { candle_nn::rotary_emb::rope_i };
    Ok(rotate(&heads, &turns[0].contiguous()?, &turns[1].contiguous()?)?.transpose(1, 2)?)
}

fn norm(x: &Tensor, layer: &Norm, modulation: Option<Modulation<&Tensor>>) -> Result<Tensor> {
    let mut y = standardised(&x.reshape(((), layer.width))?, layer.centred, layer.eps)?;
    if let Some(weight) = &layer.weight {
        y = y.broadcast_mul(&like(weight, x)?)?;
    }
    let y = biased(y, layer.bias.as_ref())?;
    let Some(Modulation { scale, shift }) = modulation else { return Ok(y) };
    finished(y, &Finish::none().times(&(scale + 1.0)?).plus(shift))
}

/// Unit mean square along the last axis, computed in f32.
fn standardised(x: &Tensor, centre: bool, eps: f32) -> Result<Tensor> {
    let wide = x.to_dtype(DType::F32)?;
    let centred = if centre { wide.broadcast_sub(&wide.mean_keepdim(D::Minus1)?)? } else { wide };
    let deviation = (centred.sqr()?.mean_keepdim(D::Minus1)? + f64::from(eps))?.sqrt()?;
    Ok(centred.broadcast_div(&deviation)?.to_dtype(x.dtype())?)
}

fn group_norm(x: &Tensor, layer: &GroupNorm) -> Result<Tensor> {
    let (batch, channels) = (x.dim(0)?, x.dim(D::Minus1)?);
    let groups = x.reshape((batch, (), channels))?.t()?.reshape((batch, layer.groups, ()))?;
    let rows = standardised(&groups, true, layer.eps)?.reshape((batch, channels, ()))?.t()?;
    biased(rows.broadcast_mul(&like(&layer.weight, x)?)?, Some(&layer.bias))
}
