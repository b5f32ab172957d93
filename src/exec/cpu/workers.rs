//! Dividing an op among the pool's threads, within a job's frame budget.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::memory::{Buffer, MatrixMut};
use super::split::{Grid, Split};
use crate::error::Result;
use crate::exec::tracker::Tracker;
use crate::progress::Monitor;

/// The size of a memory-bound op's tasks: enough to make the cost of taking one negligible.
pub(super) const ELEMENTS_PER_TASK: usize = 1 << 15;
/// Packing a block's weights costs about as much as this many more rows of the GEMM.
const PACKING_ROWS: usize = 16;
/// Task times vary, so a task starts only if this multiple of its expected time fits in the slice.
const TIME_MARGIN: f32 = 1.5;
/// With this many tasks in a slice, one that starts too late overruns it by little.
const MIN_TASKS_PER_SLICE: f64 = 6.0;
/// One thread's FLOP/s, until it has been measured.
const INITIAL_FLOPS_PER_SECOND: f64 = 2e10;
/// Smaller tasks are too short to time.
const MIN_TIMED_FLOPS: f64 = 1e7;
/// The idle time that is accepted in a grid's last round of tasks, in percent of the work.
const MAX_IDLE_PERCENT: usize = 6;

/// What a program keeps of its threads from one op to the next.
pub(super) struct WorkerState {
    /// One for each thread.
    scratch: Vec<Buffer>,
    /// One thread's speed, as a geometric moving average of measurements.
    flops_per_second: f64,
}

impl WorkerState {
    pub fn new(threads: usize, tracker: &Tracker) -> Self {
        Self {
            scratch: (0..threads).map(|_| Buffer::new(tracker)).collect(),
            flops_per_second: INITIAL_FLOPS_PER_SECOND,
        }
    }

    pub fn release(&mut self) {
        for buffer in &mut self.scratch {
            buffer.release();
        }
    }

    fn record_speed(&mut self, flops: f64, time: Duration) {
        if flops > MIN_TIMED_FLOPS && !time.is_zero() {
            let measured = flops / time.as_secs_f64();
            self.flops_per_second = self.flops_per_second.powf(0.75) * measured.powf(0.25);
        }
    }
}

/// The tasks of one [`Workers::run`]. Threads take the next as they come free, so a slow core
/// delays no other.
struct TaskQueue<F> {
    task: F,
    count: usize,
    next: AtomicUsize,
}

impl<F: Fn(usize, &mut [f32])> TaskQueue<F> {
    fn is_empty(&self) -> bool {
        self.next.load(Ordering::Relaxed) >= self.count
    }

    /// Runs tasks on this thread until none is left, or the next might miss the deadline. The first
    /// runs regardless of the deadline. Returns the time that the last one took.
    fn run_until(
        &self,
        deadline: Option<Instant>,
        monitor: &Monitor,
        scratch: &mut [f32],
    ) -> Result<Duration> {
        let mut task_time = Duration::ZERO;
        while task_time.is_zero() || fits_before(deadline, task_time) {
            monitor.check()?;
            let started = Instant::now();
            let index = self.next.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                break;
            }
            (self.task)(index, scratch);
            task_time = started.elapsed();
        }
        Ok(task_time)
    }
}

fn fits_before(deadline: Option<Instant>, task_time: Duration) -> bool {
    deadline.is_none_or(|deadline| Instant::now() + task_time.mul_f32(TIME_MARGIN) < deadline)
}

/// The threads of the current pool, working on one op of one job.
pub(super) struct Workers<'a> {
    state: &'a mut WorkerState,
    monitor: &'a Monitor,
    /// The FLOPs of each task of the next run, or zero if they are not known.
    task_flops: f64,
}

impl<'a> Workers<'a> {
    pub fn new(state: &'a mut WorkerState, monitor: &'a Monitor) -> Self {
        Self {
            state,
            monitor,
            task_flops: 0.0,
        }
    }

    pub fn threads(&self) -> usize {
        self.state.scratch.len()
    }

