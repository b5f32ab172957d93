//! 3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray 2016): `Y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A`.
//!
//! `x` and `out` are `[batch, height, width, channels]`. A 4×4 tile of the output costs 36
//! multiplications for each pair of channels in place of 144. They form 36 independent GEMMs of
//! tiles × output channels × input channels, one for each *position* of the transformed 6×6 tile.
//!
//! Transformed weights are never kept, since they would take eight times the memory of an f16 file.
//! There are two schedules, which give the same bytes:
//!
//! - For a large image the threads transform all the weights into the shared workspace. Each task
//!   then takes a few tiles from input to output, within its own cache.
//! - Otherwise they transform the input of a *wave* of tiles into the workspace. Each task then
//!   takes some tiles and output channels, and transforms its weights as it goes.
//!
//! Upsampling is fused. A row of an upsampled image reads `a b b c c d`, on which the third row of
//! Bᵀ is zero, so 11 of the positions vanish and the upsampled image is never stored.
//!
//! A 3-D convolution is the same for each frame of its output, with the frames that it sees as
//! further input channels. Those of the kernel's frames that only ever see padding are left out.
//!
//! Needs stride 1, padding 1 and a multiple of 16 input channels: see [`supports`]. The result is
//! within about 1e-5 of the direct sum in f32, and typically 2e-3 in int16.
//! Reference: `conv` in `ops::reference`.

use std::ops::Range;

use super::conv::ConvInput;
use super::epilogue::FusedEpilogue;
use super::gemm::{Gemm, Layout};
use super::kernels::KernelContext;
use super::matrix::{MatrixMut, take_front};
use super::memory::Matrix;
use super::simd::{MAX_LANES, Simd};
use super::split::{Grid, Split};
use super::winograd_steps::{Convolution, Positions, STRIDE_PADDING, Sums};
use super::winograd_transforms::{Depth, MAX_KERNEL_FRAMES, NC, POSITIONS, Tiling, tile_count};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Conv, ConvAxis, Dims, Epilogue};

/// In a wave, the tiles over which a task spreads the cost of transforming its weights.
const WAVE_TASK_TILES: usize = 264;
/// Tiles × channels in one task of a wave's input transform.
const INPUT_TASK_SIZE: usize = 2048;
/// With shared weights, the tiles of a task.
const SHARED_TASK_TILES: usize = 48;
/// Shared weights have to stay in the last-level cache.
const MAX_SHARED_BYTES: usize = 20 << 20;
/// With more input channels a task's transformed tiles would outgrow its scratch memory.
const MAX_SHARED_WORDS: usize = 256;

/// Whether it can compute `layer` on an input of this shape.
pub(super) fn supports(x: &[usize], layer: &Conv) -> bool {
    x.width().is_multiple_of(MAX_LANES)
        && layer.time.kernel <= MAX_KERNEL_FRAMES
        && supports_axis(layer.y)
        && supports_axis(layer.x)
        && layer.y.upsample == layer.x.upsample
}

fn supports_axis(axis: ConvAxis) -> bool {
    let plain = ConvAxis {
        upsample: false,
        circular: false,
        ..axis
    };
    plain == ConvAxis::same(3)
}

/// Each block of the input channels and each position has a row of the workspace.
enum Schedule {
    SharedWeights,
    Waves(Split),
}

impl Schedule {
    fn new(layout: Layout, tiles: usize, depth: usize, outputs: usize, threads: usize) -> Self {
        let words = layout.words(depth);
        let fits = words <= MAX_SHARED_WORDS && 4 * POSITIONS * words * outputs <= MAX_SHARED_BYTES;
        if fits && tiles > WAVE_TASK_TILES {
            return Self::SharedWeights;
        }
        // A wave has just enough tiles to give each thread a task.
        let row_blocks = threads.div_ceil(outputs.div_ceil(NC));
        Self::Waves(Split::new(tiles, 1, WAVE_TASK_TILES * row_blocks))
    }
}

/// About the workspace that a convolution of these shapes takes, in elements.
pub(super) fn workspace_len(layout: Layout, x: &[usize], layer: &Conv, threads: usize) -> usize {
    let tiles = tile_count(x, layer);
    let depth = Depth::new(layout, x, layer);
    let kc = depth.kc();
    let outputs = layer.outputs();
    let row_len = match Schedule::new(layout, tiles, depth.len(), outputs, threads) {
        Schedule::SharedWeights => {
            outputs.div_ceil(NC) * (NC * layout.column_len(kc) + STRIDE_PADDING)
        }
        Schedule::Waves(waves) => waves.max_len() * layout.row_len(kc) + STRIDE_PADDING,
    };
    POSITIONS * depth.blocks * row_len
}

pub(super) fn conv<S: Simd>(
    simd: S,
    context: &mut KernelContext,
    gemm: &dyn Gemm,
    input: ConvInput,
    epilogue: &Epilogue<Matrix>,
    out: MatrixMut,
) -> Result<()> {
    let outputs = out.columns();
    let convolution = Convolution {
        simd,
        gemm,
        tiling: Tiling::new(input, gemm.layout()),
        epilogue: FusedEpilogue::new(input.layer.bias.as_ref(), epilogue, &out)?,
        out,
        zeros: vec![0.0; input.x.width()],
    };
    let tiles = convolution.tiling.count;
    match Schedule::new(
        gemm.layout(),
        tiles,
        convolution.tiling.depth.len(),
        outputs,
        context.workers.threads(),
    ) {
        Schedule::SharedWeights => convolution.with_shared_weights(context),
        Schedule::Waves(waves) => waves
            .iter()
            .try_for_each(|tiles| convolution.wave(context, tiles)),
    }
}

