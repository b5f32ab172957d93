//! Pausing a pool's threads between a frame budget's slices.
//!
//! A thread pauses in the middle of its task, so a budget changes neither the tasks nor their
//! blocking, and costs only what the host's frame evicts from the caches.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::monitor::Monitor;
use super::sync::lock;
use crate::error::Result;

/// Steps vary, so one starts only if this many of the last one fit in the slice.
const STEP_MARGIN: u32 = 2;

/// What the threads of one op share. A slice ends when the last of them has paused.
pub(crate) struct Slices<'a> {
    monitor: &'a Monitor,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// `None` without a frame budget.
    deadline: Option<Instant>,
    /// The slices that have begun.
    count: u64,
    running_threads: usize,
}

fn admit(monitor: &Monitor, cost: Duration) -> Result<Option<Instant>> {
    let remaining = monitor.admit(cost)?;
    Ok(remaining.and_then(|remaining| Instant::now().checked_add(remaining)))
}

impl Monitor {
    /// Runs `task` on each item within the frame budget, on all threads of the caller's rayon pool if
    /// it has one. A task should take well under a millisecond.
    pub fn par_for_each<T>(
        &self,
        mut items: impl Iterator<Item = T> + Send,
        task: impl Fn(T) -> Result<()> + Sync,
    ) -> Result<()> {
        if rayon::current_thread_index().is_none() {
            return items.try_for_each(|item| self.pace().and_then(|()| task(item)));
        }
        let slices = Slices::new(self)?;
        let most_items = items.size_hint().1.unwrap_or(usize::MAX);
        let threads = 0..most_items.min(rayon::current_num_threads());
        let items = Mutex::new(items);
        let next = || lock(&items).next();
        threads.into_par_iter().with_max_len(1).try_for_each(|_| {
            let mut pace = slices.enter();
            while let Some(item) = next() {
                pace.step()?;
                task(item)?;
            }
            Ok(())
        })
    }
}

impl<'a> Slices<'a> {
    /// Waits until there is time to begin.
    pub fn new(monitor: &'a Monitor) -> Result<Self> {
        let state = State {
            deadline: admit(monitor, Duration::ZERO)?,
            count: 0,
            running_threads: 0,
        };
        Ok(Self {
            monitor,
            state: Mutex::new(state),
            changed: Condvar::new(),
        })
    }

    /// Counts the calling thread as running, until the result is dropped.
    pub fn enter(&self) -> Pace<'_> {
        let mut state = lock(&self.state);
        state.running_threads += 1;
        Pace {
            slices: self,
            deadline: state.deadline,
            step_started: Instant::now(),
        }
    }

    /// Waits for a slice with room for `cost`, and gives its deadline.
    fn pause(&self, cost: Duration) -> Result<Option<Instant>> {
        let mut state = lock(&self.state);
        let ending = state.count;
        state.running_threads -= 1;
        let others_run = |state: &mut State| state.count == ending && state.running_threads > 0;
        let waited = self.changed.wait_while(state, others_run);
        let mut state = waited.unwrap_or_else(PoisonError::into_inner);
        state.running_threads += 1;
        if state.count == ending {
            state.count += 1;
            state.deadline =
                admit(self.monitor, cost).inspect_err(|_| self.changed.notify_all())?;
            self.changed.notify_all();
        }
        Ok(state.deadline)
    }
}

/// One thread's part in [`Slices`].
pub(crate) struct Pace<'a> {
    slices: &'a Slices<'a>,
    deadline: Option<Instant>,
    step_started: Instant,
}

impl Pace<'_> {
    /// Call this about every tenth of a millisecond. It pauses at the end of a slice, and fails
    /// once the job is cancelled.
    pub fn step(&mut self) -> Result<()> {
        if let Some(deadline) = self.deadline {
            let mut now = Instant::now();
            let cost = STEP_MARGIN * (now - self.step_started);
            if now + cost > deadline {
                self.deadline = self.slices.pause(cost)?;
                now = Instant::now();
            }
            self.step_started = now;
        }
        self.slices.monitor.check()
    }
}

impl Drop for Pace<'_> {
    fn drop(&mut self) {
        lock(&self.slices.state).running_threads -= 1;
        self.slices.changed.notify_all();
    }
}