    /// Runs `task(index, scratch)` for each index under `count`. It stops early if the job is
    /// cancelled, and pauses between a frame budget's slices.
    pub fn run(
        &mut self,
        count: usize,
        scratch_len: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Result<()> {
        let queue = TaskQueue {
            task,
            count,
            next: AtomicUsize::new(0),
        };
        let monitor = self.monitor;
        let threads = self.threads().min(count);
        let flops = std::mem::take(&mut self.task_flops);
        let mut task_time = Duration::from_secs_f64(flops / self.state.flops_per_second);
        while !queue.is_empty() {
            let remaining = monitor.admit(task_time.mul_f32(TIME_MARGIN))?;
            let deadline = remaining.and_then(|remaining| Instant::now().checked_add(remaining));
            task_time = self.state.scratch[..threads]
                .par_iter_mut()
                .with_max_len(1)
                .map(|buffer| queue.run_until(deadline, monitor, buffer.get(scratch_len)?))
                .try_reduce(Duration::default, |a, b| Ok(a.max(b)))?;
        }
        self.state.record_speed(flops, task_time);
        Ok(())
    }

    /// Runs `task(rows, columns, that block of out, scratch)` on each block of `grid`.
    pub fn run_grid(
        &mut self,
        out: MatrixMut,
        grid: Grid,
        scratch_len: usize,
        task: impl Fn(Range<usize>, Range<usize>, MatrixMut, &mut [f32]) + Sync,
    ) -> Result<()> {
        self.run(grid.count(), scratch_len, |index, scratch| {
            let rows = grid.rows_of(index);
            let columns = grid.columns_of(index);
            // SAFETY: each index is run once, and the blocks of a grid do not overlap.
            let block = unsafe { out.view_unchecked(rows.clone(), columns.clone()) };
            task(rows, columns, block, scratch);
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
        self.run_grid(out, grid, 0, |rows, _, block, _| task(rows, block))
    }

    /// The most FLOPs that a task may have under the frame budget.
    pub fn max_task_flops(&self) -> f64 {
        match self.monitor.slice() {
            Some(slice) => slice.as_secs_f64() / MIN_TASKS_PER_SLICE * self.state.flops_per_second,
            None => f64::INFINITY,
        }
    }

    /// Refines a GEMM's grid until a block is within [`Self::max_task_flops`], and the threads can
    /// share the blocks evenly.
    pub fn balance(&mut self, mut grid: Grid, flops_per_element: usize) -> Grid {
        let max_flops = self.max_task_flops();
        while block_flops(grid, flops_per_element) > max_flops
            && let Some(refined) = refine_for_pacing(grid)
        {
            grid = refined;
        }
        while !is_balanced(grid, self.threads())
            && let Some(refined) = refine_for_balance(grid)
        {
            grid = refined;
        }
        self.task_flops = block_flops(grid, flops_per_element);
        grid
    }
}

/// The cost of a GEMM's largest block, with its packing.
fn block_flops(grid: Grid, flops_per_element: usize) -> f64 {
    let rows = grid.rows.max_len() + PACKING_ROWS;
    (rows * grid.columns.max_len() * flops_per_element) as f64
}

/// Splits the rows while packing is a small part of a block, then the columns, and then the rows
/// again until packing is a third of it.
fn refine_for_pacing(grid: Grid) -> Option<Grid> {
    let rows = grid.rows.max_len();
    if rows > 16 * PACKING_ROWS {
        grid.refine_rows().or(grid.refine_columns())
    } else if rows > 2 * PACKING_ROWS {
        grid.refine_columns().or(grid.refine_rows())
    } else {
        grid.refine_columns()
    }
}

fn is_balanced(grid: Grid, threads: usize) -> bool {
    let blocks = grid.count();
    blocks.next_multiple_of(threads) * 100 <= blocks * (100 + MAX_IDLE_PERCENT)
}

/// Splitting the rows repeats the packing of the weights, and splitting the columns rereads the
/// input.
fn refine_for_balance(grid: Grid) -> Option<Grid> {
    if grid.rows.max_len() > 4 * grid.columns.max_len() {
        grid.refine_rows()
    } else {
        grid.refine_columns().or(grid.refine_rows())
    }
}
