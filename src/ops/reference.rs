//! Every op as plain candle calls, on any candle device.
//!
//! A candle user's tensors run through this, the candle executor is built on it, and every kernel
//! is tested against it.

use std::ops::Range;

use candle_core::{D, DType, Tensor};

use super::conv::{Conv, ConvAxis};
use super::dims::{Dims, Size};
use super::layers::{GroupNorm, Linear, Norm, NormKind};
use super::movement::Movement;
use super::op::{Activation, AttentionConfig, Epilogue, Modulation, Op, RopeLayout};
use crate::error::Result;
use crate::weights::Weight;

/// The most elements in attention's scores, or in a convolution's im2col matrix, at one time.
pub(crate) const CHUNK_ELEMENTS: usize = 1 << 24;

impl super::tensor::Ops for Tensor {
    fn dims(&self) -> &[usize] {
        Tensor::dims(self)
    }

    fn compute(op: Op<&Self>) -> Result<Self> {
        let x = *op.operands()[0];
        let reference = Reference {
            weight: &|weight| weight.tensor(x.device()),
            before_chunk: &|| Ok(()),
            chunk_elements: CHUNK_ELEMENTS,
            compute_dtype: x.dtype(),
        };
        reference.compute(op, x.dtype())
    }

    fn rearrange(movement: Movement<&Self>) -> Result<Self> {
        let dtype = movement.operands().first().map(|x| x.dtype());
        rearrange(movement, dtype.unwrap_or(DType::F32))
    }

    /// A candle user's network runs in the dtype of its inputs throughout.
    fn keep_f32(self) -> Self {
        self
    }

    fn parameter(&self, weight: &Weight) -> Result<Self> {
        Ok(weight.tensor(self.device())?.to_dtype(self.dtype())?)
    }

    fn filled(&self, dims: &[usize], value: f32) -> Result<Self> {
        Ok(Tensor::full(value, dims, self.device())?.to_dtype(self.dtype())?)
    }
}

/// candle's `[batch, channels, height, width]` as our `[batch, height, width, channels]`.
pub(crate) fn channels_last(x: &Tensor) -> Result<Tensor> {
    Ok(x.permute((0, 2, 3, 1))?.contiguous()?)
}

/// The same with frames before the height.
pub(crate) fn video_channels_last(x: &Tensor) -> Result<Tensor> {
    Ok(x.permute((0, 2, 3, 4, 1))?.contiguous()?)
}

/// The inverse of either.
pub(crate) fn channels_first(x: &Tensor) -> Result<Tensor> {
    let last = x.rank().saturating_sub(1);
    let axes = Vec::from_iter([0, last].into_iter().chain(1..last));
    Ok(x.permute(axes)?.contiguous()?)
}

/// The result of a movement, in `dtype`.
pub(crate) fn rearrange(movement: Movement<&Tensor>, dtype: DType) -> Result<Tensor> {
    movement.map(|x| x.dims()).output_dims()?;
    let result = match movement {
        Movement::Reshape { x, dims } => x.reshape(dims)?,
        Movement::Permute { x, axes } => x.permute(axes)?,
        Movement::Narrow { x, axis, range } => x.narrow(axis, range.start, range.len())?,
        Movement::Concat { parts, axis } => {
            let parts = parts.iter().map(|part| part.to_dtype(dtype));
            Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, axis)?
        }
        Movement::Pad {
            x,
            axis,
            before,
            after,
        } => x.pad_with_zeros(axis, before, after)?,
    };
    Ok(result.to_dtype(dtype)?)
}

/// Runs ops.
pub(crate) struct Reference<'a> {
    /// Gives a weight on the operands' device.
    pub weight: &'a dyn Fn(&Weight) -> Result<Tensor>,
    /// Called before each chunk of a large op. Its error stops the op.
    pub before_chunk: &'a dyn Fn() -> Result<()>,
    /// See [`CHUNK_ELEMENTS`].
    pub chunk_elements: usize,
    /// The dtype of the GEMMs.
    pub compute_dtype: DType,
}

