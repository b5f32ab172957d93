//! A thread pool whose threads have ended when it has been dropped.

use std::thread::JoinHandle;

use super::cores::prefer_performance_cores;
use crate::error::{Error, Result};

pub(super) struct ThreadPool {
    pub rayon: rayon::ThreadPool,
    /// Declared after the pool, whose drop tells the threads to end.
    _threads: JoinOnDrop,
}

/// Joins its threads when dropped, so that a host may unload the library at once.
struct JoinOnDrop(Vec<JoinHandle<()>>);

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        for thread in self.0.drain(..) {
            let _ = thread.join();
        }
    }
}

impl ThreadPool {
    pub fn new(count: usize) -> Result<Self> {
        let mut threads = JoinOnDrop(Vec::new());
        let rayon = rayon::ThreadPoolBuilder::new()
            .num_threads(count)
            .start_handler(prefer_performance_cores)
            .spawn_handler(|thread| {
                let name = format!("rushlight-{}", thread.index());
                let builder = std::thread::Builder::new().name(name);
                threads.0.push(builder.spawn(|| thread.run())?);
                Ok(())
            })
            .build()
            .map_err(|error| Error::Worker(error.to_string()))?;
        Ok(Self {
            rayon,
            _threads: threads,
        })
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::time::Duration;

    use super::ThreadPool;

    #[test]
    fn idle_threads_sleep() -> anyhow::Result<()> {
        let pool = ThreadPool::new(3)?;
        let folders = pool
            .rayon
            .broadcast(|_| std::fs::canonicalize("/proc/thread-self").unwrap());
        // It has a thread's state and its counts of context switches.
        let statuses = || {
            let mut lines = Vec::new();
            for folder in &folders {
                let status = std::fs::read_to_string(folder.join("status")).unwrap();
                let tells = |line: &&str| line.starts_with("State") || line.contains("ctxt");
                lines.extend(status.lines().filter(tells).map(String::from));
            }
            lines.join("\n")
        };
        let is_asleep_throughout = |_| {
            let before = statuses();
            std::thread::sleep(Duration::from_millis(100));
            before.matches("sleeping").count() == 3 && statuses() == before
        };
        assert!((0..100).any(is_asleep_throughout), "{}", statuses());
        Ok(())
    }
}
