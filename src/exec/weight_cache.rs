//! The weights that stay on a device from one executable to the next.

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
}

pub(super) struct WeightCache<T>(Mutex<HashMap<WeightKey, Arc<T>>>);

impl<T> Default for WeightCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: DeviceWeight> WeightCache<T> {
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
        if let Some(known) = lock(&self.0).get(&key) {
            return Ok(known.clone());
        }
        let loaded = Arc::new(load()?);
        lock(&self.0).insert(key, loaded.clone());
        Ok(loaded)
    }

    /// Frees all but `spare` bytes of the weights that are not `wanted`.
    pub fn evict(&self, wanted: &HashSet<WeightKey>, mut spare: u64) {
        lock(&self.0).retain(|key, weight| {
            if wanted.contains(key) {
                return true;
            }
            let keep = weight.bytes() <= spare && !weight.source().is_orphan();
            if keep {
                spare -= weight.bytes();
            }
            keep
        });
    }
}
