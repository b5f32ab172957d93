//! Gaussian noise, bit for bit as other engines draw it. It is made on the host, so a seed means
//! the same on every device.

use std::f64::consts::TAU;

use super::Latent;

/// A source of noise. A seed gives the same picture as in another program only with that program's generator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Rng {
    /// PyTorch's on an NVIDIA card (Philox), as in AUTOMATIC1111 and by default in stable-diffusion.cpp.
    #[default]
    Cuda,
    /// PyTorch's on the CPU (Mersenne Twister), as in ComfyUI and diffusers.
    Cpu,
    /// The GNU C++ library's default engine.
    StdDefault,
}

/// A seeded stream of draws.
pub(crate) struct Noise {
    state: State,
    /// How many draws have been made.
    pub draws: u32,
}

enum State {
    Philox { seed: u64 },
    Twister { twister: Twister, spare: Option<f32> },
    Lehmer { state: u64 },
}

const LEHMER_MODULUS: u64 = (1 << 31) - 1;

impl Noise {
    pub fn new(rng: Rng, seed: u64) -> Self {
        let state = match rng {
            Rng::Cuda => State::Philox { seed },
            Rng::Cpu => State::Twister { twister: Twister::new(seed as u32), spare: None },
            Rng::StdDefault => State::Lehmer { state: (u64::from(seed as u32) % LEHMER_MODULUS).max(1) },
        };
        Self { state, draws: 0 }
    }

    /// `count` values of unit variance. Two draws differ from one of twice the length.
    pub fn draw(&mut self, count: usize) -> Latent {
        let values: Vec<f32> = match &mut self.state {
            State::Philox { seed } => (0..count).map(|index| philox_normal(*seed, self.draws, index as u32)).collect(),
            State::Twister { twister, .. } if count >= 16 => twister.normals_in_blocks(count),
            State::Twister { twister, spare } => (0..count).map(|_| twister.normal(spare)).collect(),
            State::Lehmer { state } => std::iter::repeat_with(|| polar_pair(state)).flatten().take(count).collect(),
        };
        self.draws += 1;
        values.into_iter().map(f64::from).collect()
    }
}

/// One Philox4x32-10 block (Salmon et al. 2011), through Box and Muller's transform.
fn philox_normal(seed: u64, draw: u32, index: u32) -> f32 {
    let (mut words, mut key) = ([draw, 0, index, 0], [seed as u32, (seed >> 32) as u32]);
    for _ in 0..10 {
        let (first, second) = (u64::from(words[0]) * 0xD251_1F53, u64::from(words[2]) * 0xCD9E_8D57);
        let high = |product: u64| (product >> 32) as u32;
        words = [high(second) ^ words[1] ^ key[0], second as u32, high(first) ^ words[3] ^ key[1], first as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    let centred = |word: u32, range: f32| {
        let unit = range / 4_294_967_296.0;
        word as f32 * unit + unit / 2.0
    };
    (-2.0 * centred(words[0], 1.0).ln()).sqrt() * centred(words[1], TAU as f32).sin()
}

/// Marsaglia's polar method on the minimal standard generator (Park and Miller 1988).
fn polar_pair(state: &mut u64) -> [f32; 2] {
    loop {
        let [p, q] = [(); 2].map(|()| {
            *state = *state * 16807 % LEHMER_MODULUS;
            2.0 * ((*state - 1) as f32 / 2_147_483_648.0) - 1.0
        });
        let radius = p * p + q * q;
        if radius > 0.0 && radius <= 1.0 {
            return [q, p].map(|value| value * (-2.0 * radius.ln() / radius).sqrt());
        }
    }
}

/// MT19937 (Matsumoto and Nishimura 1998), with the two ways in which `torch.randn` uses it.
struct Twister(Box<rand_mt::Mt>);

impl Twister {
    fn new(seed: u32) -> Self {
        Self(Box::new(rand_mt::Mt::new(seed)))
    }

    fn normals_in_blocks(&mut self, count: usize) -> Vec<f32> {
        let mut uniform = || (self.0.next_u32() & 0xFF_FFFF) as f32 / 16_777_216.0;
        let transform = |block: &mut [f32]| {
            for j in 0..8 {
                let (radius, angle) = ((-2.0 * (1.0 - block[j]).ln()).sqrt(), TAU as f32 * block[j + 8]);
                (block[j], block[j + 8]) = (radius * angle.cos(), radius * angle.sin());
            }
        };
        let mut values: Vec<f32> = (0..count).map(|_| uniform()).collect();
        values.chunks_exact_mut(16).for_each(transform);
        if !count.is_multiple_of(16) {
            values[count - 16..].fill_with(uniform);
            transform(&mut values[count - 16..]);
        }
        values
    }

    fn normal(&mut self, spare: &mut Option<f32>) -> f32 {
        spare.take().unwrap_or_else(|| {
            let mut uniform = || {
                let bits = u64::from(self.0.next_u32()) << 32 | u64::from(self.0.next_u32());
                (bits & ((1 << 53) - 1)) as f64 / (1u64 << 53) as f64
            };
            let (angle, radius) = (TAU * uniform(), (-2.0 * (1.0 - uniform()).ln()).sqrt());
            *spare = Some((radius * angle.sin()) as f32);
            (radius * angle.cos()) as f32
        })
    }
}
