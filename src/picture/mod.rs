//! Image files: reading the common formats, resizing, and writing atomically.

mod circular;
mod read;
mod resize;
mod srgb;
mod write;

pub use read::{MAX_SIDE, open, parameters};
pub use resize::crop_and_resize;
pub use write::{check_writable, save};

pub(crate) use circular::{pad_circular, resize_circular};
pub(crate) use srgb::{to_linear, to_srgb};
