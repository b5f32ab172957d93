//! Counting a card's allocations, so that none passes the budget.

use std::sync::{Arc, Mutex};

use crate::error::{Error, Result};
use crate::progress::lock;

#[derive(Default)]
struct Figures {
    held: u64,
    peak: u64,
    limit: Option<u64>,
}

#[derive(Clone, Default)]
pub(in crate::exec) struct Ledger(Arc<Mutex<Figures>>);

/// Bytes that count until this is dropped.
pub(in crate::exec) struct Lease(Ledger, u64);

impl Ledger {
    pub fn lease(&self, bytes: usize) -> Result<Lease> {
        let (mut figures, bytes) = (lock(&self.0), bytes as u64);
        if figures.limit.is_some_and(|limit| figures.held + bytes > limit) {
            return Err(Error::OutOfMemory { bytes });
        }
        figures.held += bytes;
        figures.peak = figures.peak.max(figures.held);
        Ok(Lease(self.clone(), bytes))
    }

    pub(super) fn set_limit(&self, bytes: u64) {
        lock(&self.0).limit = Some(bytes);
    }

    pub(super) fn held(&self) -> u64 {
        lock(&self.0).held
    }

    /// The peak starts again from what is held.
    pub(super) fn take_peak(&self) -> u64 {
        let figures = &mut *lock(&self.0);
        std::mem::replace(&mut figures.peak, figures.held)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.0.0).held -= self.1;
    }
}
