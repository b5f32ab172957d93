//! Dividing an operation among the pool's threads.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::memory::{Block, Buffer};
use crate::error::{Error, Result};
use crate::progress::Monitor;

/// Elements that a task of a memory-bound operation handles: enough to make taking it cheap.
const STREAM_TASK: usize = 1 << 15;

/// The threads of the current pool, each with its scratch memory.
pub(super) struct Workers<'a> {
    scratch: Vec<Buffer>,
    monitor: &'a Monitor,
    /// One thread's arithmetic in a second, as measured, and that of each task of the next run, if it is known.
    speed: f64,
    task_flops: f64,
}

impl<'a> Workers<'a> {
    pub fn new(threads: usize, monitor: &'a Monitor) -> Self {
        Self { scratch: (0..threads).map(|_| Buffer::default()).collect(), monitor, speed: 2e10, task_flops: 0.0 }
    }

    pub fn threads(&self) -> usize {
        self.scratch.len()
    }

    /// Runs `task(index, scratch)` for each index under `count`, stopping early if the job is cancelled, and pausing
    /// between a frame budget's slices. Threads take the next task as they come free, so a slow core holds nobody up.
    pub fn run(&mut self, count: usize, scratch_len: usize, task: impl Fn(usize, &mut [f32]) + Sync) -> Result<()> {
        let (next, monitor, flops) = (AtomicUsize::new(0), self.monitor, std::mem::take(&mut self.task_flops));
        let (threads, mut expected) = (self.threads().min(count), Duration::from_secs_f64(flops / self.speed));
        while next.load(Ordering::Relaxed) < count {
            // Tasks vary, so one is begun only if half as much again would fit.
            let deadline = monitor.admit(expected.mul_f32(1.5))?.and_then(|left| Instant::now().checked_add(left));
            let work = |buffer: &mut Buffer| {
                let (scratch, mut last) = (buffer.get(scratch_len)?, Duration::ZERO);
                while last.is_zero() || deadline.is_none_or(|deadline| Instant::now() + last.mul_f32(1.5) < deadline) {
                    monitor.check()?;
                    let (started, index) = (Instant::now(), next.fetch_add(1, Ordering::Relaxed));
                    if index >= count {
                        break;
                    }
                    task(index, scratch);
                    last = started.elapsed();
                }
                Ok::<_, Error>(last)
            };
            expected = self.scratch[..threads]
                .par_iter_mut()
                .with_max_len(1)
                .map(work)
                .try_reduce(Duration::default, |a, b| Ok(a.max(b)))?;
        }
        if flops > 1e7 && !expected.is_zero() {
            self.speed = self.speed.powf(0.75) * (flops / expected.as_secs_f64()).powf(0.25);
        }
        Ok(())
    }

    /// The most arithmetic that a task may have, so that one that is begun too late overruns its slice by little.
    pub fn grain(&self) -> f64 {
        self.monitor.slice().map_or(f64::INFINITY, |slice| slice.as_secs_f64() / 6.0 * self.speed)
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

    /// Cuts for a product's rows and columns, made finer until a cell is within the grain and the threads can share
    /// the cells evenly. Each result costs `flops`, and readying a cell's weights as much as `extra` more rows.
    pub fn balance(&mut self, mut rows: Cuts, mut columns: Cuts, flops: usize, extra: usize) -> (Cuts, Cuts) {
        let cost = |rows: Cuts, columns: Cuts| ((rows.longest() + extra) * columns.longest() * flops) as f64;
        let grain = self.grain();
        while cost(rows, columns) > grain {
            match (rows.finer().filter(|_| rows.longest() > 2 * extra), columns.finer()) {
                (Some(finer), _) if rows.longest() > 16 * extra => rows = finer,
                (_, Some(finer)) => columns = finer,
                (Some(finer), None) => rows = finer,
                (None, None) => break,
            }
        }
        let (rows, columns) = self.even(rows, columns);
        self.task_flops = cost(rows, columns);
        (rows, columns)
    }

    fn even(&self, mut rows: Cuts, mut columns: Cuts) -> (Cuts, Cuts) {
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
