//! YUV4MPEG2, the uncompressed stream that ffmpeg reads from a pipe.

use std::io::{self, Write};

use image::{Rgb, RgbImage};

/// From 8-bit RGB to Y′, Cb and Cr, by BT.601 in the limited range. Players assume that of this format.
const MATRIX: [([f32; 3], f32); 3] = [
    ([65.481, 128.553, 24.966], 16.0),
    ([-37.797, -74.203, 112.0], 128.0),
    ([112.0, -93.786, -18.214], 128.0),
];

/// Passes each frame on at once, since the encoder has no way to flush.
pub(super) struct Flushing<W>(W);

impl<W: Write> Write for Flushing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.flush().map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Chroma is not subsampled.
pub(super) fn start<W: Write>(
    out: W,
    image: &RgbImage,
    fps: u32,
) -> Result<y4m::Encoder<Flushing<W>>, y4m::Error> {
    let rate = y4m::Ratio::new(fps as usize, 1);
    y4m::encode(image.width() as usize, image.height() as usize, rate)
        .with_colorspace(y4m::Colorspace::C444)
        .write_header(Flushing(out))
}

pub(super) fn write(
    encoder: &mut y4m::Encoder<impl Write>,
    image: &RgbImage,
) -> Result<(), y4m::Error> {
    let planes = MATRIX.map(|(weights, offset)| {
        let level = |Rgb(color): &Rgb<u8>| {
            let terms = color
                .iter()
                .zip(weights)
                .map(|(&level, weight)| weight * f32::from(level));
            (offset + terms.sum::<f32>() / 255.0).round() as u8
        };
        Vec::from_iter(image.pixels().map(level))
    });
    encoder.write_frame(&y4m::Frame::new(planes.each_ref().map(Vec::as_slice), None))
}