impl Reference<'_> {
    /// The result of `op`, in `dtype`.
    pub fn compute(&self, op: Op<&Tensor>, dtype: DType) -> Result<Tensor> {
        let dims = op.map(|tensor| tensor.dims()).output_dims()?;
        let result = match &op {
            Op::Linear { x, layer, epilogue } => {
                let y = self.linear(x, layer)?.to_dtype(dtype)?;
                apply_epilogue(self.add_bias(y, op.bias())?, epilogue)?
            }
            Op::Conv { x, layer, epilogue } => {
                let y = self.conv(x, layer)?.to_dtype(dtype)?;
                apply_epilogue(self.add_bias(y, op.bias())?, epilogue)?
            }
            Op::Attention {
                query,
                key,
                value,
                mask,
                config,
            } => self.attention(query, key, value, *mask, *config)?,
            Op::GroupNorm {
                x,
                layer,
                activation,
            } => activate(self.group_norm(x, layer)?, *activation)?,
            Op::Norm {
                x,
                layer,
                modulation,
                activation,
            } => activate(self.norm(x, layer, modulation.as_ref())?, *activation)?,
            Op::Rope { x, table, layout } => rope(x, table, *layout)?,
            Op::Elementwise { x, epilogue } => apply_epilogue(x.to_dtype(DType::F32)?, epilogue)?,
        };
        Ok(result.to_dtype(dtype)?.reshape(dims)?)
    }

    fn load(&self, weight: &Weight, dtype: DType) -> Result<Tensor> {
        Ok((self.weight)(weight)?.to_dtype(dtype)?)
    }

    fn add_bias(&self, y: Tensor, bias: Option<&Weight>) -> Result<Tensor> {
        match bias {
            Some(bias) => Ok(y.broadcast_add(&self.load(bias, y.dtype())?)?),
            None => Ok(y),
        }
    }

    /// Splits `0..len` so that no chunk passes the limit, at `elements` for each index.
    fn chunks(&self, len: usize, elements: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let step = (self.chunk_elements / elements).max(1);
        let starts = (0..len).step_by(step);
        starts.map(move |start| start..len.min(start + step))
    }

    /// In the compute dtype. On the CPU candle's 16-bit GEMMs partly accumulate in 16 bits, so
    /// there it is cast up again.
    fn gemm_operand(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.to_dtype(self.compute_dtype)?;
        if x.device().is_cpu() && x.dtype().size_in_bytes() == 2 {
            return Ok(x.to_dtype(DType::F32)?);
        }
        Ok(x)
    }

    fn linear(&self, x: &Tensor, layer: &Linear) -> Result<Tensor> {
        let weight = self.gemm_operand(&(self.weight)(&layer.weight)?)?;
        let x = as_matrix(&self.gemm_operand(x)?)?;
        Ok(x.matmul(&weight.t()?)?)
    }

    /// A 3-D convolution is a sum of 2-D ones, one for each of the kernel's frames.
    fn conv(&self, x: &Tensor, layer: &Conv) -> Result<Tensor> {
        let input = Size::of(x.dims());
        let frames = input.frames.unwrap_or(1);
        let x = self.gemm_operand(x)?;
        let x = x.reshape((x.dim(0)?, frames, input.height, input.width, ()))?;
        let weight = self
            .gemm_operand(&(self.weight)(&layer.weight)?)?
            .reshape((
                layer.outputs(),
                layer.inputs(),
                layer.time.kernel,
                layer.y.kernel,
                layer.x.kernel,
            ))?;
        let mut outputs = Vec::new();
        for frame in 0..layer.time.output_len(frames) {
            let mut sum: Option<Tensor> = None;
            for tap in 0..layer.time.kernel {
                let Some(source) = layer.time.source(frame * layer.time.stride + tap, frames)
                else {
                    continue;
                };
                let image = x.get_on_dim(1, source)?.contiguous()?;
                let kernel = weight.get_on_dim(2, tap)?.contiguous()?;
                let term = self.conv2d(&image, &kernel, layer)?;
                sum = Some(match sum {
                    Some(sum) => (sum + term)?,
                    None => term,
                });
            }
            outputs.extend(sum);
        }
        Ok(Tensor::stack(&outputs, 1)?)
    }

    /// Convolves bands of rows in turn.
    fn conv2d(&self, image: &Tensor, kernel: &Tensor, layer: &Conv) -> Result<Tensor> {
        let output = layer.output_size(Size::of(image.dims()));
        let row_elements = image.dim(0)? * output.width * kernel.dims()[1..].count();
        // candle has one stride for both axes.
        let same_stride = layer.y.stride == layer.x.stride;
        let stride = if same_stride { layer.x.stride } else { 1 };
        let mut bands = Vec::new();
        for rows in self.chunks(output.height, row_elements) {
            (self.before_chunk)()?;
            let band = padded_window(image, 1, &layer.y, rows)?;
            let band = padded_window(&band, 2, &layer.x, 0..output.width)?;
            let y = channels_first(&band)?.conv2d(kernel, 0, stride, 1, 1)?;
            let y = every_nth(channels_last(&y)?, 1, layer.y.stride / stride)?;
            bands.push(every_nth(y, 2, layer.x.stride / stride)?);
        }
        Ok(Tensor::cat(&bands, 1)?)
    }

    /// Takes the queries in chunks, so that the scores of a long sequence are never held whole.
    fn attention(
        &self,
        query: &Tensor,
        key: &Tensor,
        value: &Tensor,
        mask: Option<&Tensor>,
        config: AttentionConfig,
    ) -> Result<Tensor> {
        let batch = query.dim(0)?;
        let head_dim = query.dim(D::Minus1)? / config.heads;
        // `[batch, heads, positions, head_dim]`, with grouped heads repeated.
        let split_heads = |x: Tensor| {
            let groups = x.dim(D::Minus1)? / head_dim;
            x.reshape((batch, (), groups, 1, head_dim))?
                .repeat((1, 1, 1, config.heads / groups, 1))?
                .reshape((batch, (), config.heads, head_dim))?
                .transpose(1, 2)?
                .contiguous()
        };
        // The scores are f32, as in the fused kernels. f16 would blur them, and can overflow.
        let query = split_heads(query.to_dtype(DType::F32)?)?;
        let query = (query * f64::from(config.scale(head_dim)))?;
        let key = split_heads(key.to_dtype(DType::F32)?)?;
        let value = split_heads(self.gemm_operand(value)?)?;
        let keys = key.dim(2)?;

        let mut chunks = Vec::new();
        for rows in self.chunks(query.dim(2)?, batch * config.heads * keys) {
            (self.before_chunk)()?;
            let chunk = query.narrow(2, rows.start, rows.len())?.contiguous()?;
            let mut scores = chunk.matmul(&key.t()?)?;
            if let Some(mask) = mask {
                let mut mask = mask.clone();
                if mask.dim(2)? > 1 {
                    mask = mask.narrow(2, rows.start, rows.len())?;
                }
                scores = scores.broadcast_add(&mask.to_dtype(DType::F32)?)?;
            }
            if config.causal {
                scores = scores.broadcast_add(&causal_mask(rows, keys, &scores)?)?;
            }
            let weights = candle_nn::ops::softmax_last_dim(&scores)?;
            chunks.push(self.gemm_operand(&weights)?.matmul(&value)?);
        }
        Ok(Tensor::cat(&chunks, 2)?.transpose(1, 2)?)
    }

    fn norm(
        &self,
        x: &Tensor,
        layer: &Norm,
        modulation: Option<&Modulation<&Tensor>>,
    ) -> Result<Tensor> {
        let mut y = normalize(&x.reshape(((), layer.size))?, layer.kind, layer.eps)?;
        if let Some(weight) = &layer.weight {
            y = y.broadcast_mul(&self.load(weight, DType::F32)?)?;
        }
        let y = self.add_bias(y, layer.bias.as_ref())?;
        let Some(modulation) = modulation else {
            return Ok(y);
        };
        let gate = (modulation.scale.to_dtype(DType::F32)? + 1.0)?;
        let epilogue = Epilogue::none()
            .with_gate(&gate)
            .with_residual(modulation.shift);
        apply_epilogue(y, &epilogue)
    }

    fn group_norm(&self, x: &Tensor, layer: &GroupNorm) -> Result<Tensor> {
        let batch = x.dim(0)?;
        let channels = x.dim(D::Minus1)?;
        let groups = x
            .reshape((batch, (), channels))?
            .t()?
            .reshape((batch, layer.groups, ()))?;
        let y = normalize(&groups, NormKind::Layer, layer.eps)?
            .reshape((batch, channels, ()))?
            .t()?
            .broadcast_mul(&self.load(&layer.weight, DType::F32)?)?;
        self.add_bias(y, Some(&layer.bias))
    }
}

