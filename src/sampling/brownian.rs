//! A Brownian path that can be evaluated at any sigma without being stored (Li et al. 2020).

use super::latent::{Latent, linear_combination};
use super::random::{NoiseGenerator, Rng};

const BISECTIONS: usize = 24;

pub(super) struct BrownianTree {
    pub seed: u64,
    sigma_min: f64,
    sigma_max: f64,
    /// The number of elements in the latent.
    len: usize,
}

impl BrownianTree {
    /// A tree over the positive `sigmas`, seeded with the bits of two values from `noise`. If there
    /// are not two different positive sigmas, there is no tree and `noise` is not advanced.
    pub fn new(sigmas: &[f64], len: usize, noise: &mut NoiseGenerator) -> Option<Self> {
        let positive = sigmas.iter().copied().filter(|&sigma| sigma > 0.0);
        let sigma_min = positive.clone().reduce(f64::min)?;
        let sigma_max = positive.reduce(f64::max)?;
        if sigma_min == sigma_max {
            return None;
        }
        let values = noise.draw(2);
        let low_bits = u64::from((values[0] as f32).to_bits());
        let high_bits = u64::from((values[1] as f32).to_bits());
        Some(Self {
            seed: high_bits << 32 | low_bits,
            sigma_min,
            sigma_max,
            len,
        })
    }

    /// W(σ), where W(σ_min) = 0.
    pub fn at(&self, sigma: f64) -> Latent {
        let sigma = round_to_f32(sigma);
        let mut low = round_to_f32(self.sigma_min);
        let mut high = round_to_f32(self.sigma_max);
        let end_noise = self.randn(splitmix64(self.seed, 0xBF58_476D_1CE4_E5B9));
        let mut w_low = vec![0.0; self.len];
        let mut w_high = linear_combination(&[((high - low).sqrt(), &end_noise)]);
        let mut key = splitmix64(self.seed, 0x9E37_79B9_7F4A_7C15);
        for _ in 0..BISECTIONS {
            let mid = (low + high) / 2.0;
            let w_mid = linear_combination(&[
                (0.5, &w_low),
                (0.5, &w_high),
                (0.5 * (high - low).sqrt(), &self.randn(key)),
            ]);
            if sigma < mid {
                high = mid;
                w_high = w_mid;
                key = splitmix64(key, 1);
            } else {
                low = mid;
                w_low = w_mid;
                key = splitmix64(key, 2);
            }
        }
        let weight = if high > low {
            (sigma - low) / (high - low)
        } else {
            0.0
        };
        linear_combination(&[(1.0 - weight, &w_low), (weight, &w_high)])
    }

    fn randn(&self, key: u64) -> Latent {
        NoiseGenerator::new(Rng::StdDefault, key).draw(self.len)
    }
}

/// SplitMix64's output function, applied to `value + salt`.
fn splitmix64(value: u64, salt: u64) -> u64 {
    let z = value.wrapping_add(salt);
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

/// stable-diffusion.cpp holds sigmas in f32, and the half that a sigma falls in selects the keys.
fn round_to_f32(sigma: f64) -> f64 {
    f64::from(sigma as f32)
}
