//! 3×3 convolution as a matrix product over gathered patches. It serves the few layers that
//! [`super::winograd`] does not: those with a stride, or with very few input channels.

use super::finish::Finisher;
use super::memory::{Block, View, carve};
use super::product::{Left, multiply, pack};
use super::simd::Simd;
use super::workers::{Cuts, Workers};
use crate::error::Result;
use crate::ops::{Conv, Finish};

/// Input channels per slice of the depth, which is nine times as long.
const CHANNELS: usize = 32;
const COLUMNS: usize = 192;
const ROWS: usize = 1024;

/// A convolution's input as the kernel sees it: upsampled, and padded.
#[derive(Clone, Copy)]
pub(super) struct Padded<'a> {
    pub x: View<'a>,
    pub layer: &'a Conv,
}

impl<'a> Padded<'a> {
    /// The output's height and width.
    pub fn output_size(&self) -> (usize, usize) {
        (self.layer.output_length(self.x.dims[1]), self.layer.output_length(self.x.dims[2]))
    }

    /// The channels at `y` and `x`, which count from the padding's corner. `None` stands for zeros.
    #[inline(always)]
    pub fn pixel(&self, picture: usize, y: usize, x: usize) -> Option<&'a [f32]> {
        let (height, width) = (self.x.dims[1], self.x.dims[2]);
        let source = |at: usize, len: usize, wraps: bool| {
            let at = at.wrapping_sub(self.layer.lead) as isize >> usize::from(self.layer.upsample);
            (if wraps { at.rem_euclid(len as isize) } else { at }) as usize
        };
        let (y, x) = (source(y, height, self.layer.wraps[0]), source(x, width, self.layer.wraps[1]));
        (y < height && x < width).then(|| self.x.row((picture * height + y) * width + x))
    }
}

pub(super) fn conv<S: Simd>(
    s: S,
    workers: &mut Workers,
    input: Padded,
    finish: &Finish<View>,
    out: Block,
) -> Result<()> {
    let (weight, stride) = (input.layer.weight.stored()?, input.layer.stride);
    let finisher = Finisher::new(input.layer.bias.as_ref(), finish, &out)?;
    let (height, width) = input.output_size();
    let grid = workers.balance(
        Cuts::new(out.rows(), S::ROWS, ROWS),
        Cuts::new(out.columns(), S::PANEL, COLUMNS),
        18 * input.x.width(),
        16,
    );
    let (panels_len, stored_len) = (9 * CHANNELS * grid.1.longest(), 9 * CHANNELS * S::PANEL);
    let scratch_len = panels_len + stored_len + 9 * CHANNELS * 2 * S::ROWS;
    workers.run_grid(out, grid, scratch_len, |rows, columns, mut out, mut scratch| {
        let (panels, stored) = (carve(&mut scratch, panels_len), carve(&mut scratch, stored_len));
        for channels in Cuts::new(input.x.width(), CHANNELS, CHANNELS).iter() {
            let depth = 9 * channels.len();
            // The file orders the depth by channel and then by tap. A patch is copied tap by tap.
            for (first, panel) in columns.clone().step_by(S::PANEL).zip(panels.chunks_mut(depth * S::PANEL)) {
                pack(s, weight, first..columns.end.min(first + S::PANEL), 9 * channels.start..9 * channels.end, stored);
                for (k, from) in stored.chunks_exact(S::PANEL).take(depth).enumerate() {
                    panel[(k % 9 * channels.len() + k / 9) * S::PANEL..][..S::PANEL].copy_from_slice(from);
                }
            }
            for strip in Cuts::new(rows.len(), 1, 2 * S::ROWS).iter() {
                let first = rows.start + strip.start;
                for (row, patch) in (first..first + strip.len()).zip(scratch.chunks_mut(depth)) {
                    let (picture, y, x) = (row / (height * width), row / width % height, row % width);
                    for (tap, to) in patch.chunks_mut(channels.len()).enumerate() {
                        match input.pixel(picture, y * stride + tap / 3, x * stride + tap % 3) {
                            Some(pixel) => to.copy_from_slice(&pixel[channels.clone()]),
                            None => to.fill(0.0),
                        }
                    }
                }
                let sums = out.part(strip.clone(), 0..columns.len());
                multiply(s, Left::rows(scratch, depth), panels, depth, sums, channels.start > 0);
                if channels.end == input.x.width() {
                    finisher.block(s, first, columns.start, out.part(strip, 0..columns.len()));
                }
            }
        }
    })
}
