//! A device that has been found and not started.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use super::executor::Executor;
use super::footprint::Sizing;
use crate::error::Result;

/// A device's memory, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MemoryInfo {
    pub free: u64,
    pub total: u64,
    /// The driver does not say what is free, so half is taken to be, whatever the engine holds.
    pub is_guess: bool,
}

impl MemoryInfo {
    /// The bytes that an engine can have, counting those that it holds. A budget that the user has
    /// stated replaces a guess.
    pub fn available(self, held_bytes: u64, has_stated_budget: bool) -> u64 {
        match (self.is_guess, has_stated_budget) {
            (false, _) => self.free.saturating_add(held_bytes),
            (true, false) => self.free,
            (true, true) => self.total,
        }
    }

    /// The RAM that this process can still have, within its container's limit if there is one.
    pub fn ram() -> Self {
        let ram = MemoryRefreshKind::nothing().with_ram();
        let system = System::new_with_specifics(RefreshKind::nothing().with_memory(ram));
        let mut free = match system.available_memory() {
            0 => u64::MAX,
            bytes => bytes,
        };
        if let Some(limits) = system.cgroup_limits() {
            free = free.min(limits.total_memory.saturating_sub(limits.rss));
        }
        Self {
            free,
            total: system.total_memory(),
            is_guess: false,
        }
    }
}

/// What is known of a device without running anything on it. See [`crate::DeviceInfo`].
#[derive(Default)]
pub(crate) struct DeviceProperties {
    pub name: String,
    pub vendor: u32,
    pub driver: String,
    pub luid: Option<u64>,
    pub software: bool,
    pub shares_memory: bool,
    pub processors: usize,
    pub memory: MemoryInfo,
}

#[derive(Clone, Debug)]
pub(crate) struct ExecutorOptions {
    /// Compute in f32 throughout.
    pub exact: bool,
    /// Wait for each op, to time it.
    pub profiled: bool,
    /// Use cooperative matrices, where wgpu has them.
    pub cooperative_matrices: bool,
    /// Use cuBLASLt, where it is installed.
    pub cublas: bool,
    /// How long one request may spend on autotuning.
    pub autotune: Option<Duration>,
    pub cache_dir: Option<PathBuf>,
    /// Forget what the cache says of a GPU.
    pub recheck: bool,
}

impl Default for ExecutorOptions {
    fn default() -> Self {
        Self {
            exact: false,
            profiled: false,
            cooperative_matrices: true,
            cublas: false,
            autotune: None,
            cache_dir: None,
            recheck: false,
        }
    }
}

pub(crate) trait Hardware: Send + Sync {
    /// It asks the driver anew for the free memory.
    fn properties(&self) -> Result<DeviceProperties>;

    fn sizing(&self, options: &ExecutorOptions) -> Arc<dyn Sizing>;

    fn start(&self, options: &ExecutorOptions) -> Result<Arc<dyn Executor>>;

    /// Lets go of what it keeps of a lost device, once the executor has been dropped.
    fn reset(&self) {}
}

#[cfg(test)]
mod tests {
    use super::MemoryInfo;

    #[test]
    fn a_stated_budget_replaces_a_guess_but_not_the_drivers_figure() {
        let reported = MemoryInfo {
            free: 3,
            total: 8,
            is_guess: false,
        };
        assert_eq!(reported.available(2, false), 5);
        assert_eq!(reported.available(2, true), 5);

        let guessed = MemoryInfo {
            is_guess: true,
            ..reported
        };
        assert_eq!(guessed.available(2, false), 3);
        assert_eq!(guessed.available(2, true), 8);
    }
}
