//! The matrix product that every heavy kernel is made of: `c (+)= a · b`.
//!
//! `a` is read where it lies, one broadcast element at a time. `b` comes in *panels* two vectors
//! wide, each stored `[depth][PANEL]`. A strip of `ROWS` rows of `a` stays in L1 while the panels
//! stream from L2, and each tile of `c` is summed in registers, in order of depth, so the result
//! does not depend on how the work was divided.

use std::ops::Range;

use super::memory::Block;
use super::simd::{MAX_LANES, Simd, Vector, vectorised};
use crate::weights::{Delta, Encoding, Stored};

/// The left operand: element `(row, k)` is `data[row · row_stride + k · step]`.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    pub data: &'a [f32],
    pub row_stride: usize,
    pub step: usize,
}

impl<'a> Left<'a> {
    pub fn rows(data: &'a [f32], row_stride: usize) -> Self {
        Self { data, row_stride, step: 1 }
    }

    /// The transpose of the matrix whose rows are `stride` apart.
    pub fn columns(data: &'a [f32], stride: usize) -> Self {
        Self { data, row_stride: 1, step: stride }
    }
}

/// `c = a · panels`, or `c += ..` if `add`. `c` gives the numbers of rows and columns.
pub(super) fn multiply<S: Simd>(s: S, a: Left, panels: &[f32], depth: usize, mut c: Block, add: bool) {
    let (rows, columns, stride) = (c.rows(), c.columns(), c.stride());
    let panel_count = columns.div_ceil(S::PANEL);
    assert!(a.data.len() > (rows - 1) * a.row_stride + (depth - 1) * a.step);
    assert!(panels.len() >= panel_count * depth * S::PANEL);
    let mut row = 0;
    while row < rows {
        // A strip of very few rows has too few independent sums, so the last two share what is left.
        let left = rows - row;
        let height = if left <= S::ROWS { left } else { S::ROWS.min(left.div_ceil(2)) };
        let strip = Strip {
            a: a.data[row * a.row_stride..].as_ptr(),
            row_stride: a.row_stride,
            step: a.step,
            panels: panels.as_ptr(),
            depth,
            c: c.as_mut_ptr().wrapping_add(row * stride),
            stride,
            columns,
            add,
        };
        macro_rules! by_height {
            ($($height:literal)*) => {
                match height {
                    // SAFETY: the assertions above cover `a` and the panels, and `c` is a `Block` of these rows.
                    $($height if $height <= S::ROWS => unsafe { strip.run::<S, $height>(s) },)*
                    _ => unreachable!("no instruction set has tiles of {height} rows"),
                }
            };
        }
        by_height!(1 2 3 4 5 6 7 8 9 10 11 12);
        row += height;
    }
}

struct Strip {
    a: *const f32,
    row_stride: usize,
    step: usize,
    panels: *const f32,
    depth: usize,
    c: *mut f32,
    stride: usize,
    columns: usize,
    add: bool,
}

impl Strip {
    /// # Safety
    /// The pointers must cover `ROWS` rows, `depth`, and `columns`.
    #[inline(always)]
    unsafe fn run<S: Simd, const ROWS: usize>(&self, s: S) {
        // SAFETY: every access is to a row under `ROWS`, a `k` under `depth`, and a column under `columns`.
        vectorised!(s, unsafe {
            let mut b = self.panels;
            for column in (0..self.columns).step_by(S::PANEL) {
                let c = self.c.add(column);
                for row in 0..ROWS {
                    s.prefetch(c.add(row * self.stride));
                }
                let mut sums = [[s.splat(0.0); 2]; ROWS];
                let mut a = self.a;
                // The first tile also fetches the next strip of `a`.
                let ahead = if column == 0 && self.step == 1 { ROWS * self.row_stride } else { 0 };
                for _ in 0..self.depth / 8 {
                    if ahead != 0 {
                        for row in 0..ROWS {
                            s.prefetch(a.wrapping_add(ahead + row * self.row_stride));
                        }
                    }
                    for _ in 0..8 {
                        self.accumulate(s, &mut a, &mut b, &mut sums);
                    }
                }
                for _ in 0..self.depth % 8 {
                    self.accumulate(s, &mut a, &mut b, &mut sums);
                }
                let width = self.columns - column;
                if width >= S::PANEL {
                    for (row, sums) in sums.iter().enumerate() {
                        for (half, &sum) in sums.iter().enumerate() {
                            let to = c.add(row * self.stride + half * S::LANES);
                            (if self.add { sum + s.read(to) } else { sum }).write(to);
                        }
                    }
                } else {
                    let mut tile = [[0.0; 2 * MAX_LANES]; ROWS];
                    for (to, sums) in tile.iter_mut().zip(&sums) {
                        sums[0].write(to.as_mut_ptr());
                        sums[1].write(to.as_mut_ptr().add(S::LANES));
                    }
                    self.store_narrow(&tile, c, width);
                }
            }
        });
    }

