//! A request's seeds, and those of each picture of its batch.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::request::Request;

const DEFAULT_VARIATION_STRENGTH: f32 = 0.1;

/// 31 bits, so that every other program accepts it.
pub(super) fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 33
}

/// The seed and the variation seed of picture `index` of a batch, from those of its first.
pub(super) fn seeds_of(seed: u64, variation_seed: Option<u64>, index: usize) -> (u64, Option<u64>) {
    match variation_seed {
        Some(first) => (seed, Some(first.wrapping_add(index as u64))),
        None => (seed.wrapping_add(index as u64), None),
    }
}

impl Request {
    /// The seed. Without one it is random, and [`Settings::seed`](crate::Settings::seed) reports
    /// it.
    pub fn seed(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// Varies the seed's picture, by mixing this seed's noise into its starting noise.
    pub fn variation_seed(self, seed: u64) -> Self {
        Self {
            variation_seed: Some(seed),
            ..self
        }
    }

    /// How far to vary it, from 0 to 1, at which the starting noise is all the variation seed's. The
    /// default is 0.1. Without a variation seed, that is random.
    pub fn variation_strength(self, strength: f32) -> Self {
        Self {
            variation_strength: Some(strength),
            ..self
        }
    }

    /// The seed with which the latents of the request's pictures are drawn from the VAE's encoder. The
    /// default is the first seed of the batch, so a later picture needs this to be made again alone.
    pub fn vae_seed(self, seed: u64) -> Self {
        Self {
            vae_seed: Some(seed),
            ..self
        }
    }

    /// How many pictures to make, from 1 to 1,000. Picture `i` has the seed plus `i`. A batch of
    /// variations keeps the seed, and has the variation seed plus `i`.
    pub fn batch(self, count: u32) -> Self {
        Self {
            batch: Some(count),
            ..self
        }
    }

    pub(super) fn variation_strength_or_default(&self) -> f32 {
        let default = self.variation_seed.map(|_| DEFAULT_VARIATION_STRENGTH);
        self.variation_strength.or(default).unwrap_or(0.0)
    }

    /// For each picture of the batch, a request that makes it alone. They encode their pictures once
    /// between them, so they are for one engine, as they are.
    pub(crate) fn split(&self) -> impl ExactSizeIterator<Item = Self> {
        let first = self.seed.unwrap_or_else(random_seed);
        let is_varied = self.variation_strength_or_default() > 0.0;
        let first_variation = is_varied.then(|| self.variation_seed.unwrap_or_else(random_seed));
        let vae_seed = self.has_encoded_pictures().then_some(first);
        let shared_latents = Arc::default();
        (0..self.batch.unwrap_or(1) as usize).map(move |index| {
            let (seed, variation_seed) = seeds_of(first, first_variation, index);
            Self {
                seed: Some(seed),
                variation_seed: variation_seed.or(self.variation_seed),
                vae_seed: self.vae_seed.or(vae_seed),
                batch: Some(1),
                shared_latents: Some(Arc::clone(&shared_latents)),
                ..self.clone()
            }
        })
    }
}
