//! The weights that stay on a device from one executable to the next.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::progress::lock;
use crate::weights::{Encoding, Weight, WeightId};

/// The form in which a kernel variant reads a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WeightLayout {
    /// The file's bytes, which the kernel dequantizes and scales.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    AsStored,
    /// In the file's order, with its scales and LoRAs applied.
    Dense(Encoding),
    /// The same as `[outputs][taps][inputs]`, with the inputs padded with zeros to a multiple of 8.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    ChannelsLast(Encoding),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WeightKey {
    pub id: WeightId,
    pub layout: WeightLayout,
}

impl WeightKey {
    pub(super) fn new(weight: &Weight, layout: WeightLayout) -> Self {
        Self {
            id: weight.id(),
            layout,
        }
    }
}

/// A weight on a device.
pub(super) trait DeviceWeight {
    /// The weight that it was made from. Keeping that keeps its id unique.
    fn source(&self) -> &Weight;

    fn bytes(&self) -> u64;

    /// An id for the weights whose memory is freed only together with its own, and their bytes.
    fn group(&self) -> (usize, u64) {
        (std::ptr::from_ref(self).addr(), self.bytes())
    }
}

pub(super) struct WeightCache<T>(Mutex<HashMap<WeightKey, Arc<T>>>);

impl<T> Default for WeightCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// What eviction knows of a [group](DeviceWeight::group).
#[derive(Default)]
struct Group {
    bytes: u64,
    wanted_bytes: u64,
    has_unwanted: bool,
    has_orphan: bool,
}

impl<T: DeviceWeight> WeightCache<T> {
    pub fn get(&self, key: WeightKey) -> Option<Arc<T>> {
        lock(&self.0).get(&key).cloned()
    }

    pub fn insert(&self, key: WeightKey, weight: Arc<T>) {
        lock(&self.0).insert(key, weight);
    }

    /// The resident copy, or a new one, which is kept if it is to be resident.
    pub fn get_or_load(
        &self,
        key: WeightKey,
        is_resident: bool,
        load: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        if !is_resident {
            return load().map(Arc::new);
        }
        if let Some(known) = self.get(key) {
            return Ok(known);
        }
        let loaded = Arc::new(load()?);
        self.insert(key, loaded.clone());
        Ok(loaded)
    }

    /// Frees whole groups, until at most `spare` bytes are left that are not `wanted`. Gives
    /// whether any wanted weight went.
    pub fn evict(&self, wanted: &HashSet<WeightKey>, mut spare: u64) -> bool {
        let mut weights = lock(&self.0);
        let mut groups: HashMap<usize, Group> = HashMap::new();
        for (key, weight) in &*weights {
            let (id, bytes) = weight.group();
            let group = groups.entry(id).or_default();
            group.bytes = bytes;
            if wanted.contains(key) {
                group.wanted_bytes += weight.bytes();
            } else {
                group.has_unwanted = true;
                group.has_orphan |= weight.source().is_orphan();
            }
        }
        let mut evicted =
            Vec::from_iter(groups.into_iter().filter(|(_, group)| group.has_unwanted));
        // Those that would have to be loaded again have the first claim to what is spare.
        evicted.sort_by_key(|(_, group)| Reverse(group.wanted_bytes));
        evicted.retain(|(_, group)| {
            let excess = group.bytes - group.wanted_bytes;
            let is_kept = excess <= spare && (group.wanted_bytes > 0 || !group.has_orphan);
            if is_kept {
                spare -= excess;
            }
            !is_kept
        });
        let ids: HashSet<usize> = evicted.iter().map(|(id, _)| *id).collect();
        weights.retain(|_, weight| !ids.contains(&weight.group().0));
        evicted.iter().any(|(_, group)| group.wanted_bytes > 0)
    }
}
