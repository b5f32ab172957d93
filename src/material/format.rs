//! Encoding a map as a file: a PNG, or a block-compressed texture with mipmaps.

use std::error::Error;
use std::io::Write;

use png::{BitDepth, ColorType};

use super::containers::{to_dds, to_ktx2};
use super::export::MapKind;
use super::maps::Material;
use super::textures::Compression;
use crate::picture::raster::{Dimensions, Raster};

/// A cancelled job's is this crate's error.
pub(super) type Encoded = Result<Vec<u8>, Box<dyn Error>>;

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
    pub(super) fn of_map(self, kind: MapKind) -> Self {
        if kind == MapKind::Height {
            Self::Png
        } else {
            self
        }
    }
}

impl Material {
    pub(super) fn encode_map(&self, raster: Raster, kind: MapKind, format: MapFormat) -> Encoded {
        let size = self.albedo.dimensions();
        let compressed = || self.texture(raster, kind, Compression::Block);
        match format.of_map(kind) {
            MapFormat::Ktx2 => to_ktx2(&compressed()?, raster.monitor),
            MapFormat::Dds => to_dds(&compressed()?, raster.monitor),
            MapFormat::Png if kind == MapKind::Height => {
                let color = (ColorType::Grayscale, BitDepth::Sixteen);
                encode_rows(raster, size, color, |x, y, row| {
                    row.extend(self.height[(x, y)][0].to_be_bytes());
                })
            }
            MapFormat::Png => {
                encode_png(raster, size, kind.channels(), |x, y| self.texel(kind, x, y))
            }
        }
    }
}

/// Takes the first 1, 3 or 4 `channels` of each texel.
pub(super) fn encode_png<const N: usize>(
    raster: Raster,
    size: Dimensions,
    channels: usize,
    texel: impl Fn(u32, u32) -> [u8; N],
) -> Encoded {
    let color = match channels {
        1 => ColorType::Grayscale,
        3 => ColorType::Rgb,
        _ => ColorType::Rgba,
    };
    encode_rows(raster, size, (color, BitDepth::Eight), |x, y, row| {
        row.extend(&texel(x, y)[..channels]);
    })
}

fn encode_rows(
    raster: Raster,
    (width, height): Dimensions,
    (color, depth): (ColorType, BitDepth),
    append: impl Fn(u32, u32, &mut Vec<u8>),
) -> Encoded {
    let mut bytes = Vec::new();
    let mut encoder = png::Encoder::new(&mut bytes, width, height);
    encoder.set_color(color);
    encoder.set_depth(depth);
    encoder.set_compression(png::Compression::Fast);
    let mut writer = encoder.write_header()?;
    let mut stream = writer.stream_writer_with_size(1 << 16)?;
    let mut row = Vec::new();
    for y in 0..height {
        raster.pace()?;
        row.clear();
        for x in 0..width {
            append(x, y, &mut row);
        }
        stream.write_all(&row)?;
    }
    stream.finish()?;
    writer.finish()?;
    Ok(bytes)
}
