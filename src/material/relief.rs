//! Height, normals and occlusion, estimated from a picture's shading. Dark is taken for deep.

use image::imageops::{crop_imm, fast_blur};
use image::{GrayImage, ImageBuffer, Luma, Rgb, RgbImage};

use crate::picture::{to_linear, wrapped};

type Plane = ImageBuffer<Luma<f32>, Vec<f32>>;

/// The full range of heights, as a share of the picture's longer side.
const DEPTH: f32 = 0.02;

pub(super) struct Relief {
    /// From 0 to 1.
    height: Plane,
    wraps: [bool; 2],
}

/// A direction as a normal map's pixel, at unit length.
pub(super) fn encoded(direction: [f32; 3]) -> Rgb<u8> {
    let length = direction.iter().map(|part| part * part).sum::<f32>().sqrt();
    let unit = if length > 1e-6 { direction.map(|part| part / length) } else { [0.0, 0.0, 1.0] };
    Rgb(unit.map(|part| (127.5 * (part + 1.0)).round() as u8))
}

/// `reach` is a share of the longer side, so that a material's relief does not depend on its resolution.
fn blurred(plane: &Plane, reach: f32, [down, across]: [bool; 2]) -> Plane {
    let sigma = (reach * plane.width().max(plane.height()) as f32).max(0.6);
    let margins = [across, down].map(|wraps| u32::from(wraps) * (4.0 * sigma + 3.0) as u32);
    crop_imm(&fast_blur(&wrapped(plane, margins), sigma), margins[0], margins[1], plane.width(), plane.height())
        .to_image()
}

impl Relief {
    /// Bands of the lightness, the coarse ones counting most. The coarsest is left out, as it is mostly lighting.
    pub fn of(picture: &RgbImage, wraps: [bool; 2]) -> Self {
        let (width, height) = picture.dimensions();
        let luminance = |pixel: Rgb<u8>| {
            pixel
                .0
                .into_iter()
                .zip([0.2126, 0.7152, 0.0722])
                .map(|(level, share)| share * to_linear(level))
                .sum::<f32>()
        };
        let lightness = Plane::from_fn(width, height, |x, y| Luma([luminance(picture[(x, y)]).cbrt()]));
        let bands = [(0.003, 0.3), (0.008, 0.4), (0.02, 0.3), (0.12, -1.0)]
            .map(|(reach, weight)| (blurred(&lightness, reach, wraps), weight));
        let mut plane = Plane::from_fn(width, height, |x, y| {
            Luma([bands.iter().map(|(band, weight)| weight * band[(x, y)][0]).sum()])
        });
        // A flat picture stays flat, and a few very dark pixels do not set the range.
        let spread = (plane.iter().map(|value| f64::from(value * value)).sum::<f64>() / plane.len() as f64)
            .sqrt()
            .max(0.02) as f32;
        plane.iter_mut().for_each(|value| *value = 0.5 + 0.5 * (*value / (2.0 * spread)).tanh());
        Self { height: plane, wraps }
    }

    pub fn heights(&self) -> ImageBuffer<Luma<u16>, Vec<u16>> {
        ImageBuffer::from_fn(self.height.width(), self.height.height(), |x, y| {
            Luma([(65535.0 * self.height[(x, y)][0]).round() as u16])
        })
    }

    pub fn normals(&self) -> RgbImage {
        let (width, height) = self.height.dimensions();
        let around = |at: u32, len: u32, wraps| {
            if wraps { [(at + len - 1) % len, (at + 1) % len] } else { [at.saturating_sub(1), (at + 1).min(len - 1)] }
        };
        let steepness = DEPTH * width.max(height) as f32 / 2.0;
        RgbImage::from_fn(width, height, |x, y| {
            let ([left, right], [above, below]) = (around(x, width, self.wraps[1]), around(y, height, self.wraps[0]));
            let fall = |from, to| steepness * (self.height[from][0] - self.height[to][0]);
            encoded([fall((left, y), (right, y)), fall((x, below), (x, above)), 1.0])
        })
    }

    /// How far each pixel lies below its surroundings, near and far.
    pub fn occlusion(&self) -> GrayImage {
        let surroundings = [0.01, 0.04].map(|reach| blurred(&self.height, reach, self.wraps));
        GrayImage::from_fn(self.height.width(), self.height.height(), |x, y| {
            let depth: f32 =
                surroundings.iter().map(|level| (level[(x, y)][0] - self.height[(x, y)][0]).max(0.0)).sum();
            Luma([(255.0 * (-1.5 * depth).exp()).round() as u8])
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bright_spot_is_a_bump_whose_top_side_faces_up_even_across_the_edge() {
        let near = |at: u32| at.min(64 - at).pow(2);
        let relief = Relief::of(
            &RgbImage::from_fn(64, 64, |x, y| Rgb([if near(x) + near(y) < 36 { 220 } else { 90 }; 3])),
            [true; 2],
        );
        let (normals, occlusion) = (relief.normals(), relief.occlusion());
        assert!(normals[(0, 58)][1] > 140 && normals[(0, 6)][1] < 115, "Y is up");
        assert!(normals[(6, 0)][0] > 140 && normals[(58, 0)][0] < 115, "X is right");
        assert!(relief.heights()[(0, 0)][0] > 50_000 && occlusion[(0, 0)][0] > occlusion[(8, 0)][0]);
        assert!(normals[(32, 32)].0.iter().zip([127, 127, 255]).all(|(found, flat)| found.abs_diff(flat) <= 1));
    }
}
