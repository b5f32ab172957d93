//! From a kernel's descriptor to its launches.

use bytemuck::{Pod, Zeroable};

use super::arguments::{
    AttentionArguments, CopyArguments, ElementwiseArguments, EpilogueOperands, GemmArguments,
    GroupNormArguments, NormArguments, RepackArguments, RopeArguments, Tensor, WgmmaArguments,
    WgmmaAttentionArguments,
};
use super::cublas::{Cublas, MatmulProblem};
use super::driver::{Buffer, Grid, Launch, Stream};
use super::target::{
    CUBLAS, FP8, GROUP_NORM_THREADS, MOMENTS_BYTES, ONE_PASS_NORM, ROPE_VECTORS, VECTOR_GROUP_NORM,
    WGMMA, WGMMA_KEYS, group_bytes,
};
use super::tensor_map::{Strided, TensorMap, fits_im2col};
use crate::error::Result;
use crate::exec::gpu::{
    Attention, BufferSlice, Cost, Elementwise, ElementwiseParams, Gemm, GroupNorm, Int, Kernel,
    KernelWeights, Memory, Norm, Repack, Rope, StridedCopy,
};
use crate::ops::Epilogue;
use crate::plan::{DType, View};

/// The threads in a block of a memory-bound kernel, and the elements that each handles.
const BLOCK: usize = 256;
const VECTOR: usize = 8;
/// Their shared memory, for sums over a block.
const SUM_BYTES: usize = 128;

/// How `gemm_wgmma.cu` fetches its input.
enum Fetch {
    Matrix,
    Im2col,
    Gather,
}

fn address(slice: Option<&BufferSlice<Buffer>>) -> u64 {
    slice.map_or(0, |slice| slice.buffer.address + slice.bytes.start as u64)
}

/// A launch of at least `threads` threads for each of `batch`, which is never cut into slices.
fn memory_bound(
    stream: &Stream,
    name: &str,
    arguments: &impl Pod,
    threads: usize,
    batch: usize,
) -> Result<Launch> {
    let grid = Grid::new([threads.div_ceil(BLOCK), batch, 1], BLOCK, SUM_BYTES)?;
    let flops = (threads * batch * VECTOR) as f64 * Cost::FLOPS_PER_ELEMENT;
    Launch::new(stream, name, arguments, grid, Cost::whole(flops))
}

pub(super) fn repack(stream: &Stream, repack: &Repack<Buffer>) -> Result<Launch> {
    let params = repack.params;
    let arguments = RepackArguments {
        out: address(Some(&repack.to)),
        data: address(Some(&repack.from.data)),
        scales: address(repack.from.scales.as_ref()),
        lora_up: address(repack.lora_up.as_ref()),
        lora_down: address(repack.lora_down.as_ref()),
        params,
    };
    let row_len = params.taps.get() * params.channels.get().next_multiple_of(8);
    memory_bound(stream, "repack", &arguments, params.rows.get() * row_len, 1)
}

/// Builds the launches of one instruction.
pub(super) struct LaunchBuilder<'a> {
    pub stream: &'a Stream,
    pub cublas: Option<&'a Cublas>,
    pub busy_workgroups: usize,
    pub memory: &'a Memory<Buffer>,
    pub weights: &'a KernelWeights<'a, Buffer>,
    pub out: &'a View,
}

