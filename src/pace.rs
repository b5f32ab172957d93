//! Sharing a device with a renderer: frame budgets, and the slices of work that they allow.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A job that is being waited for stops expecting ticks after this long without one.
const TICK_TIMEOUT: Duration = Duration::from_millis(250);
/// How often a paused job checks for cancellation.
pub(crate) const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How much of each frame a job may use. Clones share one budget, so any thread may tick or change
/// it.
///
/// Work is cut into slices, which never changes the picture. See
/// [`Engine::paced`](crate::Engine::paced).
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use std::time::Duration;
/// use rushlight::{Engine, FrameBudget, ModelSource, Request};
///
/// let engine = Engine::builder(ModelSource::demo()).build()?.paced(FrameBudget::ticked());
/// let mut job = engine.spawn(Request::new("lava").size(64, 64).steps(1));
/// while job.poll().transpose()?.is_none() {
///     job.tick(Duration::from_millis(4)); // returns at once
///     # std::thread::sleep(Duration::from_millis(5));
///     // Draw a frame.
/// }
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct FrameBudget(Arc<SharedPolicy>);

#[derive(Debug, Default)]
struct SharedPolicy {
    policy: Mutex<Policy>,
    changed: Condvar,
}

#[derive(Clone, Copy, Debug, Default)]
enum Policy {
    #[default]
    Unlimited,
    Ticked {
        /// What the last tick allows, until a job takes it.
        slice: Option<Duration>,
        last_tick: Instant,
    },
    Share {
        slice: Duration,
        frame: Duration,
    },
}

/// Whose work comes first on a GPU that a renderer also uses. It has no effect on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheduling {
    /// The highest stream priority, and submissions of up to 100 ms.
    ComputeFirst,
    /// A middle priority, and submissions of up to 16 ms. On CUDA, whose driver preempts them, a
    /// submission is a whole step.
    #[default]
    Balance,
    /// The lowest priority, and submissions of up to 4 ms.
    GraphicsFirst,
}

impl FrameBudget {
    /// Work runs as fast as it can. This is the default.
    pub fn unlimited() -> Self {
        Self::default()
    }

    /// Work runs only when the host calls [`FrameBudget::tick`]. A job that a thread is waiting for
    /// goes on without ticks once a quarter of a second passes with none, so that a wait never
    /// hangs.
    pub fn ticked() -> Self {
        let budget = Self::default();
        budget.tick(Duration::ZERO);
        budget
    }

    /// The worker paces itself, and starts one `slice` in every `frame`. With a `frame` of zero
    /// they run back to back.
    pub fn share(slice: Duration, frame: Duration) -> Self {
        let budget = Self::default();
        budget.set_share(slice, frame);
        budget
    }

    /// Allows one slice of this length, and returns at once. Work then waits for the next tick.
    /// Unused ticks do not add up, and a tick of zero allows nothing.
    pub fn tick(&self, slice: Duration) {
        self.set(Policy::Ticked {
            slice: (!slice.is_zero()).then_some(slice),
            last_tick: Instant::now(),
        });
    }

    /// Changes it to [`FrameBudget::share`], from the next slice on.
    pub fn set_share(&self, slice: Duration, frame: Duration) {
        self.set(Policy::Share { slice, frame });
    }

    /// Changes it to [`FrameBudget::unlimited`], as for a loading screen.
    pub fn lift(&self) {
        self.set(Policy::Unlimited);
    }

    pub(crate) fn is_unlimited(&self) -> bool {
        matches!(*self.lock_policy(), Policy::Unlimited)
    }

    fn set(&self, policy: Policy) {
        *self.lock_policy() = policy;
        self.0.changed.notify_all();
    }

    fn lock_policy(&self) -> MutexGuard<'_, Policy> {
        self.0.policy.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks for a slice, for a job whose previous one began at `previous_start`. Before it returns
    /// [`Grant::Pending`], it blocks for up to [`CANCEL_POLL_INTERVAL`].
    pub(crate) fn request_slice(&self, previous_start: Option<Instant>, has_waiter: bool) -> Grant {
        let mut policy = self.lock_policy();
        let timeout = match &mut *policy {
            Policy::Unlimited => return Grant::Unlimited,
            Policy::Ticked { slice, last_tick } => {
                if let Some(slice) = slice.take() {
                    return Grant::Slice(slice);
                }
                if has_waiter && last_tick.elapsed() > TICK_TIMEOUT {
                    return Grant::Unlimited;
                }
                CANCEL_POLL_INTERVAL
            }
            Policy::Share { slice, frame } => {
                match previous_start.and_then(|start| frame.checked_sub(start.elapsed())) {
                    Some(rest_of_frame) => rest_of_frame.min(CANCEL_POLL_INTERVAL),
                    None => return Grant::Slice(*slice),
                }
            }
        };
        drop(self.0.changed.wait_timeout(policy, timeout));
        Grant::Pending
    }
}

/// The answer to [`FrameBudget::request_slice`].
pub(crate) enum Grant {
    /// Run without a time limit.
    Unlimited,
    /// Run for this long.
    Slice(Duration),
    /// Ask again.
    Pending,
}

/// The slice that a job is running in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ActiveSlice {
    pub start: Instant,
    pub allowance: Duration,
}

impl ActiveSlice {
    /// `None` once it has overrun.
    pub fn remaining(self) -> Option<Duration> {
        self.allowance.checked_sub(self.start.elapsed())
    }
}

/// One job's slices.
#[derive(Debug, Default)]
pub(crate) struct SliceLog {
    pub active: Option<ActiveSlice>,
    /// How long each finished slice took.
    pub durations: Vec<Duration>,
}

impl SliceLog {
    /// Ends the active slice, and returns its start.
    pub fn end_active(&mut self) -> Option<Instant> {
        let start = self.active.take()?.start;
        self.durations.push(start.elapsed());
        Some(start)
    }
}
