//! Running an instance's jobs, one at a time: delivering their results, and cancelling them.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use super::abi::{
    ExecutionState, JOB_RUNNING, ResultCode, STATE_BLOCKED, STATE_CANCEL, STATE_DATA_PENDING,
    STATE_DONE, STATE_INVALID,
};
use super::batch::Batch;
use super::delivery::{Delivery, HostContext};
use super::error::{AbiError, Result, invalid_state};
use super::guard::catch_panic;
use super::log;
use super::status::JobStatus;
use super::sync::{ignore_poison, lock};

const CANCEL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a new job waits for the last one's callback to return. A host that learns from its
/// callback that a job is over may start the next from another thread before then.
const CALLBACK_TIMEOUT: Duration = Duration::from_millis(250);
const NO_TIMEOUT: Duration = Duration::MAX;

#[derive(Default)]
pub struct Evaluator {
    pub status: JobStatus,
    state: Mutex<State>,
    changed: Condvar,
}

type StateGuard<'a> = MutexGuard<'a, State>;

#[derive(Default)]
struct State {
    job: Option<RunningJob>,
    pending: Option<PendingDelivery>,
    /// A delivery that a cancel took from a host that had polled it. It stays allocated, since the
    /// host may still be reading it on another thread.
    withdrawn: Option<Delivery>,
    /// Whether the last job wrote its files, so that it was too late to cancel.
    is_saved: bool,
    /// The thread of the last asynchronous job.
    worker: Option<JoinHandle<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum JobKind {
    Blocking,
    Async,
}

struct RunningJob {
    thread: ThreadId,
    kind: JobKind,
    /// The state that was passed to the host's callback, while that callback runs.
    callback_state: Option<ExecutionState>,
    cancelled: bool,
    /// The host has released a pending delivery with a response that stops the job.
    stopped: bool,
}

impl RunningJob {
    fn new(thread: ThreadId, kind: JobKind) -> Self {
        Self {
            thread,
            kind,
            callback_state: None,
            cancelled: false,
            stopped: false,
        }
    }
}

/// A delivery that a polling host has not released yet.
struct PendingDelivery {
    delivery: Delivery,
    /// The context that last polled it, for as long as that context is sure to be alive.
    polled_by: Option<HostContext>,
}

impl State {
    fn is_cancelled(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.cancelled)
    }

    fn is_stopped(&self) -> bool {
        self.job.as_ref().is_some_and(|job| job.stopped)
    }

    fn is_in_callback(&self) -> bool {
        self.job
            .as_ref()
            .is_some_and(|job| job.callback_state.is_some())
    }

    /// Whether the caller is one of the job's own callbacks, which must not wait for the job.
    fn is_on_job_thread(&self) -> bool {
        self.job
            .as_ref()
            .is_some_and(|job| job.thread == thread::current().id())
    }

    fn set_callback_state(&mut self, callback_state: Option<ExecutionState>) {
        if let Some(job) = &mut self.job {
            job.callback_state = callback_state;
        }
    }

    /// Removes the pending delivery, and returns it if the host had polled it.
    fn withdraw_pending(&mut self) -> Option<Delivery> {
        let mut pending = self.pending.take()?;
        pending.delivery.detach(pending.polled_by?);
        Some(pending.delivery)
    }

    fn join_worker(&mut self) {
        if let Some(worker) = self.worker.take() {
            // A panic has already been logged.
            let _ = worker.join();
        }
    }
}

impl Evaluator {
    /// Runs a batch on this thread.
    pub fn run(&self, batch: Batch, context: HostContext) -> Result<ResultCode> {
        let mut state = self.lock_idle()?;
        batch.begin(&self.status);
        state.job = Some(RunningJob::new(thread::current().id(), JobKind::Blocking));
        drop(state);
        self.run_batch(&batch, context, JobKind::Blocking)
    }

