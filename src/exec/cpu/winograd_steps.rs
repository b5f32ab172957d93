//! The steps that both of [`super::winograd`]'s schedules are made of.

use std::ops::Range;

use super::epilogue::FusedEpilogue;
use super::gemm::{Gemm, Lhs, Update};
use super::matrix::MatrixMut;
use super::memory::CACHE_LINE_FLOATS;
use super::simd::Simd;
use super::split::Split;
use super::winograd_transforms::{POSITIONS, Tiling};
use super::winograd_weights::{staging_len, transform_weights};
use crate::error::Result;
use crate::progress::Pace;

/// Added to the stride between positions, so that the 36 do not compete for one cache set.
pub(super) const STRIDE_PADDING: usize = CACHE_LINE_FLOATS;
/// The tiles that a task multiplies between two chances to pause.
const STEP_TILES: usize = 96;

/// One block of channels of a transformed operand, with a row for each position.
#[derive(Clone, Copy)]
pub(super) struct Positions<'a> {
    pub data: &'a [f32],
    pub stride: usize,
}

impl<'a> Positions<'a> {
    /// `data` has the blocks one after another.
    pub fn of_block(data: &'a [f32], stride: usize, block: usize) -> Self {
        let data = &data[block * POSITIONS * stride..];
        Self { data, stride }
    }
}

/// Some tiles by some output channels, before the output transform.
pub(super) struct Sums<'a> {
    pub tiles: Range<usize>,
    pub outputs: Range<usize>,
    /// For each position, `[tile][padded outputs]`.
    pub values: MatrixMut<'a>,
}

pub(super) struct Convolution<'a, S> {
    pub simd: S,
    pub gemm: &'a dyn Gemm,
    pub tiling: Tiling<'a>,
    pub epilogue: FusedEpilogue<'a>,
    pub out: MatrixMut<'a>,
    /// One pixel of padding.
    pub zeros: Vec<f32>,
}

impl<S: Simd> Convolution<'_, S> {
    pub fn blocks(&self) -> usize {
        self.tiling.depth.blocks
    }

    pub fn row_len(&self) -> usize {
        self.tiling.layout.row_len(self.tiling.kc)
    }

    pub fn weights_stride(&self, width: usize) -> usize {
        self.tiling.layout.column_len(self.tiling.kc) * width + STRIDE_PADDING
    }

    pub fn weights_staging_len(&self) -> usize {
        staging_len::<S>(&self.tiling.depth)
    }

    /// `out` has a row for each position, which gets one block's panels.
    pub fn transform_weights(
        &self,
        block: usize,
        outputs: Range<usize>,
        staging: &mut [f32],
        mut out: MatrixMut,
        pace: &mut Pace,
    ) -> Result<()> {
        let Tiling { kc, layout, .. } = self.tiling;
        let panel_len = layout.column_len(kc) * S::NR;
        for (panel, first) in outputs.clone().step_by(S::NR).enumerate() {
            let outputs = first..outputs.end.min(first + S::NR);
            let to = out.view(0..POSITIONS, panel * panel_len..(panel + 1) * panel_len);
            transform_weights(self.simd, &self.tiling, outputs, block, staging, to);
            pace.step()?;
        }
        Ok(())
    }

    /// Runs each position's GEMM for one block of channels.
    pub fn multiply(
        &self,
        block: usize,
        inputs: Positions,
        weights: Positions,
        sums: &mut Sums,
        pace: &mut Pace,
    ) -> Result<()> {
        let width = sums.outputs.len().next_multiple_of(S::NR);
        let update = Update::for_block_at(block);
        for position in (0..POSITIONS).filter(|&position| !self.tiling.is_always_zero(position)) {
            let a = Lhs::row_major(&inputs.data[position * inputs.stride..], self.row_len());
            let panels = &weights.data[position * weights.stride..];
            let values = sums.values.row(position);
            for part in Split::new(sums.tiles.len(), self.gemm.mr(), STEP_TILES).iter() {
                let c = MatrixMut::new(&mut values[part.start * width..part.end * width], width);
                self.gemm
                    .multiply(a.skip_rows(part.start), panels, self.tiling.kc, c, update);
                pace.step()?;
            }
        }
        Ok(())
    }

    /// Transforms the sums into the result.
    ///
    /// # Safety
    /// No other task may have both these tiles and these output channels.
    pub unsafe fn finish(&self, mut sums: Sums, pace: &mut Pace) -> Result<()> {
        let Self {
            simd,
            tiling,
            epilogue,
            out,
            ..
        } = self;
        let width = sums.outputs.len().next_multiple_of(S::NR);
        for part in Split::new(sums.tiles.len(), 1, STEP_TILES / 4).iter() {
            let values = sums
                .values
                .view(0..POSITIONS, part.start * width..part.end * width);
            let tiles = sums.tiles.start + part.start..sums.tiles.start + part.end;
            let outputs = sums.outputs.clone();
            // SAFETY: the caller promises it.
            unsafe { tiling.transform_outputs(*simd, values, tiles, outputs, epilogue, out) };
            pace.step()?;
        }
        Ok(())
    }
}
