//! Translating diffusers weight names to the names in a file.
//!
//! The translation goes in this direction so that an error can name the tensor that a file lacks.
//! Rules match whole dot-separated segments, and apply to module prefixes as well as full names.

mod esrgan;
mod naming;
mod slice;
mod tables;
mod taesd;
mod video_tables;
mod video_vae;

pub(super) use esrgan::rename_older_esrgan;
pub(crate) use naming::Naming;
pub(crate) use slice::Slice;
pub(super) use taesd::rename_original_taesd;
pub(super) use video_vae::{LtxVaeNaming, WanVaeNaming};
