//! Gaussian noise, bit for bit as other engines generate it. It is generated on the host, so a seed
//! gives the same noise on every device.

use std::f64::consts::TAU;

use candle_core::{DType, Device, Shape, Tensor};
use rand_mt::Mt;

use super::latent::{Latent, to_f64};
use super::tensor::{check_dtype, to_tensor};
use crate::error::{Error, Result};

/// A random number generator. A seed gives the same image as in another program only with that
/// program's generator.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Rng {
    /// PyTorch's on an NVIDIA GPU (Philox), as in AUTOMATIC1111 and by default in
    /// stable-diffusion.cpp.
    #[default]
    Cuda,
    /// PyTorch's on the CPU (Mersenne Twister), as in ComfyUI and diffusers.
    Cpu,
    /// The GNU C++ library's default engine.
    StdDefault,
}

/// A seeded stream of Gaussian noise, which is the same on every device.
#[derive(Clone, Debug)]
pub struct NoiseGenerator {
    state: State,
    /// The number of calls to `draw` so far.
    pub(super) draws: u32,
}

#[derive(Clone, Debug)]
enum State {
    Philox { seed: u64 },
    MersenneTwister(Box<MersenneTwister>),
    MinStd(MinStd),
}

impl NoiseGenerator {
    /// Starts `rng`'s stream for `seed`. [`Rng::Cpu`] and [`Rng::StdDefault`] use only the seed's
    /// low 32 bits.
    pub fn new(rng: Rng, seed: u64) -> Self {
        let state = match rng {
            Rng::Cuda => State::Philox { seed },
            Rng::Cpu => State::MersenneTwister(Box::new(MersenneTwister::new(seed as u32))),
            Rng::StdDefault => State::MinStd(MinStd::new(seed as u32)),
        };
        Self { state, draws: 0 }
    }

    /// The stream's next tensor of standard normal noise. It is generated in f32 and then cast.
    ///
    /// Two calls differ from one call for twice as many elements. Fails if `dtype` is not f16,
    /// bf16, f32 or f64, or if there are 2³² elements or more.
    pub fn randn(
        &mut self,
        shape: impl Into<Shape>,
        dtype: DType,
        device: &Device,
    ) -> Result<Tensor> {
        check_dtype("dtype", dtype)?;
        let shape = shape.into();
        let mut count: usize = 1;
        for &dim in shape.dims() {
            count = count.saturating_mul(dim);
            // Philox indexes the elements with 32 bits.
            if u32::try_from(count).is_err() {
                let problem = format!("{shape:?} has too many elements");
                return Err(Error::setting("shape", problem));
            }
        }
        to_tensor(&self.draw(count), &shape, dtype, device)
    }

    /// `count` standard normal values. Two calls differ from one call for twice as many.
    pub(crate) fn draw(&mut self, count: usize) -> Latent {
        let values: Vec<f32> = match &mut self.state {
            State::Philox { seed } => (0..count)
                .map(|index| philox_normal(*seed, self.draws, index as u32))
                .collect(),
            State::MersenneTwister(generator) => generator.normals(count),
            State::MinStd(generator) => generator.normals(count),
        };
        self.draws += 1;
        to_f64(&values)
    }
}

/// One Philox4x32-10 block (Salmon et al. 2011), through the Box-Muller transform.
fn philox_normal(seed: u64, offset: u32, index: u32) -> f32 {
    let mut counter = [offset, 0, index, 0];
    let mut key_low = seed as u32;
    let mut key_high = (seed >> 32) as u32;
    for _ in 0..10 {
        let first = u64::from(counter[0]) * 0xD251_1F53;
        let second = u64::from(counter[2]) * 0xCD9E_8D57;
        counter = [
            (second >> 32) as u32 ^ counter[1] ^ key_low,
            second as u32,
            (first >> 32) as u32 ^ counter[3] ^ key_high,
            first as u32,
        ];
        key_low = key_low.wrapping_add(0x9E37_79B9);
        key_high = key_high.wrapping_add(0xBB67_AE85);
    }
    let radius = (-2.0 * to_uniform(counter[0], 1.0).ln()).sqrt();
    let angle = to_uniform(counter[1], TAU as f32);
    radius * angle.sin()
}

