//! `out = epilogue(x · weightᵀ + bias)`.
//!
//! `x` is `[m, k]` and `weight` is `[n, k]`, in any encoding. For narrow arithmetic the threads
//! first convert a *wave* of `x`'s rows into the workspace. A task then owns a block of `out` of up
//! to `MC` × `NC`. For each block of the depth it packs its share of the weight into L2, and runs
//! the macrokernel on all its rows.
//!
//! Any sizes. Reference: `linear` in `ops::reference`.

use std::ops::Range;

use super::epilogue::FusedEpilogue;
use super::gemm::{BLOCK, Format, Gemm, Layout, Lhs, MAX_NR, Update, convert_row};
use super::kernels::KernelContext;
use super::matrix::{MatrixMut, take_front};
use super::memory::Matrix;
use super::pack::{GemmWeight, pack_as};
use super::simd::{Simd, vectorized};
use super::split::{Grid, Split};
use super::workers::{Block, ELEMENTS_PER_TASK, Workers};
use crate::error::Result;
use crate::ops::{Epilogue, Linear};
use crate::progress::Pace;
use crate::weights::{Encoding, Weight};

/// The panels of a task. They take half of the L2 that goes with an instruction set's width.
const PANELS: usize = 8;
/// The most columns that those have.
const NC: usize = PANELS * MAX_NR;
/// Rows over which a task spreads the cost of packing.
const MC: usize = 1536;

/// f32 is read in place, where longer rows would compete for the sets of L1.
fn block_depth(format: Format) -> usize {
    match format {
        Format::F32 => 256,
        _ => 512 * format.values_per_word(),
    }
}

/// How an op is cut up, which does not depend on the instruction set's tile.
#[derive(Clone, Copy)]
struct Blocking {
    layout: Layout,
    waves: Split,
    depths: Split,
}

impl Blocking {
    /// A wave has just enough rows to give each thread a task.
    fn new(layout: Layout, rows: usize, weight: &Weight, threads: usize) -> Self {
        let block_size = |segment: &Weight| segment.encoding().map_or(1, Encoding::block_size);
        let unit = weight.segments().iter().map(block_size).fold(
            if layout.format.values_per_word() == 4 {
                BLOCK
            } else {
                32
            },
            usize::max,
        );
        let column_blocks = weight.dims()[0].div_ceil(NC);
        Self {
            layout,
            waves: match layout.format {
                Format::F32 => Split::whole(rows),
                _ => Split::new(rows, 1, MC * threads.div_ceil(column_blocks)),
            },
            depths: Split::new(weight.columns(), unit, block_depth(layout.format)),
        }
    }

    fn row_len(&self) -> usize {
        self.layout.row_len(self.depths.max_len())
    }

    fn workspace_len(&self) -> usize {
        match self.layout.format {
            Format::F32 => 0,
            _ => self.depths.count * self.waves.max_len() * self.row_len(),
        }
    }
}

pub(super) fn workspace_len(layout: Layout, rows: usize, weight: &Weight, threads: usize) -> usize {
    Blocking::new(layout, rows, weight, threads).workspace_len()
}

pub(super) fn linear<S: Simd>(
    simd: S,
    context: &mut KernelContext,
    x: Matrix,
    layer: &Linear,
    epilogue: &Epilogue<Matrix>,
    mut out: MatrixMut,
) -> Result<()> {
    let epilogue = &FusedEpilogue::new(layer.bias.as_ref(), epilogue, &out)?;
    let gemm = context.arithmetic.linear(out.rows(), &layer.weight);
    let workers = &mut context.workers;
    let blocking = Blocking::new(gemm.layout(), out.rows(), &layer.weight, workers.threads());
    let workspace = context.workspace.get(blocking.workspace_len())?;
    for rows in blocking.waves.iter() {
        let inputs = match blocking.layout.format {
            Format::F32 => in_place(x, blocking.depths),
            _ => convert(simd, workers, blocking, x, rows.clone(), workspace)?,
        };
        // The parts of a fused weight lie apart, in their files.
        let mut first_column = 0;
        for segment in layer.weight.segments() {
            let columns = first_column..first_column + segment.dims()[0];
            let part = Part {
                gemm,
                depths: blocking.depths,
                inputs: &inputs,
                weight: GemmWeight::new(segment, context.adapter_strengths)?,
                epilogue,
                first_row: rows.start,
                first_column,
            };
            first_column = columns.end;
            part.run(simd, workers, out.view(rows.clone(), columns))?;
        }
    }
    Ok(())
}

