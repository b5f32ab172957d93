//! Any convolution, as an implicit GEMM over gathered patches. It serves the layers that
//! [`super::winograd`] does not: other kernel sizes, strides, and few input channels.
//!
//! `x` and `out` are channels-last. The blocking is that of [`super::linear`], with each strip of
//! `x` gathered just before its macrokernel (im2col). Reference: `conv` in `ops::reference`.

use std::ops::Range;

use super::epilogue::FusedEpilogue;
use super::gemm::{Lhs, Update, convert_panel, convert_row};
use super::kernels::KernelContext;
use super::matrix::{MatrixMut, take_front};
use super::memory::Matrix;
use super::pack::{GemmWeight, pack};
use super::simd::{Simd, vectorized};
use super::split::{Grid, Split};
use super::workers::Block;
use crate::error::Result;
use crate::ops::{Conv, Epilogue, Size};
use crate::progress::Pace;

/// About the words in one slice of the GEMM: in f32, 32 channels of a 3×3 kernel.
const KC_WORDS: usize = 288;
const NC: usize = 256;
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

    /// The input's frame that one of the kernel's frames sees, for a frame of the output. Both are
    /// counted through the batch. `None` stands for zeros.
    #[inline(always)]
    pub fn source_frame(&self, output_frame: usize, kernel_frame: usize) -> Option<usize> {
        let Some(frames) = self.size.frames else {
            return Some(output_frame);
        };
        let time = self.layer.time;
        let output_frames = time.output_len(frames);
        let start = output_frame % output_frames * time.stride;
        let frame = time.source(start + kernel_frame, frames)?;
        Some(output_frame / output_frames * frames + frame)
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
        let output_frame = row / (output.height * output.width);
        let top = row / output.width % output.height * y.stride;
        let left = row % output.width * x.stride;

        let mut taps = patch.chunks_mut(channels.len());
        for dt in 0..time.kernel {
            let frame = self.source_frame(output_frame, dt);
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
    context: &mut KernelContext,
    input: ConvInput,
    epilogue: &Epilogue<Matrix>,
    out: MatrixMut,
) -> Result<()> {
    let epilogue = FusedEpilogue::new(input.layer.bias.as_ref(), epilogue, &out)?;
    let gemm = context.arithmetic.dense(out.rows(), input.x.width());
    let layout = gemm.layout();
    let output_size = input.output_size();
    let taps = input.layer.taps();
    let slice_channels = (KC_WORDS * layout.format.values_per_word() / taps).max(1);
    let slice_channels = slice_channels.next_multiple_of(input.weight.stored.encoding.block_size());
    let slices = Split::new(input.x.width(), slice_channels, slice_channels);
    let grid = context.workers.balance(Grid {
        rows: Split::new(out.rows(), gemm.mr(), MC),
        columns: Split::new(out.columns(), S::NR, NC),
    });
    let max_depth = taps * slice_channels;
    let strip_rows = gemm.mr().max(24);
    let lens = [
        layout.column_len(max_depth) * grid.columns.max_len(),
        2 * max_depth * S::NR,
        layout.row_len(max_depth) * strip_rows,
    ];
    let task = |block: Block, mut scratch: &mut [f32], pace: &mut Pace| {
        let Block {
            rows,
            columns,
            mut out,
        } = block;
        let [panels, staging, patches] = lens.map(|len| take_front(&mut scratch, len));
        for channels in slices.iter() {
            let depth = taps * channels.len();
            let row_len = layout.row_len(depth);
            let firsts = columns.clone().step_by(S::NR);
            for (first, panel) in firsts.zip(panels.chunks_mut(layout.column_len(depth) * S::NR)) {
                let outputs = first..columns.end.min(first + S::NR);
                let by_tap = pack_by_tap(simd, &input, outputs, &channels, staging);
                vectorized!(simd, convert_panel(simd, layout, by_tap, panel));
                pace.step()?;
            }
            for strip in Split::new(rows.len(), gemm.mr(), strip_rows).iter() {
                let first_row = rows.start + strip.start;
                for (row, to) in
                    (first_row..first_row + strip.len()).zip(patches.chunks_mut(row_len))
                {
                    let patch = &mut staging[..depth];
                    input.gather(output_size, row, &channels, patch);
                    vectorized!(simd, convert_row(simd, layout, patch, to));
                }
                let a = Lhs::row_major(patches, row_len);
                let c = out.view(strip.clone(), 0..columns.len());
                gemm.multiply(a, panels, depth, c, Update::for_block_at(channels.start));
                if channels.end == input.x.width() {
                    let block = out.view(strip, 0..columns.len());
                    epilogue.apply(simd, first_row, columns.start, block);
                }
                pace.step()?;
            }
        }
        Ok(())
    };
    context.workers.run_grid(out, grid, lens.iter().sum(), task)
}

/// One panel of some channels in f32, for which `staging` has room twice. The file orders the depth
/// by channel and then by tap, and a patch the other way.
fn pack_by_tap<'a, S: Simd>(
    simd: S,
    input: &ConvInput,
    outputs: Range<usize>,
    channels: &Range<usize>,
    staging: &'a mut [f32],
) -> &'a [f32] {
    let taps = input.layer.taps();
    let depth = taps * channels.start..taps * channels.end;
    let panel_len = depth.len() * S::NR;
    let (by_channel, by_tap) = staging[..2 * panel_len].split_at_mut(panel_len);
    pack(simd, input.weight, outputs, depth, by_channel);
    for (k, lanes) in by_channel.chunks_exact(S::NR).enumerate() {
        let position = k % taps * channels.len() + k / taps;
        by_tap[position * S::NR..][..S::NR].copy_from_slice(lanes);
    }
    by_tap
}
