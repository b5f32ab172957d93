//! From a kernel's descriptor to its dispatches.

use std::ops::Range;

use bytemuck::{Pod, bytes_of};

use super::capabilities::{
    COOPERATIVE, COOPERATIVE_ATTENTION, INT8, SUBGROUP_GROUP_NORM, SUBGROUP_NORM,
};
use super::device::{Buffer, Device};
use super::dispatch::{Dispatch, Grid, Launch, Operand, TensorOperand, slot};
use super::region::{Region, bounding_box, conv_input, strided_span};
use super::shader::{Arithmetic, EntryPoint, GemmConfig, Taps};
use crate::error::Result;
use crate::exec::gpu::{
    Attention, CopyAxisParams, Cost, Elementwise, Gemm, GroupNorm, Int, Kernel, KernelWeights,
    Memory, Norm, Repack, Rope, StridedCopy,
};
use crate::ops::Epilogue;
use crate::plan::{DType, View};

pub(super) fn repack(device: &Device, repack: &Repack<Buffer>) -> Result<Vec<Launch>> {
    let params = &repack.params;
    let row_len = params.taps.get() * params.channels.get().next_multiple_of(8);
    let elements = params.rows.get() * row_len;
    let lora_factor = 1.0 + params.rank.get() as f64 / 4.0;
    let mut dispatch = Dispatch {
        entry_point: EntryPoint::Repack(repack.from.encoding),
        dtype: DType::F32,
        params: bytes_of(params),
        operands: Default::default(),
        units: params.rows.get(),
        grid: Grid::Threads(row_len / 2),
        flops: elements as f64 * Cost::FLOPS_PER_ELEMENT * lora_factor,
    };
    dispatch.operands[slot::OUT] = Some(&repack.to).into();
    dispatch.operands[slot::LORA_UP] = repack.lora_up.as_ref().into();
    dispatch.operands[slot::LORA_DOWN] = repack.lora_down.as_ref().into();
    dispatch.operands[slot::WEIGHT] = Some(&repack.from.data).into();
    dispatch.operands[slot::SCALES] = repack.from.scales.as_ref().into();
    dispatch.launches(device)
}

/// A matrix that a kernel accesses in runs of `run` elements. `rows` gives the rows of some units.
pub(super) fn matrix<'a>(
    memory: &'a Memory<Buffer>,
    view: &'a View,
    run: usize,
    rows: impl Fn(&Range<usize>) -> Range<usize> + 'a,
) -> Operand<'a> {
    Operand::Tensor(TensorOperand {
        memory,
        view,
        is_vectorized: is_vectorized(view, run),
        region: Box::new(move |units| Some(Region::rows(view, rows(units)))),
    })
}

fn is_vectorized(matrix: &View, run: usize) -> bool {
    let sizes = [run, matrix.offset, matrix.row_stride()];
    sizes.iter().all(|size| size.is_multiple_of(4))
}

/// The rows of some units, if each row has `count` of them.
fn units_per_row(count: usize) -> impl Fn(&Range<usize>) -> Range<usize> + Copy {
    move |units| units.start / count..units.end.div_ceil(count)
}

/// Builds the launches of one instruction.
pub(super) struct LaunchBuilder<'a> {
    pub device: &'a Device,
    pub memory: &'a Memory<Buffer>,
    pub weights: &'a KernelWeights<'a, Buffer>,
    pub out: &'a View,
}

impl<'a> LaunchBuilder<'a> {
    pub fn build(&self, kernel: &'a Kernel) -> Result<Vec<Launch>> {
        let dispatches = match kernel {
            Kernel::Gemm(gemm) => return self.gemm(gemm),
            Kernel::Attention(attention) => vec![self.attention(attention)],
            Kernel::GroupNorm(group_norm) => self.group_norm(group_norm),
            Kernel::Norm(norm) => vec![self.norm(norm)],
            Kernel::Rope(rope) => vec![self.rope(rope)],
            Kernel::Elementwise(elementwise) => vec![self.elementwise(elementwise)],
            Kernel::Copy(copy) => vec![self.copy(copy)],
        };
        let mut launches = Vec::new();
        for dispatch in dispatches {
            launches.extend(dispatch.launches(self.device)?);
        }
        Ok(launches)
    }