/// The centre of bin `word`, of 2³² equal bins from 0 to `range`.
fn to_uniform(word: u32, range: f32) -> f32 {
    let bin_width = range / 4_294_967_296.0;
    word as f32 * bin_width + bin_width / 2.0
}

/// The minimal standard generator (Park and Miller 1988), C++'s `minstd_rand0`.
#[derive(Clone, Debug)]
struct MinStd {
    state: u64,
}

impl MinStd {
    const MODULUS: u64 = (1 << 31) - 1;

    fn new(seed: u32) -> Self {
        Self {
            state: (u64::from(seed) % Self::MODULUS).max(1),
        }
    }

    /// Uniform from -1 to 1.
    fn signed_uniform(&mut self) -> f32 {
        self.state = self.state * 16807 % Self::MODULUS;
        2.0 * ((self.state - 1) as f32 / 2_147_483_648.0) - 1.0
    }

    /// Marsaglia's polar method. It makes values in pairs, and one that is left over is dropped.
    fn normals(&mut self, count: usize) -> Vec<f32> {
        let mut values = Vec::with_capacity(count + 1);
        while values.len() < count {
            let x = self.signed_uniform();
            let y = self.signed_uniform();
            let radius_squared = x * x + y * y;
            if radius_squared > 0.0 && radius_squared <= 1.0 {
                let scale = (-2.0 * radius_squared.ln() / radius_squared).sqrt();
                values.push(y * scale);
                values.push(x * scale);
            }
        }
        values.truncate(count);
        values
    }
}

/// MT19937 (Matsumoto and Nishimura 1998), as `torch.randn` uses it: in blocks of 16 values, or
/// one value at a time for smaller tensors.
#[derive(Clone, Debug)]
struct MersenneTwister {
    generator: Mt,
    /// The unused half of a Box-Muller pair.
    cached_normal: Option<f32>,
}

impl MersenneTwister {
    const BLOCK: usize = 16;

    fn new(seed: u32) -> Self {
        Self {
            generator: Mt::new(seed),
            cached_normal: None,
        }
    }

    fn normals(&mut self, count: usize) -> Vec<f32> {
        if count < Self::BLOCK {
            return (0..count).map(|_| self.normal()).collect();
        }
        let mut values: Vec<f32> = (0..count).map(|_| self.uniform_f32()).collect();
        for block in values.chunks_exact_mut(Self::BLOCK) {
            box_muller_in_place(block);
        }
        if !count.is_multiple_of(Self::BLOCK) {
            let last_block = &mut values[count - Self::BLOCK..];
            last_block.fill_with(|| self.uniform_f32());
            box_muller_in_place(last_block);
        }
        values
    }

    fn normal(&mut self) -> f32 {
        if let Some(value) = self.cached_normal.take() {
            return value;
        }
        let angle = TAU * self.uniform_f64();
        let radius = (-2.0 * (1.0 - self.uniform_f64()).ln()).sqrt();
        self.cached_normal = Some((radius * angle.sin()) as f32);
        (radius * angle.cos()) as f32
    }

    fn uniform_f32(&mut self) -> f32 {
        (self.generator.next_u32() & 0xFF_FFFF) as f32 / 16_777_216.0
    }

    fn uniform_f64(&mut self) -> f64 {
        let high = u64::from(self.generator.next_u32());
        let low = u64::from(self.generator.next_u32());
        let mantissa = (high << 32 | low) & ((1 << 53) - 1);
        mantissa as f64 / (1u64 << 53) as f64
    }
}

/// Turns uniform values into normal ones. The first half gives the radii and the second the angles.
fn box_muller_in_place(block: &mut [f32]) {
    let (first_half, second_half) = block.split_at_mut(block.len() / 2);
    for (first, second) in first_half.iter_mut().zip(second_half) {
        let radius = (-2.0 * (1.0 - *first).ln()).sqrt();
        let angle = TAU as f32 * *second;
        *first = radius * angle.cos();
        *second = radius * angle.sin();
    }
}
