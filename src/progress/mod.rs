//! What a job shares with its owner, and how its work keeps to a frame budget.

mod fraction;
mod monitor;
mod stage;
mod sync;
mod threads;

pub use stage::{Progress, Stage};

pub(crate) use fraction::Phase;
pub(crate) use monitor::{Monitor, PIECE_BYTES};
pub(crate) use sync::lock;
pub(crate) use threads::{Pace, Slices};
