//! Decoding JPEG files. `image` would fill a truncated one with grey, and gives no inks.

use std::io::Cursor;

use image::metadata::Orientation;
use image::{GrayImage, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::errors::DecodeErrors;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::decoded::{DecodeResult, Decoded, Inks, Samples, check_size};

const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];

fn corrupt(error: DecodeErrors) -> String {
    format!("the JPEG is truncated or corrupt: {error}")
}

/// Spare bytes between the headers do no harm, but a fault in the pixels' own data does.
fn read_headers(bytes: &[u8]) -> DecodeResult<JpegDecoder<Cursor<&[u8]>>> {
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
    decoder.decode_headers().map_err(corrupt)?;
    decoder.set_options(options.set_strict_mode(true));
    Ok(decoder)
}

pub(super) fn decode(mut bytes: Vec<u8>) -> DecodeResult<Decoded> {
    // Some cameras and editors leave out the end mark. In a progressive file nothing else says that
    // no further scans were meant to follow.
    if !read_headers(&bytes)?
        .info()
        .is_some_and(|info| info.sof.is_progressive())
    {
        bytes.extend(END_OF_IMAGE);
    }
    let mut decoder = read_headers(&bytes)?;
    let (width, height) = decoder.dimensions().ok_or("the JPEG has no size")?;
    let (width, height) = (width as u32, height as u32);
    check_size(width, height)?;
    let color_space = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => ColorSpace::Luma,
        Some(ColorSpace::CMYK | ColorSpace::YCCK) => ColorSpace::CMYK,
        _ => ColorSpace::RGB,
    };
    decoder.set_options(decoder.options().jpeg_set_out_colorspace(color_space));
    let pixels = decoder.decode().map_err(corrupt)?;

    let light = |image| Samples::Light(image);
    let samples = match color_space {
        ColorSpace::Luma => {
            GrayImage::from_raw(width, height, pixels).map(|gray| light(gray.into()))
        }
        // Adobe's programs store inks inverted, and all others follow them.
        ColorSpace::CMYK => {
            let inks = pixels.into_iter().map(|level| 255 - level).collect();
            Inks::from_raw(width, height, inks).map(Samples::Inks)
        }
        _ => RgbImage::from_raw(width, height, pixels).map(|colors| light(colors.into())),
    };
    let orientation = decoder
        .exif()
        .and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok(Decoded {
        samples: samples.ok_or("the JPEG has an unusual number of channels")?,
        icc_profile: decoder.icc_profile(),
        orientation: orientation.unwrap_or(Orientation::NoTransforms),
    })
}
