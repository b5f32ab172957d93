//! A material's maps as a GPU takes them: packed, with mipmaps, and perhaps block-compressed.

use std::ops::Range;

use block_compression::encode::compress_rgba8;
use block_compression::{BC7Settings, CompressionVariant};

use super::export::MapKind;
use super::maps::Material;
use super::normal::encode_normal;
use super::presets::Preset;
use crate::error::Result;
use crate::picture::raster::{Dimensions, Field, Kernel, Raster, to_byte, to_unit};
use crate::picture::{to_linear, to_srgb};

/// So many blocks are compressed at once, which takes well under a millisecond.
const BLOCKS_AT_ONCE: u32 = 8;

/// How a [packed](crate::TextureRequest::pack) material's texels are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// Eight bits a channel.
    #[default]
    None,
    /// BC7, with BC5 for the normals and BC4 for the height.
    Block,
}

/// The layout of a [`MapTexture`]'s bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TextureFormat {
    /// Red, green, blue and alpha, a byte each.
    Rgba8,
    /// One byte.
    R8,
    /// RGBA in 16 bytes for each 4×4 block.
    Bc7,
    /// Red and green in 16 bytes for each block.
    Bc5,
    /// Red in 8 bytes for each block.
    Bc4,
}

impl TextureFormat {
    fn byte_len(self, (width, height): Dimensions) -> usize {
        let texels = width as usize * height as usize;
        let blocks = width.div_ceil(4) as usize * height.div_ceil(4) as usize;
        match self {
            Self::Rgba8 => 4 * texels,
            Self::R8 => texels,
            Self::Bc7 | Self::Bc5 => 16 * blocks,
            Self::Bc4 => 8 * blocks,
        }
    }
}

/// One map, ready to upload.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MapTexture {
    /// How its texels are stored.
    pub format: TextureFormat,
    /// Whether they are sRGB, as the albedo's are, and not linear.
    pub is_srgb: bool,
    /// That of the largest level.
    pub width: u32,
    /// Likewise.
    pub height: u32,
    /// Each level halves the sides of the one before, rounding down, and the last is 1×1.
    pub mip_levels: u32,
    /// The levels one after another, the largest first. Each starts with its top row.
    pub data: Vec<u8>,
}

impl MapTexture {
    fn level_size(&self, level: u32) -> Dimensions {
        ((self.width >> level).max(1), (self.height >> level).max(1))
    }

    /// Where each level is in [`MapTexture::data`].
    pub fn levels(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let next = |level| {
            let start = end;
            end += self.format.byte_len(self.level_size(level));
            start..end
        };
        (0..self.mip_levels).map(next).collect()
    }

    fn append_level(
        &mut self,
        raster: Raster,
        (width, height): Dimensions,
        has_alpha: bool,
        texel: impl Fn(u32, u32) -> [u8; 4] + Sync,
    ) -> Result<()> {
        let data = &mut self.data;
        let variant = match self.format {
            TextureFormat::Rgba8 => {
                return raster.for_each((width, height), |x, y| data.extend(texel(x, y)));
            }
            TextureFormat::R8 => {
                return raster.for_each((width, height), |x, y| data.push(texel(x, y)[0]));
            }
            TextureFormat::Bc7 if has_alpha => CompressionVariant::BC7(BC7Settings::alpha_fast()),
            TextureFormat::Bc7 => CompressionVariant::BC7(BC7Settings::opaque_very_fast()),
            TextureFormat::Bc5 => CompressionVariant::BC5,
            TextureFormat::Bc4 => CompressionVariant::BC4,
        };
        let start = data.len();
        let level_len = self.format.byte_len((width, height));
        let row_len = self.format.byte_len((width, 1));
        while data.len() < start + level_len {
            raster.pace()?;
            data.resize(data.len() + row_len, 0);
        }
        let strip_len = self.format.byte_len((4 * BLOCKS_AT_ONCE, 1));
        let rows = data[start..].chunks_mut(row_len).zip((0..).step_by(4));
        let strips = rows.flat_map(|(row, top)| {
            let lefts = (0..).step_by(4 * BLOCKS_AT_ONCE as usize);
            row.chunks_mut(strip_len)
                .zip(lefts.map(move |left| (left, top)))
        });
        let is_bc7 = self.format == TextureFormat::Bc7;
        raster
            .monitor
            .par_for_each(strips, |(blocks, (left, top))| {
                let strip_width = (width - left).next_multiple_of(4).min(4 * BLOCKS_AT_ONCE);
                // A block that is not whole repeats the edge.
                let mut strip = Vec::new();
                for y in top..top + 4 {
                    for x in left..left + strip_width {
                        strip.extend(texel(x.min(width - 1), y.min(height - 1)));
                    }
                }
                compress_rgba8(variant, &strip, blocks, strip_width, 4, 4 * strip_width);
                if is_bc7 {
                    raster.monitor.count(4 * strip_width as usize);
                }
                Ok(())
            })
    }
}

/// The four textures that a renderer needs of a material.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MaterialTextures {
    /// The colour.
    pub albedo: MapTexture,
    /// In the preset's convention.
    pub normal: MapTexture,
    /// Occlusion, roughness and metallic in red, green and blue, or Unity's mask map.
    pub packed: MapTexture,
    /// In 8 bits.
    pub height: MapTexture,
}

