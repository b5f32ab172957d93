//! Encoding a map as a file: a PNG, or a block-compressed texture with mipmaps.

use std::error::Error;
use std::io::Cursor;

use block_compression::{BC7Settings, CompressionVariant};
use image::{DynamicImage, ImageFormat, ImageResult, RgbaImage};

use super::containers::{BlockFormat, CompressedTexture};
use super::export_map::{Map, MapKind};
use super::mipmaps::mipmaps;
use crate::destination::NamedFile;
use crate::ops::Circular;

/// The file format of a material's maps. The height is always a 16-bit PNG.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    strum::Display,
    strum::EnumString,
    strum::VariantNames,
)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum MapFormat {
    /// Lossless, without mipmaps.
    #[default]
    Png,
    /// BC7, or BC5 for normals, with every mipmap.
    Ktx2,
    /// The same, with a DX10 header.
    Dds,
}

impl MapFormat {
    fn of_map(self, kind: MapKind) -> Self {
        if kind == MapKind::Height {
            Self::Png
        } else {
            self
        }
    }

    pub(super) fn file_name(self, name: &str, kind: MapKind) -> String {
        format!("{name}.{}", self.of_map(kind))
    }

    pub(super) fn encode(self, map: Map, circular: Circular) -> Result<NamedFile, Box<dyn Error>> {
        let name = self.file_name(map.name, map.kind);
        let bytes = match self.of_map(map.kind) {
            Self::Png => encode_png(map.image)?,
            Self::Ktx2 => compress(&map, circular).to_ktx2()?,
            Self::Dds => compress(&map, circular).to_dds()?,
        };
        Ok(NamedFile { name, bytes })
    }
}

pub(super) fn encode_png(image: impl Into<DynamicImage>) -> ImageResult<Vec<u8>> {
    let image = image.into();
    let mut bytes = Vec::new();
    image.write_to(Cursor::new(&mut bytes), ImageFormat::Png)?;
    Ok(bytes)
}

fn compress(map: &Map, circular: Circular) -> CompressedTexture {
    let format = match map.kind {
        MapKind::Color => BlockFormat::Bc7Srgb,
        MapKind::Normal => BlockFormat::Bc5,
        MapKind::Data | MapKind::Height => BlockFormat::Bc7,
    };
    let variant = if map.kind == MapKind::Normal {
        CompressionVariant::BC5
    } else if map.image.color().has_alpha() {
        CompressionVariant::BC7(BC7Settings::alpha_fast())
    } else {
        CompressionVariant::BC7(BC7Settings::opaque_very_fast())
    };
    let levels = mipmaps(&map.image, map.kind, circular)
        .iter()
        .map(|level| compress_level(level, variant))
        .collect();
    CompressedTexture {
        format,
        width: map.image.width(),
        height: map.image.height(),
        levels,
    }
}

/// Pads to whole 4×4 blocks by repeating the edges, and compresses.
fn compress_level(level: &RgbaImage, variant: CompressionVariant) -> Vec<u8> {
    let width = level.width().next_multiple_of(4);
    let height = level.height().next_multiple_of(4);
    let padded = RgbaImage::from_fn(width, height, |x, y| {
        level[(x.min(level.width() - 1), y.min(level.height() - 1))]
    });
    let stride = 4 * width;
    let mut blocks = vec![0; variant.blocks_byte_size(width, height)];
    block_compression::encode::compress_rgba8(variant, &padded, &mut blocks, width, height, stride);
    blocks
}
