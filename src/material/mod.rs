//! A PBR material for a game: the maps derived from an image, and their files.

mod containers;
mod export;
mod folder;
mod format;
mod gltf;
mod guided;
mod height;
mod info;
mod lighting;
mod maps;
mod name;
mod normal;
mod poisson;
mod presets;
mod preview;
mod quilting;
mod save;
mod textures;

pub use format::MapFormat;
pub use info::MaterialInfo;
pub use maps::Material;
pub use presets::Preset;
pub use textures::{Compression, MapTexture, MaterialTextures, TextureFormat};

pub(crate) use folder::{MAP_NAMES, MAPS_MARK, earlier_files};
pub(crate) use info::MaterialSettings;
pub(crate) use lighting::flatten_lighting;
pub(crate) use maps::{Appearance, Estimates, Geometry};
pub(crate) use name::Name;
pub(crate) use quilting::{make_tileable, seams_of};
pub(crate) use save::check_writable;
