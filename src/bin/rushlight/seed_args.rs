//! The flags that choose the noise.

use std::str::FromStr;

use clap::Args;
use rushlight::Request;

/// A seed as it is typed: `None` for a negative one, which asks for a random one.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Seed(pub Option<u64>);

impl Seed {
    /// A random one has 31 bits, so that every other program accepts it.
    pub fn or_random(self) -> u64 {
        self.0.unwrap_or_else(|| u64::from(fastrand::u32(..) >> 1))
    }
}

impl FromStr for Seed {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<i128>() {
            Ok(seed) if seed <= u64::MAX.into() => Ok(Self(seed.try_into().ok())),
            _ => Err(format!(
                "give a whole number up to {}, or -1 for a random one",
                u64::MAX
            )),
        }
    }
}

#[derive(Args, Clone, Copy, Default, PartialEq)]
pub struct VariationArgs {
    /// Vary the seed's picture with this seed's noise. A batch then steps this seed, and keeps the
    /// other [default: a random one]
    #[arg(
        long,
        alias = "subseed",
        value_name = "SEED",
        help_heading = "Sampling"
    )]
    variation_seed: Option<Seed>,
    /// How far to vary it, from 0 to 1 [default: 0.1 with --variation-seed, or else 0]
    #[arg(
        long,
        alias = "subseed-strength",
        value_name = "STRENGTH",
        help_heading = "Sampling"
    )]
    variation_strength: Option<f32>,
    /// The seed with which the VAE encodes the pictures that are given [default: the batch's first]
    #[arg(long, value_name = "SEED", help_heading = "Sampling")]
    vae_seed: Option<u64>,
}

impl VariationArgs {
    /// The variation seed of a batch's first picture, if the batch is one of variations.
    pub fn first_seed(self) -> Option<u64> {
        let is_varied = match self.variation_strength {
            Some(strength) => strength > 0.0,
            None => self.variation_seed.is_some(),
        };
        is_varied.then(|| self.variation_seed.unwrap_or_default().or_random())
    }

    pub fn apply(self, mut request: Request) -> Request {
        if let Some(seed) = self.variation_seed {
            request = request.variation_seed(seed.or_random());
        }
        if let Some(strength) = self.variation_strength {
            request = request.variation_strength(strength);
        }
        if let Some(seed) = self.vae_seed {
            request = request.vae_seed(seed);
        }
        request
    }
}
