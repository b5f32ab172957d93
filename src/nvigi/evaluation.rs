//! An instance's one job at a time: running it, delivering its pictures, and stopping it.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use super::abi::{CANCEL, Code, DATA_PENDING, DONE, INVALID, Status};
use super::delivery::{Delivery, Host};
use super::work::Work;
use super::{Failure, Outcome, attempt, lock, log, out_of_order};

const CANCEL_LIMIT: Duration = Duration::from_secs(60);
/// A host that hears from its callback that a job is over may start the next before that callback has returned.
const CALLBACK_GRACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Evaluation {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    running: Option<Running>,
    parked: Option<Parked>,
    /// A picture that a cancel took away from a host that was looking at it, and may still be on another thread.
    withdrawn: Option<Delivery>,
    /// The last background job's.
    thread: Option<JoinHandle<()>>,
}

struct Running {
    thread: ThreadId,
    background: bool,
    /// The status that its callback is being given.
    calling: Option<Status>,
    cancelled: bool,
    /// The host has answered a parked delivery with a stop.
    stopped: bool,
}

struct Parked {
    delivery: Delivery,
    /// The context that was last polled for it, while that is sure to be alive.
    shown_on: Option<Host>,
}

impl Running {
    fn on(thread: ThreadId, background: bool) -> Option<Self> {
        Some(Self { thread, background, calling: None, cancelled: false, stopped: false })
    }
}

impl State {
    fn job(&self, holds: impl FnOnce(&Running) -> bool) -> bool {
        self.running.as_ref().is_some_and(holds)
    }

    fn in_own_callback(&self) -> bool {
        self.job(|job| job.thread == thread::current().id())
    }

    fn unpark(&mut self) -> Option<Delivery> {
        let Parked { mut delivery, shown_on } = self.parked.take()?;
        shown_on.into_iter().for_each(|host| delivery.hide(host));
        shown_on.and(Some(delivery))
    }
}

type Guard<'a> = MutexGuard<'a, State>;

