//! What each kind of device provides.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::footprint::ArenaSize;
use super::profile::Profile;
use super::tracker::Tracker;
use super::weight_cache::WeightKey;
use crate::error::Result;
use crate::ops::Array;
use crate::pace::Scheduling;
use crate::plan::{Bindings, DType, Graph, Io};
use crate::progress::Monitor;

/// How long weights stay in some memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Residency {
    /// From one request to the next.
    Resident,
    /// For the stage that uses them.
    PerPhase,
    /// For the op that uses them.
    Streamed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WeightResidency {
    /// On the device. The CPU has no copy of its own, and ignores this.
    pub device: Residency,
    /// Their files' pages, in RAM.
    pub host: Residency,
}

/// The job that an executable is working for.
pub(crate) struct JobContext<'a> {
    pub monitor: &'a Monitor,
    pub profile: Mutex<Profile>,
    /// What it has spent on autotuning.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
    pub tuning_time: Mutex<Duration>,
}

impl<'a> JobContext<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self {
            monitor,
            profile: Mutex::default(),
            tuning_time: Mutex::default(),
        }
    }
}

/// A graph that is compiled for one device, in one compute dtype.
pub(crate) trait Program: Send {
    /// Takes a request's constants and LoRA strengths, zeroes the state, and runs the setup.
    fn bind(&mut self, bindings: &Bindings, job: &JobContext) -> Result<()>;

    /// In place of [`Program::bind`], when it has kept the setup of equal bindings.
    fn rebind(&mut self, _: &Bindings, _: &JobContext) -> Result<()> {
        Ok(())
    }

    /// The inputs have the right shapes. An output that goes to a texture and is not finite is
    /// [`Error::NotFinite`](crate::Error::NotFinite).
    fn run(&mut self, entry_point: usize, io: Io, job: &JobContext) -> Result<Vec<Array>>;

    /// Makes the state that the last run computed the current one.
    fn commit(&mut self, entry_point: usize, job: &JobContext) -> Result<()>;

    fn read_state(&mut self) -> Result<Vec<Array>>;

    fn write_state(&mut self, state: &[Array]) -> Result<()>;

    /// Gives back what it needs only while it is bound.
    fn unbind(&mut self, keeps_setup: bool);
}

/// The verdict of a GPU kernel's self-check.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCheck {
    /// Its name, and then its dtype.
    pub kernel: String,
    /// Why it is not used, if it has failed.
    pub failure: Option<String>,
}

/// A started device.
pub(crate) trait Executor: Send + Sync {
    /// The compute dtype for a graph, and then those to try if it overflows. It fails if the
    /// self-check has left none.
    fn dtypes(&self, graph: &Graph) -> Result<Vec<DType>>;

    /// Checks the kernels that a graph would use. After `false` it would use others, with another
    /// footprint, and the device may be lost.
    fn self_check(self: Arc<Self>, _: &Graph, _: DType, _: &JobContext) -> Result<bool> {
        Ok(true)
    }

    /// `None` if one of them has lost the device, and the rest are still to be checked.
    fn check_every_kernel(self: Arc<Self>, _: &JobContext) -> Result<Option<Vec<KernelCheck>>> {
        Ok(Some(Vec::new()))
    }

    /// Makes [`Sizing::speed`](super::Sizing::speed) known, if it can be.
    fn measure_speed(self: Arc<Self>, _: &JobContext) -> Result<()> {
        Ok(())
    }

    /// Whether its driver has given it up, so that it has to be started anew.
    fn is_lost(&self) -> bool {
        false
    }

    fn compile(
        self: Arc<Self>,
        graph: &Arc<Graph>,
        dtype: DType,
        residency: WeightResidency,
        job: &JobContext,
    ) -> Result<Box<dyn Program>>;

    fn tracker(&self) -> &Tracker;

    /// Frees all but `spare` bytes of the resident weights that are not `wanted`. Gives whether
    /// wanted ones that share their memory had to go too.
    fn evict_weights(&self, _wanted: &HashSet<WeightKey>, _spare: u64) -> bool {
        false
    }

    /// The size of the arena that its programs share, if that has been allocated.
    fn shared_arena(&self) -> Option<ArenaSize> {
        None
    }

    /// Lets go of the shared arena. The next program that fits in `size` allocates a new one.
    fn reset_shared_arena(&self, _size: Option<ArenaSize>) {}

    fn set_scheduling(&self, _mode: Scheduling) {}

    /// The address of the CUDA stream that its next work goes to.
    #[cfg(feature = "cuda")]
    fn cuda_stream(&self) -> Option<usize> {
        None
    }
}

/// Those of `dtypes`, the narrowest first, that a graph may run in.
pub(super) fn usable_dtypes<'a>(dtypes: &'a [DType], graph: &Graph) -> &'a [DType] {
    &dtypes[dtypes.partition_point(|&dtype| dtype < graph.min_dtype)..]
}
