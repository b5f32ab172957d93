//! Counting what a device holds, so that no allocation passes the budget.

use std::ops::AddAssign;
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::progress::lock;

/// What a request had to make. All are zero for a request of the same shape as a recent one, if its
/// weights stay on their devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Created {
    /// Graphs that were traced.
    pub graphs: u64,
    /// Graphs that were compiled for a device.
    pub executables: u64,
    /// Buffers of weights, activations or parameters. candle's own, for activations, and wgpu's own
    /// staging buffers are not counted.
    pub buffers: u64,
    /// wgpu's bind groups.
    pub bind_groups: u64,
    /// wgpu's pipelines, and CUDA's kernels and graphs.
    pub pipelines: u64,
}

impl AddAssign for Created {
    fn add_assign(&mut self, other: Self) {
        self.graphs += other.graphs;
        self.executables += other.executables;
        self.buffers += other.buffers;
        self.bind_groups += other.bind_groups;
        self.pipelines += other.pipelines;
    }
}

#[derive(Default)]
struct Counts {
    held: u64,
    peak: u64,
    limit: Option<u64>,
    created: Created,
}

#[derive(Clone, Default)]
pub(crate) struct Tracker(Arc<Mutex<Counts>>);

/// Bytes that count as held until this is dropped.
pub(super) struct Reservation {
    tracker: Tracker,
    bytes: u64,
}

impl Tracker {
    /// To be called before a buffer is made.
    pub(super) fn reserve(&self, bytes: usize) -> Result<Reservation> {
        let bytes = bytes as u64;
        let mut counts = lock(&self.0);
        if counts
            .limit
            .is_some_and(|limit| counts.held + bytes > limit)
        {
            return Err(Error::OutOfMemory { bytes });
        }
        counts.held += bytes;
        counts.peak = counts.peak.max(counts.held);
        counts.created.buffers += 1;
        Ok(Reservation {
            tracker: self.clone(),
            bytes,
        })
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut Created)) {
        change(&mut lock(&self.0).created);
    }

    /// Refuses allocations past `bytes` from now on.
    pub fn set_limit(&self, bytes: u64) {
        lock(&self.0).limit = Some(bytes);
    }

    pub fn held(&self) -> u64 {
        lock(&self.0).held
    }

    /// The most that has been held since the last call.
    pub fn take_peak(&self) -> u64 {
        let counts = &mut *lock(&self.0);
        std::mem::replace(&mut counts.peak, counts.held)
    }

    /// What has been made since the last call.
    pub fn take_created(&self) -> Created {
        std::mem::take(&mut lock(&self.0).created)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.tracker.0).held -= self.bytes;
    }
}
