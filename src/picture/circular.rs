//! Padding and resizing of images that tile.

use image::imageops::{self, FilterType};
use image::{ImageBuffer, Pixel};

use crate::ops::Circular;

type Image<P> = ImageBuffer<P, Vec<<P as Pixel>::Subpixel>>;

/// Adds `pad_x` columns and `pad_y` rows on each side, taken from the opposite side.
fn pad_circular<P: Pixel>(image: &Image<P>, pad_x: u32, pad_y: u32) -> Image<P> {
    let (width, height) = image.dimensions();
    ImageBuffer::from_fn(width + 2 * pad_x, height + 2 * pad_y, |x, y| {
        let source_x = (x + width - pad_x % width) % width;
        let source_y = (y + height - pad_y % height) % height;
        image[(source_x, source_y)]
    })
}

/// Resizes an image so that it still tiles along its circular axes.
pub(crate) fn resize_circular<P: Pixel + 'static>(
    image: &Image<P>,
    (width, height): (u32, u32),
    circular: Circular,
    filter: FilterType,
) -> Image<P> {
    let pad_x = ResizePadding::new(image.width(), width, circular.x);
    let pad_y = ResizePadding::new(image.height(), height, circular.y);
    let padded = pad_circular(image, pad_x.source, pad_y.source);
    let padded_width = width + 2 * pad_x.target;
    let padded_height = height + 2 * pad_y.target;
    let resized = imageops::resize(&padded, padded_width, padded_height, filter);
    imageops::crop_imm(&resized, pad_x.target, pad_y.target, width, height).to_image()
}

/// The padding along one axis, in pixels before and after resizing.
#[derive(Default)]
struct ResizePadding {
    source: u32,
    target: u32,
}

impl ResizePadding {
    /// The least that covers the filter's support, and is a whole number of pixels at both sizes.
    fn new(source_len: u32, target_len: u32, circular: bool) -> Self {
        if !circular || source_len == target_len {
            return Self::default();
        }
        let support = (3 * source_len.div_ceil(target_len)).min(source_len);
        for source in support..source_len {
            let scaled = u64::from(source) * u64::from(target_len);
            if scaled.is_multiple_of(u64::from(source_len)) {
                let target = (scaled / u64::from(source_len)) as u32;
                return Self { source, target };
            }
        }
        Self {
            source: source_len,
            target: target_len,
        }
    }
}
