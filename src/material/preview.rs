//! A material under one point light, shaded with glTF's metallic-roughness model.

use std::f32::consts::PI;

use image::imageops::FilterType;
use image::{Rgb, RgbImage};

use super::maps::Material;
use crate::picture::{resize_circular, to_linear, to_srgb};

type Vec3 = [f32; 3];

const MAX_TILE_SIZE: u32 = 512;
/// Above the upper left. The preview spans -1 to 1 in x and y.
const LIGHT_POSITION: Vec3 = [-0.7, 0.8, 1.3];
const CAMERA_POSITION: Vec3 = [0.0, 0.0, 3.0];
const LIGHT_INTENSITY: f32 = 3.0;
const AMBIENT_INTENSITY: f32 = 0.3;
const EXPOSURE: f32 = 1.2;
/// The reflectance of a dielectric at normal incidence.
const DIELECTRIC_F0: f32 = 0.04;

impl Material {
    /// Two by two tiles of it under one light, at most 1,024 pixels a side.
    pub fn preview(&self) -> RgbImage {
        let (width, height) = self.albedo.dimensions();
        let longest_side = width.max(height).max(MAX_TILE_SIZE);
        let width = (width * MAX_TILE_SIZE / longest_side).max(1);
        let height = (height * MAX_TILE_SIZE / longest_side).max(1);
        let size = (width, height);
        let albedo = resize_circular(&self.albedo, size, self.circular, FilterType::Triangle);
        let normal = resize_circular(&self.normal, size, self.circular, FilterType::Triangle);
        let orm = resize_circular(&self.orm(), size, self.circular, FilterType::Triangle);
        RgbImage::from_fn(2 * width, 2 * height, |x, y| {
            let position = [
                x as f32 / width as f32 - 1.0,
                1.0 - y as f32 / height as f32,
                0.0,
            ];
            let texel = (x % width, y % height);
            shade(position, albedo[texel], normal[texel], orm[texel])
        })
    }
}

fn shade(position: Vec3, Rgb(albedo): Rgb<u8>, Rgb(normal): Rgb<u8>, Rgb(orm): Rgb<u8>) -> Rgb<u8> {
    let [occlusion, roughness, metallic] = orm.map(|byte| f32::from(byte) / 255.0);
    let normal = normalize(normal.map(|byte| f32::from(byte) - 127.5));
    let light = direction(position, LIGHT_POSITION);
    let view = direction(position, CAMERA_POSITION);
    let half = normalize(std::array::from_fn(|axis| light[axis] + view[axis]));
    let n_dot_l = dot(normal, light).max(1e-3);
    let n_dot_v = dot(normal, view).max(1e-3);
    let n_dot_h = dot(normal, half).max(1e-3);
    let alpha_squared = roughness.max(0.1).powi(4);
    let distribution = ggx_distribution(n_dot_h, alpha_squared);
    let visibility =
        smith_visibility(n_dot_l, alpha_squared) * smith_visibility(n_dot_v, alpha_squared);
    Rgb(albedo.map(|byte| {
        let base_color = to_linear(byte);
        let diffuse = base_color * (1.0 - metallic);
        let f0 = DIELECTRIC_F0 + metallic * (base_color - DIELECTRIC_F0);
        let direct = LIGHT_INTENSITY * n_dot_l * (diffuse / PI + f0 * distribution * visibility);
        let ambient = AMBIENT_INTENSITY * occlusion * (diffuse + f0);
        to_srgb(1.0 - (-EXPOSURE * (direct + ambient)).exp())
    }))
}

fn ggx_distribution(n_dot_h: f32, alpha_squared: f32) -> f32 {
    alpha_squared / (PI * (n_dot_h * n_dot_h * (alpha_squared - 1.0) + 1.0).powi(2))
}

/// One direction's factor of the separable Smith visibility term.
fn smith_visibility(cosine: f32, alpha_squared: f32) -> f32 {
    (cosine + (alpha_squared + (1.0 - alpha_squared) * cosine * cosine).sqrt()).recip()
}

fn dot(a: Vec3, b: Vec3) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn normalize(vector: Vec3) -> Vec3 {
    let length = dot(vector, vector).sqrt().max(1e-6);
    vector.map(|component| component / length)
}

fn direction(from: Vec3, to: Vec3) -> Vec3 {
    normalize(std::array::from_fn(|axis| to[axis] - from[axis]))
}
