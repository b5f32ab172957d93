//! A map's file: a PNG, or block-compressed with mipmaps.

use block_compression::{BC7Settings, CompressionVariant};
use image::imageops::FilterType;
use image::{DynamicImage, Pixel, Rgba, Rgba32FImage, RgbaImage};

use super::relief::encoded;
use crate::picture::{resize_wrapping, to_linear, to_srgb};

type Attempt<T> = Result<T, Box<dyn std::error::Error>>;

/// The kind of file that a material's maps are written as. The height is always a 16-bit PNG.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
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

/// What a map holds, which decides how it is filtered and compressed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Content {
    Colour,
    Data,
    Normals,
    Height,
}

/// The map and each of its halvings. Colours are averaged as light, and normals are brought back to unit length.
fn mipmaps(map: &DynamicImage, content: Content, wraps: [bool; 2]) -> Vec<RgbaImage> {
    let first = map.to_rgba8();
    let opened = |level: u8| if content == Content::Colour { to_linear(level) } else { f32::from(level) / 255.0 };
    let mut exact = Rgba32FImage::from_fn(first.width(), first.height(), |x, y| Rgba(first[(x, y)].0.map(opened)));
    let mut levels = vec![first];
    while exact.dimensions() != (1, 1) {
        exact = resize_wrapping(
            &exact,
            ((exact.width() / 2).max(1), (exact.height() / 2).max(1)),
            wraps,
            FilterType::Triangle,
        );
        levels.push(RgbaImage::from_fn(exact.width(), exact.height(), |x, y| match content {
            Content::Colour => Rgba(exact[(x, y)].0.map(to_srgb)),
            Content::Normals => encoded(exact[(x, y)].to_rgb().0.map(|level| 2.0 * level - 1.0)).to_rgba(),
            _ => Rgba(exact[(x, y)].0.map(|level| (255.0 * level).round() as u8)),
        }));
    }
    levels
}

fn blocks(level: &RgbaImage, variant: CompressionVariant) -> Vec<u8> {
    let (width, height) = (level.width().next_multiple_of(4), level.height().next_multiple_of(4));
    let padded = RgbaImage::from_fn(width, height, |x, y| level[(x.min(level.width() - 1), y.min(level.height() - 1))]);
    let mut blocks = vec![0; variant.blocks_byte_size(width, height)];
    block_compression::encode::compress_rgba8(variant, &padded, &mut blocks, width, height, 4 * width);
    blocks
}

fn dds(map: &DynamicImage, content: Content, levels: &[Vec<u8>]) -> Attempt<Vec<u8>> {
    use ddsfile::DxgiFormat::{BC5_UNorm, BC7_UNorm, BC7_UNorm_sRGB};
    let mut file = ddsfile::Dds::new_dxgi(ddsfile::NewDxgiParams {
        height: map.height(),
        width: map.width(),
        depth: None,
        format: [BC7_UNorm_sRGB, BC7_UNorm, BC5_UNorm][content as usize],
        mipmap_levels: Some(levels.len() as u32),
        array_layers: None,
        caps2: None,
        is_cubemap: false,
        resource_dimension: ddsfile::D3D10ResourceDimension::Texture2D,
        alpha_mode: ddsfile::AlphaMode::Unknown,
    })?;
    file.data = levels.concat();
    let mut bytes = Vec::new();
    Ok(file.write(&mut bytes).map(|()| bytes)?)
}

/// The header, the index of levels, the description of the format, and then the levels, the smallest first.
fn ktx2(map: &DynamicImage, content: Content, levels: &[Vec<u8>]) -> Attempt<Vec<u8>> {
    use ktx2::{Format, Header, Index, LevelIndex, dfd};
    let format = [Format::BC7_SRGB_BLOCK, Format::BC7_UNORM_BLOCK, Format::BC5_UNORM_BLOCK][content as usize];
    let (description, type_size) = dfd::Basic::from_format(format)?;
    let description = dfd::Block::Basic(description).to_vec();
    let (start, length) = (Header::LENGTH + levels.len() * LevelIndex::LENGTH, 4 + description.len());
    let index = Index {
        dfd_byte_offset: start as u32,
        dfd_byte_length: length as u32,
        kvd_byte_offset: 0,
        kvd_byte_length: 0,
        sgd_byte_offset: 0,
        sgd_byte_length: 0,
    };
    let header = Header {
        format: Some(format),
        type_size,
        pixel_width: map.width(),
        pixel_height: map.height(),
        pixel_depth: 0,
        layer_count: 0,
        face_count: 1,
        level_count: levels.len() as u32,
        supercompression_scheme: None,
        index,
    };
    let (mut bytes, data) = (header.as_bytes().to_vec(), (start + length).next_multiple_of(16));
    for (place, level) in levels.iter().enumerate() {
        let (byte_offset, byte_length) =
            ((data + levels[place + 1..].iter().map(Vec::len).sum::<usize>()) as u64, level.len() as u64);
        bytes.extend(LevelIndex { byte_offset, byte_length, uncompressed_byte_length: byte_length }.as_bytes());
    }
    bytes.extend((length as u32).to_le_bytes().into_iter().chain(description));
    bytes.resize(data, 0);
    bytes.extend(levels.iter().rev().flatten());
    Ok(bytes)
}

impl MapFormat {
    /// The file's name and contents.
    pub(super) fn encode(
        self,
        name: &str,
        map: DynamicImage,
        content: Content,
        wraps: [bool; 2],
    ) -> Attempt<(String, Vec<u8>)> {
        if self == Self::Png || content == Content::Height {
            return Ok((format!("{name}.png"), super::png(map)?));
        }
        let variant = match content {
            Content::Normals => CompressionVariant::BC5,
            _ => CompressionVariant::BC7(if map.color().has_alpha() {
                BC7Settings::alpha_fast()
            } else {
                BC7Settings::opaque_very_fast()
            }),
        };
        let levels: Vec<_> = mipmaps(&map, content, wraps).iter().map(|level| blocks(level, variant)).collect();
        Ok((
            format!("{name}.{self}"),
            if self == Self::Dds { dds(&map, content, &levels) } else { ktx2(&map, content, &levels) }?,
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn black_and_white_average_as_light_in_colour_and_as_numbers_in_data() {
        let squares = image::RgbImage::from_fn(8, 8, |x, y| image::Rgb([255 * ((x + y) % 2) as u8; 3])).into();
        // Half the light is 0.735 in sRGB.
        for (content, expected) in [(Content::Colour, 188), (Content::Data, 128)] {
            let levels = mipmaps(&squares, content, [true; 2]);
            assert!(levels.len() == 4 && levels[1].pixels().all(|pixel| pixel[0].abs_diff(expected) <= 1));
        }
    }
}
