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
//! within about 1e-5 of the direct sum. Reference: `conv` in `ops::reference`.

use std::ops::Range;

use super::conv::ConvInput;
use super::epilogue::FusedEpilogue;
use super::gemm::{Lhs, Update, macrokernel};
use super::memory::{Buffer, CACHE_LINE_FLOATS, Matrix, MatrixMut, take_front};
use super::simd::{MAX_LANES, Simd};
use super::split::{Grid, Split};
use super::winograd_transforms::{NC, POSITIONS, Tiling, transform_weights, weight_staging_len};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Conv, ConvAxis, Epilogue};

/// The tiles over which a task spreads the cost of transforming its weights.
const MC: usize = 264;
/// Added to the stride between positions, so that the 36 do not compete for one cache set.
const STRIDE_PADDING: usize = CACHE_LINE_FLOATS;
/// Tiles × channels in one task of the input transform.
const INPUT_TASK_SIZE: usize = 4096;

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
pub(super) fn workspace_len(x: &[usize], out: &[usize], threads: usize) -> usize {
    let tiles = out[0] * out[1].div_ceil(4) * out[2].div_ceil(4);
    let waves = split_into_waves(tiles, out[3].div_ceil(NC), threads);
    POSITIONS * x[3] * waves.max_len()
}

/// A wave has just enough tiles to give each thread a task.
fn split_into_waves(tiles: usize, column_blocks: usize, threads: usize) -> Split {
    Split::new(tiles, 1, MC * threads.div_ceil(column_blocks))
}

pub(super) fn conv<S: Simd>(
    simd: S,
    workers: &mut Workers,
    workspace: &mut Buffer,
    input: ConvInput,
    epilogue: &Epilogue<Matrix>,
    out: MatrixMut,
) -> Result<()> {
    let epilogue = FusedEpilogue::new(input.layer.bias.as_ref(), epilogue, &out)?;
    let tiling = Tiling::new(input);
    let nc = if tiling.count <= 32 { S::NR } else { NC };
    let columns = Split::new(out.columns(), S::NR, nc);
    let zeros = vec![0.0; input.x.width()];
    for tiles in split_into_waves(tiling.count, columns.count, workers.threads()).iter() {
        let wave = Wave::transform(simd, workers, workspace, &tiling, tiles, &zeros)?;
        wave.convolve(simd, workers, columns, &epilogue, &out)?;
    }
    Ok(())
}

/// The transformed input of consecutive tiles.
struct Wave<'a> {
    tiling: &'a Tiling<'a>,
    tiles: Range<usize>,
    /// One row for each block of `kc` channels and each position, holding `[tile][kc]`.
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
        let kc = tiling.kc;
        let rows = channels / kc * POSITIONS;
        let stride = tiles.len() * kc + STRIDE_PADDING;
        let inputs = workspace.get(rows * stride)?;
        let grid = Grid {
            rows: Split::whole(rows),
            columns: Split::new(tiles.len() * kc, kc, kc * (INPUT_TASK_SIZE / channels)),
        };
        let out = MatrixMut::new(inputs, stride);
        workers.run_grid(out, grid, 0, |_, columns, out, _| {
            tiling.transform_inputs(simd, tiles.start + columns.start / kc, zeros, out);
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
        columns: Split,
        epilogue: &FusedEpilogue,
        out: &MatrixMut,
    ) -> Result<()> {
        let tiling = self.tiling;
        let rows = Split::new(self.tiles.len(), 1, MC);
        let flops_per_element = 2 * POSITIONS * tiling.input.x.width();
        let grid = workers.balance(Grid { rows, columns }, flops_per_element);
        let layout = ScratchLayout {
            weights_stride: tiling.kc * grid.columns.max_len() + STRIDE_PADDING,
            sums_stride: grid.rows.max_len() * grid.columns.max_len() + STRIDE_PADDING,
        };
        workers.run(grid.count(), layout.len::<S>(), |task, scratch| {
            let rows = grid.rows_of(task);
            let outputs = grid.columns_of(task);
            let sums = self.gemms(simd, rows.clone(), outputs.clone(), layout, scratch);
            let tiles = self.tiles.start + rows.start..self.tiles.start + rows.end;
            // SAFETY: no other task has both these tiles and these output channels.
            unsafe { tiling.transform_outputs(simd, sums, tiles, outputs, epilogue, out) };
        })
    }

    /// Runs each position's GEMM for these `rows` of the wave's tiles, and these output channels.
    /// The result has a row for each position, holding `[tile][padded outputs]`.
    fn gemms<'s, S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        outputs: Range<usize>,
        layout: ScratchLayout,
        mut scratch: &'s mut [f32],
    ) -> MatrixMut<'s> {
        let weights = take_front(&mut scratch, POSITIONS * layout.weights_stride);
        let sums = take_front(&mut scratch, POSITIONS * layout.sums_stride);
        let staging = scratch;
        let input = &self.tiling.input;
        let kc = self.tiling.kc;
        let width = outputs.len().next_multiple_of(S::NR);
        for block in 0..input.x.width() / kc {
            let k = block * kc;
            let transformed = MatrixMut::new(weights, layout.weights_stride);
            transform_weights(
                simd,
                input.weight,
                outputs.clone(),
                k..k + kc,
                staging,
                transformed,
            );
            for position in 0..POSITIONS {
                if self.tiling.is_always_zero(position) {
                    continue;
                }
                let a_start = (block * POSITIONS + position) * self.stride + rows.start * kc;
                let a = Lhs::row_major(&self.inputs[a_start..], kc);
                let panels = &weights[position * layout.weights_stride..];
                let c = &mut sums[position * layout.sums_stride..][..rows.len() * width];
                let c = MatrixMut::new(c, width);
                macrokernel(simd, a, panels, kc, c, Update::for_block_at(k));
            }
        }
        MatrixMut::new(sums, layout.sums_stride)
    }
}

/// A task's scratch memory: transformed weights and sums, with a row for each position, and then
/// the staging buffer for the weights.
#[derive(Clone, Copy)]
struct ScratchLayout {
    weights_stride: usize,
    sums_stride: usize,
}

impl ScratchLayout {
    fn len<S: Simd>(self) -> usize {
        POSITIONS * (self.weights_stride + self.sums_stride) + weight_staging_len::<S>()
    }
}
