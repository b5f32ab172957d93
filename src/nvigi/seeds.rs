//! The seeds of a batch's items, and those that follow the clock.

use std::sync::Mutex;
use std::time::SystemTime;

use super::abi::{RushlightRuntimeParameters, SDRuntimeParameters};
use super::sync::lock;
use crate::Request;

#[derive(Clone, Copy)]
pub struct Seeds {
    pub seed: u64,
    pub variation: Option<u64>,
}

impl Seeds {
    /// Those of the first of `count` items.
    pub fn first(
        sd: &SDRuntimeParameters,
        extras: &RushlightRuntimeParameters,
        count: u32,
    ) -> Self {
        if extras.variation_strength > 0.0 {
            return Self {
                seed: resolve(sd.seed, 1),
                variation: Some(resolve(extras.variation_seed, count)),
            };
        }
        Self {
            seed: resolve(sd.seed, count),
            variation: None,
        }
    }

    /// Those of the item that is `index` after this one. A batch of variations keeps its seed.
    pub fn nth(mut self, index: u32) -> Self {
        let stepped = self.variation.as_mut().unwrap_or(&mut self.seed);
        *stepped = stepped.wrapping_add(index.into());
        self
    }

    pub fn apply(self, request: &Request) -> Request {
        let request = request.clone().seed(self.seed);
        match self.variation {
            Some(variation) => request.variation_seed(variation),
            None => request,
        }
    }
}

/// For -1, the first of `count` seeds that this process has not given out, from the Unix time on.
fn resolve(seed: i64, count: u32) -> u64 {
    static FIRST_UNUSED: Mutex<u64> = Mutex::new(0);
    if seed != -1 {
        return seed as u64;
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut first_unused = lock(&FIRST_UNUSED);
    let first = now.as_secs().max(*first_unused);
    *first_unused = first + u64::from(count);
    first
}