fn as_matrix(x: &Tensor) -> Result<Tensor> {
    Ok(x.reshape(((), x.dim(D::Minus1)?))?)
}

fn activate(y: Tensor, activation: Option<Activation>) -> Result<Tensor> {
    Ok(match activation {
        None => y,
        Some(Activation::Silu) => y.silu()?,
        Some(Activation::Gelu) => y.gelu_erf()?,
        Some(Activation::GeluTanh) => y.gelu()?,
        Some(Activation::Tanh) => y.tanh()?,
        Some(Activation::Relu) => y.relu()?,
        Some(Activation::LeakyRelu) => candle_nn::ops::leaky_relu(&y, 0.2)?,
        Some(Activation::NegativePart) => y.neg()?.relu()?.neg()?,
        Some(Activation::QuickGelu) => (candle_nn::ops::sigmoid(&(&y * 1.702)?)? * y)?,
    })
}

/// Combines each row of `operand` with the rows of `y` that it is broadcast over.
fn broadcast_rows(
    y: Tensor,
    operand: &Tensor,
    combine: fn(&Tensor, &Tensor) -> candle_core::Result<Tensor>,
) -> Result<Tensor> {
    let operand = as_matrix(&operand.to_dtype(y.dtype())?)?;
    let (rows, width) = operand.dims2()?;
    let y = y.reshape((rows, (), width))?;
    Ok(combine(&y, &operand.unsqueeze(1)?)?)
}

