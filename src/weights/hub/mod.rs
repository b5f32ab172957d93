//! Downloading models from the Hugging Face hub, into the cache that `huggingface_hub` uses.
//!
//! The `hf-hub` crate is not used because it neither resumes nor verifies a download, and always
//! builds the Xet client.

mod cache;
mod client;
mod config;
mod download;
mod error;
mod name;
mod retry;
mod revision;
mod snapshot;

pub(super) use name::HubName;
pub(super) use snapshot::{HubEntry, find};
