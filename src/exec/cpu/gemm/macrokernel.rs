//! The macrokernel and the microkernel, for any [`Dot`].
//!
//! The structure is that of BLIS (Van Zee and van de Geijn 2015), and the callers do the cache
//! blocking. A strip of `MR` rows of `A` stays in L1 while the panels stream from L2. The
//! microkernel broadcasts `A`'s words from where they are, and accumulates an `MR` × `NR` tile of
//! `C` in registers, in order of `k`. So the result does not depend on how the rows and columns
//! were divided among threads.
//!
//! Any sizes from 1 up. Reference: `linear` in `ops::reference`.

use std::hint::black_box;

use super::dot::{Dot, Tile};
use super::layout::{BLOCK, Format, Layout};
use crate::exec::cpu::matrix::MatrixMut;
use crate::exec::cpu::simd::{MAX_LANES, Simd, Vector, vectorized};

/// The largest `NR` of any instruction set.
pub(in crate::exec::cpu) const MAX_NR: usize = 2 * MAX_LANES;
/// The words in one pass of the microkernel's loop.
const UNROLL: usize = 8;

/// The operand `A`: word `k` of a row is `data[row · row_stride + k · k_stride]`.
#[derive(Clone, Copy)]
pub(in crate::exec::cpu) struct Lhs<'a> {
    pub(super) data: &'a [f32],
    pub(super) row_stride: usize,
    k_stride: usize,
}

impl<'a> Lhs<'a> {
    pub fn row_major(data: &'a [f32], row_stride: usize) -> Self {
        Self {
            data,
            row_stride,
            k_stride: 1,
        }
    }

    /// Only for f32.
    pub fn column_major(data: &'a [f32], column_stride: usize) -> Self {
        Self {
            data,
            row_stride: 1,
            k_stride: column_stride,
        }
    }

    /// Its rows from `first` on.
    pub fn skip_rows(self, first: usize) -> Self {
        let data = &self.data[first * self.row_stride..];
        Self { data, ..self }
    }

    /// Panics unless it has `rows` rows of `depth` values.
    pub(super) fn assert_holds(self, layout: Layout, rows: usize, depth: usize) {
        let last_word = layout.row_len(depth) - 1;
        assert!(self.data.len() > (rows - 1) * self.row_stride + last_word * self.k_stride);
        assert!(self.k_stride == 1 || layout.format == Format::F32);
    }
}

/// How `A · B` is stored: BLAS's β of 0 or 1.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::exec::cpu) enum Update {
    Overwrite,
    Accumulate,
}

impl Update {
    /// For a GEMM that is blocked along `k`: the first block overwrites, and the others accumulate.
    pub fn for_block_at(k: usize) -> Self {
        if k == 0 {
            Self::Overwrite
        } else {
            Self::Accumulate
        }
    }
}

/// A macrokernel.
pub(in crate::exec::cpu) trait Gemm: Send + Sync {
    fn layout(&self) -> Layout;

    /// The most rows that its microkernel takes at once.
    fn mr(&self) -> usize;

    /// Multiplies `a` by panels of `depth` values. `c` gives the numbers of rows and columns.
    fn multiply(&self, a: Lhs, panels: &[f32], depth: usize, c: MatrixMut, update: Update);

    /// Repeats its multiplying instructions and nothing else. Gives the products of words.
    fn run_at_peak(&self, steps: usize) -> usize;
}

impl<D: Dot> Gemm for D {
    #[inline(always)]
    fn layout(&self) -> Layout {
        Layout {
            format: D::FORMAT,
            step_words: D::STEP_WORDS,
        }
    }

    fn mr(&self) -> usize {
        D::MR
    }

    fn multiply(&self, a: Lhs, panels: &[f32], depth: usize, mut c: MatrixMut, update: Update) {
        let layout = self.layout();
        let rows = c.rows();
        let padded_columns = c.columns().next_multiple_of(D::Simd::NR);
        a.assert_holds(layout, rows, depth);
        assert!(panels.len() >= padded_columns * layout.column_len(depth));
        let mut row = 0;
        while row < rows {
            // A strip of very few rows has too few independent accumulators, so the last two
            // strips share the remaining rows.
            let remaining = rows - row;
            let height = if remaining <= D::MR {
                remaining
            } else {
                D::MR.min(remaining.div_ceil(2))
            };
            let strip = Strip {
                a: a.skip_rows(row).data.as_ptr(),
                a_row_stride: a.row_stride,
                a_k_stride: a.k_stride,
                panels: panels.as_ptr(),
                depth,
                c: c.as_mut_ptr().wrapping_add(row * c.stride()),
                c_stride: c.stride(),
                columns: c.columns(),
                update,
            };
            macro_rules! dispatch_on_height {
                ($($mr:literal)*) => {
                    match height {
                        $($mr => if const { $mr <= D::MR } {
                            // SAFETY: the assertions above cover `a` and the panels, and `c` has
                            // these rows.
                            unsafe { strip.run::<D, $mr>(*self) }
                        })*
                        _ => unreachable!("no instruction set has tiles of {height} rows"),
                    }
                };
            }
            dispatch_on_height!(1 2 3 4 5 6 7 8 9 10 11 12);
            row += height;
        }
    }

