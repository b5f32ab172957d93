//! 3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray 2016): `Y = Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A`.
//!
//! `x` and `out` are `[batch, height, width, channels]`. A 4×4 tile of the output costs 36
//! multiplications for each pair of channels in place of 144. They form 36 independent GEMMs of
//! tiles × output channels × input channels, one for each *position* of the transformed 6×6 tile.
//!
//! Tiles are processed in *waves*. The threads first transform a wave's input into the shared
//! workspace. Each task then takes some tiles and output channels, and transforms its weights as it
//! goes, since keeping them transformed would take eight times the memory of an f16 file.
//!
//! Upsampling is fused. A row of an upsampled image reads `a b b c c d`, on which the third row of
//! Bᵀ is zero, so 11 of the positions vanish and the upsampled image is never stored.
//!
//! Needs stride 1, padding 1 and a multiple of 16 input channels: see [`supports`]. The result is
//! within about 1e-5 of the direct sum in f32, and 2e-3 in int16. Reference: `conv` in `ops::reference`.

use std::ops::Range;

use super::conv::ConvInput;
use super::epilogue::FusedEpilogue;
use super::gemm::{Gemm, Layout, Lhs, Update};
use super::kernels::KernelContext;
use super::matrix::{MatrixMut, take_front};
use super::memory::{Buffer, CACHE_LINE_FLOATS, Matrix};
use super::pace::Pace;
use super::simd::{MAX_LANES, Simd};
use super::split::{Grid, Split};
use super::winograd_transforms::{NC, POSITIONS, Tiling, block_channels, tune};
use super::winograd_weights::{TAPS, transform_weights};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Conv, ConvAxis, Epilogue};

/// The tiles over which a task spreads the cost of transforming its weights.
const MC: usize = 264;
/// Added to the stride between positions, so that the 36 do not compete for one cache set.
const STRIDE_PADDING: usize = CACHE_LINE_FLOATS;
/// Tiles × channels in one task of the input transform.
const INPUT_TASK_SIZE: usize = 2048;
/// The tiles that a task multiplies or transforms between two chances to pause.
const STEP_TILES: usize = 96;

/// Whether it can compute `layer` on an input of this shape.
pub(super) fn supports(x: &[usize], layer: &Conv) -> bool {
    x.len() == 4
        && x[3].is_multiple_of(MAX_LANES)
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

/// About the workspace that a convolution of these shapes takes, in elements.
pub(super) fn workspace_len(layout: Layout, x: &[usize], out: &[usize], threads: usize) -> usize {
    let tiles = out[0] * out[1].div_ceil(4) * out[2].div_ceil(4);
    let waves = split_into_waves(tiles, out[3].div_ceil(NC), threads);
    let kc = block_channels(layout, tiles, x[3]);
    POSITIONS * x[3] / kc * (waves.max_len() * layout.row_len(kc) + STRIDE_PADDING)
}

/// A wave has just enough tiles to give each thread a task.
fn split_into_waves(tiles: usize, column_blocks: usize, threads: usize) -> Split {
    Split::new(tiles, 1, tune("MC", MC) * threads.div_ceil(column_blocks))
}

pub(super) fn conv<S: Simd>(
    simd: S,
    context: &mut KernelContext,
    gemm: &dyn Gemm,
    input: ConvInput,
    epilogue: &Epilogue<Matrix>,
    out: MatrixMut,
) -> Result<()> {
    let epilogue = FusedEpilogue::new(input.layer.bias.as_ref(), epilogue, &out)?;
    let workers = &mut context.workers;
    let tiling = Tiling::new(input, gemm.layout());
    let nc = if tiling.count <= tune("NCT", 32) {
        S::NR
    } else {
        NC
    };
    let columns = Split::new(out.columns(), S::NR, nc);
    let zeros = vec![0.0; input.x.width()];
    for tiles in split_into_waves(tiling.count, columns.count, workers.threads()).iter() {
        let wave = Wave::transform(simd, workers, context.workspace, &tiling, tiles, &zeros)?;
        wave.convolve(simd, workers, gemm, columns, &epilogue, &out)?;
    }
    Ok(())
}

/// The transformed input of consecutive tiles.
struct Wave<'a> {
    tiling: &'a Tiling<'a>,
    tiles: Range<usize>,
    /// One row for each block of `kc` channels and each position, holding a row of `A` for each tile.
    inputs: &'a [f32],
    stride: usize,
}

impl<'a> Wave<'a> {
    /// `zeros` is one pixel of padding.
    fn transform<S: Simd>(
        simd: S,
        workers: &mut Workers,
        workspace: &'a mut Buffer,
        tiling: &'a Tiling<'a>,
        tiles: Range<usize>,
        zeros: &[f32],
    ) -> Result<Self> {
        let channels = tiling.input.x.width();
        let row_len = tiling.layout.row_len(tiling.kc);
        let rows = channels / tiling.kc * POSITIONS;
        let stride = tiles.len() * row_len + STRIDE_PADDING;
        let inputs = workspace.get(rows * stride)?;
        let task_len = row_len * (INPUT_TASK_SIZE / channels);
        let grid = Grid {
            rows: Split::whole(rows),
            columns: Split::new(tiles.len() * row_len, row_len, task_len),
        };
        let out = MatrixMut::new(inputs, stride);
        workers.run_grid(out, grid, POSITIONS * tiling.kc, |block, staging, _| {
            let first_tile = tiles.start + block.columns.start / row_len;
            tiling.transform_inputs(simd, first_tile, zeros, staging, block.out);
            Ok(())
        })?;
        Ok(Self {
            tiling,
            tiles,
            inputs,
            stride,
        })
    }

