//! Which kernels have passed their self-check on a GPU, and which have failed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use etcetera::{BaseStrategy, choose_base_strategy};

use super::journal::Journal;
use crate::exec::hardware::ExecutorOptions;
use crate::plan::DType;
use crate::progress::lock;

/// A process that dies in a check may only have been killed. Its kernel is therefore tried once
/// more, after this long.
const FIRST_CRASH_COUNTS_FOR: Duration = Duration::from_hours(24);

#[derive(Default)]
pub(in crate::exec) struct Verdicts {
    pub(super) journal: Journal,
    /// The reason for each [`kernel_id`] that may not be used.
    failures: Mutex<BTreeMap<String, String>>,
    /// The op tests take every kernel as it is, since a fallback would hide a fault from them.
    #[cfg(test)]
    trusts_all: bool,
}

pub(super) fn kernel_id(kernel: &str, dtype: DType) -> String {
    format!("{kernel}_{dtype}")
}

fn cache_folder(options: &ExecutorOptions) -> Option<PathBuf> {
    let variable = std::env::var_os("RUSHLIGHT_CACHE").filter(|path| !path.is_empty());
    let named = options.cache_dir.clone().or(variable.map(PathBuf::from));
    named.or_else(|| Some(choose_base_strategy().ok()?.cache_dir().join("rushlight")))
}

fn unix_seconds() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_secs()
}

impl Verdicts {
    /// Those for a GPU of this name and driver, with this version of the crate and these kernels.
    pub fn open(
        options: &ExecutorOptions,
        gpu: &str,
        driver: &str,
        kernels: &[impl AsRef<[u8]>],
    ) -> Self {
        let Some(root) = cache_folder(options) else {
            return Self::default();
        };
        let mut checksum = flate2::Crc::new();
        let versions = [gpu, driver, env!("CARGO_PKG_VERSION")].map(str::as_bytes);
        for bytes in versions
            .into_iter()
            .chain(kernels.iter().map(AsRef::as_ref))
        {
            checksum.update(bytes);
        }
        let words = gpu.split(|c: char| !c.is_ascii_alphanumeric());
        let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
        let folder = format!("{:.60}-{:08x}", words.join("-"), checksum.sum());
        let verdicts = Self {
            journal: Journal::open(root.join(folder)),
            ..Self::default()
        };
        let abandoned = verdicts.journal.take_abandoned_attempts();
        if options.recheck {
            verdicts.journal.clear();
            return verdicts;
        }
        for id in abandoned {
            verdicts.record_crash(&id, "it never returned");
        }
        verdicts.read_failures();
        verdicts
    }

    #[cfg(test)]
    pub fn trusting() -> Self {
        Self {
            trusts_all: true,
            ..Self::default()
        }
    }

    fn read_failures(&self) {
        for (id, reason) in self.journal.with_prefix("failed ") {
            self.exclude(&id, &reason);
        }
        for (id, crash) in self.journal.with_prefix("crashed ") {
            let Some((until, reason)) = crash.split_once(' ') else {
                continue;
            };
            if until.parse().is_ok_and(|until: u64| unix_seconds() < until) {
                self.exclude(&id, reason);
            }
        }
    }

    fn exclude(&self, id: &str, reason: &str) -> String {
        let failure = format!("the kernel {id} failed its self-check: {reason}");
        lock(&self.failures).insert(id.into(), failure.clone());
        failure
    }

    /// Gives the message for it, as [`Self::failure`] does from now on.
    pub(super) fn record_failure(&self, id: &str, reason: &str) -> String {
        self.journal.put(format!("failed {id}"), reason.into());
        self.exclude(id, reason)
    }

    /// The same for a check that took its process or its device with it.
    pub(super) fn record_crash(&self, id: &str, reason: &str) -> String {
        let key = format!("crashed {id}");
        let until = match self.journal.get(&key) {
            None => unix_seconds() + FIRST_CRASH_COUNTS_FOR.as_secs(),
            Some(_) => u64::MAX,
        };
        self.journal.put(key, format!("{until} {reason}"));
        self.exclude(id, reason)
    }

    pub(super) fn failure(&self, kernel: &str, dtype: DType) -> Option<String> {
        let failures = lock(&self.failures);
        if failures.is_empty() {
            return None;
        }
        failures.get(&kernel_id(kernel, dtype)).cloned()
    }

    pub(super) fn failures(&self) -> Vec<String> {
        lock(&self.failures).values().cloned().collect()
    }

    /// The checksum of what a check gave, if it has passed.
    pub(super) fn passed(&self, check: &str) -> Option<String> {
        #[cfg(test)]
        if self.trusts_all {
            return Some(String::new());
        }
        self.journal.get(&format!("passed {check}"))
    }

    pub(super) fn record_pass(&self, check: &str, checksum: u32) {
        let key = format!("passed {check}");
        self.journal.put(key, format!("{checksum:08x}"));
    }
}
