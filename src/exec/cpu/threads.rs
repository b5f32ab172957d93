//! A thread pool whose threads have ended when it has been dropped.

use std::thread::JoinHandle;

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
