//! The one lowering from an instruction to a kernel: its variant, its parameters and its workspace.

use bytemuck::Zeroable;

use super::params::{
    AttentionParams, ConvAxisParams, CopyAxisParams, CopyParams, ElementwiseParams, EpilogueParams,
    GemmParams, GroupNormParams, Int, NormParams, RopeParams,
};
use super::target::{AttentionVariant, GemmVariant, Target};
use crate::error::{Error, Result};
use crate::exec::weight_cache::WeightLayout;
use crate::ops::{
    self, Activation, AttentionConfig, Conv, ConvAxis, Epilogue, Modulation, NormKind, Op,
    RopeLayout, Size,
};
use crate::plan::{CopyLoops, DType, Instruction, View};
use crate::weights::Weight;

/// Each part of a split-K GEMM has at least this depth.
const MIN_SPLIT_DEPTH: usize = 256;

/// A linear layer, or a convolution as an implicit GEMM. With split-K a second launch reduces the
/// partial sums, in a fixed order, and applies the epilogue.
pub(in crate::exec) struct Gemm<'a> {
    pub variant: GemmVariant,
    pub weight: &'a Weight,
    pub weight_layout: WeightLayout,
    #[cfg_attr(not(feature = "wgpu"), expect(dead_code))]
    pub conv: Option<&'a Conv>,
    pub x: &'a View,
    pub epilogue: &'a Epilogue<View>,
    pub params: GemmParams,
}

/// Flash attention.
pub(in crate::exec) struct Attention<'a> {
    pub variant: AttentionVariant,
    /// The workgroups that share one head. Each computes all the scores.
    pub head_splits: usize,
    pub query: &'a View,
    pub key: &'a View,
    pub value: &'a View,
    pub mask: Option<&'a View>,
    pub params: AttentionParams,
}

/// Three launches: each part's statistics, each channel's scale and shift, and the pass itself.
pub(in crate::exec) struct GroupNorm<'a> {
    pub x: &'a View,
    pub params: GroupNormParams,
}

pub(in crate::exec) struct Norm<'a> {
    pub x: &'a View,
    pub scale: Option<&'a View>,
    pub shift: Option<&'a View>,
    pub params: NormParams,
}

pub(in crate::exec) struct Rope<'a> {
    pub x: &'a View,
    pub table: &'a View,
    pub params: RopeParams,
}

pub(in crate::exec) struct Elementwise<'a> {
    pub x: &'a View,
    pub epilogue: &'a Epilogue<View>,
    pub params: ElementwiseParams,
}

pub(in crate::exec) struct StridedCopy<'a> {
    /// `None` writes zeros.
    pub from: Option<&'a View>,
    pub params: CopyParams,
}

