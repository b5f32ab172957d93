//! The state that a job shares with its owner: progress, previews, pacing and cancellation.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use image::RgbImage;

use super::fraction::{Fraction, Phase};
use super::stage::{Progress, Stage};
use super::sync::lock;
use crate::error::{Error, Result};
use crate::pace::{ActiveSlice, FrameBudget, Grant, SliceLog};

/// About what a row of pixels takes, or copying [`PIECE_BYTES`] to new pages.
const SMALL_WORK: Duration = Duration::from_micros(100);
pub(crate) const PIECE_BYTES: usize = 128 << 10;

/// Shared between a job's worker and its owner.
#[derive(Debug, Default)]
pub(crate) struct Monitor {
    cancelled: Arc<AtomicBool>,
    /// Without the fraction.
    progress: Mutex<Progress>,
    fraction: Mutex<Fraction>,
    /// Up to when the fraction has counted the job's time. `None` while it waits for a slice.
    counted_until: Mutex<Option<Instant>>,
    preview: Mutex<Option<RgbImage>>,
    pub budget: FrameBudget,
    /// Whether a thread is blocked until the job ends.
    has_waiter: AtomicBool,
    slices: Mutex<SliceLog>,
}

impl Monitor {
    pub fn paced(budget: FrameBudget) -> Self {
        Self {
            budget,
            ..Self::default()
        }
    }

    /// One for a dry run of this job. It reports nothing and has no budget, but is cancelled with it.
    pub fn for_dry_run(&self) -> Self {
        Self {
            cancelled: self.cancelled.clone(),
            ..Self::default()
        }
    }

    /// Records that a thread is blocked until the job ends.
    pub fn register_waiter(&self) {
        self.has_waiter.store(true, Ordering::Relaxed);
    }

    /// Call this before work that takes about `cost`. If that does not fit in the rest of the
    /// slice, it waits for the next one. Returns the time remaining in the slice, or `None` without
    /// a frame budget. Fails once the job is cancelled.
    pub fn admit(&self, cost: Duration) -> Result<Option<Duration>> {
        self.check()?;
        let mut slices = lock(&self.slices);
        if let Some(remaining) = slices.active.and_then(ActiveSlice::remaining)
            && cost <= remaining
        {
            return Ok(Some(remaining));
        }
        let previous_start = slices.end_active();
        if !self.is_paced() {
            return Ok(None);
        }
        self.estimate(|_| ());
        *lock(&self.counted_until) = None;
        let allowance = self.wait_for_slice(previous_start)?;
        let start = Instant::now();
        *lock(&self.counted_until) = Some(start);
        slices.active = allowance.map(|allowance| ActiveSlice { start, allowance });
        Ok(allowance)
    }

    fn wait_for_slice(&self, previous_start: Option<Instant>) -> Result<Option<Duration>> {
        loop {
            let has_waiter = self.has_waiter.load(Ordering::Relaxed);
            match self.budget.request_slice(previous_start, has_waiter) {
                Grant::Unlimited => return Ok(None),
                Grant::Slice(allowance) => return Ok(Some(allowance)),
                Grant::Pending => self.check()?,
            }
        }
    }

    /// Call this before a small piece of work, such as a row of pixels. See [`Monitor::admit`].
    pub fn pace(&self) -> Result<()> {
        self.admit(SMALL_WORK).map(drop)
    }

    /// Gives `work` the bytes in small pieces.
    pub fn for_each_piece(&self, bytes: &[u8], mut work: impl FnMut(&[u8])) -> Result<()> {
        for piece in bytes.chunks(PIECE_BYTES) {
            self.pace()?;
            work(piece);
        }
        Ok(())
    }

    /// Appends `bytes` to `to`.
    pub fn append(&self, to: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
        to.reserve(bytes.len());
        self.for_each_piece(bytes, |piece| to.extend_from_slice(piece))
    }

    /// The CRC-32 of the bytes.
    pub fn checksum(&self, bytes: &[u8]) -> Result<u32> {
        let mut crc = flate2::Crc::new();
        self.for_each_piece(bytes, |piece| crc.update(piece))?;
        Ok(crc.sum())
    }