    /// One step of depth. Advances `a` and `b`.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        a: &mut *const f32,
        b: &mut *const f32,
        sums: &mut [[S::V; 2]; ROWS],
    ) {
        // SAFETY: the caller stays within the depth.
        unsafe {
            let (low, high) = (s.read(*b), s.read(b.add(S::LANES)));
            for (row, sums) in sums.iter_mut().enumerate() {
                let factor = s.splat(*a.add(row * self.row_stride));
                *sums = [factor.mul_add(low, sums[0]), factor.mul_add(high, sums[1])];
            }
        }
        *a = a.wrapping_add(self.step);
        *b = b.wrapping_add(S::PANEL);
    }

    #[inline(never)]
    unsafe fn store_narrow(&self, tile: &[[f32; 2 * MAX_LANES]], c: *mut f32, width: usize) {
        for (row, sums) in tile.iter().enumerate() {
            // SAFETY: the caller gives the columns that are left in these rows.
            let to = unsafe { std::slice::from_raw_parts_mut(c.add(row * self.stride), width) };
            to.iter_mut().zip(sums).for_each(|(to, sum)| *to = if self.add { *to + sum } else { *sum });
        }
    }
}

/// Columns of a weight that are widened at a time, on the stack.
const STAGE: usize = 256;

/// Widens `rows` × `columns` of a stored weight into panels, its rows becoming their columns.
/// The last panel is filled up with zeros. Weights are never kept in this form, so they take no
/// more memory than their file; the cost is that of about four rows of the product.
pub(super) fn pack<S: Simd>(s: S, weight: Stored, rows: Range<usize>, columns: Range<usize>, panels: &mut [f32]) {
    let depth = columns.len();
    widen_panels(s, weight, rows.clone(), columns.clone(), panels);
    for delta in weight.deltas {
        for (first, panel) in rows.clone().step_by(S::PANEL).zip(panels.chunks_mut(depth * S::PANEL)) {
            add_delta(s, delta, weight.columns, first..rows.end.min(first + S::PANEL), columns.start, panel);
        }
    }
}

/// Adds a LoRA's `downᵀ · upᵀ` to one panel, which costs as much as `rank` more rows of the product.
fn add_delta<S: Simd>(s: S, delta: &Delta, width: usize, rows: Range<usize>, column: usize, panel: &mut [f32]) {
    const RANKS: usize = 32;
    let mut up = [0.0; RANKS * 2 * MAX_LANES];
    for first in (0..delta.rank).step_by(RANKS) {
        let ranks = RANKS.min(delta.rank - first);
        for (lane, row) in rows.clone().enumerate() {
            let factors = &delta.up[row * delta.rank + first..][..ranks];
            up[lane..].iter_mut().step_by(S::PANEL).zip(factors).for_each(|(to, factor)| *to = *factor);
        }
        let down = Left::columns(&delta.down[first * width + column..], width);
        multiply(s, down, &up, ranks, Block::new(panel, S::PANEL), true);
    }
}

fn widen_panels<S: Simd>(s: S, weight: Stored, rows: Range<usize>, columns: Range<usize>, panels: &mut [f32]) {
    let (depth, padded_rows) = (columns.len(), rows.len().next_multiple_of(S::PANEL));
    assert!(panels.len() >= padded_rows * depth);
    let mut stage = [[0.0; STAGE]; 8];
    vectorised!(s, {
        for group in (0..padded_rows).step_by(8) {
            let origin = group / S::PANEL * depth * S::PANEL + group % S::PANEL;
            for start in (0..depth).step_by(STAGE) {
                let len = STAGE.min(depth - start);
                for (row, to) in (rows.start + group..).zip(&mut stage) {
                    if row < rows.end {
                        let bytes = weight.bytes(row, columns.start + start..columns.start + start + len);
                        for line in (0..bytes.len()).step_by(64) {
                            s.prefetch(bytes.as_ptr().wrapping_add(8 * weight.row_bytes() + line));
                        }
                        widen(s, weight.encoding, bytes, &mut to[..len]);
                        weight.scale(row, &mut to[..len]);
                    } else {
                        to.fill(0.0);
                    }
                }
                let to = &mut panels[origin + start * S::PANEL..];
                for k in (0..len / 8).map(|block| 8 * block) {
                    // SAFETY: the stage has eight rows of at least `k + 8`, and the assertion covers the panels.
                    unsafe {
                        let from = stage.as_ptr().cast::<f32>().add(k);
                        s.transpose(from, STAGE, to.as_mut_ptr().add(k * S::PANEL), S::PANEL);
                    }
                }
                for k in len / 8 * 8..len {
                    to[k * S::PANEL..].iter_mut().zip(&stage).for_each(|(to, row)| *to = row[k]);
                }
            }
        }
    });
}

#[inline(always)]
fn widen<S: Simd>(s: S, encoding: Encoding, bytes: &[u8], out: &mut [f32]) {
    match (encoding, out.as_chunks_mut::<8>()) {
        (Encoding::F16, (eights, [])) => {
            for (to, from) in eights.iter_mut().zip(bytes.as_chunks().0) {
                *to = s.widen_f16(from);
            }
        }
        _ => encoding.decode(bytes, out),
    }
}
