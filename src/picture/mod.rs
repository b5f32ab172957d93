//! Image files: reading the common formats, resizing, and writing atomically.

mod color;
mod decoded;
mod gpu_texture;
mod jpeg;
pub(crate) mod raster;
mod read;
mod resize;
mod srgb;
mod write;

pub use decoded::MAX_SIDE;
pub use read::{PictureFile, open, open_data, parameters};
pub use resize::crop_and_resize;
pub use write::{check_writable, png_bytes, save};

#[cfg(fuzzing)]
pub(crate) use read::read_parameters;
pub(crate) use srgb::{to_linear, to_srgb};
pub(crate) use write::{add_parameters, encode_png};
