//! Height, normals and ambient occlusion, estimated from an image's shading. Darker is deeper.

use image::imageops::{crop_imm, fast_blur};
use image::{GrayImage, ImageBuffer, Luma, Rgb, RgbImage};

use super::normal::encode_normal;
use crate::ops::Circular;
use crate::picture::{pad_circular, to_linear};

type Gray32FImage = ImageBuffer<Luma<f32>, Vec<f32>>;

/// The full range of heights, as a fraction of the image's longer side.
const HEIGHT_SCALE: f32 = 0.02;

/// The relative radius and the weight of each blur of the lightness that adds up to the height. The
/// result is a band-pass filter that favours coarse detail. The coarsest band is subtracted,
/// because it is mostly lighting.
const HEIGHT_BLURS: [(f32, f32); 4] = [(0.003, 0.3), (0.008, 0.4), (0.02, 0.3), (0.12, -1.0)];

pub(super) struct HeightField {
    /// From 0 to 1.
    heights: Gray32FImage,
    circular: Circular,
}

impl HeightField {
    pub fn from_shading(image: &RgbImage, circular: Circular) -> Self {
        let (width, height) = image.dimensions();
        let lightness = Gray32FImage::from_fn(width, height, |x, y| {
            Luma([luminance(image[(x, y)]).cbrt()])
        });
        let mut heights = Gray32FImage::new(width, height);
        for (radius, weight) in HEIGHT_BLURS {
            let blurred = blur(&lightness, radius, circular);
            for (sum, value) in heights.iter_mut().zip(blurred.iter()) {
                *sum += weight * value;
            }
        }
        // The floor keeps a flat image flat. With tanh, a few outliers do not set the range.
        let sum_of_squares: f64 = heights.iter().map(|value| f64::from(value * value)).sum();
        let rms = (sum_of_squares / heights.len() as f64).sqrt().max(0.02) as f32;
        for value in heights.iter_mut() {
            *value = 0.5 + 0.5 * (*value / (2.0 * rms)).tanh();
        }
        Self { heights, circular }
    }

    fn at(&self, x: u32, y: u32) -> f32 {
        self.heights[(x, y)][0]
    }

    pub fn height_map(&self) -> ImageBuffer<Luma<u16>, Vec<u16>> {
        ImageBuffer::from_fn(self.heights.width(), self.heights.height(), |x, y| {
            Luma([(65535.0 * self.at(x, y)).round() as u16])
        })
    }

    /// From central differences, with X right and Y up.
    pub fn normal_map(&self) -> RgbImage {
        let (width, height) = self.heights.dimensions();
        let scale = HEIGHT_SCALE * width.max(height) as f32 / 2.0;
        RgbImage::from_fn(width, height, |x, y| {
            let (left, right) = neighbors(x, width, self.circular.x);
            let (above, below) = neighbors(y, height, self.circular.y);
            let normal_x = scale * (self.at(left, y) - self.at(right, y));
            let normal_y = scale * (self.at(x, below) - self.at(x, above));
            encode_normal([normal_x, normal_y, 1.0])
        })
    }

    /// From how far each pixel lies below its near and its far surroundings.
    pub fn occlusion_map(&self) -> GrayImage {
        let near = blur(&self.heights, 0.01, self.circular);
        let far = blur(&self.heights, 0.04, self.circular);
        GrayImage::from_fn(self.heights.width(), self.heights.height(), |x, y| {
            let below_near = (near[(x, y)][0] - self.at(x, y)).max(0.0);
            let below_far = (far[(x, y)][0] - self.at(x, y)).max(0.0);
            let visibility = (-1.5 * (below_near + below_far)).exp();
            Luma([(255.0 * visibility).round() as u8])
        })
    }
}

/// With the weights of Rec. 709.
fn luminance(Rgb([red, green, blue]): Rgb<u8>) -> f32 {
    0.2126 * to_linear(red) + 0.7152 * to_linear(green) + 0.0722 * to_linear(blue)
}

/// The indices before and after `index`, on an axis of `len` pixels.
fn neighbors(index: u32, len: u32, circular: bool) -> (u32, u32) {
    if circular {
        ((index + len - 1) % len, (index + 1) % len)
    } else {
        (index.saturating_sub(1), (index + 1).min(len - 1))
    }
}

/// A Gaussian blur. `radius` is a fraction of the longer side, so that a material's height does not
/// depend on its resolution.
fn blur(image: &Gray32FImage, radius: f32, circular: Circular) -> Gray32FImage {
    let (width, height) = image.dimensions();
    let sigma = (radius * width.max(height) as f32).max(0.6);
    let padding = (4.0 * sigma + 3.0) as u32;
    let pad_x = if circular.x { padding } else { 0 };
    let pad_y = if circular.y { padding } else { 0 };
    let blurred = fast_blur(&pad_circular(image, pad_x, pad_y), sigma);
    crop_imm(&blurred, pad_x, pad_y, width, height).to_image()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bright_spot_is_a_bump_whose_top_side_faces_up_even_across_the_edge() {
        // The spot is centred on the corner, so it lies across both edges.
        let image = RgbImage::from_fn(64, 64, |x, y| {
            let distance_squared = x.min(64 - x).pow(2) + y.min(64 - y).pow(2);
            let gray = if distance_squared < 36 { 220 } else { 90 };
            Rgb([gray; 3])
        });
        let field = HeightField::from_shading(&image, Circular { x: true, y: true });
        let normals = field.normal_map();
        assert!(normals[(0, 58)][1] > 140, "Y is up");
        assert!(normals[(0, 6)][1] < 115, "Y is up");
        assert!(normals[(6, 0)][0] > 140, "X is right");
        assert!(normals[(58, 0)][0] < 115, "X is right");
        assert!(field.height_map()[(0, 0)][0] > 50_000);
        let occlusion = field.occlusion_map();
        assert!(occlusion[(0, 0)][0] > occlusion[(8, 0)][0]);
        let Rgb(far_from_spot) = normals[(32, 32)];
        for (actual, flat) in far_from_spot.into_iter().zip([127, 127, 255]) {
            assert!(actual.abs_diff(flat) <= 1);
        }
    }
}
