//! The CUDA executor: the kernels of `kernels/cuda`, on NVIDIA's driver alone.

mod driver;
mod kernels;
mod launches;
mod session;
#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
mod tests;
mod weights;

use std::sync::Mutex;

use self::driver::{Context, Stream};
pub(crate) use self::kernels::Precision;
pub(crate) use self::session::CudaRun;
use self::weights::Weights;
use crate::error::Result;
use crate::exec::Card;

/// Each card, or why it cannot be used; or why there are none.
pub(crate) fn cards() -> Result<Vec<Result<Card>>> {
    let describe = |ordinal| {
        let context = Context::open(ordinal)?;
        let ([free_memory, total_memory], name, processors) =
            (context.memory()?, context.name.clone(), context.processors);
        Ok(Card {
            name,
            vendor: 0x10de,
            driver: driver::version()?,
            processors,
            total_memory,
            free_memory,
            ..Card::default()
        })
    };
    Ok((0..driver::card_count()?).map(describe).collect())
}

/// A card, and the weights that are on it. Dropping it leaves nothing there.
pub(crate) struct Cuda {
    weights: Mutex<Weights>,
    stream: Stream,
    /// The narrowest type that a plan may run in.
    least: Precision,
    /// Each operation is waited for and timed, and no graphs are used.
    profiles: bool,
}

impl Cuda {
    /// `ordinal` is a place in [`cards`].
    pub fn new(ordinal: usize, least: Precision, profiles: bool) -> Result<Self> {
        Ok(Self { weights: Mutex::default(), stream: Stream::new(Context::open(ordinal)?)?, least, profiles })
    }
}