/// The operand `A` for each block of the depth.
fn in_place(x: Matrix<'_>, depths: Split) -> Vec<Lhs<'_>> {
    let block = |depth: Range<usize>| Lhs::row_major(&x.data[depth.start..], x.stride);
    depths.iter().map(block).collect()
}

/// The same for some rows, converted into the workspace.
fn convert<'a, S: Simd>(
    simd: S,
    workers: &mut Workers,
    blocking: Blocking,
    x: Matrix,
    rows: Range<usize>,
    workspace: &'a mut [f32],
) -> Result<Vec<Lhs<'a>>> {
    let row_len = blocking.row_len();
    let block_len = rows.len() * row_len;
    let converted = &mut workspace[..blocking.depths.count * block_len];
    let grid = Grid {
        rows: Split::whole(blocking.depths.count),
        columns: Split::new(block_len, row_len, ELEMENTS_PER_TASK / x.width() * row_len),
    };
    let depths = &Vec::from_iter(blocking.depths.iter());
    let out = MatrixMut::new(converted, block_len);
    workers.run_grid(out, grid, 0, |mut block, _, _| {
        let first_row = rows.start + block.columns.start / row_len;
        vectorized!(simd, {
            for row in 0..block.columns.len() / row_len {
                let values = x.row(first_row + row);
                for (index, depth) in depths.iter().enumerate() {
                    let to = &mut block.out.row(index)[row * row_len..][..row_len];
                    convert_row(simd, blocking.layout, &values[depth.clone()], to);
                }
            }
        });
        Ok(())
    })?;
    let blocks = converted.chunks(block_len);
    Ok(blocks.map(|block| Lhs::row_major(block, row_len)).collect())
}

/// One wave's rows, by one segment of the weight.
struct Part<'a> {
    gemm: &'a dyn Gemm,
    depths: Split,
    inputs: &'a [Lhs<'a>],
    weight: GemmWeight<'a>,
    epilogue: &'a FusedEpilogue<'a>,
    /// Its corner in the result.
    first_row: usize,
    first_column: usize,
}

impl Part<'_> {
    fn run<S: Simd>(&self, simd: S, workers: &mut Workers, out: MatrixMut) -> Result<()> {
        let grid = workers.balance(Grid {
            rows: Split::new(out.rows(), self.gemm.mr(), MC),
            columns: Split::new(out.columns(), S::NR, PANELS * S::NR),
        });
        let max_depth = self.depths.max_len();
        let staging_len = max_depth * S::NR;
        let panels_len = self.gemm.layout().column_len(max_depth) * grid.columns.max_len();
        workers.run_grid(
            out,
            grid,
            staging_len + panels_len,
            |block, mut scratch, pace| {
                let staging = take_front(&mut scratch, staging_len);
                self.run_block(simd, block, staging, scratch, pace)
            },
        )
    }

    fn run_block<S: Simd>(
        &self,
        simd: S,
        Block {
            rows,
            columns,
            mut out,
        }: Block,
        staging: &mut [f32],
        panels: &mut [f32],
        pace: &mut Pace,
    ) -> Result<()> {
        let layout = self.gemm.layout();
        let width = columns.len();
        let column = self.first_column + columns.start;
        for (depth, input) in self.depths.iter().zip(self.inputs) {
            let panel_len = layout.column_len(depth.len()) * S::NR;
            for (first, panel) in columns
                .clone()
                .step_by(S::NR)
                .zip(panels.chunks_mut(panel_len))
            {
                let outputs = first..columns.end.min(first + S::NR);
                pack_as(
                    simd,
                    layout,
                    self.weight,
                    outputs,
                    depth.clone(),
                    staging,
                    panel,
                );
                pace.step()?;
            }
            let is_last = depth.end == self.weight.stored.columns;
            let update = Update::for_block_at(depth.start);
            for strip in Split::new(rows.len(), self.gemm.mr(), 24).iter() {
                let row = self.first_row + rows.start + strip.start;
                if is_last {
                    for row in row..row + strip.len() {
                        self.epilogue.prefetch(simd, row, column, width);
                    }
                }
                let a = input.skip_rows(rows.start + strip.start);
                let c = out.view(strip.clone(), 0..width);
                self.gemm.multiply(a, panels, depth.len(), c, update);
                if is_last {
                    self.epilogue
                        .apply(simd, row, column, out.view(strip, 0..width));
                }
                pace.step()?;
            }
        }
        Ok(())
    }
}
