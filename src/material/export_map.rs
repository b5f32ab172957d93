//! One map of a material, as it is exported.

use image::DynamicImage;

pub(super) struct Map {
    /// The file's name, without an extension.
    pub name: &'static str,
    pub image: DynamicImage,
    pub kind: MapKind,
}

impl Map {
    pub fn new(name: &'static str, image: impl Into<DynamicImage>, kind: MapKind) -> Self {
        Self {
            name,
            image: image.into(),
            kind,
        }
    }
}

/// What a map holds, which decides how it is filtered and compressed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MapKind {
    /// sRGB.
    Color,
    /// Linear values.
    Data,
    Normal,
    Height,
}