    /// Starts a batch on a new thread.
    pub fn spawn(self: &Arc<Self>, batch: Batch, context: HostContext) -> Result<ResultCode> {
        let mut state = self.lock_idle()?;
        batch.begin(&self.status);
        let evaluator = self.clone();
        let worker = thread::Builder::new()
            .name("rushlight-nvigi".into())
            .spawn(move || {
                // The host learns the outcome from the deliveries.
                let _ = evaluator.run_batch(&batch, context, JobKind::Async);
            })
            .map_err(|error| {
                AbiError::new(
                    ResultCode::InsufficientResources,
                    format!("no thread: {error}"),
                )
            })
            .inspect_err(|error| self.status.fail(error))?;
        state.job = Some(RunningJob::new(worker.thread().id(), JobKind::Async));
        state.worker = Some(worker);
        Ok(ResultCode::Ok)
    }

    /// Attaches the pending delivery to `context`, and returns its state.
    pub fn poll(&self, context: HostContext, wait: bool) -> Option<ExecutionState> {
        let mut state = self.wait_while(lock(&self.state), NO_TIMEOUT, |state| {
            wait && state.pending.is_none() && state.job.is_some() && !state.is_on_job_thread()
        });
        let pending = state.pending.as_mut()?;
        pending.delivery.attach(context);
        pending.polled_by = Some(context);
        Some(pending.delivery.state)
    }

    /// Ends the pending delivery. If `response` stops the job, this waits until it has stopped.
    pub fn release(&self, context: HostContext, response: ExecutionState) -> Result<ResultCode> {
        let mut state = lock(&self.state);
        let pending_was_polled = state
            .pending
            .as_ref()
            .is_some_and(|pending| pending.polled_by.is_some());
        if state.withdrawn.take().is_some() && !pending_was_polled {
            // The host is releasing the withdrawn delivery.
            return Ok(ResultCode::Ok);
        }
        let Some(mut pending) = state.pending.take() else {
            return Err(invalid_state("there are no results to release"));
        };
        pending.delivery.detach(context);
        if let Some(job) = &mut state.job {
            job.stopped = stops_job(response);
        }
        drop(self.wait_while(state, NO_TIMEOUT, State::is_stopped));
        Ok(ResultCode::Ok)
    }

    /// Cancels an asynchronous job and, unless called from its callback, waits for it to stop.
    pub fn cancel(&self) -> Result<ResultCode> {
        let mut state = lock(&self.state);
        let on_job_thread = state.is_on_job_thread();
        let mut was_running = false;
        if let Some(job) = &mut state.job
            && job.kind == JobKind::Async
        {
            job.cancelled = true;
            let in_last_callback = job
                .callback_state
                .is_some_and(|state| state != STATE_DATA_PENDING);
            was_running = on_job_thread || !in_last_callback;
            if !on_job_thread {
                state = self.wait_while(state, CANCEL_TIMEOUT, State::is_cancelled);
                if state.is_cancelled() {
                    return Err(AbiError::new(
                        ResultCode::TimedOut,
                        "the job did not stop within a minute",
                    ));
                }
            }
        }
        // From here on the host may free its context.
        if let Some(pending) = &mut state.pending {
            pending.polled_by = None;
        }
        if !was_running || state.is_saved {
            return Err(AbiError::new(
                ResultCode::NoImplementation,
                "no job is running",
            ));
        }
        Ok(ResultCode::Canceled)
    }

    /// Cancels any job, waits for it without a timeout, and drops the pending delivery.
    pub fn shut_down(&self) -> Result<()> {
        let mut state = lock(&self.state);
        if state.is_on_job_thread() {
            return Err(invalid_state(
                "an instance cannot be destroyed from its own callback",
            ));
        }
        if let Some(job) = &mut state.job {
            job.cancelled = true;
        }
        state = self.wait_while(state, NO_TIMEOUT, |state| state.job.is_some());
        state.withdraw_pending();
        state.join_worker();
        Ok(())
    }

