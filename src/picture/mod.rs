//! Image files: reading the common formats, resizing, and writing atomically.

mod circular;
mod color;
mod decoded;
mod gpu_texture;
mod jpeg;
mod read;
mod resize;
mod srgb;
mod write;

pub use decoded::MAX_SIDE;
pub use read::{open, open_data, parameters};
pub use resize::crop_and_resize;
pub use write::{check_writable, save};

pub(crate) use circular::resize_circular;
#[cfg(fuzzing)]
pub(crate) use read::read_parameters;
pub(crate) use srgb::{to_linear, to_srgb};
pub(crate) use write::{add_parameters, encode_png};
