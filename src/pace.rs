//! Sharing a device with a renderer: frame budgets, and the slices of work that they allow.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A job that is being waited for stops expecting ticks after this long without one.
const PATIENCE: Duration = Duration::from_millis(250);
/// How often a paused job looks for a cancel.
const GLANCE: Duration = Duration::from_millis(2);

/// How much of each frame a job may use. Clones share one budget, so any thread may tick or change it.
///
/// Work is cut into slices, which never changes the picture. See [`Engine::paced`](crate::Engine::paced).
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
pub struct FrameBudget(Arc<(Mutex<Rule>, Condvar)>);

#[derive(Clone, Copy, Debug, Default)]
enum Rule {
    #[default]
    Unlimited,
    /// The slice that the last tick allows, unless it has been taken, and when that tick came.
    Ticked(Option<Duration>, Instant),
    Share {
        slice: Duration,
        frame: Duration,
    },
}

/// Whose work comes first on a card that a renderer also uses. It has no effect on the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scheduling {
    /// The highest stream priority, and submissions of up to 100 ms.
    ComputeFirst,
    /// A middle priority, and submissions of up to 16 ms. On CUDA, whose driver interrupts them, of a whole step.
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

    /// Work runs only when the host calls [`FrameBudget::tick`]. A job that a thread is waiting for goes on
    /// without ticks once a quarter of a second passes with none, so that a wait never hangs.
    pub fn ticked() -> Self {
        let budget = Self::default();
        budget.set(Rule::Ticked(None, Instant::now()));
        budget
    }

    /// The worker paces itself, and starts one `slice` in every `frame`. With a `frame` of zero they run back to back.
    pub fn share(slice: Duration, frame: Duration) -> Self {
        let budget = Self::default();
        budget.set_share(slice, frame);
        budget
    }

    /// Allows one slice of this length, and returns at once. Work then waits for the next tick. Unused ticks do not
    /// add up, and a tick of zero allows nothing.
    pub fn tick(&self, slice: Duration) {
        self.set(Rule::Ticked(Some(slice).filter(|slice| !slice.is_zero()), Instant::now()));
    }

    /// Changes it to [`FrameBudget::share`], from the next slice on.
    pub fn set_share(&self, slice: Duration, frame: Duration) {
        self.set(Rule::Share { slice, frame });
    }

    /// Changes it to [`FrameBudget::unlimited`], as for a loading screen.
    pub fn lift(&self) {
        self.set(Rule::Unlimited);
    }

    fn set(&self, rule: Rule) {
        *self.0.0.lock().unwrap_or_else(PoisonError::into_inner) = rule;
        self.0.1.notify_all();
    }

    /// The answer to a job whose last slice began at `last`. If that is to wait, it has waited a moment.
    pub(crate) fn next(&self, last: Option<Instant>, awaited: bool) -> Turn {
        let mut rule = self.0.0.lock().unwrap_or_else(PoisonError::into_inner);
        let wait = match *rule {
            Rule::Unlimited => return Turn::Free,
            Rule::Ticked(Some(slice), at) => {
                *rule = Rule::Ticked(None, at);
                return Turn::Slice(slice);
            }
            Rule::Ticked(None, at) if awaited && at.elapsed() > PATIENCE => return Turn::Free,
            Rule::Ticked(None, _) => GLANCE,
            Rule::Share { slice, frame } => match last.and_then(|last| frame.checked_sub(last.elapsed())) {
                Some(rest) => rest.min(GLANCE),
                None => return Turn::Slice(slice),
            },
        };
        drop(self.0.1.wait_timeout(rule, wait));
        Turn::Wait
    }
}

pub(crate) enum Turn {
    Free,
    Slice(Duration),
    Wait,
}

/// One job's slices.
#[derive(Debug, Default)]
pub(crate) struct Slices {
    /// The start of the one that is running, and its allowance.
    pub current: Option<(Instant, Duration)>,
    pub ended: Vec<Duration>,
}

impl Slices {
    /// Gives the start of the slice that it ends.
    pub fn end(&mut self) -> Option<Instant> {
        let (started, _) = self.current.take()?;
        self.ended.push(started.elapsed());
        Some(started)
    }
}