    /// Whether it has a frame budget now.
    pub fn is_paced(&self) -> bool {
        !self.budget.is_unlimited()
    }

    /// The allowance of the active slice.
    pub fn slice(&self) -> Option<Duration> {
        lock(&self.slices).active.map(|slice| slice.allowance)
    }

    /// Runs work that takes none of the device's time, without charging it to the slice.
    pub fn uncounted<T>(&self, work: impl FnOnce() -> T) -> T {
        let started = Instant::now();
        let result = work();
        if let Some(slice) = &mut lock(&self.slices).active {
            slice.start = (slice.start + started.elapsed()).min(Instant::now());
        }
        result
    }

    /// Ends the active slice, and returns the duration of every slice.
    pub fn take_slices(&self) -> Vec<Duration> {
        let mut slices = lock(&self.slices);
        slices.end_active();
        std::mem::take(&mut slices.durations)
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Fails once the job is cancelled.
    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            Err(Error::Cancelled)
        } else {
            Ok(())
        }
    }

    pub fn begin(&self, stage: Stage, total: usize) {
        *lock(&self.progress) = Progress {
            stage,
            done: 0,
            total: total as u64,
            fraction: 0.0,
        };
        self.estimate(Fraction::end_share);
    }

    /// Begins a stage whose units make up this share of the rest of the job.
    pub fn begin_share(&self, stage: Stage, total: usize, share: f64) {
        self.begin(stage, total);
        self.estimate(|fraction| fraction.begin_share(share));
    }

    pub fn advance(&self, units: usize) {
        let mut progress = lock(&self.progress);
        progress.done += units as u64;
        let done = progress.done as f64 / progress.total.max(1) as f64;
        self.estimate(|fraction| fraction.advance_share(done));
    }

    /// States the phases that are to come, in place of any that were stated before.
    pub fn plan(&self, phases: impl IntoIterator<Item = Phase>) {
        self.estimate(|fraction| fraction.plan(phases));
    }

    /// Starts the next of those, whose cost is now known to be this.
    pub fn start(&self, phase: Phase) {
        self.estimate(|fraction| fraction.start(phase));
    }

    /// Counts units of a [`Phase::Counted`] as done.
    pub fn count(&self, units: usize) {
        self.estimate(|fraction| fraction.count(units as f64));
    }

    /// Runs a graph that costs so many FLOP.
    pub fn run_graph<T>(&self, flops: f64, run: impl FnOnce() -> T) -> T {
        self.estimate(|fraction| fraction.begin_run(flops));
        let result = run();
        self.estimate(Fraction::end_run);
        result
    }

    /// Runs a whole job. `speed` is the FLOP/s of its devices, which it starts from and updates.
    pub fn measure<T>(&self, speed: &Mutex<f64>, job: impl FnOnce() -> Result<T>) -> Result<T> {
        *lock(&self.counted_until) = Some(Instant::now());
        self.estimate(|fraction| fraction.assume_speed(*lock(speed)));
        let result = job();
        if result.is_ok() {
            *lock(speed) = self.estimate(|fraction| fraction.speed());
        }
        result
    }

    /// Stops the fraction: at 1 if the job has succeeded.
    pub fn end(&self, has_succeeded: bool) {
        self.estimate(|fraction| fraction.end(has_succeeded));
    }

    /// Brings the fraction up to date, and then gives it to `change`.
    fn estimate<T>(&self, change: impl FnOnce(&mut Fraction) -> T) -> T {
        let mut fraction = lock(&self.fraction);
        if let Some(until) = &mut *lock(&self.counted_until) {
            let now = Instant::now();
            fraction.elapse((now - std::mem::replace(until, now)).as_secs_f64());
        }
        change(&mut fraction)
    }

    pub fn set_preview(&self, preview: RgbImage) {
        *lock(&self.preview) = Some(preview);
    }

    pub fn take_preview(&self) -> Option<RgbImage> {
        lock(&self.preview).take()
    }

    pub fn progress(&self) -> Progress {
        let progress = *lock(&self.progress);
        Progress {
            fraction: self.estimate(|fraction| fraction.value() as f32),
            ..progress
        }
    }
}