    /// A matrix with a row for each unit.
    fn rows(&self, view: &'a View) -> Operand<'a> {
        matrix(self.memory, view, view.width(), Range::clone)
    }

    /// A matrix whose rows are broadcast over the units, which are the result's rows.
    fn broadcast(&self, view: Option<&'a View>) -> Operand<'a> {
        let Some(view) = view else {
            return Operand::Absent;
        };
        let rows = units_per_row(self.out.rows() / view.rows());
        matrix(self.memory, view, view.width(), rows)
    }

    /// A dispatch whose units are the result's rows, with a thread for each four elements.
    fn memory_bound<'b>(&self, entry_point: EntryPoint, params: &'b impl Pod) -> Dispatch<'b>
    where
        'a: 'b,
    {
        let mut dispatch = Dispatch {
            entry_point,
            dtype: self.memory.dtype,
            params: bytes_of(params),
            operands: Default::default(),
            units: self.out.rows(),
            grid: Grid::Threads(self.out.width().div_ceil(4)),
            flops: self.out.count() as f64 * Cost::FLOPS_PER_ELEMENT,
        };
        dispatch.operands[slot::OUT] = self.rows(self.out);
        dispatch.operands[slot::BIAS] = self.weights.bias.into();
        dispatch.operands[slot::SCALES] = self.weights.norm_weight.into();
        dispatch.operands[slot::WORKSPACE] = self.memory.workspace().into();
        dispatch
    }

    fn with_epilogue<'b>(
        &self,
        entry_point: EntryPoint,
        params: &'b impl Pod,
        epilogue: &'a Epilogue<View>,
    ) -> Dispatch<'b>
    where
        'a: 'b,
    {
        let mut dispatch = self.memory_bound(entry_point, params);
        dispatch.operands[slot::GATE] = self.broadcast(epilogue.gate.as_ref());
        dispatch.operands[slot::RESIDUAL] = self.broadcast(epilogue.residual.as_ref());
        dispatch
    }

    fn gemm(&self, gemm: &'a Gemm) -> Result<Vec<Launch>> {
        let (weight, params) = self.weights.gemm(gemm)?;
        let tile = gemm.variant.tile.rows;
        let rows = params.rows.get();
        let columns = params.columns.get();
        let split_k = params.split_k.get();
        let config = GemmConfig {
            tile,
            arithmetic: match (
                gemm.variant.family,
                self.device.capabilities.cooperative_matrices,
            ) {
                (COOPERATIVE, Some(matrices)) => Arithmetic::Cooperative(matrices),
                (INT8, _) => Arithmetic::Int8,
                _ => Arithmetic::Plain,
            },
            encoding: weight.encoding,
            conv: gemm.conv.map(|conv| Taps {
                time: conv.time.kernel,
                y: conv.y.kernel,
                x: conv.x.kernel,
            }),
        };
        let mut dispatch = self.with_epilogue(EntryPoint::Gemm(config), &params, gemm.epilogue);
        dispatch.operands[slot::X] = self.gemm_input(gemm);
        dispatch.operands[slot::WEIGHT] = Some(&weight.data).into();
        dispatch.operands[slot::SCALES] = weight.scales.as_ref().into();
        dispatch.grid = Grid::Tiles {
            units: tile,
            workgroups: columns.div_ceil(tile) * split_k,
        };
        dispatch.flops = gemm.tiled_flops(columns);
        let mut launches = dispatch.launches(self.device)?;
        if split_k > 1 {
            let mut reduce = self.with_epilogue(EntryPoint::SplitKReduce, &params, gemm.epilogue);
            reduce.grid = Grid::Threads(columns.div_ceil(4));
            reduce.flops = (rows * columns * split_k) as f64 * Cost::FLOPS_PER_ELEMENT;
            launches.extend(reduce.launches(self.device)?);
        }
        Ok(launches)
    }

