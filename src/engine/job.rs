//! Work in the background.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use super::worker::{self, Worker};
use crate::error::{Error, Result};
use crate::pace::FrameBudget;
use crate::progress::{Monitor, Progress, lock};

/// Work that is running in the background: poll it once a frame, wait for it, or `.await` it on any
/// runtime.
///
/// Dropping a job cancels it. A job gives its result once, and after that [`Error::Cancelled`] to
/// any wait.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, Error, ModelSource, Request};
///
/// let engine = Engine::builder(ModelSource::demo()).build()?;
/// let job = engine.spawn(Request::new("lava").steps(1000));
/// println!("{}", job.progress().stage);
/// job.cancel();
/// assert!(matches!(job.wait(), Err(Error::Cancelled)));
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[must_use = "dropping a job cancels it"]
pub struct Job<T> {
    shared: Arc<Shared<T>>,
    /// Keeps the engine's thread alive, even if the engine is dropped first.
    _worker: Option<Arc<Worker>>,
    /// The thread of a job that has one to itself.
    thread: Option<JoinHandle<()>>,
}

struct Shared<T> {
    monitor: Arc<Monitor>,
    state: Mutex<State<T>>,
    waker: Mutex<Option<Waker>>,
    ended: Condvar,
}

enum State<T> {
    Queued,
    Running,
    /// `None` once the result has been taken.
    Ended(Option<Result<T>>),
}

impl<T> Shared<T> {
    fn new(budget: FrameBudget) -> Arc<Self> {
        let state = Mutex::new(State::Queued);
        Arc::new(Self {
            monitor: Arc::new(Monitor::paced(budget)),
            state,
            waker: Mutex::default(),
            ended: Condvar::new(),
        })
    }

    /// Whether the job was still queued. Whoever is told so has to end it.
    fn claim(&self) -> bool {
        let mut state = lock(&self.state);
        let queued = matches!(*state, State::Queued);
        if queued {
            *state = State::Running;
        }
        queued
    }

    fn end(&self, result: Result<T>) {
        *lock(&self.state) = State::Ended(Some(result));
        self.ended.notify_all();
        let waker = lock(&self.waker).take();
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    fn run(&self, work: impl FnOnce(&Arc<Monitor>) -> Result<T>) {
        if self.claim() {
            let result = catch_unwind(AssertUnwindSafe(|| work(&self.monitor)));
            let panicked = |_| {
                Err(Error::Worker(
                    "it panicked, which is a bug in rushlight".into(),
                ))
            };
            let result = result.unwrap_or_else(panicked);
            self.monitor.end(result.is_ok());
            self.end(result);
        }
    }
}

/// `work`, logging to wherever the calling thread logs.
fn with_caller_logger(work: impl FnOnce() + Send) -> impl FnOnce() + Send {
    let log = tracing::dispatcher::get_default(Clone::clone);
    move || tracing::dispatcher::with_default(&log, work)
}

impl<T: Send + 'static> Job<T> {
    /// Queues `work` on an engine's thread.
    pub(super) fn queued(
        worker: Arc<Worker>,
        budget: FrameBudget,
        work: impl FnOnce(&Arc<Monitor>) -> Result<T> + Send + 'static,
    ) -> Self {
        let shared = Shared::new(budget);
        let running = shared.clone();
        if let Err(error) = worker.submit(with_caller_logger(move || running.run(work))) {
            shared.end(Err(error));
        }
        Self {
            shared,
            _worker: Some(worker),
            thread: None,
        }
    }

    /// Starts `work` on a thread of its own.
    pub(super) fn on_new_thread(
        work: impl FnOnce(&Arc<Monitor>) -> Result<T> + Send + 'static,
    ) -> Self {
        Self::paced_on_new_thread(FrameBudget::default(), work)
    }

    pub(super) fn paced_on_new_thread(
        budget: FrameBudget,
        work: impl FnOnce(&Arc<Monitor>) -> Result<T> + Send + 'static,
    ) -> Self {
        let shared = Shared::new(budget);
        let running = shared.clone();
        let spawned = worker::spawn(with_caller_logger(move || running.run(work)));
        let thread = spawned.map_err(|error| shared.end(Err(error))).ok();
        Self {
            shared,
            _worker: None,
            thread,
        }
    }
}

impl<T> Job<T> {
    /// The result, if the job has ended and the result has not been taken. Never waits.
    pub fn poll(&mut self) -> Option<Result<T>> {
        if let State::Ended(result) = &mut *lock(&self.shared.state) {
            result.take()
        } else {
            None
        }
    }

    /// Waits for the result.
    pub fn wait(mut self) -> Result<T> {
        self.shared.monitor.register_waiter();
        loop {
            if let Some(result) = self.wait_timeout(Duration::from_secs(3600)) {
                if let Some(thread) = self.thread.take() {
                    let _ = thread.join();
                }
                return result;
            }
        }
    }

    /// Waits for the result, but no longer than `timeout`.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Option<Result<T>> {
        let is_running = |state: &mut State<T>| !matches!(state, State::Ended(_));
        let waited =
            self.shared
                .ended
                .wait_timeout_while(lock(&self.shared.state), timeout, is_running);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        match &mut *state {
            State::Ended(result) => Some(result.take().unwrap_or(Err(Error::Cancelled))),
            _ => None,
        }
    }

    /// Allows one slice of work of this length, and returns at once. From then on the job works
    /// only when it is ticked, or waited for. This is [`FrameBudget::tick`] on the job's budget.
    pub fn tick(&self, slice: Duration) {
        self.shared.monitor.budget.tick(slice);
    }

    /// How far it has come.
    pub fn progress(&self) -> Progress {
        self.shared.monitor.progress()
    }

    /// The newest preview of the unfinished picture, if there has been one since the last call.
    /// See [`Request::previews`](crate::Request::previews).
    pub fn preview(&mut self) -> Option<image::RgbImage> {
        self.shared.monitor.take_preview()
    }

    /// Asks it to stop, and returns at once. It ends with [`Error::Cancelled`] within one slice,
    /// unless it finishes first. With no frame budget that is a fraction of an op on the CPU, 16 ms
    /// on wgpu, and a step on CUDA.
    pub fn cancel(&self) {
        self.shared.monitor.cancel();
        if self.shared.claim() {
            self.shared.end(Err(Error::Cancelled));
        }
    }
}

impl<T> Future for Job<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        // Left before looking, so that an end in between is not missed.
        *lock(&self.shared.waker) = Some(context.waker().clone());
        self.wait_timeout(Duration::ZERO)
            .map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl<T> std::fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Job")
            .field("progress", &self.progress())
            .finish()
    }
}