fn apply_epilogue(y: Tensor, epilogue: &Epilogue<&Tensor>) -> Result<Tensor> {
    let mut y = activate(y, epilogue.activation)?;
    if let Some(gate) = epilogue.gate {
        y = broadcast_rows(y, gate, Tensor::broadcast_mul)?;
    }
    if let Some(residual) = epilogue.residual {
        y = broadcast_rows(y, residual, Tensor::broadcast_add)?;
    }
    Ok(y)
}

/// The part of `x`'s upsampled and padded axis `dim` that these outputs read.
fn padded_window(x: &Tensor, dim: usize, axis: &ConvAxis, outputs: Range<usize>) -> Result<Tensor> {
    let len = x.dim(dim)?;
    let positions = outputs.start * axis.stride..(outputs.end - 1) * axis.stride + axis.kernel;
    let sources = positions.clone().map(|at| axis.source(at, len));
    let before = sources.clone().take_while(Option::is_none).count();
    let indices: Vec<u32> = sources.flatten().map(|index| index as u32).collect();
    let after = positions.len() - before - indices.len();
    let window = if indices.windows(2).all(|pair| pair[1] == pair[0] + 1) {
        x.narrow(dim, indices[0] as usize, indices.len())?
    } else {
        let indices = Tensor::new(indices, x.device())?;
        x.contiguous()?.index_select(&indices, dim)?
    };
    Ok(window.pad_with_zeros(dim, before, after)?)
}

fn every_nth(x: Tensor, dim: usize, step: usize) -> Result<Tensor> {
    if step == 1 {
        return Ok(x);
    }
    let indices = Tensor::arange_step(0, x.dim(dim)? as u32, step as u32, x.device())?;
    Ok(x.index_select(&indices, dim)?)
}

/// `[queries, keys]`, with −∞ where a key comes after its query.
fn causal_mask(queries: Range<usize>, keys: usize, like: &Tensor) -> Result<Tensor> {
    let mut mask = vec![0.0; queries.len() * keys];
    for (query, row) in queries.clone().zip(mask.chunks_mut(keys)) {
        row[keys.min(query + 1)..].fill(f32::NEG_INFINITY);
    }
    Ok(Tensor::from_vec(
        mask,
        (queries.len(), keys),
        like.device(),
    )?)
}

fn rope(x: &Tensor, table: &Tensor, layout: RopeLayout) -> Result<Tensor> {
    let (batch, positions, _) = x.dims3()?;
    let table = as_matrix(&table.to_dtype(DType::F32)?)?;
    let head_dim = table.dim(1)?;
    let cos = table.narrow(1, 0, head_dim / 2)?.contiguous()?;
    let sin = table.narrow(1, head_dim / 2, head_dim / 2)?.contiguous()?;
    let heads = x
        .to_dtype(DType::F32)?
        .reshape((batch, positions, (), head_dim))?
        .transpose(1, 2)?
        .contiguous()?;
    let rotated = match layout {
        RopeLayout::Interleaved => candle_nn::rotary_emb::rope_i(&heads, &cos, &sin)?,
        RopeLayout::HalfSplit => candle_nn::rotary_emb::rope(&heads, &cos, &sin)?,
    };
    Ok(rotated.transpose(1, 2)?)
}

/// Unit mean square along the last axis, in f32.
fn normalize(x: &Tensor, kind: NormKind, eps: f32) -> Result<Tensor> {
    let mut x = x.to_dtype(DType::F32)?;
    if kind == NormKind::Layer {
        x = x.broadcast_sub(&x.mean_keepdim(D::Minus1)?)?;
    }
    let variance = x.sqr()?.mean_keepdim(D::Minus1)?;
    Ok(x.broadcast_div(&(variance + f64::from(eps))?.sqrt()?)?)
}