impl Preset {
    /// How many of its maps are BC7 when they are packed, and when they are saved. That takes nearly
    /// all the time of either, and its texels are [counted](crate::progress::Monitor::count).
    pub(crate) fn bc7_maps(self) -> (usize, usize) {
        let count = |maps: &[(MapKind, &str)]| {
            let is_bc7 =
                |(kind, _): &&(MapKind, &str)| *kind != MapKind::Height && !kind.is_normal();
            maps.iter().filter(is_bc7).count()
        };
        (count(&self.maps()[..4]), count(self.maps()))
    }
}

impl Material {
    pub(crate) fn pack(
        &self,
        raster: Raster,
        preset: Preset,
        compression: Compression,
    ) -> Result<MaterialTextures> {
        let texture = |index: usize| self.texture(raster, preset.maps()[index].0, compression);
        Ok(MaterialTextures {
            albedo: texture(0)?,
            normal: texture(1)?,
            packed: texture(2)?,
            height: texture(3)?,
        })
    }

    pub(super) fn texture(
        &self,
        raster: Raster,
        kind: MapKind,
        compression: Compression,
    ) -> Result<MapTexture> {
        let size = self.albedo.dimensions();
        mipmapped(raster, size, kind, compression, |x, y| {
            self.texel(kind, x, y)
        })
    }
}

/// Colours are averaged in linear light, and normals are renormalized.
fn mipmapped(
    raster: Raster,
    (width, height): Dimensions,
    kind: MapKind,
    compression: Compression,
    texel: impl Fn(u32, u32) -> [u8; 4] + Sync,
) -> Result<MapTexture> {
    let format = match compression {
        Compression::None if kind == MapKind::Height => TextureFormat::R8,
        Compression::None => TextureFormat::Rgba8,
        Compression::Block if kind == MapKind::Height => TextureFormat::Bc4,
        Compression::Block if kind.is_normal() => TextureFormat::Bc5,
        Compression::Block => TextureFormat::Bc7,
    };
    let mut texture = MapTexture {
        format,
        is_srgb: kind == MapKind::Albedo,
        width,
        height,
        mip_levels: width.max(height).ilog2() + 1,
        data: Vec::new(),
    };
    let byte_len = texture.levels().iter().map(Range::len).sum();
    texture.data.reserve_exact(byte_len);
    let has_alpha = kind.channels() == 4;
    texture.append_level(raster, (width, height), has_alpha, &texel)?;

    let decode = if texture.is_srgb { to_linear } else { to_unit };
    // Each level is filtered from the previous one before rounding.
    let mut previous: Option<Field<4>> = None;
    for level in 1..texture.mip_levels {
        let source = |x, y| match &previous {
            Some(previous) => previous[(x, y)],
            None => texel(x, y).map(decode),
        };
        let size = texture.level_size(level);
        let from = texture.level_size(level - 1);
        let linear = raster.filtered(Kernel::Triangle, from, source, size)?;
        texture.append_level(raster, size, has_alpha, |x, y| encode(linear[(x, y)], kind))?;
        previous = Some(linear);
    }
    Ok(texture)
}

fn encode(linear: [f32; 4], kind: MapKind) -> [u8; 4] {
    if kind.is_normal() {
        let [x, y, z] = encode_normal([0, 1, 2].map(|axis| 2.0 * linear[axis] - 1.0));
        [x, y, z, 255]
    } else if kind == MapKind::Albedo {
        linear.map(to_srgb)
    } else {
        linear.map(to_byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn color_is_averaged_in_linear_light_and_data_as_numbers() -> Result<()> {
        let checkerboard = |x: u32, y: u32| [255 * ((x + y) % 2) as u8; 4];
        let raster = Raster::unpaced(true, true);
        // Half the light is 0.735 in sRGB.
        for (kind, expected) in [(MapKind::Albedo, 188), (MapKind::Orm, 128)] {
            let texture = mipmapped(raster, (8, 8), kind, Compression::None, checkerboard)?;
            assert_eq!(texture.levels(), [0..256, 256..320, 320..336, 336..340]);
            for level in &texture.data[256..] {
                assert!(level.abs_diff(expected) <= 1);
            }
        }
        Ok(())
    }

    #[test]
    fn blocks_of_any_size_of_image_decode_to_their_texels() -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..20 {
            let (width, height) = (rng.u32(1..200), rng.u32(1..20));
            let texel = |x: u32, y: u32| [(x / 4 * 3 + y / 4 * 20) as u8; 4];
            let raster = Raster::unpaced(false, false);
            let kind = MapKind::Height;
            let texture = mipmapped(raster, (width, height), kind, Compression::Block, texel)?;
            let levels = texture.levels();
            assert_eq!(levels[levels.len() - 1].end, texture.data.len());
            let columns = width.div_ceil(4);
            for (index, block) in (0..).zip(texture.data[levels[0].clone()].chunks(8)) {
                let mut decoded = [0; 16];
                bcdec_rs::bc4(block, &mut decoded, 4, false);
                let expected = texel(index % columns * 4, index / columns * 4)[0];
                assert!(decoded.iter().all(|level| level.abs_diff(expected) <= 1));
            }
        }
        Ok(())
    }
}