    fn run_at_peak(&self, steps: usize) -> usize {
        if D::MR >= 8 {
            repeat_step::<D, 8>(*self, steps)
        } else {
            repeat_step::<D, 4>(*self, steps)
        }
    }
}

fn repeat_step<D: Dot, const MR: usize>(dot: D, steps: usize) -> usize {
    vectorized!(dot, {
        let operands = Aligned([0.0; 2 * MAX_NR]);
        let mut tile = [[dot.simd().splat(0.0); 2]; MR];
        for _ in 0..steps {
            let words = black_box(operands.0.as_ptr());
            // SAFETY: a step takes at most two words of each row, and two rows of a panel.
            unsafe { dot.step(&mut tile, words, 2, words) };
        }
        black_box(tile);
    });
    steps * MR * D::Simd::NR * D::STEP_WORDS
}

#[repr(align(64))]
struct Aligned([f32; 2 * MAX_NR]);

/// The operands for up to `MR` rows of `C`.
struct Strip {
    a: *const f32,
    a_row_stride: usize,
    a_k_stride: usize,
    panels: *const f32,
    depth: usize,
    c: *mut f32,
    c_stride: usize,
    columns: usize,
    update: Update,
}

/// Where a microkernel has got to along `k`.
struct Cursor {
    a: *const f32,
    b: *const f32,
    /// Whether it also prefetches the next strip of `A`.
    prefetches: bool,
}

impl Strip {
    /// Runs the microkernel on each panel.
    ///
    /// # Safety
    /// The pointers must cover `MR` rows, `depth` and `columns`.
    #[inline(always)]
    unsafe fn run<D: Dot, const MR: usize>(&self, dot: D) {
        // SAFETY: every access is to a row under `MR`, a `k` under `depth`, and a column under
        // `columns`.
        vectorized!(dot, unsafe {
            let column_len = dot.layout().column_len(self.depth);
            for column in (0..self.columns).step_by(D::Simd::NR) {
                let c = self.c.add(column);
                for row in 0..MR {
                    dot.simd().prefetch(c.add(row * self.c_stride));
                    dot.simd()
                        .prefetch(c.wrapping_add(row * self.c_stride + D::Simd::NR - 1));
                }
                let cursor = Cursor {
                    a: self.a,
                    b: self.panels.add(column * column_len),
                    prefetches: column == 0 && self.a_k_stride == 1,
                };
                let tile = match D::FORMAT {
                    Format::Int8 { .. } => self.blockwise_microkernel::<D, MR>(dot, cursor),
                    _ => self.microkernel::<D, MR>(dot, cursor),
                };
                self.store_tile(dot.simd(), &tile, c, self.columns - column);
            }
        });
    }

    /// # Safety
    /// As for [`Self::run`], and the cursor must be at the start of the strip and of a panel.
    #[inline(always)]
    unsafe fn microkernel<D: Dot, const MR: usize>(&self, dot: D, mut at: Cursor) -> Tile<D, MR> {
        let words = dot.layout().words(self.depth);
        let zeros = [[dot.simd().splat(0.0); 2]; MR];
        let mut tile = zeros;
        // SAFETY: the steps take `words` in all, and the scales follow those.
        unsafe {
            for _ in 0..words / UNROLL {
                self.prefetch::<D, MR>(dot, &at);
                self.steps(dot, &mut at, UNROLL, &mut tile);
            }
            self.steps(dot, &mut at, words % UNROLL, &mut tile);
            tile = dot.in_rows(tile);
            if D::FORMAT == Format::Int16 {
                tile = self.add_scaled(dot, &at, &tile, zeros);
            }
        }
        tile
    }

