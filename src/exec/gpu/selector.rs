//! The one lowering from an instruction to a kernel. It depends on the shapes and the device, and
//! never on timing.

use bytemuck::Zeroable;

use super::kernel::{
    Attention, Elementwise, Gemm, GroupNorm, Kernel, Norm, Rope, StridedCopy, partial_sum_bytes,
    statistics_bytes,
};
use super::params::{
    AttentionParams, ConvAxisParams, CopyAxisParams, CopyParams, ElementwiseParams, EpilogueParams,
    GemmParams, GroupNormParams, Int, NormParams, RopeParams,
};
use super::target::{FLAG_BYTES, Target};
use super::variant::{GemmProblem, GemmVariant, Tile, Variant};
use crate::error::{Error, Result};
use crate::ops::{
    self, Activation, AttentionConfig, Conv, ConvAxis, Epilogue, Modulation, NormKind, Op,
    RopeLayout, Size,
};
use crate::plan::{CopyLoops, DType, Instruction, View};
use crate::weights::Weight;

impl<'a> Kernel<'a> {
    /// Fails if the instruction is past the target's limits, or if all its variants have failed.
    pub(super) fn select(
        target: &Target,
        instruction: &'a Instruction,
        dtype: DType,
    ) -> Result<Self> {
        let (op, out) = match instruction {
            Instruction::Compute { op, out } => (&**op, out),
            Instruction::Copy { from, out } => return copy(target, dtype, Some(from), out),
            Instruction::Zero { out } => return copy(target, dtype, None, out),
        };
        let selector = Selector {
            target,
            dtype,
            op,
            out,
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
                activation,
            } => selector.norm(x, layer, modulation.as_ref(), *activation),
            Op::Rope { x, table, layout } => selector.rope(x, table, *layout),
            Op::Elementwise { x, epilogue } => selector.elementwise(x, epilogue),
        }
    }
}

fn activation_number(activation: Option<Activation>) -> Result<Int> {
    Int::new(activation.map_or(0, |activation| activation as usize))
}

struct Selector<'a> {
    target: &'a Target,
    dtype: DType,
    op: &'a Op<View>,
    out: &'a View,
}

impl Selector<'_> {
    fn variant(&self, variants: &[Variant]) -> Result<Variant> {
        self.target.variant(variants, self.op, self.out, self.dtype)
    }

    /// The room for partial sums or statistics.
    fn max_workspace_bytes(&self) -> usize {
        self.target.scratch_bytes() - FLAG_BYTES
    }

    /// It is the same for every tile shape, which the order of the sums must not depend on.
    fn split_k(&self, problem: &GemmProblem) -> usize {
        let GemmProblem {
            rows,
            columns,
            depth,
            ..
        } = *problem;
        // With few rows a GEMM is bound by its weight, and even a short part is worth a workgroup.
        let (tile, min_depth) = if rows <= 64 { (64, 256) } else { (128, 1024) };
        let tiles = Tile::square(tile).count(rows, columns);
        let useful = (self.target.busy_workgroups / tiles).min(depth / min_depth);
        let fitting = self.max_workspace_bytes() / partial_sum_bytes(rows, columns);
        self.target
            .forced_split_k
            .unwrap_or(useful.min(fitting).max(1))
    }

    /// The result's rows for each row of a broadcast operand.
    fn repeat(&self, operand: Option<&View>) -> Result<Int> {
        Int::new(operand.map_or(0, |operand| self.out.rows() / operand.rows()))
    }

    fn epilogue(&self, epilogue: &Epilogue<View>) -> Result<EpilogueParams> {
        Ok(EpilogueParams {
            activation: activation_number(epilogue.activation)?,
            has_bias: self.op.bias().is_some().into(),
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
        let problem = GemmProblem {
            rows,
            columns,
            depth: weight.columns(),
            dtype: self.dtype,
            encoding: weight.encoding()?,
            has_scales: !weight.scales().is_empty(),
            has_lora: !weight.deltas().is_empty(),
            is_aligned_matrix: weight.dims().len() == 2 && weight.columns().is_multiple_of(8),
            is_aligned: self.op.is_aligned(self.out),
        };
        let (family, weight_layout) = target.gemm_family(&problem)?;
        let split_k = if family[0].has_split_k {
            self.split_k(&problem)
        } else {
            1
        };
        let estimate = |variant: &&GemmVariant| target.estimate(variant.tile, &problem, split_k);
        let variant = *family.iter().min_by_key(estimate).unwrap_or(&family[0]);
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
            family,
            problem,
            weight,
            weight_layout,
            conv,
            x,
            epilogue,
            params,
            persistent_workgroups: target.processors(),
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
        let is_plain = mask.is_none()
            && !config.causal
            && self.out.dtype == self.dtype
            && head_dim.is_multiple_of(8)
            && self.op.is_aligned(self.out);
        let (variant, head_splits) = self
            .target
            .attention_variant(head_dim, !is_plain, self.dtype)?;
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
        let tables = self.max_workspace_bytes() / (batch * statistics_bytes(x.width()));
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
        let variant = self.variant(&target.group_norm_variants)?;
        Ok(Kernel::GroupNorm(GroupNorm { variant, x, params }))
    }

    fn norm<'a>(
        &self,
        x: &'a View,
        layer: &ops::Norm,
        modulation: Option<&'a Modulation<View>>,
        activation: Option<Activation>,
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
            activation: activation_number(activation)?,
            eps: layer.eps,
            lanes: Int::new(NormParams::lanes_for(layer.size))?,
            padding: 0,
        };
        Ok(Kernel::Norm(Norm {
            variant: self.variant(&self.target.norm_variants)?,
            x,
            scale,
            shift,
            params,
        }))
    }

    fn rope<'a>(&self, x: &'a View, table: &'a View, layout: RopeLayout) -> Result<Kernel<'a>> {
        let params = RopeParams {
            rows: Int::new(x.rows())?,
            positions: Int::new(table.rows())?,
            heads: Int::new(x.width() / table.width())?,
            head_dim: Int::new(table.width())?,
            half_split: (layout == RopeLayout::HalfSplit).into(),
            unused: Int::default(),
        };
        Ok(Kernel::Rope(Rope {
            variant: self.variant(&self.target.rope_variants)?,
            layout,
            x,
            table,
            params,
        }))
    }

    fn elementwise<'a>(&self, x: &'a View, epilogue: &'a Epilogue<View>) -> Result<Kernel<'a>> {
        self.target.check_working(Kernel::ELEMENTWISE, self.dtype)?;
        let params = ElementwiseParams {
            epilogue: self.epilogue(epilogue)?,
            rows: Int::new(self.out.rows())?,
            width: Int::new(self.out.width())?,
        };
        Ok(Kernel::Elementwise(Elementwise {
            x,
            epilogue,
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

fn copy<'a>(
    target: &Target,
    dtype: DType,
    from: Option<&'a View>,
    out: &View,
) -> Result<Kernel<'a>> {
    target.check_working(Kernel::COPY, dtype)?;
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
