//! What the executors of cards have in common: weights that stay or stream, slices of bounded time, and accounts.
//! A [`Gpu`] supplies only memory and kernels.

mod ledger;
mod session;
mod sizes;
mod slices;
mod weights;

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(super) use self::ledger::{Lease, Ledger};
pub(super) use self::sizes::{Precision, Sizes, needs};
use self::weights::{Cache, Loader};
pub(super) use self::weights::{Matrix, Preparation, Span, Weights, float_bytes};
use super::{Executor, Storage, Watch};
use crate::error::{Error, Result};
use crate::ops::Array;
use crate::pace::Scheduling;
use crate::plan::{Node, Patch, Plan, Session, Value};
use crate::progress::{Monitor, lock};
use crate::weights::WeightId;

/// A float as one of a kernel's 32-bit parameters.
pub(super) fn float(value: f32) -> usize {
    value.to_bits() as usize
}

/// One run of a kernel, as the slicer sees it.
#[derive(Clone, Copy)]
pub(super) struct Effort {
    /// The pieces that it can be cut into.
    pub groups: usize,
    /// How many of those it takes to fill the card. Fewer are no quicker.
    pub wave: usize,
    /// Its arithmetic, or for a kernel that mostly moves values, [`Effort::MOVE`] for each.
    pub cost: f64,
}

impl Effort {
    pub const MOVE: f64 = 50.0;
}

/// Some of a launch's groups. Only the first cut of a submission starts past its launch's first.
pub(super) type Cut<'a, G> = (&'a <G as Gpu>::Launch, Range<usize>);

pub(super) trait Gpu: Sized + Send + Sync + 'static {
    type Buffer: Send + Sync;
    /// A plan's values and scratch.
    type Arena;
    type Launch: AsRef<Effort>;
    /// Launches that were recorded, to be run with one call.
    type Graph;

    fn sizes(&self) -> &dyn Sizes;

    fn ledger(&self) -> &Ledger;

    fn allocate(&self, bytes: usize) -> Result<Self::Buffer>;

    /// Queues a copy. One that is `ahead` need not wait for the launches before it.
    fn upload(&self, to: &Self::Buffer, offset: usize, bytes: &[u8], ahead: bool) -> Result<()>;

    fn prepare(&self, job: &Preparation<Self::Buffer>, precision: Precision) -> Result<Vec<Self::Launch>>;

    fn arena(&self, plan: &Plan, precision: Precision) -> Result<Self::Arena>;

    /// The launches of a node, for one piece of its matrix.
    fn compile(
        &self,
        arena: &Self::Arena,
        plan: &Plan,
        node: &Node,
        weights: &Weights<Self::Buffer>,
    ) -> Result<Vec<Self::Launch>>;

    fn write(&self, arena: &Self::Arena, plan: &Plan, value: Value, array: &Array) -> Result<()>;

    /// Waits for the queued work.
    fn read(&self, arena: &Self::Arena, plan: &Plan, value: Value) -> Result<Array>;

    /// Fills the plan's input from a surface.
    fn fetch_patch(&self, _: &mut Self::Arena, _: &Plan, _: &Patch) -> Result<()> {
        Err(Error::no_surface())
    }

    /// Draws the plan's output on a surface, and says so, unless it is not finite.
    fn draw_patch(&self, _: &mut Self::Arena, _: &Plan, _: &Patch) -> Result<bool> {
        Err(Error::no_surface())
    }

    fn submit(&self, cuts: &[Cut<Self>]) -> Result<()>;

    /// Waits for its launches and copies.
    fn wait(&self) -> Result<()>;

    /// Waits for the host's own work on a shared queue, so that it is not timed as ours.
    fn let_host_finish(&self) -> Result<()> {
        Ok(())
    }

    fn record(&self, _: &[Self::Launch]) -> Result<Option<Self::Graph>> {
        Ok(None)
    }

    fn replay(&self, _: &Self::Graph) -> Result<()> {
        Ok(())
    }

    /// Applies a mode, and gives the longest that a submission may then take.
    fn schedule(&self, mode: Scheduling) -> Option<Duration>;

    #[cfg(feature = "cuda")]
    fn stream(&self) -> Option<usize> {
        None
    }
}

/// A card, and the weights that are on it. Dropping it leaves nothing there.
pub(super) struct Runner<G: Gpu> {
    kept: Mutex<Cache<G::Buffer>>,
    gpu: G,
    /// Each operation is waited for and timed.
    profiles: bool,
    longest: Mutex<Option<Duration>>,
    /// Seconds for each unit of [`Effort::cost`], as last measured.
    pace: Mutex<f64>,
}

impl<G: Gpu> Runner<G> {
    pub fn boxed(gpu: G, profiles: bool) -> Box<dyn Executor> {
        let longest = Mutex::new(gpu.schedule(Scheduling::default()));
        // A slow card's, until one is measured.
        Box::new(Self { kept: Mutex::default(), gpu, profiles, longest, pace: Mutex::new(1e-11) })
    }
}

impl<G: Gpu> Executor for Runner<G> {
    fn start<'a>(&'a self, plan: Arc<Plan>, storage: Storage, watch: &'a Watch) -> Result<Box<dyn Session + 'a>> {
        session::start(self, plan, storage, watch)
    }

    fn preload(&self, plan: &Plan, storage: Storage, monitor: &Monitor) -> Result<()> {
        let mut loader = Loader::new(self, storage, self.gpu.sizes().precisions(plan)[0], monitor);
        plan.weights().try_for_each(|weight| loader.load(weight).map(drop))?;
        self.gpu.wait()
    }

    fn limit(&self, budget: u64, wanted: &HashSet<WeightId>, mut spare: u64) {
        self.gpu.ledger().set_limit(budget);
        lock(&self.kept).retain(|(id, _), loaded| {
            let left = spare.checked_sub(loaded.bytes).filter(|_| !loaded.weight.is_orphan());
            wanted.contains(id) || left.inspect(|&left| spare = left).is_some()
        });
    }

    fn held(&self) -> u64 {
        self.gpu.ledger().held()
    }

    fn take_peak(&self) -> u64 {
        self.gpu.ledger().take_peak()
    }

    fn schedule(&self, mode: Scheduling) {
        *lock(&self.longest) = self.gpu.schedule(mode);
    }

    #[cfg(feature = "cuda")]
    fn stream(&self) -> Option<usize> {
        self.gpu.stream()
    }
}
