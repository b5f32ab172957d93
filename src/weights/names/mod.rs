//! Translating diffusers weight names to the names in a file.
//!
//! The translation goes in this direction so that an error can name the tensor that a file lacks.
//! Rules match whole dot-separated segments, and apply to module prefixes as well as full names.

mod naming;
mod slice;
mod tables;
mod taesd;

pub(crate) use naming::Naming;
pub(crate) use slice::Slice;
pub(super) use taesd::rename_original_taesd;
