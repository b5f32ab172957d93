//! The C ABI: NVIGI's core and its Stable Diffusion plugin, translated to the public Rust API.
//!
//! `include/rushlight.h` states what a host promises about each pointer. Every `unsafe fn` here
//! relies on those promises, and on nothing else unless it says so.
//!
//! The functions that a host calls are in `core_exports`, `plugin_exports`, `plugin_api`,
//! `instance_api` and `extensions`. An evaluation goes through `request` (parsing), `batch`
//! (generating), `watcher` (progress), `evaluation` (threads and polling) and `delivery` (output
//! slots).
#![cfg_attr(
    not(all(feature = "cuda", feature = "wgpu", not(target_vendor = "apple"))),
    allow(
        unused,
        reason = "the structs of an API that is left out are never read"
    )
)]

mod abi;
mod batch;
mod chain;
mod cleanup;
mod core_exports;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(all(feature = "wgpu", windows))]
mod d3d12;
mod delivery;
mod error;
mod evaluation;
mod extensions;
mod framework;
mod guard;
mod instance;
mod instance_api;
mod log;
mod material;
mod model;
mod model_card;
mod plugin_api;
mod plugin_exports;
mod plugins;
mod registry;
mod repository;
mod request;
mod scheduling;
mod seeds;
mod settings;
mod shared_device;
mod slots;
mod status;
mod sync;
mod system;
mod typed;
mod video;
#[cfg(all(feature = "wgpu", not(target_vendor = "apple")))]
mod vulkan;
#[cfg(all(feature = "wgpu", not(target_vendor = "apple")))]
mod vulkan_hooks;
mod watcher;
#[cfg(feature = "wgpu")]
mod wgpu_device;

#[cfg(fuzzing)]
pub(crate) use model_card::ModelCard;
