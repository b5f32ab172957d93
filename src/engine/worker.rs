//! The thread that takes an engine's jobs in turn.

use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};

use crate::error::{Error, Result};

type Task = Box<dyn FnOnce() + Send>;

pub(super) fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    thread::Builder::new().name("rushlight".into()).spawn(work).map_err(|error| Error::Worker(error.to_string()))
}

/// Dropping it waits for the thread. Each job holds it, so by then they are all finished or cancelled.
pub(super) struct Worker(Option<(Sender<Task>, JoinHandle<()>)>);

impl Worker {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = channel::<Task>();
        Ok(Self(Some((sender, spawn(move || receiver.into_iter().for_each(|task| task()))?))))
    }

    pub fn submit(&self, task: impl FnOnce() + Send + 'static) -> Result<()> {
        let sent = self.0.as_ref().and_then(|(sender, _)| sender.send(Box::new(task)).ok());
        sent.ok_or_else(|| Error::Worker("it has ended".into()))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            // An async runtime may drop a job from within its waker, on the worker itself.
            if thread.thread().id() != thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}
