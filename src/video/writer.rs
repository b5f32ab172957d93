//! Writing a video's frames to a file or a stream.

use std::error::Error as StdError;
use std::io::Write;
use std::path::{Path, PathBuf};

use image::DynamicImage;

use super::flipbook::{self, Flipbook};
use super::frame::Frame;
use super::y4m_stream::{self, Flushing};
use crate::destination::Destination;
use crate::error::{Error, Result};
use crate::picture::{self, MAX_SIDE};

/// GIF counts hundredths of a second, and players slow down a frame that is shorter than two.
const MAX_GIF_FPS: u32 = 50;
const MAX_WEBP_SIDE: u32 = 16_383;
/// A GIF frame's palette is fitted to about this many of its pixels.
const PALETTE_SAMPLES: u32 = 30_000;

type Failure = Box<dyn StdError>;
type Stream = Box<dyn Write + Send>;

/// A kind of video file. The animated ones play in a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum VideoFormat {
    /// Animated WebP, without loss.
    WebP,
    /// GIF, with 256 colours in each frame, at up to 50 frames a second.
    Gif,
    /// Animated PNG, which also keeps the settings.
    Apng,
    /// Uncompressed YUV 4:4:4, which ffmpeg reads.
    Y4m,
    /// One picture of all frames, and beside it a `.json` table of them.
    Flipbook,
}

impl VideoFormat {
    /// The one that a file's extension names. A flipbook has none of its own.
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        match extension.to_str() {
            Some("webp") => Ok(Self::WebP),
            Some("gif") => Ok(Self::Gif),
            Some("png" | "apng") => Ok(Self::Apng),
            Some("y4m") => Ok(Self::Y4m),
            _ => Err(Error::write(path)(
                "its extension is not .webp, .gif, .png, .apng or .y4m: for other formats, give Y4M \
                 to ffmpeg",
            )),
        }
    }

    /// Whether all frames stay in RAM until the last, in some form.
    pub(crate) fn keeps_frames(self) -> bool {
        matches!(self, Self::WebP | Self::Flipbook)
    }

    /// Fails if it cannot hold such a video.
    pub(crate) fn check(self, size: (u32, u32), count: u32, fps: u32) -> Result<()> {
        let (width, height) = size;
        let (columns, rows) = flipbook::grid(count, size);
        let (name, problem) = match self {
            Self::Gif if fps > MAX_GIF_FPS => (
                "fps",
                format!("a GIF is limited to {MAX_GIF_FPS} frames a second"),
            ),
            Self::WebP if width.max(height) > MAX_WEBP_SIDE => (
                "output",
                format!("a WebP's side is limited to {MAX_WEBP_SIDE}"),
            ),
            Self::Flipbook if (columns * width).max(rows * height) > MAX_SIDE => {
                let size = format!("{}x{}", columns * width, rows * height);
                (
                    "flipbook",
                    format!("it would be {size}, and a side is limited to {MAX_SIDE}"),
                )
            }
            _ => return Ok(()),
        };
        Err(Error::setting(name, problem))
    }
}

enum Encoder {
    WebP(Box<webp_animation::Encoder>),
    Gif(gif::Encoder<Stream>),
    Apng(png::Writer<Stream>),
    Y4m(y4m::Encoder<Flushing<Stream>>),
    Flipbook(Flipbook),
}

/// Where a video goes. See [`Engine::save_video`](crate::Engine::save_video).
///
/// A file appears once its last frame is written. Until then an earlier file of its name is unchanged.
pub struct VideoWriter {
    format: VideoFormat,
    path: PathBuf,
    /// `None` for a stream, and for a flipbook, which is written at its end.
    destination: Option<Destination>,
    stream: Option<Stream>,
}

impl VideoWriter {
    /// Fails at once if the file could not be written.
    pub fn create(path: impl Into<PathBuf>, format: VideoFormat) -> Result<Self> {
        let mut writer = Self {
            format,
            path: path.into(),
            destination: None,
            stream: None,
        };
        let path = &writer.path;
        if format == VideoFormat::Flipbook {
            picture::check_writable(path)?;
            Destination::open(&Self::table_path(path)).map_err(Error::write(path))?;
        } else {
            let destination = writer
                .destination
                .insert(Destination::open(path).map_err(Error::write(path))?);
            writer.stream = Some(Box::new(destination.file().map_err(Error::write(path))?));
        }
        Ok(writer)
    }

    /// Y4M on any stream, such as a pipe to ffmpeg.
    pub fn y4m(stream: impl Write + Send + 'static) -> Self {
        Self {
            format: VideoFormat::Y4m,
            path: "the stream".into(),
            destination: None,
            stream: Some(Box::new(stream)),
        }
    }