    /// Computes the wave's tiles of `out`. `columns` splits the output channels.
    fn convolve<S: Simd>(
        &self,
        simd: S,
        workers: &mut Workers,
        gemm: &dyn Gemm,
        columns: Split,
        epilogue: &FusedEpilogue,
        out: &MatrixMut,
    ) -> Result<()> {
        let tiling = self.tiling;
        let rows = Split::new(self.tiles.len(), 1, tune("MC", MC));
        let grid = workers.balance(Grid { rows, columns });
        let width = grid.columns.max_len();
        let weights_stride = tiling.layout.column_len(tiling.kc) * width + STRIDE_PADDING;
        let sums_stride = grid.rows.max_len() * width + STRIDE_PADDING;
        let staging_len = TAPS * tiling.kc * S::NR;
        let lens = [
            POSITIONS * weights_stride,
            POSITIONS * sums_stride,
            staging_len,
        ];
        workers.run(
            grid.count(),
            lens.iter().sum(),
            |index, mut scratch, pace| {
                let [weights, sums, staging] = lens.map(|len| take_front(&mut scratch, len));
                let mut task = Task {
                    rows: grid.rows_of(index),
                    outputs: grid.columns_of(index),
                    weights: MatrixMut::new(weights, weights_stride),
                    sums: MatrixMut::new(sums, sums_stride),
                    staging,
                };
                for block in 0..tiling.input.x.width() / tiling.kc {
                    self.transform_weights(simd, block, &mut task, pace)?;
                    self.multiply::<S>(gemm, block, &mut task, pace)?;
                }
                let width = task.outputs.len().next_multiple_of(S::NR);
                let first_tile = self.tiles.start + task.rows.start;
                for part in Split::new(task.rows.len(), 1, STEP_TILES / 4).iter() {
                    let sums = task
                        .sums
                        .view(0..POSITIONS, part.start * width..part.end * width);
                    let tiles = first_tile + part.start..first_tile + part.end;
                    let outputs = task.outputs.clone();
                    // SAFETY: no other task has both these tiles and these output channels.
                    unsafe { tiling.transform_outputs(simd, sums, tiles, outputs, epilogue, out) };
                    pace.step()?;
                }
                Ok(())
            },
        )
    }

    fn transform_weights<S: Simd>(
        &self,
        simd: S,
        block: usize,
        task: &mut Task,
        pace: &mut Pace,
    ) -> Result<()> {
        let Tiling {
            input, kc, layout, ..
        } = *self.tiling;
        let panel_len = layout.column_len(kc) * S::NR;
        for (panel, first) in task.outputs.clone().step_by(S::NR).enumerate() {
            let outputs = first..task.outputs.end.min(first + S::NR);
            let channels = block * kc..(block + 1) * kc;
            let to = task
                .weights
                .view(0..POSITIONS, panel * panel_len..(panel + 1) * panel_len);
            transform_weights(
                simd,
                layout,
                input.weight,
                outputs,
                channels,
                task.staging,
                to,
            );
            pace.step()?;
        }
        Ok(())
    }

    /// Runs each position's GEMM for one block of channels.
    fn multiply<S: Simd>(
        &self,
        gemm: &dyn Gemm,
        block: usize,
        task: &mut Task,
        pace: &mut Pace,
    ) -> Result<()> {
        let kc = self.tiling.kc;
        let row_len = self.tiling.layout.row_len(kc);
        let width = task.outputs.len().next_multiple_of(S::NR);
        for position in (0..POSITIONS).filter(|&position| !self.tiling.is_always_zero(position)) {
            let inputs = &self.inputs[(block * POSITIONS + position) * self.stride..];
            let panels = task.weights.row(position);
            let sums = task.sums.row(position);
            for part in Split::new(task.rows.len(), gemm.mr(), STEP_TILES).iter() {
                let a = Lhs::row_major(inputs, row_len).skip_rows(task.rows.start + part.start);
                let c = MatrixMut::new(&mut sums[part.start * width..part.end * width], width);
                gemm.multiply(a, panels, kc, c, Update::for_block_at(block));
                pace.step()?;
            }
        }
        Ok(())
    }
}

/// Some of a wave's tiles, by some output channels.
struct Task<'a> {
    rows: Range<usize>,
    outputs: Range<usize>,
    /// For each position, one block's panels.
    weights: MatrixMut<'a>,
    /// For each position, `[tile][padded outputs]`.
    sums: MatrixMut<'a>,
    staging: &'a mut [f32],
}
