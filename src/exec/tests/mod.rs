//! Every executor against the candle reference, on seeded odd shapes.

mod compare;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod gpus;
mod graphs;
mod ops;
mod random;
mod runtime;
mod state;
mod subjects;

pub(crate) use compare::assert_close;
pub(crate) use random::{random_array, random_weight_as};
pub(crate) use runtime::SingleDevice;
