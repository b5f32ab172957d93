//! Reading images and their generation settings.

use std::error::Error as StdError;
use std::fs::File;
use std::io::{BufReader, Cursor};
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::error::{Error, Result};

/// The maximum width and height of an image, whether read or generated.
pub const MAX_SIDE: u32 = 16_384;

/// Enough for the largest image with four 16-bit channels.
const MAX_BYTES: u64 = 9 * MAX_SIDE as u64 * MAX_SIDE as u64;

/// The keyword of the PNG text chunk that holds an image's generation settings.
pub(super) const PARAMETERS_KEYWORD: &str = "parameters";

/// Reads a PNG, JPEG, WebP, BMP, TIFF or TGA file, and applies its EXIF orientation.
///
/// The format is detected from the contents. TGA has no signature, so it needs its extension.
pub fn open(path: impl AsRef<Path>) -> Result<DynamicImage> {
    let path = path.as_ref();
    let reader = ImageReader::open(path)
        .and_then(ImageReader::with_guessed_format)
        .map_err(Error::read(path))?;
    decode(reader, path).map_err(|error| decode_error(path, error))
}

/// The `parameters` text of a PNG, in which this and other programs keep an image's settings.
pub fn parameters(path: impl AsRef<Path>) -> Result<Option<String>> {
    let path = path.as_ref();
    let file = File::open(path).map_err(Error::read(path))?;
    read_parameters(file).map_err(|error| decode_error(path, error))
}

fn decode_error(path: &Path, error: Box<dyn StdError>) -> Error {
    Error::Picture {
        path: path.into(),
        problem: error.to_string(),
    }
}

fn decode(
    mut reader: ImageReader<BufReader<File>>,
    path: &Path,
) -> Result<DynamicImage, Box<dyn StdError>> {
    let format = reader.format();
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if width.max(height) > MAX_SIDE || decoder.total_bytes() > MAX_BYTES {
        let problem = format!("it is {width}x{height}, and the limit is {MAX_SIDE} pixels a side");
        return Err(problem.into());
    }
    let orientation = decoder.orientation()?;
    if format == Some(ImageFormat::Jpeg) {
        check_jpeg(path)?;
    }
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// `image` fills the missing part of a truncated JPEG with grey. Its decoder's strict mode fails.
fn check_jpeg(path: &Path) -> Result<(), Box<dyn StdError>> {
    let options = DecoderOptions::default().set_strict_mode(true);
    let bytes = Cursor::new(std::fs::read(path)?);
    JpegDecoder::new_with_options(bytes, options)
        .decode()
        .map_err(|error| format!("the JPEG is truncated or corrupt: {error}"))?;
    Ok(())
}

fn read_parameters(file: File) -> Result<Option<String>, Box<dyn StdError>> {
    let mut reader = png::Decoder::new(BufReader::new(file)).read_info()?;
    // Text chunks may follow the pixels.
    reader.finish()?;
    let info = reader.info();
    for chunk in &info.utf8_text {
        if chunk.keyword == PARAMETERS_KEYWORD {
            return Ok(Some(chunk.get_text()?));
        }
    }
    for chunk in &info.uncompressed_latin1_text {
        if chunk.keyword == PARAMETERS_KEYWORD {
            return Ok(Some(chunk.text.clone()));
        }
    }
    Ok(None)
}
