//! The CPU executor: tuned f32 kernels on slices of one arena, run on the engine's own threads.

mod attention;
mod conv;
mod copy;
mod finish;
mod linear;
mod memory;
mod norm;
mod product;
mod rope;
mod session;
mod simd;
mod winograd;
mod workers;

use std::thread::JoinHandle;

use self::memory::{Block, Buffer, View};
pub(crate) use self::session::memory;
use self::simd::Simd;
use self::workers::Workers;
use crate::error::{Error, Result};
use crate::ops::Op;

/// The kernels, compiled for one instruction set.
trait Kernels: Send + Sync {
    fn run(&self, workers: &mut Workers, shared: &mut Buffer, op: Op<View>, out: Out) -> Result<()>;
}

/// A result's memory, and the length of its rows.
type Out<'a> = (&'a mut [f32], usize);

impl<S: Simd> Kernels for S {
    fn run(&self, workers: &mut Workers, shared: &mut Buffer, op: Op<View>, (data, width): Out) -> Result<()> {
        let (s, out) = (*self, Block::new(data, width));
        match op {
            Op::Linear { x, layer, finish } => linear::linear(s, workers, x, &layer, &finish, out),
            Op::Conv { x, layer, finish } => match (conv::Padded { x, layer: &layer }) {
                input if winograd::suits(input) => winograd::conv(s, workers, shared, input, &finish, out),
                input => conv::conv(s, workers, input, &finish, out),
            },
            Op::Attention { queries, keys, values, bias, heads } => {
                attention::attention(s, workers, [queries, keys, values], bias, heads, out)
            }
            Op::GroupNorm { x, layer, activation } => norm::group_norm(s, workers, x, &layer, activation, out),
            Op::Norm { x, layer, modulation } => norm::norm(s, workers, x, &layer, modulation, out),
            Op::Rope { x, turns, pairing } => rope::rope(s, workers, x, turns, pairing, out),
            Op::Narrow { x, range } => {
                copy::narrow(x, range, data);
                Ok(())
            }
            Op::Elementwise { x, finish } => finish::elementwise(s, workers, x, &finish, out),
            Op::Concat { first, second, axis } => copy::concat(workers, first, second, axis, data),
        }
    }
}

/// The instruction sets that this CPU has, by name, the fastest last.
fn instruction_sets() -> Vec<(&'static str, Box<dyn Kernels>)> {
    let portable: simd::Portable = simd::Portable;
    let sets = [
        Some(("portable", Box::new(portable) as _)),
        #[cfg(target_arch = "x86_64")]
        simd::Avx2::detect().map(|set| ("AVX2", Box::new(set) as _)),
        #[cfg(target_arch = "x86_64")]
        simd::Avx512::detect().map(|set| ("AVX-512", Box::new(set) as _)),
    ];
    sets.into_iter().flatten().collect()
}

/// The name of the instruction set that the kernels use on this CPU.
pub(crate) fn instruction_set() -> &'static str {
    instruction_sets().last().map_or("", |set| set.0)
}

/// A thread pool, and the best kernels for its CPU.
pub(crate) struct Cpu {
    kernels: Box<dyn Kernels>,
    pool: rayon::ThreadPool,
    /// Declared after the pool, whose drop tells the threads to end.
    _threads: Joined,
}

/// Joins its threads when dropped, so that a host may unload the library at once.
struct Joined(Vec<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}

impl Cpu {
    pub fn new(threads: usize) -> Result<Self> {
        let mut sets = instruction_sets();
        Self::with_kernels(threads, sets.swap_remove(sets.len() - 1).1)
    }

    /// One for each instruction set that this CPU has, and one with AVX-512's tile shapes whether it has that or not.
    #[cfg(test)]
    pub fn of_every_kind(threads: usize) -> Result<Vec<(&'static str, Self)>> {
        let sets =
            instruction_sets().into_iter().chain([("AVX-512's tile shapes", Box::new(simd::Portable::<16, 12>) as _)]);
        sets.map(|(name, kernels)| Ok((name, Self::with_kernels(threads, kernels)?))).collect()
    }

    fn with_kernels(threads: usize, kernels: Box<dyn Kernels>) -> Result<Self> {
        let mut joined = Joined(Vec::new());
        let builder = rayon::ThreadPoolBuilder::new().num_threads(threads).spawn_handler(|thread| {
            let builder = std::thread::Builder::new().name(format!("rushlight-{}", thread.index()));
            joined.0.push(builder.spawn(|| thread.run())?);
            Ok(())
        });
        let pool = builder.build().map_err(|error| Error::Worker(error.to_string()))?;
        Ok(Self { kernels, pool, _threads: joined })
    }

    /// Runs `work` with this pool as rayon's current one.
    pub fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        self.pool.install(work)
    }
}