impl<S: Simd> Convolution<'_, S> {
    fn input_task_tiles(&self) -> usize {
        (INPUT_TASK_SIZE / self.tiling.depth.len()).max(1)
    }

    fn with_shared_weights(&self, context: &mut KernelContext) -> Result<()> {
        let columns = Split::new(self.out.columns(), S::NR, NC);
        let weights_stride = self.weights_stride(columns.max_len());
        let rows = columns.count * self.blocks() * POSITIONS;
        let weights = context.workspace.get(rows * weights_stride)?;
        let grid = Grid {
            rows: Split::new(rows, POSITIONS, POSITIONS),
            columns: Split::whole(weights_stride),
        };
        let out = MatrixMut::new(weights, weights_stride);
        let workers = &mut context.workers;
        workers.run_grid(
            out,
            grid,
            self.weights_staging_len(),
            |task, staging, pace| {
                let index = task.rows.start / POSITIONS;
                let outputs = columns.get(index / self.blocks());
                self.transform_weights(index % self.blocks(), outputs, staging, task.out, pace)
            },
        )?;

        let weights = &*weights;
        let tasks = Split::new(self.tiling.count, self.gemm.mr(), SHARED_TASK_TILES);
        let inputs_stride = tasks.max_len() * self.row_len() + STRIDE_PADDING;
        let sums_stride = tasks.max_len() * columns.max_len() + STRIDE_PADDING;
        let lens =
            [self.blocks() * inputs_stride, sums_stride, self.tiling.kc].map(|len| POSITIONS * len);
        workers.run(
            tasks.count,
            lens.iter().sum(),
            |index, mut scratch, pace| {
                let [inputs, sums, staging] = lens.map(|len| take_front(&mut scratch, len));
                let tiles = tasks.get(index);
                let mut to = MatrixMut::new(inputs, inputs_stride);
                for part in Split::new(tiles.len(), 1, self.input_task_tiles()).iter() {
                    let to = to.view(
                        0..to.rows(),
                        part.start * self.row_len()..part.end * self.row_len(),
                    );
                    self.tiling.transform_inputs(
                        self.simd,
                        tiles.start + part.start,
                        &self.zeros,
                        staging,
                        to,
                    );
                    pace.step()?;
                }
                for (column, outputs) in columns.iter().enumerate() {
                    let mut sums = Sums {
                        tiles: tiles.clone(),
                        outputs,
                        values: MatrixMut::new(sums, sums_stride),
                    };
                    for block in 0..self.blocks() {
                        let inputs = Positions::of_block(inputs, inputs_stride, block);
                        let weights = Positions::of_block(
                            weights,
                            weights_stride,
                            column * self.blocks() + block,
                        );
                        self.multiply(block, inputs, weights, &mut sums, pace)?;
                    }
                    // SAFETY: no other task has these tiles.
                    unsafe { self.finish(sums, pace) }?;
                }
                Ok(())
            },
        )
    }

    fn wave(&self, context: &mut KernelContext, tiles: Range<usize>) -> Result<()> {
        let workers = &mut context.workers;
        let inputs_stride = tiles.len() * self.row_len() + STRIDE_PADDING;
        let inputs = context
            .workspace
            .get(self.blocks() * POSITIONS * inputs_stride)?;
        self.transform_wave(
            workers,
            tiles.clone(),
            MatrixMut::new(inputs, inputs_stride),
        )?;

        let inputs = &*inputs;
        // With few tiles, one panel's transformed weights fill the cache.
        let nc = if self.tiling.count <= 32 { S::NR } else { NC };
        let grid = workers.balance(Grid {
            rows: Split::new(tiles.len(), 1, WAVE_TASK_TILES),
            columns: Split::new(self.out.columns(), S::NR, nc),
        });
        let weights_stride = self.weights_stride(grid.columns.max_len());
        let sums_stride = grid.rows.max_len() * grid.columns.max_len() + STRIDE_PADDING;
        let lens = [
            POSITIONS * weights_stride,
            POSITIONS * sums_stride,
            self.weights_staging_len(),
        ];
        workers.run(
            grid.count(),
            lens.iter().sum(),
            |index, mut scratch, pace| {
                let [weights, sums, staging] = lens.map(|len| take_front(&mut scratch, len));
                let rows = grid.rows_of(index);
                let inputs = &inputs[rows.start * self.row_len()..];
                let mut sums = Sums {
                    tiles: tiles.start + rows.start..tiles.start + rows.end,
                    outputs: grid.columns_of(index),
                    values: MatrixMut::new(sums, sums_stride),
                };
                for block in 0..self.blocks() {
                    let to = MatrixMut::new(weights, weights_stride);
                    self.transform_weights(block, sums.outputs.clone(), staging, to, pace)?;
                    let inputs = Positions::of_block(inputs, inputs_stride, block);
                    let weights = Positions::of_block(weights, weights_stride, 0);
                    self.multiply(block, inputs, weights, &mut sums, pace)?;
                }
                // SAFETY: no other task has both these tiles and these output channels.
                unsafe { self.finish(sums, pace) }
            },
        )
    }

    fn transform_wave(
        &self,
        workers: &mut Workers,
        tiles: Range<usize>,
        out: MatrixMut,
    ) -> Result<()> {
        let row_len = self.row_len();
        let task_len = row_len * self.input_task_tiles();
        let grid = Grid {
            rows: Split::whole(out.rows()),
            columns: Split::new(tiles.len() * row_len, row_len, task_len),
        };
        workers.run_grid(
            out,
            grid,
            POSITIONS * self.tiling.kc,
            |block, staging, _| {
                let first_tile = tiles.start + block.columns.start / row_len;
                self.tiling.transform_inputs(
                    self.simd,
                    first_tile,
                    &self.zeros,
                    staging,
                    block.out,
                );
                Ok(())
            },
        )
    }
}