pub(in crate::exec) enum Kernel<'a> {
    Gemm(Gemm<'a>),
    Attention(Attention<'a>),
    GroupNorm(GroupNorm<'a>),
    Norm(Norm<'a>),
    Rope(Rope<'a>),
    Elementwise(Elementwise<'a>),
    Copy(StridedCopy<'a>),
}

impl<'a> Kernel<'a> {
    /// Fails if the instruction is past the target's limits.
    pub(super) fn select(
        target: &Target,
        instruction: &'a Instruction,
        dtype: DType,
    ) -> Result<Self> {
        let (op, out) = match instruction {
            Instruction::Compute { op, out } => (&**op, out),
            Instruction::Copy { from, out } => return copy(Some(from), out),
            Instruction::Zero { out } => return copy(None, out),
        };
        let selector = Selector {
            target,
            dtype,
            out,
            has_bias: op.bias().is_some(),
        };
        match op {
            Op::Linear { x, layer, epilogue } => selector.gemm(x, &layer.weight, None, epilogue),
            Op::Conv { x, layer, epilogue } => {
                selector.gemm(x, &layer.weight, Some(layer), epilogue)
            }
            Op::Attention {
                query,
                key,
                value,
                mask,
                config,
            } => selector.attention(query, key, value, mask.as_ref(), *config),
            Op::GroupNorm {
                x,
                layer,
                activation,
            } => selector.group_norm(x, layer, *activation),
            Op::Norm {
                x,
                layer,
                modulation,
            } => selector.norm(x, layer, modulation.as_ref()),
            Op::Rope { x, table, layout } => rope(x, table, *layout),
            Op::Elementwise { x, epilogue } => Ok(Self::Elementwise(Elementwise {
                x,
                epilogue,
                params: ElementwiseParams {
                    epilogue: selector.epilogue(epilogue)?,
                    rows: Int::new(out.rows())?,
                    width: Int::new(out.width())?,
                },
            })),
        }
    }

    pub(super) fn workspace_bytes(&self) -> usize {
        match self {
            Self::Gemm(Gemm { params, .. }) if params.split_k.get() > 1 => {
                params.split_k.get() * partial_sum_bytes(params.rows.get(), params.columns.get())
            }
            Self::GroupNorm(GroupNorm { params, .. }) => {
                let tables = params.batch.get() * (1 + params.parts.get());
                tables * statistics_bytes(params.channels.get())
            }
            _ => 0,
        }
    }
}

/// One split's f32 sums.
fn partial_sum_bytes(rows: usize, columns: usize) -> usize {
    4 * rows * columns.next_multiple_of(8)
}

/// Two f32s for each channel.
fn statistics_bytes(channels: usize) -> usize {
    8 * channels.next_multiple_of(8)
}

fn activation_number(activation: Option<Activation>) -> Result<Int> {
    Int::new(activation.map_or(0, |activation| activation as usize))
}

struct Selector<'a> {
    target: &'a Target,
    dtype: DType,
    out: &'a View,
    has_bias: bool,
}

impl Selector<'_> {
    /// The result's rows for each row of a broadcast operand.
    fn repeat(&self, operand: Option<&View>) -> Result<Int> {
        Int::new(operand.map_or(0, |operand| self.out.rows() / operand.rows()))
    }

    fn epilogue(&self, epilogue: &Epilogue<View>) -> Result<EpilogueParams> {
        Ok(EpilogueParams {
            activation: activation_number(epilogue.activation)?,
            has_bias: self.has_bias.into(),
            gate_repeat: self.repeat(epilogue.gate.as_ref())?,
            residual_repeat: self.repeat(epilogue.residual.as_ref())?,
        })
    }

    fn gemm<'a>(
        &self,
        x: &'a View,
        weight: &'a Weight,
        conv: Option<&'a Conv>,
        epilogue: &'a Epilogue<View>,
    ) -> Result<Kernel<'a>> {
        let target = self.target;
        let rows = self.out.rows();
        let columns = self.out.width();
        let (variant, weight_layout) = target.gemm_variant(rows, columns, weight, self.dtype)?;
        let tiles = rows.div_ceil(variant.tile) * columns.div_ceil(variant.tile);
        let split_k = (target.busy_workgroups / tiles)
            .min(weight.columns() / MIN_SPLIT_DEPTH)
            .min(target.max_workspace_bytes() / partial_sum_bytes(rows, columns))
            .max(1);
        // The kernels count the input's pixels and the padded depth too.
        Int::new(x.rows())?;
        Int::new(weight.columns() / x.width() * x.width().next_multiple_of(8))?;

        let pixel = conv_axis(&ConvAxis::same(1), 1)?;
        let mut params = GemmParams {
            epilogue: self.epilogue(epilogue)?,
            rows: Int::new(rows)?,
            channels: Int::new(x.width())?,
            taps: Int::new(conv.map_or(1, Conv::taps))?,
            split_k: Int::new(split_k)?,
            columns: Int::new(columns)?,
            time: pixel,
            y: pixel,
            x: pixel,
            ..GemmParams::zeroed()
        };
        if let Some(conv) = conv {
            let input = Size::of(&x.dims);
            params.time = conv_axis(&conv.time, input.frames.unwrap_or(1))?;
            params.y = conv_axis(&conv.y, input.height)?;
            params.x = conv_axis(&conv.x, input.width)?;
            let is_bindable = x.span().len() * x.dtype.bytes() <= target.max_binding_bytes;
            let reads_one_frame = conv.time.kernel == 1;
            params.y.is_unrolled = (conv.y.circular && reads_one_frame && !is_bindable).into();
        }
        Ok(Kernel::Gemm(Gemm {
            variant,
            weight,
            weight_layout,
            conv,
            x,
            epilogue,
            params,
        }))
    }

    fn attention<'a>(
        &self,
        query: &'a View,
        key: &'a View,
        value: &'a View,
        mask: Option<&'a View>,
        config: AttentionConfig,
    ) -> Result<Kernel<'a>> {
        let batch = query.dims[0];
        let head_dim = query.width() / config.heads;
        let (variant, head_splits) = self.target.attention_variant(head_dim, self.dtype)?;
        self.check_keys_are_bindable(key)?;
        let mut params = AttentionParams {
            batch: Int::new(batch)?,
            queries: Int::new(query.rows() / batch)?,
            keys: Int::new(key.rows() / batch)?,
            heads: Int::new(config.heads)?,
            kv_heads: Int::new(key.width() / head_dim)?,
            head_dim: Int::new(head_dim)?,
            causal: config.causal.into(),
            scale: config.scale(head_dim),
            has_mask: mask.is_some().into(),
            ..AttentionParams::zeroed()
        };
        if let Some(mask) = mask {
            let stride = |axis: usize| match mask.dims[axis] {
                1 => Int::new(0),
                _ => Int::new(mask.dims[axis + 1..3].iter().product()),
            };
            params.mask_batch_stride = stride(0)?;
            params.mask_head_stride = stride(1)?;
            params.mask_query_stride = stride(2)?;
        }
        Ok(Kernel::Attention(Attention {
            variant,
            head_splits,
            query,
            key,
            value,
            mask,
            params,
        }))
    }

    /// Every other operand can be split by rows, but a query sees all the keys of its batch item.
    fn check_keys_are_bindable(&self, key: &View) -> Result<()> {
        let batch = key.dims[0];
        let bytes = key.span().len() * key.dtype.bytes();
        // A later item's binding may have to start before the item does.
        let item_bytes = bytes / batch + if batch > 1 { 256 } else { 0 };
        if bytes <= self.target.max_buffer_bytes && item_bytes <= self.target.max_binding_bytes {
            return Ok(());
        }
        Err(Error::Device(format!(
            "attention's keys, {:?}, are past this GPU's largest binding",
            key.dims
        )))
    }

    fn group_norm<'a>(
        &self,
        x: &'a View,
        layer: &ops::GroupNorm,
        activation: Option<Activation>,
    ) -> Result<Kernel<'a>> {
        let target = self.target;
        let batch = x.dims[0];
        let pixels = x.rows() / batch;
        let tables = target.max_workspace_bytes() / (batch * statistics_bytes(x.width()));
        // Enough parts to fill the GPU, each of at least eight pixels.
        let parts = (256 * target.busy_workgroups / x.width().div_ceil(target.vector_width))
            .min(pixels / 8)
            .min(tables.saturating_sub(1))
            .max(1);
        let pixels_per_part = pixels.div_ceil(parts);
        Int::new(x.rows())?;
        let params = GroupNormParams {
            batch: Int::new(batch)?,
            pixels: Int::new(pixels)?,
            channels: Int::new(x.width())?,
            groups: Int::new(layer.groups)?,
            parts: Int::new(pixels.div_ceil(pixels_per_part))?,
            pixels_per_part: Int::new(pixels_per_part)?,
            activation: activation_number(activation)?,
            eps: layer.eps,
        };
        Ok(Kernel::GroupNorm(GroupNorm { x, params }))
    }

    fn norm<'a>(
        &self,
        x: &'a View,
        layer: &ops::Norm,
        modulation: Option<&'a Modulation<View>>,
    ) -> Result<Kernel<'a>> {
        let scale = modulation.map(|modulation| &modulation.scale);
        let shift = modulation.map(|modulation| &modulation.shift);
        Int::new(x.count() / layer.size)?;
        let params = NormParams {
            rows: Int::new(x.rows())?,
            heads: Int::new(x.width() / layer.size)?,
            size: Int::new(layer.size)?,
            subtract_mean: (layer.kind == NormKind::Layer).into(),
            has_weight: layer.weight.is_some().into(),
            has_bias: layer.bias.is_some().into(),
            scale_repeat: self.repeat(scale)?,
            shift_repeat: self.repeat(shift)?,
            eps: layer.eps,
            unused: Int::default(),
        };
        Ok(Kernel::Norm(Norm {
            x,
            scale,
            shift,
            params,
        }))
    }
}

