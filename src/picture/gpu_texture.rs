//! Decoding DDS and KTX2 textures. Only the largest mipmap of the first surface is read.

use std::io::Read;

use dds::header::ParseOptions;
use dds::{ColorFormat, DecodeOptions, Format, ImageViewMut, Size};
use image::{DynamicImage, Rgba, RgbaImage};
use ktx2::SupercompressionScheme;

use super::decoded::{DecodeResult, check_size};

pub(super) const KTX2_MAGIC: &[u8] = b"\xABKTX 20\xBB";

pub(super) fn decode_dds(bytes: &[u8]) -> DecodeResult<DynamicImage> {
    let options = ParseOptions::new_permissive(Some(bytes.len() as u64));
    let decoder = dds::Decoder::new_with_options(bytes, &options)?;
    let (size, format) = (decoder.main_size(), decoder.format());
    decode_surface(&mut decoder.into_reader(), size, format)
}

pub(super) fn decode_ktx2(bytes: &[u8]) -> DecodeResult<DynamicImage> {
    let reader = ktx2::Reader::new(bytes)?;
    let header = reader.header();
    let Some(vulkan_format) = header.format else {
        return Err("it holds Basis Universal data: transcode it first".into());
    };
    let unsupported = || format!("its format, {vulkan_format:?}, is not supported");
    let format = dds_format(vulkan_format).ok_or_else(unsupported)?;
    let level = reader.levels().next().ok_or("it has no picture")?.data;
    let mut data: Box<dyn Read> = match header.supercompression_scheme {
        None => Box::new(level),
        Some(SupercompressionScheme::Zstandard) => {
            Box::new(ruzstd::decoding::StreamingDecoder::new(level)?)
        }
        Some(SupercompressionScheme::ZLIB) => Box::new(flate2::read::ZlibDecoder::new(level)),
        Some(scheme) => return Err(format!("its compression, {scheme:?}, is not supported").into()),
    };
    let size = Size::new(header.pixel_width, header.pixel_height.max(1));
    let image = decode_surface(&mut data, size, format)?;
    let is_bottom_up =
        |(key, value): (&str, &[u8])| key == "KTXorientation" && value.contains(&b'u');
    Ok(if reader.key_value_data().any(is_bottom_up) {
        image.flipv()
    } else {
        image
    })
}

/// The format that lays out its data in the same way.
fn dds_format(format: ktx2::Format) -> Option<Format> {
    use ktx2::Format as Vk;
    Some(match format {
        Vk::R8_UNORM | Vk::R8_SRGB => Format::R8_UNORM,
        Vk::R8G8_UNORM => Format::R8G8_UNORM,
        Vk::R8G8B8_UNORM | Vk::R8G8B8_SRGB => Format::R8G8B8_UNORM,
        Vk::B8G8R8_UNORM | Vk::B8G8R8_SRGB => Format::B8G8R8_UNORM,
        Vk::R8G8B8A8_UNORM | Vk::R8G8B8A8_SRGB => Format::R8G8B8A8_UNORM,
        Vk::B8G8R8A8_UNORM | Vk::B8G8R8A8_SRGB => Format::B8G8R8A8_UNORM,
        Vk::R16_UNORM => Format::R16_UNORM,
        Vk::R16G16B16A16_UNORM => Format::R16G16B16A16_UNORM,
        Vk::BC1_RGB_UNORM_BLOCK
        | Vk::BC1_RGB_SRGB_BLOCK
        | Vk::BC1_RGBA_UNORM_BLOCK
        | Vk::BC1_RGBA_SRGB_BLOCK => Format::BC1_UNORM,
        Vk::BC2_UNORM_BLOCK | Vk::BC2_SRGB_BLOCK => Format::BC2_UNORM,
        Vk::BC3_UNORM_BLOCK | Vk::BC3_SRGB_BLOCK => Format::BC3_UNORM,
        Vk::BC4_UNORM_BLOCK => Format::BC4_UNORM,
        Vk::BC5_UNORM_BLOCK => Format::BC5_UNORM,
        Vk::BC5_SNORM_BLOCK => Format::BC5_SNORM,
        Vk::BC7_UNORM_BLOCK | Vk::BC7_SRGB_BLOCK => Format::BC7_UNORM,
        Vk::ASTC_4x4_UNORM_BLOCK | Vk::ASTC_4x4_SRGB_BLOCK => Format::ASTC_4X4_UNORM,
        Vk::ASTC_6x6_UNORM_BLOCK | Vk::ASTC_6x6_SRGB_BLOCK => Format::ASTC_6X6_UNORM,
        Vk::ASTC_8x8_UNORM_BLOCK | Vk::ASTC_8x8_SRGB_BLOCK => Format::ASTC_8X8_UNORM,
        _ => return None,
    })
}

fn decode_surface(data: &mut dyn Read, size: Size, format: Format) -> DecodeResult<DynamicImage> {
    check_size(size.width, size.height)?;
    let mut image = RgbaImage::new(size.width, size.height);
    let view = ImageViewMut::new(&mut image, size, ColorFormat::RGBA_U8).ok_or("it has no size")?;
    dds::decode(data, view, format, &DecodeOptions::default())?;
    // BC5 holds the X and Y of unit normals.
    if matches!(format, Format::BC5_UNORM | Format::BC5_SNORM) {
        for Rgba([x, y, z, _]) in image.pixels_mut() {
            let square = |level: u8| (f32::from(level) / 127.5 - 1.0).powi(2);
            *z = (127.5 * (1.0 + (1.0 - square(*x) - square(*y)).max(0.0).sqrt())).round() as u8;
        }
    }
    // BC7's commonest mode rounds an opaque alpha to 254.
    let is_opaque = image.pixels().all(|pixel| pixel[3] >= 254);
    let image = DynamicImage::from(image);
    Ok(if is_opaque {
        image.into_rgb8().into()
    } else {
        image
    })
}
