//! Picture files: reading whatever users have, and writing without ever leaving half a file.

mod read;
mod resize;
mod write;

pub use read::{open, parameters};
pub use resize::crop_and_resize;
pub(crate) use resize::{resize_wrapping, to_linear, to_srgb, wrapped};
pub use write::{check_writable, save};

/// The longest side of any picture, read or made.
pub const MAX_SIDE: u32 = 16_384;

/// The keyword of the PNG text that holds a picture's settings.
const PARAMETERS: &str = "parameters";
