//! Writing pictures.

use std::error::Error as StdError;
use std::fs::OpenOptions;
use std::io::{self, Cursor, Write};
use std::path::{Path, PathBuf};

use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageFormat};
use tempfile::NamedTempFile;

use super::PARAMETERS;
use crate::error::{Error, Result};

const JPEG_QUALITY: u8 = 95;

type Attempt<T> = Result<T, Box<dyn StdError>>;

fn refuse(path: &Path) -> impl FnOnce(Box<dyn StdError>) -> Error {
    |problem| Error::Write { path: path.into(), problem: problem.to_string() }
}

/// Fails if [`save`] could not write to `path`. Changes nothing.
pub fn check_writable(path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    format(path).and_then(|_| Ok(Destination::open(path).map(drop)?)).map_err(refuse(path))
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
        Ok(Destination::open(path)?.write(&bytes)?)
    };
    write().map_err(refuse(path))
}

fn format(path: &Path) -> Attempt<ImageFormat> {
    let format = path.extension().map_or(Some(ImageFormat::Png), ImageFormat::from_extension);
    Ok(format
        .filter(ImageFormat::writing_enabled)
        .ok_or("its extension is not .png, .jpg, .webp, .bmp, .tga or .tiff")?)
}

fn encode_png(image: &DynamicImage, parameters: Option<&str>, bytes: &mut Vec<u8>) -> Attempt<()> {
    let mut encoder = png::Encoder::new(bytes, image.width(), image.height());
    let alpha = image.color().has_alpha();
    encoder.set_color(if alpha { png::ColorType::Rgba } else { png::ColorType::Rgb });
    match parameters {
        Some(text) if text.is_ascii() => encoder.add_text_chunk(PARAMETERS.into(), text.into())?,
        Some(text) => encoder.add_itxt_chunk(PARAMETERS.into(), text.into())?,
        None => {}
    }
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&if alpha { image.to_rgba8().into_raw() } else { image.to_rgb8().into_raw() })?;
    Ok(writer.finish()?)
}

enum Destination {
    /// A temporary file beside the target, which is renamed over it once complete.
    Replace(NamedTempFile, PathBuf),
    /// A device or pipe, which must not be replaced.
    Stream(PathBuf),
}

impl Destination {
    fn open(path: &Path) -> io::Result<Self> {
        let existing = match path.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other?),
        };
        if path.is_dir() || path.as_os_str().to_string_lossy().ends_with(std::path::is_separator) {
            return Err(io::Error::other("it is a folder: name a file"));
        }
        let mut builder = tempfile::Builder::new();
        let target = match existing {
            Some(metadata) if !metadata.is_file() => return Ok(Self::Stream(path.into())),
            Some(metadata) => {
                OpenOptions::new().write(true).open(path)?;
                builder.permissions(metadata.permissions());
                path.canonicalize()?
            }
            None => {
                #[cfg(unix)]
                builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
                std::path::absolute(path)?
            }
        };
        let folder = target.parent().filter(|folder| folder.is_dir());
        let folder = folder.ok_or_else(|| io::Error::other("its folder does not exist"))?;
        Ok(Self::Replace(builder.prefix(".rushlight").tempfile_in(folder)?, target))
    }

    fn write(self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Stream(path) => std::fs::write(path, bytes),
            Self::Replace(mut file, target) => {
                file.as_file_mut().write_all(bytes)?;
                file.as_file().sync_all()?;
                Ok(file.persist(target).map(drop)?)
            }
        }
    }
}
