//! What stays on a device from earlier requests, once a new one is planned.

use super::candidate::{CPU, DeviceIndex};
use super::machine::Machine;
use super::measure::DeviceUsage;
use crate::error::Result;
use crate::exec::ArenaSize;
use crate::progress::lock;

impl Machine {
    /// Frees what a device holds beyond `usage`, until that takes at most `spare` bytes. No session
    /// may be running on it.
    pub(super) fn make_room(
        &self,
        device: DeviceIndex,
        usage: &DeviceUsage,
        budget: u64,
        mut spare: u64,
    ) {
        let Some(executor) = self.devices[device].started() else {
            return;
        };
        let parts = lock(&self.parts);
        let is_used = |part: &_, key| usage.parts.iter().any(|placed| placed.is(part, key));
        parts.retain_setups(device, is_used);
        if device == CPU {
            // An idle CPU executable holds no weights and no activations.
            return;
        }
        executor.tracker().set_limit(budget);
        let everything_fits = executor.tracker().held() <= spare;
        if !everything_fits {
            parts.retain_executables(device, is_used);
        }

        let current = executor.shared_arena().unwrap_or_default();
        let needed = usage.shared_arena.clone().unwrap_or_default();
        let mut grown = current.clone();
        grown.grow_to(&needed);
        let excess = grown.bytes() - needed.bytes();
        // An arena that serves earlier requests too is worth up to twice the size.
        let is_worth_keeping =
            excess <= spare && (excess <= needed.bytes() || usage.parts.is_empty());
        if usage.keeps_executables() && is_worth_keeping && grown == current {
            spare -= excess;
        } else {
            // Executables point into the arena that they were compiled with.
            parts.retain_executables(device, |_, _| false);
            let size = if everything_fits && is_worth_keeping {
                grown
            } else {
                needed
            };
            executor.reset_shared_arena(usage.shared_arena.is_some().then_some(size));
        }

        let spare = if everything_fits { u64::MAX } else { spare };
        if executor.evict_weights(&usage.resident_weights, spare) {
            parts.retain_executables(device, |_, _| false);
        }
    }

    /// Drops what was kept for the graphs that no network has any more, and so their weights too.
    pub fn forget_dropped_graphs(&self) {
        lock(&self.parts).purge();
    }

    /// Drops the keys and values that were kept of the last request's prompts.
    pub fn forget_setups(&self) {
        for device in 0..self.devices.len() {
            lock(&self.parts).retain_setups(device, |_, _| false);
        }
    }

    /// Frees what a lowered budget has no room for, when no job is running.
    pub fn trim(&self) -> Result<()> {
        let idle = DeviceUsage {
            shared_arena: Some(ArenaSize::default()),
            ..DeviceUsage::default()
        };
        for (device, budget) in self.budgets(&self.free_bytes(0)?).into_iter().enumerate() {
            self.make_room(device, &idle, budget, budget);
        }
        Ok(())
    }
}
