//! Retrying after transient failures, with exponential backoff.

use std::time::{Duration, Instant};

use super::error::{HubError, HubResult};
use crate::progress::Monitor;

/// How often a wait checks whether its job was cancelled.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(20);

const MAX_RETRIES: u32 = 3;
const FIRST_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Backoff {
    retries: u32,
}

impl Backoff {
    /// Sleeps until the next attempt is due, or returns `error` if there should be none.
    pub fn wait(&mut self, error: HubError, monitor: &Monitor) -> HubResult<()> {
        match &error {
            HubError::Transient(problem) if self.retries < MAX_RETRIES => {
                tracing::info!("{problem}; retrying");
            }
            _ => return Err(error),
        }
        let deadline = Instant::now() + FIRST_DELAY * 2u32.pow(self.retries);
        self.retries += 1;
        while Instant::now() < deadline {
            monitor.check()?;
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(())
    }
}

pub(super) fn with_retries<T>(
    monitor: &Monitor,
    request: impl Fn() -> HubResult<T>,
) -> HubResult<T> {
    let mut backoff = Backoff::default();
    loop {
        match request() {
            Ok(value) => return Ok(value),
            Err(error) => backoff.wait(error, monitor)?,
        }
    }
}
