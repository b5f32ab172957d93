//! Running plans.

#[allow(unsafe_code, reason = "SIMD instructions, and tasks that write disjoint parts of one buffer")]
pub(crate) mod cpu;
#[cfg(feature = "cuda")]
#[allow(unsafe_code, reason = "calls to the driver")]
pub(crate) mod cuda;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpu;
mod profile;
#[cfg(test)]
pub(crate) mod tests;
#[cfg(feature = "wgpu")]
#[allow(unsafe_code, reason = "shaders without added checks, and the drivers' memory figures")]
pub(crate) mod wgpu;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

pub use profile::OpTime;
pub(crate) use profile::Profile;

use crate::error::Result;
use crate::pace::Scheduling;
use crate::plan::{Plan, Session};
use crate::progress::Monitor;
use crate::weights::WeightId;

/// What is known of a device without running anything on it. The fields are those of [`crate::DeviceInfo`].
#[derive(Default)]
pub(crate) struct Card {
    pub name: String,
    pub vendor: u32,
    pub driver: String,
    pub software: bool,
    pub shares_memory: bool,
    pub processors: usize,
    pub total_memory: u64,
    pub free_memory: u64,
}

/// How a card is to compute.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "wgpu"), allow(dead_code, reason = "the CPU has one way"))]
pub(crate) struct Manner {
    /// In f32 throughout.
    pub exact: bool,
    /// Timing each operation.
    pub profiled: bool,
    /// With cooperative matrices, where wgpu has them.
    pub cooperative: bool,
}

/// A card that has been found and not started.
pub(crate) trait Hardware: Send + Sync {
    /// It asks the driver anew for the free memory.
    fn card(&self) -> Result<Card>;

    fn sizing(&self, manner: Manner) -> Box<dyn Sizing>;

    fn start(&self, manner: Manner) -> Result<Box<dyn Executor>>;
}

/// How long weights stay somewhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Stay {
    Always,
    /// For as long as their session.
    Phase,
    /// For as long as their operation.
    Streamed,
}

/// Where a plan's weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Storage {
    /// On a card. The CPU has no use for it.
    pub card: Stay,
    /// Their files' pages, in RAM.
    pub pages: Stay,
}

/// A plan's bytes on one kind of device.
#[derive(Default)]
pub(crate) struct Needs {
    /// Its values and scratch.
    pub work: u64,
    /// Each weight, if they stay on a card.
    pub weights: Vec<(WeightId, u64)>,
    /// What it takes for a moment to put them there.
    pub loading: u64,
    /// What they take if they are streamed.
    pub slots: u64,
}

/// What a kind of device would allocate, which is known without having one.
pub(crate) trait Sizing: Send + Sync {
    /// `None` if the plan is past the device's limits.
    fn needs(&self, plan: &Plan) -> Option<Needs>;

    /// The RAM of its driver and its staging.
    fn host_bytes(&self) -> u64;
}

/// What an executor tells a job's owner.
pub(crate) struct Watch<'a> {
    pub monitor: &'a Monitor,
    pub profile: Mutex<Profile>,
}

impl<'a> Watch<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self { monitor, profile: Mutex::default() }
    }
}

/// A started device. The provided methods are the CPU's.
pub(crate) trait Executor: Send + Sync {
    /// Allocates the plan's memory and runs its setup.
    fn start<'a>(&'a self, plan: Arc<Plan>, storage: Storage, watch: &'a Watch) -> Result<Box<dyn Session + 'a>>;

    /// Brings in a plan's weights, to stay.
    fn preload(&self, _plan: &Plan, _storage: Storage, _monitor: &Monitor) -> Result<()> {
        Ok(())
    }

    /// Refuses allocations past `budget` from now on, and frees all but `spare` bytes of the weights that are not `wanted`.
    fn limit(&self, _budget: u64, _wanted: &HashSet<WeightId>, _spare: u64) {}

    /// The bytes that it has allocated on a card.
    fn held(&self) -> u64 {
        0
    }

    /// The most that it has held since the last call.
    fn take_peak(&self) -> u64 {
        0
    }

    fn schedule(&self, _mode: Scheduling) {}

    /// The address of the CUDA stream that its next work goes to.
    #[cfg(feature = "cuda")]
    fn stream(&self) -> Option<usize> {
        None
    }
}
