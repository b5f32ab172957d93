//! Every executor against the candle reference, on seeded odd shapes.

mod compare;
mod graphs;
mod ops;
mod random;
mod runtime;
mod state;
mod subjects;

pub(crate) use random::{random_array, random_weight_as};
pub(crate) use runtime::SingleDevice;
#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
pub(super) use subjects::{COMPARED_ON, ON_CUDA};