impl Evaluation {
    fn wait<'a>(&self, state: Guard<'a>, limit: Duration, mut waits: impl FnMut(&State) -> bool) -> Guard<'a> {
        self.changed.notify_all();
        self.changed.wait_timeout_while(state, limit, |state| waits(state)).unwrap_or_else(PoisonError::into_inner).0
    }

    /// The state, once it is ready for a new job.
    fn idle(&self) -> Outcome<Guard<'_>> {
        let waits = |state: &State| state.job(|job| job.calling.is_some()) && !state.in_own_callback();
        let mut state = self.wait(lock(&self.state), CALLBACK_GRACE, waits);
        if state.running.is_some() || state.parked.as_ref().is_some_and(|parked| parked.delivery.status == DONE) {
            return Err(Failure(Code::NotReady, "a job is running, or its picture has not been released".into()));
        }
        (state.parked, state.withdrawn) = (None, None);
        state.thread.take().map(JoinHandle::join);
        Ok(state)
    }

    pub fn run(&self, work: Work, host: Host) -> Outcome<Code> {
        self.idle()?.running = Running::on(thread::current().id(), false);
        self.deliver(&work, host, false)
    }

    pub fn spawn(self: &Arc<Self>, work: Work, host: Host) -> Outcome<Code> {
        let (mut state, this) = (self.idle()?, self.clone());
        let thread =
            thread::Builder::new().name("rushlight-nvigi".into()).spawn(move || drop(this.deliver(&work, host, true)));
        let thread = thread.map_err(|error| Failure(Code::InsufficientResources, format!("no thread: {error}")))?;
        (state.running, state.thread) = (Running::on(thread.thread().id(), true), Some(thread));
        Ok(Code::Ok)
    }

    /// Makes and delivers each picture, and ends the job. In the background a failure is a delivery too.
    fn deliver(&self, work: &Work, host: Host, background: bool) -> Outcome<Code> {
        let cancelled = || lock(&self.state).job(|job| job.cancelled);
        let mut index = 0;
        let (mut state, outcome) = loop {
            let status = if index + 1 == work.count { DONE } else { DATA_PENDING };
            let made = attempt(|| host.prepare(status, work.make(index, &cancelled)?));
            let (delivery, code) = match made {
                Ok(delivery) => (delivery, Code::Ok),
                Err(Failure(Code::Canceled, _)) => (Delivery::without_pictures(CANCEL), Code::Canceled),
                Err(failure) if background => {
                    (Delivery::without_pictures(INVALID), log::failure("evaluateAsync", failure))
                }
                Err(failure) => break (lock(&self.state), Err(failure)),
            };
            let (state, goes_on) = self.hand_over(delivery, host);
            if !goes_on {
                break (state, Ok(code));
            }
            self.changed.notify_all();
            index += 1;
        };
        state.running = None;
        self.changed.notify_all();
        outcome
    }

    /// Makes one delivery, and says whether another is to follow. The state stays locked from that decision on.
    fn hand_over(&self, mut delivery: Delivery, host: Host) -> (Guard<'_>, bool) {
        let mut state = lock(&self.state);
        if state.job(|job| job.cancelled) {
            delivery = Delivery::without_pictures(CANCEL);
        }
        let status = delivery.status;
        let mut stopped = false;
        if host.calls_back() {
            state.running.iter_mut().for_each(|job| job.calling = Some(status));
            drop(state);
            stopped = is_stop(host.call_back(&mut delivery));
            state = lock(&self.state);
            state.running.iter_mut().for_each(|job| job.calling = None);
        } else {
            state.parked = Some(Parked { delivery, shown_on: None });
            if status == DATA_PENDING {
                state =
                    self.wait(state, Duration::MAX, |state| state.parked.is_some() && !state.job(|job| job.cancelled));
                (state.withdrawn, stopped) = (state.unpark(), state.job(|job| job.stopped));
            }
        }
        (state, status == DATA_PENDING && !stopped)
    }

    /// The parked delivery's status.
    pub fn poll(&self, host: Host, wait: bool) -> Option<Status> {
        let waits =
            |state: &State| wait && state.parked.is_none() && state.running.is_some() && !state.in_own_callback();
        let mut state = self.wait(lock(&self.state), Duration::MAX, waits);
        let parked = state.parked.as_mut()?;
        parked.delivery.show(host);
        parked.shown_on = Some(host);
        Some(parked.delivery.status)
    }

    pub fn release(&self, host: Host, answer: Status) -> Outcome<Code> {
        let mut state = lock(&self.state);
        let seen = state.parked.as_ref().is_some_and(|parked| parked.shown_on.is_some());
        if state.withdrawn.take().is_some() && !seen {
            return Ok(Code::Ok);
        }
        state.parked.take().ok_or_else(|| out_of_order("there are no results to release"))?.delivery.hide(host);
        state.running.iter_mut().for_each(|job| job.stopped = is_stop(answer));
        drop(self.wait(state, Duration::MAX, |state| state.job(|job| job.stopped)));
        Ok(Code::Ok)
    }

    pub fn cancel(&self) -> Outcome<Code> {
        let mut state = lock(&self.state);
        let (own, mut was_running) = (state.in_own_callback(), false);
        if let Some(job) = state.running.as_mut().filter(|job| job.background) {
            (job.cancelled, was_running) = (true, own || job.calling.is_none_or(|status| status == DATA_PENDING));
            state = self.wait(state, CANCEL_LIMIT, |state| !own && state.job(|job| job.cancelled));
            if !own && state.job(|job| job.cancelled) {
                return Err(Failure(Code::TimedOut, "the job did not stop within a minute".into()));
            }
        }
        // From here on the host may free its context.
        state.parked.iter_mut().for_each(|parked| parked.shown_on = None);
        if was_running { Ok(Code::Canceled) } else { Err(Failure(Code::NoImplementation, "no job is running".into())) }
    }

    /// Cancels, waits for as long as it takes, and drops what is parked.
    pub fn shut_down(&self) -> Outcome {
        let mut state = lock(&self.state);
        if state.in_own_callback() {
            return Err(out_of_order("an instance cannot be destroyed from its own callback"));
        }
        state.running.iter_mut().for_each(|job| job.cancelled = true);
        state = self.wait(state, Duration::MAX, |state| state.running.is_some());
        state.unpark();
        state.thread.take().map(JoinHandle::join);
        Ok(())
    }
}

fn is_stop(answer: Status) -> bool {
    [CANCEL, INVALID].contains(&answer)
}
