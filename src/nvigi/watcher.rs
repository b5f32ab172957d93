//! Waiting for a job of the Rust API, while telling the host of its progress.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

use image::RgbImage;

use super::abi::{self, Handle, ProgressCallback};
use super::delivery::OwnedImage;
use super::status::JobStatus;
use crate::{Error, Job, Progress, Result, Stage};

/// How often a running job is checked for progress and for cancellation.
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// The least rise of the fraction that is worth a callback by itself.
const FRACTION_STEP: f32 = 0.005;

/// Watches one part of what the host asked for: an item of a batch, the loading, or the warm-up.
pub struct Watcher<'a> {
    pub callback: Option<ProgressCallback>,
    pub user_data: Handle,
    pub status: &'a JobStatus,
    pub is_cancelled: &'a dyn Fn() -> bool,
    /// Whether one of the host's callbacks has returned false.
    pub is_refused: &'a Cell<bool>,
    pub image_index: u32,
    /// The part's share of the whole fraction.
    pub span: Range<f64>,
}

impl Watcher<'_> {
    /// Fails once the host wants the job to stop.
    pub fn check(&self) -> Result<()> {
        if self.is_refused.get() || (self.is_cancelled)() {
            return Err(Error::Cancelled);
        }
        Ok(())
    }

    /// Waits for a job, and cancels it if the host asks. It may succeed all the same.
    pub fn wait<T>(&self, job: Job<T>) -> Result<T> {
        self.wait_polling(job, || true)
    }

    /// The same, and calls `poll` meanwhile, which returns whether to continue.
    pub fn wait_polling<T>(&self, mut job: Job<T>, mut poll: impl FnMut() -> bool) -> Result<T> {
        let mut reported = self.translate(Progress::default());
        let mut result = None;
        while result.is_none() && self.check().is_ok() {
            result = job.wait_timeout(POLL_INTERVAL);
            let progress = self.translate(job.progress());
            self.status.set_progress(&progress);
            let preview = job.preview();
            let has_succeeded = matches!(result, Some(Ok(_)));
            if has_succeeded || preview.is_some() || is_news(&reported, &progress) {
                self.report(progress, preview);
                reported = progress;
            }
            if !self.is_refused.get() && !poll() {
                self.is_refused.set(true);
            }
        }
        job.cancel();
        // The job may be waiting for it.
        drop(poll);
        // Even after the result is taken, this joins a thread that the job has to itself.
        let late_result = job.wait();
        result.unwrap_or(late_result)
    }

    /// Reports the part as over, though its job has not succeeded.
    pub fn skip(&self) {
        let progress = abi::Progress {
            fraction: self.span.end as f32,
            ..self.translate(Progress::default())
        };
        self.report(progress, None);
    }

    fn translate(&self, progress: Progress) -> abi::Progress {
        let share = f64::from(progress.fraction);
        abi::Progress {
            image_index: self.image_index,
            stage: stage_number(progress.stage),
            done: progress.done,
            total: progress.total,
            preview: std::ptr::null(),
            fraction: (self.span.start + share * (self.span.end - self.span.start)) as f32,
        }
    }

    fn report(&self, mut progress: abi::Progress, preview: Option<RgbImage>) {
        let Some(callback) = self.callback else {
            return;
        };
        let preview = preview.map(|preview| OwnedImage::new(preview.into()));
        if let Some(preview) = &preview {
            progress.preview = &*preview.abi;
        }
        // SAFETY: the callback is the host's, and the preview outlives the call.
        if unsafe { callback(&progress, self.user_data) } == 0 {
            self.is_refused.set(true);
        }
    }
}

fn is_news(reported: &abi::Progress, progress: &abi::Progress) -> bool {
    let counts = |progress: &abi::Progress| (progress.stage, progress.done, progress.total);
    counts(progress) != counts(reported) || progress.fraction >= reported.fraction + FRACTION_STEP
}

/// The header's `RushlightStage` value.
fn stage_number(stage: Stage) -> u32 {
    match stage {
        Stage::EncodingText => 1,
        Stage::EncodingImage => 2,
        Stage::Sampling => 3,
        Stage::Decoding => 4,
        Stage::Upscaling => 5,
        Stage::MakingMaps => 6,
        Stage::Saving => 7,
        Stage::Loading | Stage::Downloading => 8,
        _ => 0,
    }
}
