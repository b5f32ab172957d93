//! What a job and its owner tell each other: progress one way, cancellation the other.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use image::RgbImage;

use crate::error::{Error, Result};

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
}

impl Monitor {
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
