//! The thread that takes an engine's jobs in turn.

use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};

use crate::error::{Error, Result};

type Task = Box<dyn FnOnce() + Send>;

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let spawned = thread::Builder::new().name("rushlight".into()).spawn(work);
    spawned.map_err(|error| Error::Worker(error.to_string()))
}

/// Dropping it waits for the thread. Each job holds it, so by then all are finished or cancelled.
pub(super) struct Worker {
    /// Declared first, since dropping it tells the thread to end.
    sender: Sender<Task>,
    _thread: JoinOnDrop,
}

struct JoinOnDrop(Option<JoinHandle<()>>);

impl Worker {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = channel::<Task>();
        let thread = spawn(move || {
            for task in receiver {
                task();
            }
        })?;
        Ok(Self {
            sender,
            _thread: JoinOnDrop(Some(thread)),
        })
    }

    pub fn submit(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let sent = self.sender.send(Box::new(task));
        sent.map_err(|_| Error::Worker("it has ended".into()))
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        // An async runtime may drop a job from within its waker, on the worker itself.
        if let Some(thread) = self.0.take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }
}
