//! Dividing an operation among the pool's threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use super::memory::{Block, Buffer};
use crate::error::Result;
use crate::progress::Monitor;

/// Elements that a task of a memory-bound operation handles: enough to make taking it cheap.
const STREAM_TASK: usize = 1 << 15;

/// The threads of the current pool, each with its scratch memory.
pub(super) struct Workers<'a> {
    scratch: Vec<Buffer>,
    monitor: &'a Monitor,
}

impl<'a> Workers<'a> {
    pub fn new(threads: usize, monitor: &'a Monitor) -> Self {
        Self { scratch: (0..threads).map(|_| Buffer::default()).collect(), monitor }
    }

    pub fn threads(&self) -> usize {
        self.scratch.len()
    }

    /// Runs `task(index, scratch)` for each index under `count`, stopping early if the job is cancelled.
    /// Threads take the next task as they come free, so a slow core holds nobody up.
    pub fn run(&mut self, count: usize, scratch_len: usize, task: impl Fn(usize, &mut [f32]) + Sync) -> Result<()> {
        let (next, monitor) = (AtomicUsize::new(0), self.monitor);
        let threads = self.threads().min(count);
        self.scratch[..threads].par_iter_mut().with_max_len(1).try_for_each(|buffer| {
            let scratch = buffer.get(scratch_len)?;
            loop {
                monitor.check()?;
                match next.fetch_add(1, Ordering::Relaxed) {
                    index if index < count => task(index, scratch),
                    _ => return Ok(()),
                }
            }
        })
    }

    /// Cuts `out` into a grid, and runs `task(rows, columns, that part of out, scratch)` on each cell.
    pub fn run_grid(
        &mut self,
        out: Block,
        (rows, columns): (Cuts, Cuts),
        scratch_len: usize,
        task: impl Fn(Range<usize>, Range<usize>, Block, &mut [f32]) + Sync,
    ) -> Result<()> {
        self.run(rows.count * columns.count, scratch_len, |index, scratch| {
            let (rows, columns) = (rows.get(index / columns.count), columns.get(index % columns.count));
            // SAFETY: each index is run once, and the cells of a grid do not overlap.
            task(rows.clone(), columns.clone(), unsafe { out.share(rows, columns) }, scratch);
        })
    }

    /// Runs `task(rows, those rows of out)` over all of `out`.
    pub fn run_rows(&mut self, out: Block, task: impl Fn(Range<usize>, Block) + Sync) -> Result<()> {
        let grid = (Cuts::new(out.rows(), 1, STREAM_TASK / out.columns()), Cuts::whole(out.columns()));
        self.run_grid(out, grid, 0, |rows, _, part, _| task(rows, part))
    }

    /// Cuts for a product's rows and columns, made finer until the threads can share the cells evenly.
    pub fn balance(&self, mut rows: Cuts, mut columns: Cuts) -> (Cuts, Cuts) {
        let threads = self.threads();
        loop {
            let cells = rows.count * columns.count;
            if cells.next_multiple_of(threads) * 100 <= cells * 106 {
                return (rows, columns);
            }
            // A cut across the rows repeats the work on the weights, and one across the columns rereads the input.
            let cut_rows = rows.longest() > 4 * columns.longest() || columns.finer().is_none();
            match if cut_rows { rows.finer() } else { columns.finer() } {
                Some(finer) if cut_rows => rows = finer,
                Some(finer) => columns = finer,
                None => return (rows, columns),
            }
        }
    }
}

/// A length cut into nearly equal pieces, each but the last a whole number of units.
#[derive(Clone, Copy, Debug)]
pub(super) struct Cuts {
    len: usize,
    unit: usize,
    pub count: usize,
}

impl Cuts {
    /// The fewest pieces that are no longer than `longest`, or than one unit.
    #[inline(always)]
    pub fn new(len: usize, unit: usize, longest: usize) -> Self {
        Self { len, unit, count: len.div_ceil(unit).div_ceil((longest / unit).max(1)) }
    }

    pub fn whole(len: usize) -> Self {
        Self { len, unit: len, count: 1 }
    }

    /// The length of the longest piece, in whole units.
    pub fn longest(&self) -> usize {
        self.len.div_ceil(self.unit).div_ceil(self.count) * self.unit
    }

    pub fn get(&self, piece: usize) -> Range<usize> {
        let edge = |piece: usize| (self.len.div_ceil(self.unit) * piece / self.count * self.unit).min(self.len);
        edge(piece)..edge(piece + 1)
    }

    pub fn iter(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.count).map(move |piece| self.get(piece))
    }

    fn finer(self) -> Option<Self> {
        (self.count < self.len.div_ceil(self.unit)).then_some(Self { count: self.count + 1, ..self })
    }
}
