//! A PBR material for a game: the maps derived from an image, and their files.

mod containers;
mod export_map;
mod folder;
mod format;
mod gltf;
mod height;
mod maps;
mod mipmaps;
mod normal;
mod presets;
mod preview;
mod save;

pub use format::MapFormat;
pub use maps::Material;
pub use presets::Preset;

pub(crate) use folder::{MAP_NAMES, MAPS_MARK, earlier_files};
pub(crate) use maps::PredictedMaps;