    fn gemm_input(&self, gemm: &'a Gemm) -> Operand<'a> {
        let x = gemm.x;
        let Some(conv) = gemm.conv else {
            return self.rows(x);
        };
        let is_unrolled = gemm.params.y.is_unrolled.get() == 1;
        Operand::Tensor(TensorOperand {
            memory: self.memory,
            view: x,
            is_vectorized: is_vectorized(x, x.width()),
            region: Box::new(move |rows| conv_input(x, conv, is_unrolled, rows)),
        })
    }

    fn attention(&self, attention: &'a Attention) -> Dispatch<'a> {
        let params = &attention.params;
        let queries = params.queries.get();
        let keys = params.keys.get();
        let head_dim = params.head_dim.get();
        let block = attention.variant.queries;
        let lens = [
            queries.div_ceil(block),
            params.heads.get(),
            params.batch.get(),
        ];
        // The rows of a tensor with these strides for a query, a head and a batch item.
        let rows_by = move |strides: [usize; 3]| {
            move |units: &Range<usize>| {
                let mut ranges = bounding_box(units, &lens);
                ranges[0] = ranges[0].start * block..queries.min(ranges[0].end * block);
                strided_span(&ranges, &strides)
            }
        };
        let query_rows = rows_by([1, 0, queries]);
        let key_rows = move |units: &Range<usize>| {
            let items = rows_by([0, 0, 1])(units);
            items.start * keys..items.end * keys
        };

        let max_head_dim = attention.variant.max_head_dim;
        let is_cooperative =
            COOPERATIVE_ATTENTION.contains(&(attention.variant.kernel, max_head_dim));
        let entry_point = EntryPoint::Attention {
            max_head_dim,
            cooperative: self
                .device
                .capabilities
                .cooperative_matrices
                .filter(|_| is_cooperative),
        };
        let mut dispatch = self.memory_bound(entry_point, params);
        let memory = self.memory;
        dispatch.operands[slot::OUT] = matrix(memory, self.out, head_dim, query_rows);
        dispatch.operands[slot::QUERY] = matrix(memory, attention.query, head_dim, query_rows);
        dispatch.operands[slot::KEY] = matrix(memory, attention.key, head_dim, key_rows);
        dispatch.operands[slot::VALUE] = matrix(memory, attention.value, head_dim, key_rows);
        if let Some(mask) = attention.mask {
            let strides = [
                params.mask_query_stride,
                params.mask_head_stride,
                params.mask_batch_stride,
            ];
            dispatch.operands[slot::MASK] =
                matrix(memory, mask, keys, rows_by(strides.map(Int::get)));
        }
        dispatch.units = lens.iter().product();
        dispatch.grid = Grid::Tiles {
            units: 1,
            workgroups: attention.head_splits,
        };
        let gemms = 1 + attention.head_splits;
        dispatch.flops = (dispatch.units * block) as f64 * (4 * keys * head_dim * gemms) as f64;
        dispatch
    }

    fn group_norm(&self, group_norm: &'a GroupNorm) -> Vec<Dispatch<'a>> {
        let GroupNorm { variant, x, params } = group_norm;
        let batch = params.batch.get();
        let parts = params.parts.get();
        let first_row = move |part: usize| {
            part / parts * params.pixels.get() + part % parts * params.pixels_per_part.get()
        };
        let part_rows = move |units: &Range<usize>| first_row(units.start)..first_row(units.end);

        let mut statistics = self.memory_bound(EntryPoint::GroupNormStatistics, params);
        statistics.operands[slot::OUT] = Operand::Absent;
        statistics.operands[slot::X] = matrix(self.memory, x, x.width(), part_rows);
        statistics.units = batch * parts;

        let subgroups = variant.kernel == SUBGROUP_GROUP_NORM;
        let mut affine = self.memory_bound(EntryPoint::GroupNormAffine { subgroups }, params);
        affine.operands[slot::OUT] = Operand::Absent;
        affine.units = batch * params.groups.get();
        affine.grid = Grid::WORKGROUP_PER_UNIT;
        affine.flops = (batch * parts * x.width()) as f64 * Cost::FLOPS_PER_ELEMENT;

        let mut apply = self.memory_bound(EntryPoint::GroupNormApply, params);
        apply.operands[slot::X] = self.rows(x);
        vec![statistics, affine, apply]
    }

    fn norm(&self, norm: &'a Norm) -> Dispatch<'a> {
        let heads = norm.params.heads.get();
        let size = norm.params.size.get();
        let subgroups = norm.variant.kernel == SUBGROUP_NORM;
        let mut dispatch = self.memory_bound(EntryPoint::Norm { subgroups }, &norm.params);
        dispatch.operands[slot::OUT] = matrix(self.memory, self.out, size, units_per_row(heads));
        dispatch.operands[slot::X] = matrix(self.memory, norm.x, size, units_per_row(heads));
        // A norm that is modulated has one head.
        dispatch.operands[slot::SCALE] = self.broadcast(norm.scale);
        dispatch.operands[slot::SHIFT] = self.broadcast(norm.shift);
        dispatch.units *= heads;
        dispatch.grid = Grid::WORKGROUP_PER_UNIT;
        dispatch
    }

    fn rope(&self, rope: &'a Rope) -> Dispatch<'a> {
        let positions = rope.table.rows();
        let table_rows = move |rows: &Range<usize>| bounding_box(rows, &[positions]).remove(0);
        let mut dispatch = self.memory_bound(EntryPoint::Rope, &rope.params);
        dispatch.operands[slot::OUT] = matrix(self.memory, self.out, 1, Range::clone);
        dispatch.operands[slot::X] = matrix(self.memory, rope.x, 1, Range::clone);
        dispatch.operands[slot::TABLE] = matrix(self.memory, rope.table, 1, table_rows);
        dispatch.grid = Grid::Threads(self.out.width() / 2);
        dispatch
    }

    fn elementwise(&self, elementwise: &'a Elementwise) -> Dispatch<'a> {
        let Elementwise {
            x,
            epilogue,
            params,
        } = elementwise;
        let mut dispatch = self.with_epilogue(EntryPoint::Elementwise, params, epilogue);
        dispatch.operands[slot::X] = self.rows(x);
        dispatch
    }

    fn copy(&self, copy: &'a StridedCopy) -> Dispatch<'a> {
        let mut dispatch = self.memory_bound(EntryPoint::Copy, &copy.params);
        dispatch.operands[slot::OUT] = self.copy_operand(copy, self.out, |axis| axis.to_stride);
        if let Some(from) = copy.from {
            dispatch.operands[slot::X] = self.copy_operand(copy, from, |axis| axis.from_stride);
        }
        dispatch.units = copy.params.runs.get() * copy.params.width.get().div_ceil(4);
        dispatch.grid = Grid::Threads(1);
        dispatch
    }

    fn copy_operand(
        &self,
        copy: &StridedCopy,
        view: &'a View,
        stride: fn(&CopyAxisParams) -> Int,
    ) -> Operand<'a> {
        let width = copy.params.width.get();
        let mut lens = vec![width.div_ceil(4)];
        let mut strides = vec![4];
        for axis in &copy.params.axes[..copy.params.rank.get()] {
            lens.push(axis.len.get());
            strides.push(stride(axis).get());
        }
        let sizes = [&strides[..], &[width, view.offset]].concat();
        Operand::Tensor(TensorOperand {
            memory: self.memory,
            view,
            is_vectorized: sizes.iter().all(|size| size.is_multiple_of(4)),
            region: Box::new(move |units| {
                let starts = strided_span(&bounding_box(units, &lens), &strides);
                let end = (starts.end + 3).min(view.span().len());
                Some(Region::elements(starts.start..end))
            }),
        })
    }
}