    /// Wakes the other waiters, which may depend on the caller's changes, and then waits.
    fn wait_while<'a>(
        &self,
        state: StateGuard<'a>,
        timeout: Duration,
        condition: impl Fn(&State) -> bool,
    ) -> StateGuard<'a> {
        self.changed.notify_all();
        let result = self
            .changed
            .wait_timeout_while(state, timeout, |state| condition(state));
        let (state, _) = ignore_poison(result);
        state
    }

    /// Locks the state and clears what the last job left, or fails if a new job cannot start.
    fn lock_idle(&self) -> Result<StateGuard<'_>> {
        let mut state = self.wait_while(lock(&self.state), CALLBACK_TIMEOUT, |state| {
            state.is_in_callback() && !state.is_on_job_thread()
        });
        let has_unreleased_image = state
            .pending
            .as_ref()
            .is_some_and(|pending| pending.delivery.state == STATE_DONE);
        if state.job.is_some() || has_unreleased_image {
            return Err(AbiError::new(
                ResultCode::NotReady,
                "a job is running, or its picture has not been released",
            ));
        }
        state.pending = None;
        state.withdrawn = None;
        state.is_saved = false;
        state.join_worker();
        Ok(state)
    }

    /// Generates and delivers each item, and ends the job. An asynchronous job delivers its failure
    /// too.
    fn run_batch(&self, batch: &Batch, context: HostContext, kind: JobKind) -> Result<ResultCode> {
        let mut index = 0;
        loop {
            let (delivery, error) = match self.generate(batch, index, context) {
                Ok(delivery) => (delivery, None),
                Err(error) if error.code == ResultCode::Canceled => {
                    (Delivery::empty(STATE_CANCEL), Some(error))
                }
                Err(error) if kind == JobKind::Async => {
                    log::error("evaluateAsync", &error);
                    let state = match error.code {
                        ResultCode::PermissionDenied => STATE_BLOCKED,
                        _ => STATE_INVALID,
                    };
                    (Delivery::empty(state), Some(error))
                }
                Err(error) => {
                    let state = lock(&self.state);
                    self.status.fail(&error);
                    self.end_job(state);
                    return Err(error);
                }
            };
            let (state, should_continue) = self.deliver(delivery, error.as_ref(), context);
            if !should_continue {
                self.end_job(state);
                return Ok(error.map_or(ResultCode::Ok, |error| error.code));
            }
            self.changed.notify_all();
            index += 1;
        }
    }

    fn generate(&self, batch: &Batch, index: u32, context: HostContext) -> Result<Delivery> {
        let is_last = index + 1 == batch.request.count;
        let execution_state = if is_last {
            STATE_DONE
        } else {
            STATE_DATA_PENDING
        };
        catch_panic(|| {
            let is_cancelled = || lock(&self.state).is_cancelled();
            let item = batch.generate(index, &self.status, &is_cancelled)?;
            context.prepare(execution_state, item)
        })
    }

    /// Makes one delivery, and returns whether another is to follow. The state stays locked from
    /// that decision on.
    fn deliver(
        &self,
        mut delivery: Delivery,
        error: Option<&AbiError>,
        context: HostContext,
    ) -> (StateGuard<'_>, bool) {
        let mut state = lock(&self.state);
        state.is_saved = delivery.is_saved;
        if state.is_cancelled() && !delivery.is_saved {
            delivery = Delivery::empty(STATE_CANCEL);
        }
        match (delivery.state, error) {
            (STATE_DONE, _) => self.status.succeed(),
            (STATE_CANCEL, _) => self.status.cancel(),
            (_, Some(error)) => self.status.fail(error),
            (_, None) => {}
        }
        let has_more = delivery.state == STATE_DATA_PENDING;

        if context.has_callback() {
            state.set_callback_state(Some(delivery.state));
            drop(state);
            let response = context.invoke_callback(&mut delivery);
            let mut state = lock(&self.state);
            state.set_callback_state(None);
            return (state, has_more && !stops_job(response));
        }

        state.pending = Some(PendingDelivery {
            delivery,
            polled_by: None,
        });
        if !has_more {
            return (state, false);
        }
        state = self.wait_while(state, NO_TIMEOUT, |state| {
            state.pending.is_some() && !state.is_cancelled()
        });
        state.withdrawn = state.withdraw_pending();
        let should_continue = !state.is_stopped();
        (state, should_continue)
    }

    fn end_job(&self, mut state: StateGuard) {
        if self.status.get().state == JOB_RUNNING {
            // The host's response to a delivery has stopped it.
            self.status.cancel();
        }
        state.job = None;
        self.changed.notify_all();
    }
}

/// Whether a host's response to a delivery stops the job.
fn stops_job(response: ExecutionState) -> bool {
    response == STATE_CANCEL || response == STATE_INVALID
}
