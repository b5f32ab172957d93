//! The settings of step caching.

use std::fmt;
use std::ops::Range;

use super::limits::{MAX_STEPS, in_range};
use crate::error::{Error, Result};
use crate::models::Reuse;

/// Reuses most of the denoiser's work between steps, for
/// [`Request::step_cache`](crate::Request::step_cache). It changes the picture.
///
/// A UNet reuses its deep features (DeepCache). A transformer runs its first block, and reuses what
/// the others added while that block's result stays close (first-block caching).
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct StepCache {
    interval: u32,
    threshold: f32,
    span: Range<f32>,
    warmup: u32,
    full_steps: Vec<usize>,
}

impl Default for StepCache {
    fn default() -> Self {
        Self {
            interval: 3,
            threshold: 0.08,
            span: 0.15..0.95,
            warmup: 1,
            full_steps: Vec::new(),
        }
    }
}

impl StepCache {
    /// A UNet runs in full once in this many steps, from 1 to 1,000. The default is 3.
    pub fn interval(self, interval: u32) -> Self {
        Self { interval, ..self }
    }

    /// A transformer runs in full once its first block's residual has changed by this share, from 0
    /// to 100. The default is 0.08.
    pub fn threshold(self, threshold: f32) -> Self {
        Self { threshold, ..self }
    }

    /// The share of the steps that have passed when reuse starts. The default is 0.15.
    pub fn start(mut self, start: f32) -> Self {
        self.span.start = start;
        self
    }

    /// The share that have passed when it ends. The default is 0.95.
    pub fn end(mut self, end: f32) -> Self {
        self.span.end = end;
        self
    }

    /// At least this many steps run in full first, up to 1,000. The first step always does.
    pub fn warmup(self, steps: u32) -> Self {
        Self {
            warmup: steps.max(1),
            ..self
        }
    }

    /// Further steps that run in full, counted from 0.
    pub fn full_steps(self, steps: impl IntoIterator<Item = usize>) -> Self {
        Self {
            full_steps: steps.into_iter().collect(),
            ..self
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        in_range("cache_interval", self.interval, 1..=MAX_STEPS)?;
        in_range("cache_threshold", self.threshold, 0.0..=100.0)?;
        in_range("cache_warmup", self.warmup, 0..=MAX_STEPS)?;
        validate_span("cache_span", &self.span)
    }

    /// `None` if this step, of `count`, has to run in full.
    pub(super) fn reuse_at(&self, step: usize, count: usize) -> Option<Reuse> {
        let may_reuse = steps_in(&self.span, count).contains(&step)
            && step >= self.warmup as usize
            && !self.full_steps.contains(&step);
        may_reuse.then_some(Reuse {
            interval: self.interval,
            threshold: self.threshold,
        })
    }
}

/// As `key=value` pairs.
impl fmt::Display for StepCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Range { start, end } = self.span;
        write!(f, "interval={},threshold={}", self.interval, self.threshold)?;
        write!(f, ",start={start},end={end},warmup={}", self.warmup)?;
        let full_steps = Vec::from_iter(self.full_steps.iter().map(usize::to_string));
        if !full_steps.is_empty() {
            write!(f, ",full={}", full_steps.join("+"))?;
        }
        Ok(())
    }
}

pub(super) fn validate_span(name: &'static str, span: &Range<f32>) -> Result<()> {
    let Range { start, end } = *span;
    if 0.0 <= start && start < end && end <= 1.0 {
        return Ok(());
    }
    let problem = format!("it must rise from at least 0 to at most 1, not from {start} to {end}");
    Err(Error::setting(name, problem))
}

/// Those of `count` steps that lie wholly within a span of the run.
pub(super) fn steps_in(span: &Range<f32>, count: usize) -> Range<usize> {
    // 0.15 of 20 steps is 3, though not in f32.
    const SLACK: f32 = 1e-3;
    let count = count as f32;
    (span.start * count - SLACK).ceil() as usize..(span.end * count + SLACK) as usize
}
