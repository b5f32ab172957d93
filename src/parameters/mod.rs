//! A picture's settings, as the `parameters` text that AUTOMATIC1111 and its kin put in a PNG.

mod keys;
mod options;
#[cfg(test)]
mod tests;
mod text;

pub use keys::PictureRole;
pub use text::Parameters;

pub(crate) use keys::{ENGINE_KEYS, VERSION_PREFIX};