fn conv_axis(axis: &ConvAxis, input: usize) -> Result<ConvAxisParams> {
    Ok(ConvAxisParams {
        input: Int::new(input)?,
        output: Int::new(axis.output_len(input))?,
        kernel: Int::new(axis.kernel)?,
        stride: Int::new(axis.stride)?,
        padding: Int::new(axis.padding_before)?,
        upsample: axis.upsample.into(),
        circular: axis.circular.into(),
        is_unrolled: false.into(),
    })
}

fn rope<'a>(x: &'a View, table: &'a View, layout: RopeLayout) -> Result<Kernel<'a>> {
    let params = RopeParams {
        rows: Int::new(x.rows())?,
        positions: Int::new(table.rows())?,
        heads: Int::new(x.width() / table.width())?,
        head_dim: Int::new(table.width())?,
        half_split: (layout == RopeLayout::HalfSplit).into(),
        unused: Int::default(),
    };
    Ok(Kernel::Rope(Rope { x, table, params }))
}

fn copy<'a>(from: Option<&'a View>, out: &View) -> Result<Kernel<'a>> {
    let loops = CopyLoops::new(from.unwrap_or(out), out);
    Int::new(loops.runs() * loops.width.div_ceil(4))?;
    let mut params = CopyParams {
        width: Int::new(loops.width)?,
        runs: Int::new(loops.runs())?,
        rank: Int::new(loops.axes.len())?,
        zero: from.is_none().into(),
        axes: Zeroable::zeroed(),
    };
    for (slot, axis) in params.axes.iter_mut().zip(&loops.axes) {
        *slot = CopyAxisParams {
            len: Int::new(axis.len)?,
            from_stride: Int::new(axis.from_stride)?,
            to_stride: Int::new(axis.to_stride)?,
            unused: Int::default(),
        };
    }
    Ok(Kernel::Copy(StridedCopy { from, params }))
}
