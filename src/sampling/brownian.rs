//! A Brownian path that can be read at any level without storing it (Li et al. 2020).

use super::{Latent, Noise, Rng, mix};

const BISECTIONS: usize = 24;

pub(super) struct BrownianTree {
    pub seed: u64,
    /// The lowest and highest level.
    pub span: (f64, f64),
    pub len: usize,
}

/// SplitMix64's output function, of `value + salt`.
fn scramble(value: u64, salt: u64) -> u64 {
    let z = value.wrapping_add(salt);
    let z = (z ^ z >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ z >> 31
}

/// The reference holds levels in f32, and which half a level falls in decides the keys.
fn rounded(level: f64) -> f64 {
    f64::from(level as f32)
}

impl BrownianTree {
    /// The bits of two values of `noise`.
    pub fn draw_seed(noise: &mut Noise) -> u64 {
        noise.draw(2).iter().rev().fold(0, |seed, &value| seed << 32 | u64::from((value as f32).to_bits()))
    }

    pub fn at(&self, level: f64) -> Latent {
        let normal = |key| Noise::new(Rng::StdDefault, key).draw(self.len);
        let (mut low, mut high) = (rounded(self.span.0), rounded(self.span.1));
        let level = rounded(level);
        let mut at_low = vec![0.0; self.len];
        let mut at_high = mix(&[((high - low).sqrt(), &normal(scramble(self.seed, 0xBF58_476D_1CE4_E5B9)))]);
        let mut key = scramble(self.seed, 0x9E37_79B9_7F4A_7C15);
        for _ in 0..BISECTIONS {
            let middle = (low + high) / 2.0;
            let at_middle = mix(&[(0.5, &at_low), (0.5, &at_high), (0.5 * (high - low).sqrt(), &normal(key))]);
            if level < middle {
                (high, at_high, key) = (middle, at_middle, scramble(key, 1));
            } else {
                (low, at_low, key) = (middle, at_middle, scramble(key, 2));
            }
        }
        let fraction = if high > low { (level - low) / (high - low) } else { 0.0 };
        mix(&[(1.0 - fraction, &at_low), (fraction, &at_high)])
    }
}
