//! A material under one lamp, shaded by glTF's metallic-roughness model.

use std::f32::consts::PI;

use image::imageops::FilterType;
use image::{Rgb, RgbImage};

use super::Material;
use crate::picture::{resize_wrapping, to_linear, to_srgb};

const LONGEST_TILE: u32 = 512;
/// Over the upper left, where the picture spans -1 to 1.
const LAMP: [f32; 3] = [-0.7, 0.8, 1.3];
const EYE: [f32; 3] = [0.0, 0.0, 3.0];

fn dot(a: [f32; 3], b: [f32; 3]) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn unit(vector: [f32; 3]) -> [f32; 3] {
    vector.map(|part| part / dot(vector, vector).sqrt().max(1e-6))
}

pub(super) fn lit(material: &Material) -> RgbImage {
    let (width, height) = material.albedo.dimensions();
    let [width, height] =
        [width, height].map(|side| (side * LONGEST_TILE / width.max(height).max(LONGEST_TILE)).max(1));
    let maps = [&material.albedo, &material.normal, &material.orm()]
        .map(|map| resize_wrapping(map, (width, height), material.wraps, FilterType::Triangle));
    RgbImage::from_fn(2 * width, 2 * height, |x, y| {
        let [albedo, normal, orm] = maps.each_ref().map(|map| map[(x % width, y % height)].0);
        let ([occlusion, roughness, metallic], normal) =
            (orm.map(|level| f32::from(level) / 255.0), unit(normal.map(|level| f32::from(level) - 127.5)));
        let here = [x as f32 / width as f32 - 1.0, 1.0 - y as f32 / height as f32, 0.0];
        let [light, view] = [LAMP, EYE].map(|to| unit(std::array::from_fn(|axis| to[axis] - here[axis])));
        let (half, spread) = (unit(std::array::from_fn(|axis| light[axis] + view[axis])), roughness.max(0.1).powi(4));
        let [to_light, to_view, to_half] = [light, view, half].map(|direction| dot(normal, direction).max(1e-3));
        let facets = spread / (PI * (to_half * to_half * (spread - 1.0) + 1.0).powi(2));
        let seen: f32 = [to_light, to_view]
            .iter()
            .map(|cosine| (cosine + (spread + (1.0 - spread) * cosine * cosine).sqrt()).recip())
            .product();
        Rgb(albedo.map(to_linear).map(|colour| {
            let (diffuse, mirror) = (colour * (1.0 - metallic), 0.04 + metallic * (colour - 0.04));
            let shade = 3.0 * to_light * (diffuse / PI + mirror * facets * seen) + 0.3 * occlusion * (diffuse + mirror);
            to_srgb(1.0 - (-1.2 * shade).exp())
        }))
    })
}
