//! Dividing an op among the pool's threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::matrix::MatrixMut;
use super::memory::Buffer;
use super::split::{Grid, Split};
use crate::error::Result;
use crate::progress::{Monitor, Pace, Slices};

/// The size of a memory-bound op's tasks: enough to make the cost of taking one negligible.
pub(super) const ELEMENTS_PER_TASK: usize = 1 << 15;
/// The idle time that is accepted in a grid's last round of tasks, in percent of the work.
const MAX_IDLE_PERCENT: usize = 6;

/// One task's share of a matrix.
pub(super) struct Block<'a> {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    pub out: MatrixMut<'a>,
}

/// The threads of the current pool, working on one op of one job.
pub(super) struct Workers<'a> {
    /// One for each thread.
    scratch: &'a mut [Buffer],
    monitor: &'a Monitor,
}

impl<'a> Workers<'a> {
    pub fn new(scratch: &'a mut [Buffer], monitor: &'a Monitor) -> Self {
        Self { scratch, monitor }
    }

    pub fn threads(&self) -> usize {
        self.scratch.len()
    }

    /// Runs `task(index, scratch, pace)` for each index under `count`. Threads take the next as
    /// they come free, so a slow core delays no other.
    pub fn run(
        &mut self,
        count: usize,
        scratch_len: usize,
        task: impl Fn(usize, &mut [f32], &mut Pace) -> Result<()> + Sync,
    ) -> Result<()> {
        let next = AtomicUsize::new(0);
        let slices = Slices::new(self.monitor)?;
        let threads = self.threads().min(count);
        let buffers = self.scratch[..threads].par_iter_mut().with_max_len(1);
        buffers.try_for_each(|buffer| {
            let scratch = buffer.get(scratch_len)?;
            let mut pace = slices.enter();
            loop {
                let index = next.fetch_add(1, Ordering::Relaxed);
                if index >= count {
                    return Ok(());
                }
                pace.step()?;
                task(index, scratch, &mut pace)?;
            }
        })
    }

    /// Runs `task(block, scratch, pace)` on each block of `grid`.
    pub fn run_grid(
        &mut self,
        out: MatrixMut,
        grid: Grid,
        scratch_len: usize,
        task: impl Fn(Block, &mut [f32], &mut Pace) -> Result<()> + Sync,
    ) -> Result<()> {
        self.run(grid.count(), scratch_len, |index, scratch, pace| {
            let rows = grid.rows_of(index);
            let columns = grid.columns_of(index);
            // SAFETY: each index is run once, and the blocks of a grid do not overlap.
            let out = unsafe { out.view_unchecked(rows.clone(), columns.clone()) };
            task(Block { rows, columns, out }, scratch, pace)
        })
    }

    /// Runs `task(rows, those rows of out)` over all of `out`.
    pub fn run_rows(
        &mut self,
        out: MatrixMut,
        task: impl Fn(Range<usize>, MatrixMut) + Sync,
    ) -> Result<()> {
        let grid = Grid {
            rows: Split::new(out.rows(), 1, ELEMENTS_PER_TASK / out.columns()),
            columns: Split::whole(out.columns()),
        };
        self.run_grid(out, grid, 0, |block, _, _| {
            task(block.rows, block.out);
            Ok(())
        })
    }

    /// Refines a GEMM's grid until the threads can share its blocks evenly.
    pub fn balance(&self, mut grid: Grid) -> Grid {
        while !is_balanced(grid, self.threads())
            && let Some(refined) = refine(grid)
        {
            grid = refined;
        }
        grid
    }
}

fn is_balanced(grid: Grid, threads: usize) -> bool {
    let blocks = grid.count();
    blocks.next_multiple_of(threads) * 100 <= blocks * (100 + MAX_IDLE_PERCENT)
}

/// Splitting the rows repeats the packing of the weights, and splitting the columns rereads the
/// input.
fn refine(grid: Grid) -> Option<Grid> {
    if grid.rows.max_len() > 4 * grid.columns.max_len() {
        grid.refine_rows()
    } else {
        grid.refine_columns().or(grid.refine_rows())
    }
}
