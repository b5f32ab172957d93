//! What a job and its owner tell each other: progress one way, cancellation the other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use image::RgbImage;

use crate::error::{Error, Result};
use crate::pace::{FrameBudget, Slices, Turn};

/// What a job is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display)]
#[non_exhaustive]
pub enum Stage {
    /// Not started: an engine runs one request at a time.
    #[default]
    #[strum(to_string = "waiting")]
    Waiting,
    /// Fetching a file from the hub. Counts that file's bytes.
    #[strum(to_string = "downloading")]
    Downloading,
    /// Reading and checking weights. Counts bytes.
    #[strum(to_string = "loading")]
    Loading,
    /// Running the text encoder. Counts prompts.
    #[strum(to_string = "encoding text")]
    EncodingText,
    /// Turning an input picture into a latent. Counts tiles.
    #[strum(to_string = "encoding picture")]
    EncodingImage,
    /// Denoising. Counts steps, over the whole batch.
    #[strum(to_string = "sampling")]
    Sampling,
    /// Turning latents into pictures. Counts tiles, over the whole batch.
    #[strum(to_string = "decoding")]
    Decoding,
    /// Writing a converted model. Counts the bytes read.
    #[strum(to_string = "converting")]
    Converting,
}

/// How far a job has come within its current stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The current stage, which sets the unit of the counts.
    pub stage: Stage,
    /// Units finished.
    pub done: u64,
    /// Units in the stage.
    pub total: u64,
}

/// Shared between a job's worker and its owner.
#[derive(Debug, Default)]
pub(crate) struct Monitor {
    cancelled: AtomicBool,
    progress: Mutex<Progress>,
    preview: Mutex<Option<RgbImage>>,
    pub budget: FrameBudget,
    /// Whether a thread is blocked until the job ends.
    awaited: AtomicBool,
    slices: Mutex<Slices>,
}

impl Monitor {
    pub fn paced(budget: FrameBudget) -> Self {
        Self { budget, ..Self::default() }
    }

    pub fn await_end(&self) {
        self.awaited.store(true, Ordering::Relaxed);
    }

    /// Called before work that takes about `cost`. If that does not fit in what is left of the slice, it waits for
    /// the next. Gives what is then left, or `None` without a frame budget. Fails once the job is cancelled.
    pub fn admit(&self, cost: Duration) -> Result<Option<Duration>> {
        self.check()?;
        let mut slices = lock(&self.slices);
        let left = slices.current.and_then(|(started, length)| length.checked_sub(started.elapsed()));
        if left.is_some_and(|left| cost <= left) {
            return Ok(left);
        }
        let last = slices.end();
        loop {
            match self.budget.next(last, self.awaited.load(Ordering::Relaxed)) {
                Turn::Free => return Ok(None),
                Turn::Slice(length) => return Ok(Some(slices.current.insert((Instant::now(), length)).1)),
                Turn::Wait => self.check()?,
            }
        }
    }

    /// The allowance of the slice that is running.
    pub fn slice(&self) -> Option<Duration> {
        lock(&self.slices).current.map(|current| current.1)
    }

    /// Does something that takes none of the device's time, and is not counted in the slice.
    pub fn uncounted<T>(&self, work: impl FnOnce() -> T) -> T {
        let (started, result) = (Instant::now(), work());
        lock(&self.slices)
            .current
            .iter_mut()
            .for_each(|current| current.0 = (current.0 + started.elapsed()).min(Instant::now()));
        result
    }

    /// Ends the last slice, and gives the length of each.
    pub fn take_slices(&self) -> Vec<Duration> {
        let mut slices = lock(&self.slices);
        slices.end();
        std::mem::take(&mut slices.ended)
    }

    pub fn cancel(&self) {
        self.cancelled.store(true, Ordering::Relaxed);
    }

    /// Fails once the job is cancelled.
    pub fn check(&self) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub fn begin(&self, stage: Stage, total: usize) {
        *lock(&self.progress) = Progress { stage, done: 0, total: total as u64 };
    }

    pub fn advance(&self, units: usize) {
        lock(&self.progress).done += units as u64;
    }

    pub fn show(&self, preview: RgbImage) {
        *lock(&self.preview) = Some(preview);
    }

    pub fn take_preview(&self) -> Option<RgbImage> {
        lock(&self.preview).take()
    }

    pub fn progress(&self) -> Progress {
        *lock(&self.progress)
    }
}

/// Locks a mutex whose contents stay valid even if a holder panicked.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