impl LaunchBuilder<'_> {
    pub fn build(&self, kernel: &Kernel) -> Result<Vec<Launch>> {
        match kernel {
            Kernel::Gemm(gemm) => self.gemm(gemm),
            Kernel::Attention(attention) => Ok(vec![self.attention(attention)?]),
            Kernel::GroupNorm(group_norm) => self.group_norm(group_norm),
            Kernel::Norm(norm) => Ok(vec![self.norm(norm)?]),
            Kernel::Rope(rope) => Ok(vec![self.rope(rope)?]),
            Kernel::Elementwise(elementwise) => Ok(vec![self.elementwise(elementwise)?]),
            Kernel::Copy(copy) => Ok(vec![self.copy(copy)?]),
        }
    }

    fn tensor<'v>(&self, view: impl Into<Option<&'v View>>) -> Result<Tensor> {
        let Some(view) = view.into() else {
            return Ok(Tensor::zeroed());
        };
        let (allocation, start) = self.memory.locate(view);
        let base = allocation.first_page().map_or(0, |buffer| buffer.address);
        Ok(Tensor {
            data: base + start as u64,
            row_stride: Int::new(view.row_stride())?,
            is_f32: (view.dtype == DType::F32).into(),
        })
    }

    fn workspace(&self) -> u64 {
        self.memory.workspace().map_or(0, |buffer| buffer.address)
    }

    fn epilogue(&self, epilogue: &Epilogue<View>) -> Result<EpilogueOperands> {
        Ok(EpilogueOperands {
            out: self.tensor(self.out)?,
            gate: self.tensor(&epilogue.gate)?,
            residual: self.tensor(&epilogue.residual)?,
            bias: address(self.weights.bias),
        })
    }

    fn memory_bound(
        &self,
        name: &str,
        arguments: &impl Pod,
        threads: usize,
        batch: usize,
    ) -> Result<Launch> {
        let name = format!("{name}_{}", self.memory.dtype);
        memory_bound(self.stream, &name, arguments, threads, batch)
    }

    /// A launch that may be cut along its grid's first axis.
    fn compute_bound(
        &self,
        name: &str,
        arguments: &impl Pod,
        grid: Grid,
        flops: f64,
    ) -> Result<Launch> {
        let blocks_per_group = grid.y as usize * grid.z as usize;
        let cost = Cost {
            groups: grid.x as usize,
            wave: self.busy_workgroups.div_ceil(blocks_per_group),
            flops,
        };
        self.launch(name, arguments, grid, cost)
    }

    /// Of the kernel's form for the compute dtype.
    fn launch(&self, name: &str, arguments: &impl Pod, grid: Grid, cost: Cost) -> Result<Launch> {
        let name = format!("{name}_{}", self.memory.dtype);
        Launch::new(self.stream, &name, arguments, grid, cost)
    }

    fn gemm(&self, gemm: &Gemm) -> Result<Vec<Launch>> {
        let (matrix, params) = self.weights.gemm(gemm)?;
        let variant = gemm.variant;
        let arguments = GemmArguments {
            epilogue: self.epilogue(gemm.epilogue)?,
            x: self.tensor(gemm.x)?,
            weight: address(Some(&matrix.data)),
            scales: address(matrix.scales.as_ref()),
            workspace: self.workspace(),
            params,
            stages: Int::new(variant.stages)?,
            unused: Int::default(),
        };
        let rows = params.rows.get();
        let columns = params.columns.get();
        let flops = gemm.tiled_flops(columns);
        if let Some(cublas) = self.cublas.filter(|_| variant.family == CUBLAS) {
            return self.cublas_gemm(cublas, gemm, &arguments, flops);
        }
        let mut launches = Vec::new();
        if variant.quantized_bytes > 0 {
            let name = match variant.family {
                FP8 => "quantize_fp8",
                _ => "quantize_int8",
            };
            let values = rows.next_multiple_of(variant.tile.rows) * params.channels.get();
            launches.push(self.memory_bound(name, &arguments, values / VECTOR, 1)?);
        }
        let split_k = params.split_k.get();
        let blocks = [variant.tile.count(rows, columns), split_k, 1];
        let grid = Grid::new(blocks, variant.threads, variant.shared_memory_bytes)?;
        launches.push(if variant.family == WGMMA {
            let grid = grid.persistent(gemm.persistent_workgroups);
            self.compute_bound(variant.kernel, &self.wgmma(gemm, arguments)?, grid, flops)?
        } else {
            self.compute_bound(variant.kernel, &arguments, grid, flops)?
        });
        if split_k > 1 {
            let threads = rows * columns.div_ceil(VECTOR);
            launches.push(self.memory_bound("split_k_reduce", &arguments, threads, 1)?);
        }
        Ok(launches)
    }

    fn wgmma(&self, gemm: &Gemm, arguments: GemmArguments) -> Result<WgmmaArguments> {
        let context = &self.stream.context;
        let GemmArguments { x, params, .. } = arguments;
        let tile = gemm.variant.tile;
        let matrix = |address, dims, row_stride, box_rows| {
            let strides = [1, row_stride];
            TensorMap::tiled(
                context,
                &Strided {
                    address,
                    dims,
                    strides,
                },
                1,
                box_rows,
            )
        };
        let row_stride = x.row_stride.get();
        let (fetch, x_map) = if gemm.conv.is_none() {
            let dims = [params.channels.get(), params.rows.get()];
            (Fetch::Matrix, matrix(x.data, dims, row_stride, tile.rows)?)
        } else if fits_im2col(&params) {
            let map = TensorMap::im2col(context, x.data, row_stride, &params, tile.rows)?;
            (Fetch::Im2col, map)
        } else {
            (Fetch::Gather, TensorMap::zeroed())
        };
        let depth = params.taps.get() * params.channels.get();
        let weight_dims = [depth, params.columns.get()];
        Ok(WgmmaArguments {
            x_map,
            weight_map: matrix(arguments.weight, weight_dims, depth, tile.columns)?,
            gemm: arguments,
            fetch: fetch as u32,
            padding: 0,
        })
    }

    /// Any epilogue follows in place, as a launch of its own.
    fn cublas_gemm(
        &self,
        cublas: &Cublas,
        gemm: &Gemm,
        arguments: &GemmArguments,
        flops: f64,
    ) -> Result<Vec<Launch>> {
        let params = arguments.params;
        let out = arguments.epilogue.out;
        let matmul = cublas.matmul(&MatmulProblem {
            dtype: self.memory.dtype,
            x: arguments.x,
            weight: arguments.weight,
            out,
            rows: params.rows.get(),
            columns: params.columns.get(),
            depth: params.channels.get(),
        })?;
        let mut launches = vec![Launch::cublas(matmul, flops)];
        if self.weights.bias.is_some() || !gemm.epilogue.is_none() {
            launches.push(self.elementwise(&Elementwise {
                x: self.out,
                epilogue: gemm.epilogue,
                params: ElementwiseParams {
                    epilogue: params.epilogue,
                    rows: params.rows,
                    width: params.columns,
                },
            })?);
        }
        Ok(launches)
    }

    fn attention(&self, attention: &Attention) -> Result<Launch> {
        let params = attention.params;
        let arguments = AttentionArguments {
            out: self.tensor(self.out)?,
            query: self.tensor(attention.query)?,
            key: self.tensor(attention.key)?,
            value: self.tensor(attention.value)?,
            mask: self.tensor(attention.mask)?,
            params,
        };
        let variant = attention.variant;
        let blocks = [
            params.queries.get().div_ceil(variant.queries),
            params.batch.get() * params.heads.get(),
            attention.head_splits,
        ];
        let grid = Grid::new(blocks, variant.threads, variant.shared_memory_bytes)?;
        let gemms = 1 + attention.head_splits;
        let flops = 2.0 * (gemms * self.out.count()) as f64 * params.keys.get() as f64;
        if !variant.kernel.contains(WGMMA) {
            return self.compute_bound(variant.kernel, &arguments, grid, flops);
        }
        let map = |tensor: Tensor, heads: Int, rows: Int, box_rows| {
            let head_dim = params.head_dim.get();
            let row_stride = tensor.row_stride.get();
            let heads = Strided {
                address: tensor.data,
                dims: [head_dim, heads.get(), rows.get(), params.batch.get()],
                strides: [1, head_dim, row_stride, rows.get() * row_stride],
            };
            TensorMap::tiled(&self.stream.context, &heads, 2, box_rows)
        };
        let arguments = WgmmaAttentionArguments {
            query_map: map(
                arguments.query,
                params.heads,
                params.queries,
                variant.queries,
            )?,
            key_map: map(arguments.key, params.kv_heads, params.keys, WGMMA_KEYS)?,
            value_map: map(arguments.value, params.kv_heads, params.keys, WGMMA_KEYS)?,
            attention: arguments,
        };
        self.compute_bound(variant.kernel, &arguments, grid, flops)
    }

    fn group_norm(&self, group_norm: &GroupNorm) -> Result<Vec<Launch>> {
        let params = group_norm.params;
        let arguments = GroupNormArguments {
            out: self.tensor(self.out)?,
            x: self.tensor(group_norm.x)?,
            weight: address(self.weights.norm_weight),
            bias: address(self.weights.bias),
            workspace: self.workspace(),
            params,
        };
        if group_norm.variant.launches == 1 {
            let groups = params.groups.get();
            let blocks = [groups, params.batch.get(), 1];
            let bytes = group_bytes(group_norm.x, groups);
            let grid = Grid::new(blocks, GROUP_NORM_THREADS, bytes)?;
            let cost = Cost::whole(self.out.count() as f64 * Cost::FLOPS_PER_ELEMENT);
            let launch = self.launch(group_norm.variant.kernel, &arguments, grid, cost)?;
            return Ok(vec![launch]);
        }
        if group_norm.variant.kernel == VECTOR_GROUP_NORM {
            return self.vector_group_norm(arguments);
        }
        let vectors = params.channels.get().div_ceil(VECTOR);
        let pass = |name, threads| self.memory_bound(name, &arguments, threads, params.batch.get());
        Ok(vec![
            pass("group_norm_statistics", params.parts.get() * vectors)?,
            pass("group_norm_affine", params.groups.get() * BLOCK)?,
            pass("group_norm_apply", params.pixels.get() * vectors)?,
        ])
    }

    /// Every block merges all the parts, so there are only enough to keep the memory busy.
    fn vector_group_norm(&self, mut arguments: GroupNormArguments) -> Result<Vec<Launch>> {
        /// A multiprocessor gets a second block once each has this many values.
        const BLOCK_VALUES: usize = 64 << 10;
        let params = &mut arguments.params;
        let pixels = params.pixels.get();
        let is_large = self.out.count() >= BLOCK_VALUES * self.busy_workgroups;
        let blocks = self.busy_workgroups / if is_large { 1 } else { 2 };
        let parts = (blocks / params.batch.get()).clamp(1, params.parts.get());
        params.pixels_per_part = Int::new(pixels.div_ceil(parts))?;
        params.parts = Int::new(pixels.div_ceil(params.pixels_per_part.get()))?;
        let blocks = [params.parts.get(), params.batch.get(), 1];
        let cost = Cost::whole(self.out.count() as f64 * Cost::FLOPS_PER_ELEMENT);
        let pass = |name, bytes| {
            let grid = Grid::new(blocks, GROUP_NORM_THREADS, bytes)?;
            self.launch(name, &arguments, grid, cost)
        };
        Ok(vec![
            pass("group_norm_moments", MOMENTS_BYTES)?,
            pass(VECTOR_GROUP_NORM, 2 * SUM_BYTES)?,
        ])
    }

    fn norm(&self, norm: &Norm) -> Result<Launch> {
        let arguments = NormArguments {
            out: self.tensor(self.out)?,
            x: self.tensor(norm.x)?,
            scale: self.tensor(norm.scale)?,
            shift: self.tensor(norm.shift)?,
            weight: address(self.weights.norm_weight),
            bias: address(self.weights.bias),
            params: norm.params,
        };
        let heads = norm.params.rows.get() * norm.params.heads.get();
        let lanes = match norm.variant.kernel {
            ONE_PASS_NORM => norm.params.lanes.get(),
            _ => 32,
        };
        self.memory_bound(norm.variant.kernel, &arguments, lanes * heads, 1)
    }

    fn rope(&self, rope: &Rope) -> Result<Launch> {
        let arguments = RopeArguments {
            out: self.tensor(self.out)?,
            x: self.tensor(rope.x)?,
            table: self.tensor(rope.table)?,
            params: rope.params,
        };
        let per_thread = match rope.variant.kernel {
            ROPE_VECTORS => 16,
            _ => 2,
        };
        self.memory_bound(
            rope.variant.kernel,
            &arguments,
            self.out.count() / per_thread,
            1,
        )
    }

    fn elementwise(&self, elementwise: &Elementwise) -> Result<Launch> {
        let arguments = ElementwiseArguments {
            epilogue: self.epilogue(elementwise.epilogue)?,
            x: self.tensor(elementwise.x)?,
            params: elementwise.params,
        };
        let threads = self.out.rows() * self.out.width().div_ceil(VECTOR);
        self.memory_bound(Kernel::ELEMENTWISE, &arguments, threads, 1)
    }

    fn copy(&self, copy: &StridedCopy) -> Result<Launch> {
        let arguments = CopyArguments {
            out: self.tensor(self.out)?,
            from: self.tensor(copy.from)?,
            params: copy.params,
        };
        let threads = copy.params.runs.get() * copy.params.width.get().div_ceil(VECTOR);
        self.memory_bound(Kernel::COPY, &arguments, threads, 1)
    }
}
