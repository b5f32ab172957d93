//! A Godot 4 extension with one node, `RushlightMaterialMaker`.

mod maker;
mod upload;

use godot::prelude::*;

struct Rushlight;

// SAFETY: it only registers this crate's classes.
#[gdextension]
unsafe impl ExtensionLibrary for Rushlight {}
