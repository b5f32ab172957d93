//! The memory that a graph takes on a device, which is known without having the device.

use std::collections::{BTreeMap, HashMap};

use super::weight_cache::WeightKey;
use crate::error::Result;
use crate::plan::Graph;

/// The bytes of each of an arena's allocations. Two arenas give each position the same use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct ArenaSize(pub Vec<usize>);

impl ArenaSize {
    pub fn bytes(&self) -> u64 {
        self.0.iter().sum::<usize>() as u64
    }

    /// Grows it so that it can stand in for `other`.
    pub fn grow_to(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        for (bytes, &other) in self.0.iter_mut().zip(&other.0) {
            *bytes = other.max(*bytes);
        }
    }

    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn covers(&self, other: &Self) -> bool {
        let mut grown = self.clone();
        grown.grow_to(other);
        grown == *self
    }
}

/// The buffers that one weight takes in a GPU's slabs.
#[derive(Clone)]
#[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
pub(crate) struct WeightBuffers {
    pub key: WeightKey,
    pub sizes: Vec<usize>,
    pub is_adapted: bool,
}

/// What one step of a network asks of a GPU.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct StepCost {
    /// Kernel launches.
    pub launches: u64,
    /// The bytes that they read and write, if each pass reads a tensor or a weight once.
    pub bytes: u64,
    /// The kernel variants that are chosen, and for how many ops each.
    pub kernels: BTreeMap<String, u32>,
}

#[derive(Default)]
pub(crate) struct Footprint {
    /// Its activations and its kernels' workspace.
    pub arena: ArenaSize,
    /// Its state, and its setup's results.
    pub persistent_bytes: u64,
    /// Each weight, unless they are streamed. The CPU reads them where they lie, and lists none.
    pub weights: HashMap<WeightKey, u64>,
    /// The same in the order in which they fill slabs, if the device has those.
    #[cfg_attr(not(any(feature = "cuda", feature = "wgpu")), expect(dead_code))]
    pub weight_buffers: Vec<WeightBuffers>,
    /// What it takes for a moment to put one of those on the device.
    pub upload_bytes: u64,
    /// What its weights take if they are streamed.
    pub streaming_bytes: u64,
}

/// What a kind of device would allocate.
pub(crate) trait Sizing: Send + Sync {
    /// Fails if the graph is past the device's limits.
    fn footprint(&self, graph: &Graph) -> Result<Footprint>;

    /// What it takes to load together those of a graph's weights that are not there yet.
    fn weight_bytes(&self, footprint: &Footprint, is_new: &dyn Fn(&WeightKey) -> bool) -> u64 {
        let new = footprint.weights.iter().filter(|(key, _)| is_new(key));
        new.map(|(_, bytes)| bytes).sum()
    }

    /// Fails if a graph has an op whose kernels have all failed their self-check.
    fn check_kernels(&self, _: &Graph) -> Result<()> {
        Ok(())
    }

    fn step_cost(&self, _: &Graph) -> Option<StepCost> {
        None
    }

    /// Its FLOP/s in a large GEMM, once that has been measured.
    fn speed(&self) -> Option<f64> {
        None
    }

    /// Whether its cached executables share an arena that stays allocated. Otherwise an executable
    /// has its activations' memory only while it is bound.
    fn keeps_arena(&self) -> bool {
        false
    }

    /// The RAM of its driver and its staging buffers.
    fn host_bytes(&self) -> u64 {
        0
    }
}
