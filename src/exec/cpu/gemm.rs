//! `C = A · B` or `C += A · B`, in f32: the GEMM that every compute-bound kernel is built on.
//!
//! `A` is `[m, k]` with any strides, and is not packed: the microkernel broadcasts its elements
//! from where they are. `B` is `[k, n]`, packed into panels of `NR` columns, each stored `[k][NR]`
//! (see [`super::pack`]). `C` is row-major.
//!
//! The structure is that of BLIS (Van Zee and van de Geijn 2015), and the callers do the cache
//! blocking. A strip of `MR` rows of `A` stays in L1 while the panels stream from L2. The
//! microkernel accumulates an `MR` × `NR` tile of `C` in registers, in order of `k`, so the result
//! does not depend on how the rows and columns were divided among threads.
//!
//! Any sizes from 1 up. Reference: `linear` in `ops::reference`.

use super::memory::MatrixMut;
use super::simd::{MAX_LANES, Simd, Vector, vectorized};

/// The largest `NR` of any instruction set.
pub(super) const MAX_NR: usize = 2 * MAX_LANES;
/// The steps of `k` in one pass of the microkernel's loop.
const UNROLL: usize = 8;

/// The operand `A`: element `(row, k)` is `data[row · row_stride + k · k_stride]`.
#[derive(Clone, Copy)]
pub(super) struct Lhs<'a> {
    data: &'a [f32],
    row_stride: usize,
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

    pub fn column_major(data: &'a [f32], column_stride: usize) -> Self {
        Self {
            data,
            row_stride: 1,
            k_stride: column_stride,
        }
    }
}

/// How `A · B` is stored: BLAS's β of 0 or 1.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Update {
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

/// Multiplies `a` by packed panels of depth `kc`. `c` gives the numbers of rows and columns.
pub(super) fn macrokernel<S: Simd>(
    simd: S,
    a: Lhs,
    panels: &[f32],
    kc: usize,
    mut c: MatrixMut,
    update: Update,
) {
    let rows = c.rows();
    let panel_count = c.columns().div_ceil(S::NR);
    assert!(a.data.len() > (rows - 1) * a.row_stride + (kc - 1) * a.k_stride);
    assert!(panels.len() >= panel_count * kc * S::NR);
    let mut row = 0;
    while row < rows {
        // A strip of very few rows has too few independent accumulators, so the last two strips
        // share the remaining rows.
        let remaining = rows - row;
        let height = if remaining <= S::MR {
            remaining
        } else {
            S::MR.min(remaining.div_ceil(2))
        };
        let strip = Strip {
            a: a.data[row * a.row_stride..].as_ptr(),
            a_row_stride: a.row_stride,
            a_k_stride: a.k_stride,
            panels: panels.as_ptr(),
            kc,
            c: c.as_mut_ptr().wrapping_add(row * c.stride()),
            c_stride: c.stride(),
            columns: c.columns(),
            update,
        };
        macro_rules! dispatch_on_height {
            ($($mr:literal)*) => {
                match height {
                    // SAFETY: the assertions above cover `a` and the panels, and `c` has these
                    // rows.
                    $($mr if $mr <= S::MR => unsafe { strip.run::<S, $mr>(simd) },)*
                    _ => unreachable!("no instruction set has tiles of {height} rows"),
                }
            };
        }
        dispatch_on_height!(1 2 3 4 5 6 7 8 9 10 11 12);
        row += height;
    }
}

/// A tile of `C` in registers: two vectors for each of `MR` rows.
type Accumulators<S, const MR: usize> = [[<S as Simd>::Vector; 2]; MR];

/// The operands for up to `MR` rows of `C`.
struct Strip {
    a: *const f32,
    a_row_stride: usize,
    a_k_stride: usize,
    panels: *const f32,
    kc: usize,
    c: *mut f32,
    c_stride: usize,
    columns: usize,
    update: Update,
}

impl Strip {
    /// Runs the microkernel on each panel.
    ///
    /// # Safety
    /// The pointers must cover `MR` rows, `kc` and `columns`.
    #[inline(always)]
    unsafe fn run<S: Simd, const MR: usize>(&self, simd: S) {
        // SAFETY: every access is to a row under `MR`, a `k` under `kc`, and a column under
        // `columns`.
        vectorized!(simd, unsafe {
            let mut b = self.panels;
            for column in (0..self.columns).step_by(S::NR) {
                let c = self.c.add(column);
                for row in 0..MR {
                    simd.prefetch(c.add(row * self.c_stride));
                }
                // The first tile also prefetches the next strip of `A`.
                let prefetch_offset = if column == 0 && self.a_k_stride == 1 {
                    MR * self.a_row_stride
                } else {
                    0
                };
                let tile = self.microkernel::<S, MR>(simd, &mut b, prefetch_offset);
                self.store_tile(simd, &tile, c, self.columns - column);
            }
        });
    }

    /// Multiplies the strip of `A` by the panel at `b`, and advances `b` to the next panel. Unless
    /// `prefetch_offset` is zero, it prefetches that far ahead in `A`.
    ///
    /// # Safety
    /// As for [`Self::run`], and `b` must point to a panel.
    #[inline(always)]
    unsafe fn microkernel<S: Simd, const MR: usize>(
        &self,
        simd: S,
        b: &mut *const f32,
        prefetch_offset: usize,
    ) -> Accumulators<S, MR> {
        let mut tile = [[simd.splat(0.0); 2]; MR];
        let mut a = self.a;
        // SAFETY: the loops take `kc` steps in all.
        unsafe {
            for _ in 0..self.kc / UNROLL {
                if prefetch_offset != 0 {
                    for row in 0..MR {
                        simd.prefetch(a.wrapping_add(prefetch_offset + row * self.a_row_stride));
                    }
                }
                for _ in 0..UNROLL {
                    self.rank_1_update(simd, &mut a, b, &mut tile);
                }
            }
            for _ in 0..self.kc % UNROLL {
                self.rank_1_update(simd, &mut a, b, &mut tile);
            }
        }
        tile
    }

    /// One step of `k`. Advances `a` and `b`.
    ///
    /// # Safety
    /// `a` must point to a column of the strip, and `b` to a row of a panel.
    #[inline(always)]
    unsafe fn rank_1_update<S: Simd, const MR: usize>(
        &self,
        simd: S,
        a: &mut *const f32,
        b: &mut *const f32,
        tile: &mut Accumulators<S, MR>,
    ) {
        // SAFETY: the caller stays within `kc`.
        unsafe {
            let b_low = simd.load_ptr(*b);
            let b_high = simd.load_ptr(b.add(S::LANES));
            for (row, [low, high]) in tile.iter_mut().enumerate() {
                let a_element = simd.splat(*a.add(row * self.a_row_stride));
                *low = a_element.mul_add(b_low, *low);
                *high = a_element.mul_add(b_high, *high);
            }
        }
        *a = a.wrapping_add(self.a_k_stride);
        *b = b.wrapping_add(S::NR);
    }

    /// # Safety
    /// `MR` rows of `remaining_columns` must be writable at `c`.
    #[inline(always)]
    unsafe fn store_tile<S: Simd, const MR: usize>(
        &self,
        simd: S,
        tile: &Accumulators<S, MR>,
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
