//! Any convolution, as an implicit GEMM over gathered patches. It serves the layers that
//! [`super::winograd`] does not: 3-D ones, other kernel sizes, strides, and few input channels.
//!
//! `x` and `out` are channels-last. The blocking is that of [`super::linear`], with each strip of
//! `x` gathered just before its macrokernel (im2col). Reference: `conv` in `ops::reference`.

use std::ops::Range;

use super::epilogue::FusedEpilogue;
use super::gemm::{Lhs, Update, macrokernel};
use super::memory::{Matrix, MatrixMut, take_front};
use super::pack::{GemmWeight, pack};
use super::simd::Simd;
use super::split::{Grid, Split};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Conv, Epilogue, Size};

/// About the depth of one slice of the GEMM: 32 channels of a 3×3 kernel.
const KC: usize = 288;
const NC: usize = 192;
const MC: usize = 1024;

/// A convolution's operands.
#[derive(Clone, Copy)]
pub(super) struct ConvInput<'a> {
    pub x: Matrix<'a>,
    pub layer: &'a Conv,
    pub weight: GemmWeight<'a>,
    size: Size,
}

impl<'a> ConvInput<'a> {
    pub fn new(x: Matrix<'a>, layer: &'a Conv, adapter_strengths: &'a [f32]) -> Result<Self> {
        Ok(Self {
            x,
            layer,
            weight: GemmWeight::new(&layer.weight, adapter_strengths)?,
            size: Size::of(x.dims),
        })
    }

    pub fn output_size(&self) -> Size {
        self.layer.output_size(self.size)
    }

    /// The channels at `y` and `x` of a frame, counted from the padding's corner after any
    /// upsampling. Frames are counted through the batch. `None` stands for zeros.
    #[inline(always)]
    pub fn pixel(&self, frame: usize, y: usize, x: usize) -> Option<&'a [f32]> {
        let y = self.layer.y.source(y, self.size.height)?;
        let x = self.layer.x.source(x, self.size.width)?;
        let row = (frame * self.size.height + y) * self.size.width + x;
        Some(self.x.row(row))
    }

    /// Copies these channels of all that one row of the output sees into `patch`, tap by tap.
    fn gather(&self, output: Size, row: usize, channels: &Range<usize>, patch: &mut [f32]) {
        let Conv { time, y, x, .. } = self.layer;
        let frames = self.size.frames.unwrap_or(1);
        let output_frame = row / (output.height * output.width);
        let item = output_frame / output.frames.unwrap_or(1);
        let start = output_frame % output.frames.unwrap_or(1) * time.stride;
        let top = row / output.width % output.height * y.stride;
        let left = row % output.width * x.stride;

        let mut taps = patch.chunks_mut(channels.len());
        for dt in 0..time.kernel {
            let frame = time.source(start + dt, frames).map(|t| item * frames + t);
            for dy in 0..y.kernel {
                for (dx, tap) in (0..x.kernel).zip(&mut taps) {
                    match frame.and_then(|frame| self.pixel(frame, top + dy, left + dx)) {
                        Some(pixel) => tap.copy_from_slice(&pixel[channels.clone()]),
                        None => tap.fill(0.0),
                    }
                }
            }
        }
    }
}

pub(super) fn conv<S: Simd>(
    simd: S,
    workers: &mut Workers,
    input: ConvInput,
    epilogue: &Epilogue<Matrix>,
    out: MatrixMut,
) -> Result<()> {
    let epilogue = FusedEpilogue::new(input.layer.bias.as_ref(), epilogue, &out)?;
    let output_size = input.output_size();
    let taps = input.layer.taps();
    let slice_channels = (KC / taps).max(1);
    let slice_channels = slice_channels.next_multiple_of(input.weight.stored.encoding.block_size());
    let slices = Split::new(input.x.width(), slice_channels, slice_channels);
    let grid = workers.balance(
        Grid {
            rows: Split::new(out.rows(), S::MR, MC),
            columns: Split::new(out.columns(), S::NR, NC),
        },
        2 * taps * input.x.width(),
    );
    let max_depth = taps * slice_channels;
    let panels_len = max_depth * grid.columns.max_len();
    let scratch_len = panels_len + max_depth * (S::NR + 2 * S::MR);
    workers.run_grid(
        out,
        grid,
        scratch_len,
        |rows, columns, mut out, mut scratch| {
            let panels = take_front(&mut scratch, panels_len);
            let staging = take_front(&mut scratch, max_depth * S::NR);
            let patches = scratch;
            for channels in slices.iter() {
                let depth = taps * channels.len();
                pack_by_tap(simd, &input, &columns, &channels, staging, panels);
                for strip in Split::new(rows.len(), 1, 2 * S::MR).iter() {
                    let first_row = rows.start + strip.start;
                    let strip_rows = first_row..first_row + strip.len();
                    for (row, patch) in strip_rows.zip(patches.chunks_mut(depth)) {
                        input.gather(output_size, row, &channels, patch);
                    }
                    let a = Lhs::row_major(patches, depth);
                    let c = out.view(strip.clone(), 0..columns.len());
                    let update = Update::for_block_at(channels.start);
                    macrokernel(simd, a, panels, depth, c, update);
                    if channels.end == input.x.width() {
                        let block = out.view(strip, 0..columns.len());
                        epilogue.apply(simd, first_row, columns.start, block);
                    }
                }
            }
        },
    )
}

/// Packs some channels of some outputs' weights. The file orders the depth by channel and then by
/// tap, and a patch the other way.
fn pack_by_tap<S: Simd>(
    simd: S,
    input: &ConvInput,
    outputs: &Range<usize>,
    channels: &Range<usize>,
    staging: &mut [f32],
    panels: &mut [f32],
) {
    let taps = input.layer.taps();
    let depth = taps * channels.start..taps * channels.end;
    let firsts = outputs.clone().step_by(S::NR);
    for (first, panel) in firsts.zip(panels.chunks_mut(depth.len() * S::NR)) {
        let rows = first..outputs.end.min(first + S::NR);
        pack(simd, input.weight, rows, depth.clone(), staging);
        for (k, lanes) in staging.chunks_exact(S::NR).take(depth.len()).enumerate() {
            let position = k % taps * channels.len() + k / taps;
            panel[position * S::NR..][..S::NR].copy_from_slice(lanes);
        }
    }
}