    /// The same for int8, whose blocks are summed as integers and then scaled.
    ///
    /// # Safety
    /// As for [`Self::microkernel`].
    #[inline(always)]
    unsafe fn blockwise_microkernel<D: Dot, const MR: usize>(
        &self,
        dot: D,
        mut at: Cursor,
    ) -> Tile<D, MR> {
        let simd = dot.simd();
        let mut sums = [[simd.splat(0.0); 2]; MR];
        for start in (0..self.depth).step_by(BLOCK) {
            let words = dot.layout().words(BLOCK.min(self.depth - start));
            let mut tile = [[simd.splat(0.0); 2]; MR];
            // SAFETY: a block has its words, and then what `Format::Int8` lists.
            unsafe {
                if D::FORMAT != (Format::Int8 { offset: 0 }) {
                    for (row, vectors) in tile.iter_mut().enumerate() {
                        *vectors = [simd.splat(*at.a.add(row * self.a_row_stride + words + 1)); 2];
                    }
                }
                for _ in 0..words / UNROLL {
                    self.prefetch::<D, MR>(dot, &at);
                    self.steps(dot, &mut at, UNROLL, &mut tile);
                }
                sums = self.add_scaled(dot, &at, &dot.in_rows(tile), sums);
            }
            at.a = at.a.wrapping_add(2);
            at.b = at.b.wrapping_add(D::Simd::NR);
        }
        sums
    }

    #[inline(always)]
    fn prefetch<D: Dot, const MR: usize>(&self, dot: D, at: &Cursor) {
        if at.prefetches {
            for row in MR..2 * MR {
                dot.simd()
                    .prefetch(at.a.wrapping_add(row * self.a_row_stride));
            }
        }
    }

    /// # Safety
    /// `words` must be left at the cursor.
    #[inline(always)]
    unsafe fn steps<D: Dot, const MR: usize>(
        &self,
        dot: D,
        at: &mut Cursor,
        words: usize,
        tile: &mut Tile<D, MR>,
    ) {
        let a_step = match D::FORMAT {
            Format::F32 => self.a_k_stride,
            _ => D::STEP_WORDS,
        };
        for _ in 0..words / D::STEP_WORDS {
            // SAFETY: the caller promises the words.
            unsafe { dot.step(tile, at.a, self.a_row_stride, at.b) };
            at.a = at.a.wrapping_add(a_step);
            at.b = at.b.wrapping_add(D::STEP_WORDS * D::Simd::NR);
        }
    }

    /// `sums`, plus integers times their rows' and their columns' scales.
    ///
    /// # Safety
    /// The cursor must be at the scales.
    #[inline(always)]
    unsafe fn add_scaled<D: Dot, const MR: usize>(
        &self,
        dot: D,
        at: &Cursor,
        integers: &Tile<D, MR>,
        mut sums: Tile<D, MR>,
    ) -> Tile<D, MR> {
        let simd = dot.simd();
        // SAFETY: the caller promises the scales.
        unsafe {
            let column_scales = [simd.load_ptr(at.b), simd.load_ptr(at.b.add(D::Simd::LANES))];
            for row in 0..MR {
                let row_scale = simd.splat(*at.a.add(row * self.a_row_stride));
                for half in 0..2 {
                    let scaled = integers[row][half].int_to_float() * column_scales[half];
                    sums[row][half] = scaled.mul_add(row_scale, sums[row][half]);
                }
            }
        }
        sums
    }

    /// # Safety
    /// `MR` rows of `remaining_columns` must be writable at `c`.
    #[inline(always)]
    unsafe fn store_tile<S: Simd, const MR: usize>(
        &self,
        simd: S,
        tile: &[[S::Vector; 2]; MR],
        c: *mut f32,
        remaining_columns: usize,
    ) {
        // SAFETY: whole vectors go to `c` only if it has room, and otherwise to the buffer.
        unsafe {
            if remaining_columns >= S::NR {
                for (row, vectors) in tile.iter().enumerate() {
                    for (half, &sum) in vectors.iter().enumerate() {
                        let to = c.add(row * self.c_stride + half * S::LANES);
                        let result = match self.update {
                            Update::Overwrite => sum,
                            Update::Accumulate => sum + simd.load_ptr(to),
                        };
                        result.store_ptr(to);
                    }
                }
            } else {
                let mut buffer = [[0.0; MAX_NR]; MR];
                for (to, [low, high]) in buffer.iter_mut().zip(tile) {
                    low.store_ptr(to.as_mut_ptr());
                    high.store_ptr(to.as_mut_ptr().add(S::LANES));
                }
                self.store_edge_tile(&buffer, c, remaining_columns);
            }
        }
    }

    /// # Safety
    /// `tile.len()` rows of `width` must be writable at `c`.
    #[inline(never)]
    unsafe fn store_edge_tile(&self, tile: &[[f32; MAX_NR]], c: *mut f32, width: usize) {
        for (row, sums) in tile.iter().enumerate() {
            // SAFETY: the caller gives the columns that are left in these rows.
            let c_row =
                unsafe { std::slice::from_raw_parts_mut(c.add(row * self.c_stride), width) };
            for (to, &sum) in c_row.iter_mut().zip(sums) {
                *to = match self.update {
                    Update::Overwrite => sum,
                    Update::Accumulate => *to + sum,
                };
            }
        }
    }
}
