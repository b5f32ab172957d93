//! Writing pictures.

use std::error::Error as StdError;
use std::io::{Cursor, Write};
use std::path::Path;

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageFormat};

use super::PARAMETERS;
use crate::destination::Destination;
use crate::error::{Error, Result};

const JPEG_QUALITY: u8 = 95;

type Attempt<T> = Result<T, Box<dyn StdError>>;

/// Fails if [`save`] could not write to `path`. Changes nothing.
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    format(path).and_then(|_| Ok(Destination::open(path).map(drop)?)).map_err(Error::write(path))
}

/// Writes a picture in the format that the extension names, or as a PNG if there is none. Only a PNG
/// keeps the `parameters` text. The file appears whole, or an earlier one stays as it was.
pub fn save(image: &DynamicImage, path: impl AsRef<Path>, parameters: Option<&str>) -> Result<()> {
    let path = path.as_ref();
    let write = || -> Attempt<()> {
        let mut bytes = Vec::new();
        match format(path)? {
            ImageFormat::Png => encode_png(image, parameters, &mut bytes)?,
            ImageFormat::Jpeg => {
                if image.color().has_alpha() {
                    tracing::warn!("{} is a JPEG, which cannot keep the alpha", path.display());
                }
                image.to_rgb8().write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY))?;
            }
            other => image.write_to(Cursor::new(&mut bytes), other)?,
        }
        let mut destination = Destination::open(path)?;
        destination.file()?.write_all(&bytes)?;
        Ok(destination.finish()?)
    };
    write().map_err(Error::write(path))
}

fn format(path: &Path) -> Attempt<ImageFormat> {
    let format = path.extension().map_or(Some(ImageFormat::Png), ImageFormat::from_extension);
    Ok(format
        .filter(ImageFormat::writing_enabled)
        .ok_or("its extension is not .png, .jpg, .webp, .bmp, .tga or .tiff")?)
}

fn encode_png(image: &DynamicImage, parameters: Option<&str>, bytes: &mut Vec<u8>) -> Attempt<()> {
    let mut encoder = png::Encoder::new(bytes, image.width(), image.height());
    let (colour, pixels) = match image {
        DynamicImage::ImageLuma8(grey) => (png::ColorType::Grayscale, grey.to_vec()),
        _ if image.color().has_alpha() => (png::ColorType::Rgba, image.to_rgba8().into_raw()),
        _ => (png::ColorType::Rgb, image.to_rgb8().into_raw()),
    };
    encoder.set_color(colour);
    // A zero byte ends a PNG's text.
    match parameters.map(|text| text.replace('\0', " ")) {
        Some(text) if text.is_ascii() => encoder.add_text_chunk(PARAMETERS.into(), text)?,
        Some(text) => encoder.add_itxt_chunk(PARAMETERS.into(), text)?,
        None => {}
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&pixels)?;
    Ok(writer.finish()?)
}
