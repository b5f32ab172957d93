//! The memory that a graph takes on a device, which is known without having the device.

use std::collections::HashMap;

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

#[derive(Default)]
pub(crate) struct Footprint {
    /// Its activations and its kernels' workspace.
    pub arena: ArenaSize,
    /// Its state, and its setup's results.
    pub persistent_bytes: u64,
    /// Each weight, unless they are streamed. The CPU reads them where they lie, and lists none.
    pub weights: HashMap<WeightKey, u64>,
    /// What it takes for a moment to put one of those on the device.
    pub upload_bytes: u64,
    /// What its weights take if they are streamed.
    pub streaming_bytes: u64,
}

/// What a kind of device would allocate.
pub(crate) trait Sizing: Send + Sync {
    /// Fails if the graph is past the device's limits.
    fn footprint(&self, graph: &Graph) -> Result<Footprint>;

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
