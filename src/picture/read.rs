//! Reading images and their generation settings.

use std::error::Error as StdError;
use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::{Path, PathBuf};

use image::metadata::Orientation;
use image::{DynamicImage, ExtendedColorType, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::decoded::{DecodeResult, Decoded, Inks, MAX_SIDE, Samples, check_size};
use super::{gpu_texture, jpeg};
use crate::error::{Error, Result};

/// Enough for the largest image with four 16-bit channels.
const MAX_BYTES: u64 = 9 * MAX_SIDE as u64 * MAX_SIDE as u64;
/// Enough of a file to tell its format by.
const SIGNATURE_BYTES: u64 = 32;

/// The keyword of the PNG text chunk that holds an image's generation settings.
pub(super) const PARAMETERS_KEYWORD: &str = "parameters";

/// Reads a PNG, JPEG, WebP, GIF, BMP, TIFF, TGA, DDS or KTX2 file. It applies the EXIF orientation,
/// and converts the colours of an ICC profile to sRGB.
///
/// The format is detected from the contents. TGA has no signature, so it needs its extension.
pub fn open(path: impl AsRef<Path>) -> Result<DynamicImage> {
    PictureFile::open(path)?.into_image()
}

/// [`open`] for a picture whose values are data and not colours, such as a mask, a depth map or a
/// normal map. Its ICC profile is not applied.
pub fn open_data(path: impl AsRef<Path>) -> Result<DynamicImage> {
    PictureFile::open(path)?.into_data()
}

/// A picture's bytes, still to be decoded. It serves for one that comes from a stream.
#[derive(Clone, Debug)]
pub struct PictureFile {
    name: PathBuf,
    bytes: Vec<u8>,
}

impl PictureFile {
    /// Reads a file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::read(path, File::open(path).map_err(Error::read(path))?)
    }

    /// Reads a stream to its end, unless its start shows that it is no picture. Errors call it `name`.
    pub fn read(name: impl Into<PathBuf>, stream: impl Read) -> Result<Self> {
        let name = name.into();
        let mut stream = stream.take(SIGNATURE_BYTES);
        let mut bytes = Vec::new();
        stream.read_to_end(&mut bytes).map_err(Error::read(&name))?;
        if bytes.starts_with(gpu_texture::KTX2_MAGIC) || format_of(&bytes, &name).is_ok() {
            stream.set_limit(MAX_BYTES);
            stream.read_to_end(&mut bytes).map_err(Error::read(&name))?;
        }
        Ok(Self { name, bytes })
    }

    /// See [`open`].
    pub fn into_image(self) -> Result<DynamicImage> {
        self.decode(|decoded| {
            let unusable = |error| format!("its colour profile cannot be used: {error}").into();
            decoded.into_srgb().map_err(unusable)
        })
    }

    /// See [`open_data`].
    pub fn into_data(self) -> Result<DynamicImage> {
        self.decode(|decoded| Ok(decoded.into_raw()))
    }

    /// See [`parameters`].
    pub fn parameters(&self) -> Result<Option<String>> {
        read_parameters(Cursor::new(&self.bytes)).map_err(|error| decode_error(&self.name, error))
    }

    fn decode(
        self,
        interpret: impl FnOnce(Decoded) -> DecodeResult<DynamicImage>,
    ) -> Result<DynamicImage> {
        let image = decode(self.bytes, &self.name).and_then(|decoded| {
            let orientation = decoded.orientation;
            let mut image = interpret(decoded)?;
            image.apply_orientation(orientation);
            Ok(image)
        });
        image.map_err(|error| decode_error(&self.name, error))
    }
}

fn format_of(bytes: &[u8], path: &Path) -> image::ImageResult<ImageFormat> {
    image::guess_format(bytes).or_else(|_| ImageFormat::from_path(path))
}

/// The `parameters` text of a PNG, in which this and other programs keep an image's settings.
pub fn parameters(path: impl AsRef<Path>) -> Result<Option<String>> {
    let path = path.as_ref();
    let file = File::open(path).map_err(Error::read(path))?;
    read_parameters(BufReader::new(file)).map_err(|error| decode_error(path, error))
}

fn decode_error(path: &Path, error: Box<dyn StdError>) -> Error {
    Error::Picture {
        path: path.into(),
        problem: error.to_string(),
    }
}

fn decode(bytes: Vec<u8>, path: &Path) -> DecodeResult<Decoded> {
    let texture = if bytes.starts_with(gpu_texture::KTX2_MAGIC) {
        gpu_texture::decode_ktx2(&bytes)?
    } else {
        match format_of(&bytes, path)? {
            ImageFormat::Dds => gpu_texture::decode_dds(&bytes)?,
            ImageFormat::Jpeg => return jpeg::decode(bytes),
            format => return decode_with_image_crate(&bytes, format),
        }
    };
    Ok(Decoded {
        samples: Samples::Light(texture),
        icc_profile: None,
        orientation: Orientation::NoTransforms,
    })
}

fn decode_with_image_crate(bytes: &[u8], format: ImageFormat) -> DecodeResult<Decoded> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    if decoder.total_bytes() > MAX_BYTES {
        return Err("it is larger than any picture of 16 bits a channel".into());
    }
    Ok(Decoded {
        orientation: decoder.orientation()?,
        icc_profile: match format {
            ImageFormat::Tiff => tiff_profile(bytes),
            _ => decoder.icc_profile()?,
        },
        samples: match decoder.original_color_type() {
            ExtendedColorType::Cmyk8 | ExtendedColorType::Cmyk16 => {
                Samples::Inks(decode_tiff_inks(bytes, width, height)?)
            }
            _ => Samples::Light(DynamicImage::from_decoder(decoder)?),
        },
    })
}

/// `image` drops a TIFF's profile if it is large beside the pixels.
fn tiff_profile(bytes: &[u8]) -> Option<Vec<u8>> {
    let mut decoder = tiff::decoder::Decoder::new(Cursor::new(bytes)).ok()?;
    decoder.get_tag_u8_vec(tiff::tags::Tag::IccProfile).ok()
}

/// `image` gives a CMYK TIFF's pixels only as RGB, without regard to its profile.
fn decode_tiff_inks(bytes: &[u8], width: u32, height: u32) -> DecodeResult<Inks> {
    use tiff::decoder::{Decoder, DecodingResult, Limits};

    let mut decoder = Decoder::new(Cursor::new(bytes))?.with_limits(Limits::unlimited());
    let inks = match decoder.read_image()? {
        DecodingResult::U8(inks) => inks,
        DecodingResult::U16(inks) => inks.iter().map(|ink| (ink >> 8) as u8).collect(),
        _ => Vec::new(),
    };
    Ok(Inks::from_raw(width, height, inks).ok_or("its inks are stored in an unusual way")?)
}

pub(crate) fn read_parameters(
    png: impl BufRead + Seek,
) -> Result<Option<String>, Box<dyn StdError>> {
    let mut reader = png::Decoder::new(png).read_info()?;
    // Text chunks may follow the pixels.
    reader.finish()?;
    let info = reader.info();
    for chunk in &info.utf8_text {
        if chunk.keyword == PARAMETERS_KEYWORD {
            return Ok(Some(chunk.get_text()?));
        }
    }
    for chunk in &info.compressed_latin1_text {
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
