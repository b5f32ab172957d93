//! The state that a job shares with its owner: progress, previews, pacing and cancellation.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use image::RgbImage;

use crate::error::{Error, Result};
use crate::pace::{ActiveSlice, FrameBudget, Grant, SliceLog};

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
    /// Encoding an input image into a latent. Counts tiles.
    #[strum(to_string = "encoding picture")]
    EncodingImage,
    /// Denoising. Counts steps, over the whole batch.
    #[strum(to_string = "sampling")]
    Sampling,
    /// Decoding latents into images. Counts tiles, over the whole batch or video.
    #[strum(to_string = "decoding")]
    Decoding,
    /// Writing a converted model. Counts the bytes read.
    #[strum(to_string = "converting")]
    Converting,
    /// Running an upscaler. Counts tiles.
    #[strum(to_string = "upscaling")]
    Upscaling,
    /// Deriving a material's maps, and then packing them if it is asked to. Counts those two.
    #[strum(to_string = "making maps")]
    MakingMaps,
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
        loop {
            let has_waiter = self.has_waiter.load(Ordering::Relaxed);
            match self.budget.request_slice(previous_start, has_waiter) {
                Grant::Unlimited => return Ok(None),
                Grant::Slice(allowance) => {
                    let start = Instant::now();
                    slices.active = Some(ActiveSlice { start, allowance });
                    return Ok(Some(allowance));
                }
                Grant::Pending => self.check()?,
            }
        }
    }

    /// Whether it has a frame budget now.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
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
        };
    }

    pub fn advance(&self, units: usize) {
        lock(&self.progress).done += units as u64;
    }

    pub fn set_preview(&self, preview: RgbImage) {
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
