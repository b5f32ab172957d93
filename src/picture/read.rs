//! Reading pictures and their settings.

use std::error::Error as StdError;
use std::fs::File;
use std::io::{BufReader, Cursor};
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{MAX_SIDE, PARAMETERS};
use crate::error::{Error, Result};

/// Room for the largest picture with four 16-bit channels.
const MAX_BYTES: u64 = 9 * MAX_SIDE as u64 * MAX_SIDE as u64;

fn refuse(path: &Path) -> impl FnOnce(Box<dyn StdError>) -> Error {
    |problem| Error::Picture { path: path.into(), problem: problem.to_string() }
}

/// Reads a PNG, JPEG, WebP, BMP, TIFF or TGA file, turned upright as its EXIF data says.
///
/// The format is told from the contents; TGA, which has no signature, from the extension.
pub fn open(path: impl AsRef<Path>) -> Result<DynamicImage> {
    let path = path.as_ref();
    let reader = ImageReader::open(path).and_then(ImageReader::with_guessed_format).map_err(Error::read(path))?;
    decode(reader, path).map_err(refuse(path))
}

fn decode(mut reader: ImageReader<BufReader<File>>, path: &Path) -> Result<DynamicImage, Box<dyn StdError>> {
    let (format, mut limits) = (reader.format(), Limits::default());
    limits.max_alloc = Some(MAX_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    if width.max(height) > MAX_SIDE || decoder.total_bytes() > MAX_BYTES {
        return Err(format!("it is {width}x{height}, and the limit is {MAX_SIDE} pixels a side").into());
    }
    let orientation = decoder.orientation()?;
    if format == Some(ImageFormat::Jpeg) {
        // `image` fills in what a JPEG lacks with grey. Its decoder's strict mode reports it.
        let options = DecoderOptions::default().set_strict_mode(true);
        let whole = JpegDecoder::new_with_options(Cursor::new(std::fs::read(path)?), options).decode();
        whole.map_err(|error| format!("the JPEG is cut short or corrupt: {error}"))?;
    }
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// The `parameters` text of a PNG, in which this and other programs keep a picture's settings.
pub fn parameters(path: impl AsRef<Path>) -> Result<Option<String>> {
    let path = path.as_ref();
    let file = File::open(path).map_err(Error::read(path))?;
    let read = || -> Result<_, Box<dyn StdError>> {
        let mut reader = png::Decoder::new(BufReader::new(file)).read_info()?;
        reader.finish()?;
        let info = reader.info();
        let unicode = info.utf8_text.iter().find(|text| text.keyword == PARAMETERS).map(|text| text.get_text());
        let latin = info.uncompressed_latin1_text.iter().find(|text| text.keyword == PARAMETERS);
        Ok(unicode.transpose()?.or_else(|| latin.map(|text| text.text.clone())))
    };
    read().map_err(refuse(path))
}