    /// Where the table of the flipbook at `path` goes.
    pub fn table_path(path: &Path) -> PathBuf {
        path.with_extension("json")
    }

    pub(crate) fn format(&self) -> VideoFormat {
        self.format
    }

    /// The function that takes each of a video's frames in order, and finishes with the last.
    pub(crate) fn into_sink(mut self) -> impl FnMut(&Frame) -> Result<()> {
        let mut encoder = None;
        move |frame| {
            let path = self.path.clone();
            let mut started = match encoder.take() {
                Some(started) => started,
                None => self.start(frame).map_err(Error::write(&path))?,
            };
            started.add(frame).map_err(Error::write(&path))?;
            if frame.is_last() {
                return self.finish(started, frame);
            }
            encoder = Some(started);
            Ok(())
        }
    }

    fn take_stream(&mut self) -> Result<Stream, Failure> {
        Ok(self.stream.take().ok_or("it was written already")?)
    }

    fn start(&mut self, first: &Frame) -> Result<Encoder, Failure> {
        let (width, height) = first.image.dimensions();
        Ok(match self.format {
            VideoFormat::WebP => {
                Encoder::WebP(webp_animation::Encoder::new((width, height))?.into())
            }
            VideoFormat::Gif => {
                let mut encoder = gif::Encoder::new(
                    self.take_stream()?,
                    width.try_into()?,
                    height.try_into()?,
                    &[],
                )?;
                encoder.set_repeat(gif::Repeat::Infinite)?;
                Encoder::Gif(encoder)
            }
            VideoFormat::Apng => {
                let mut encoder = png::Encoder::new(self.take_stream()?, width, height);
                encoder.set_color(png::ColorType::Rgb);
                encoder.set_animated(first.count, 0)?;
                encoder.set_frame_delay(1, first.fps.try_into()?)?;
                picture::add_parameters(&mut encoder, &first.parameters)?;
                Encoder::Apng(encoder.write_header()?)
            }
            VideoFormat::Y4m => Encoder::Y4m(y4m_stream::start(
                self.take_stream()?,
                &first.image,
                first.fps,
            )?),
            VideoFormat::Flipbook => Encoder::Flipbook(Flipbook::new(first)),
        })
    }

    fn finish(&mut self, encoder: Encoder, last: &Frame) -> Result<()> {
        let path = self.path.clone();
        let finish = || -> Result<(), Failure> {
            match encoder {
                Encoder::WebP(encoder) => {
                    let [_, end] = last.span(1000);
                    self.take_stream()?
                        .write_all(&encoder.finalize(end.try_into()?)?)?;
                }
                Encoder::Gif(encoder) => drop(encoder.into_inner()?),
                Encoder::Apng(encoder) => encoder.finish()?,
                Encoder::Y4m(_) => {}
                Encoder::Flipbook(flipbook) => save_flipbook(flipbook, &self.path, last)?,
            }
            Ok(self
                .destination
                .take()
                .map_or(Ok(()), Destination::finish)?)
        };
        finish().map_err(Error::write(&path))
    }
}

impl std::fmt::Debug for VideoWriter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "VideoWriter({:?}, {:?})", self.format, self.path)
    }
}

impl Encoder {
    fn add(&mut self, frame: &Frame) -> Result<(), Failure> {
        let image = &frame.image;
        match self {
            Self::WebP(encoder) => {
                let [start, _] = frame.span(1000);
                encoder.add_frame(
                    &DynamicImage::from(image.clone()).into_rgba8(),
                    start.try_into()?,
                )?;
            }
            Self::Gif(encoder) => {
                let [start, end] = frame.span(100);
                let mut paletted = gif::Frame::from_rgb_speed(
                    image.width().try_into()?,
                    image.height().try_into()?,
                    image,
                    (image.width() * image.height() / PALETTE_SAMPLES).clamp(1, 30) as i32,
                );
                paletted.delay = (end - start).try_into()?;
                encoder.write_frame(&paletted)?;
            }
            Self::Apng(encoder) => encoder.write_image_data(image)?,
            Self::Y4m(encoder) => y4m_stream::write(encoder, image)?,
            Self::Flipbook(flipbook) => flipbook.add(frame),
        }
        Ok(())
    }
}

/// The table is put in place only once the picture is.
fn save_flipbook(flipbook: Flipbook, path: &Path, last: &Frame) -> Result<(), Failure> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let mut table = Destination::open(&VideoWriter::table_path(path))?;
    table
        .file()?
        .write_all(format!("{:#}\n", flipbook.table(&name, last.fps)).as_bytes())?;
    picture::save(&flipbook.atlas.into(), path, Some(&last.parameters))?;
    Ok(table.finish()?)
}
