//! Writing images.

use std::error::Error as StdError;
use std::io::{self, Cursor, Write};
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageFormat};

use super::read::PARAMETERS_KEYWORD;
use crate::destination::Destination;
use crate::error::{Error, Result};

const JPEG_QUALITY: u8 = 95;

/// Fails if [`save`] could not write to `path`. Changes nothing.
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    format_of(path)?;
    Destination::open(path).map_err(Error::write(path))?;
    Ok(())
}

/// Writes an image in the format that the extension names, or as a PNG if there is none. Only a PNG
/// keeps the `parameters` text. The write is atomic: if it fails, an earlier file is unchanged.
pub fn save(image: &DynamicImage, path: impl AsRef<Path>, parameters: Option<&str>) -> Result<()> {
    let path = path.as_ref();
    let format = format_of(path)?;
    if format == ImageFormat::Jpeg && image.color().has_alpha() {
        tracing::warn!("{} is a JPEG, which cannot keep the alpha", path.display());
    }
    let bytes = encode(image, format, parameters).map_err(Error::write(path))?;
    write_atomically(path, &bytes).map_err(Error::write(path))
}

/// The bytes of the PNG that [`save`] would write.
pub fn png_bytes(image: &DynamicImage, parameters: Option<&str>) -> Result<Vec<u8>> {
    encode(image, ImageFormat::Png, parameters).map_err(Error::write("a PNG"))
}

fn format_of(path: &Path) -> Result<ImageFormat> {
    let Some(extension) = path.extension() else {
        return Ok(ImageFormat::Png);
    };
    ImageFormat::from_extension(extension)
        .filter(|format| format.writing_enabled() && *format != ImageFormat::Gif)
        .ok_or("its extension is not .png, .jpg, .webp, .bmp, .tga or .tiff")
        .map_err(Error::write(path))
}

fn write_atomically(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut destination = Destination::open(path)?;
    destination.file()?.write_all(bytes)?;
    destination.finish()
}

fn encode(
    image: &DynamicImage,
    format: ImageFormat,
    parameters: Option<&str>,
) -> Result<Vec<u8>, Box<dyn StdError>> {
    let mut bytes = Vec::new();
    match format {
        ImageFormat::Png => encode_png(image, parameters, &mut bytes)?,
        ImageFormat::Jpeg => {
            let encoder = JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY);
            image.to_rgb8().write_with_encoder(encoder)?;
        }
        _ => image.write_to(Cursor::new(&mut bytes), format)?,
    }
    Ok(bytes)
}

pub(crate) fn encode_png(
    image: &DynamicImage,
    parameters: Option<&str>,
    bytes: &mut Vec<u8>,
) -> Result<(), png::EncodingError> {
    let mut encoder = png::Encoder::new(bytes, image.width(), image.height());
    let (color_type, pixels) = match image {
        DynamicImage::ImageLuma8(gray) => (png::ColorType::Grayscale, gray.to_vec()),
        _ if image.color().has_alpha() => (png::ColorType::Rgba, image.to_rgba8().into_raw()),
        _ => (png::ColorType::Rgb, image.to_rgb8().into_raw()),
    };
    encoder.set_color(color_type);
    // The default takes ten times as long, and saves little on a generated picture's noise.
    encoder.set_compression(png::Compression::Fast);
    if let Some(text) = parameters {
        add_parameters(&mut encoder, text)?;
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    writer.finish()
}

pub(crate) fn add_parameters(
    encoder: &mut png::Encoder<impl Write>,
    text: &str,
) -> Result<(), png::EncodingError> {
    // A zero byte would end the text.
    let text = text.replace('\0', " ");
    if text.is_ascii() {
        encoder.add_text_chunk(PARAMETERS_KEYWORD.into(), text)
    } else {
        encoder.add_itxt_chunk(PARAMETERS_KEYWORD.into(), text)
    }
}
