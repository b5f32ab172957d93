//! A material under low light from four sides, shaded with glTF's metallic-roughness model.

use std::f32::consts::PI;

use image::{Rgb, RgbImage};

use super::export::MapKind;
use super::guided::dot;
use super::maps::Material;
use crate::error::Result;
use crate::picture::raster::{Kernel, Raster, limited, to_unit};
use crate::picture::{to_linear, to_srgb};
use crate::progress::Monitor;

type Vec3 = [f32; 3];

const MAX_TILE_SIZE: u32 = 512;
/// Towards the light of each quarter, row by row. Each shines in from its own corner, 33° high.
const LIGHTS: [Vec3; 4] = [
    [-1.0, 1.0, 0.92],
    [1.0, 1.0, 0.92],
    [-1.0, -1.0, 0.92],
    [1.0, -1.0, 0.92],
];
/// The preview spans -1 to 1 in x and y.
const CAMERA_POSITION: Vec3 = [0.0, 0.0, 2.5];
const LIGHT_INTENSITY: f32 = 5.0;
const AMBIENT_INTENSITY: f32 = 0.25;
const EXPOSURE: f32 = 1.2;
/// The reflectance of a dielectric at normal incidence.
const DIELECTRIC_F0: f32 = 0.04;

impl Material {
    /// Two by two tiles of it, at most 1,024 pixels a side. Each quarter is lit from its own corner,
    /// and any seam runs through the middle of a quarter.
    pub fn preview(&self) -> RgbImage {
        let monitor = Monitor::default();
        // It fails only when it is cancelled.
        self.render(self.raster(&monitor)).unwrap_or_default()
    }

    pub(super) fn render(&self, raster: Raster) -> Result<RgbImage> {
        let size = self.albedo.dimensions();
        let (width, height) = limited(size, MAX_TILE_SIZE);
        let reduced = |kind, decode: fn(u8) -> f32| {
            let source = |x, y| {
                let [channels @ .., _] = self.texel(kind, x, y);
                channels.map(decode)
            };
            raster.filtered(Kernel::Triangle, size, source, (width, height))
        };
        let albedo = reduced(MapKind::Albedo, to_linear)?;
        let normal = reduced(MapKind::Normal, to_unit)?;
        let orm = reduced(MapKind::Orm, to_unit)?;
        let shift_x = u32::from(self.circular.x) * width / 2;
        let shift_y = u32::from(self.circular.y) * height / 2;
        raster.image((2 * width, 2 * height), |x, y| {
            let position = [
                x as f32 / width as f32 - 1.0,
                1.0 - y as f32 / height as f32,
                0.0,
            ];
            let light = normalize(LIGHTS[(y / height * 2 + x / width) as usize]);
            let view = direction(position, CAMERA_POSITION);
            let texel = ((x + shift_x) % width, (y + shift_y) % height);
            shade(light, view, albedo[texel], normal[texel], orm[texel])
        })
    }
}

fn shade(light: Vec3, view: Vec3, albedo: Vec3, normal: Vec3, orm: Vec3) -> Rgb<u8> {
    let [occlusion, roughness, metallic] = orm;
    let normal = normalize(normal.map(|channel| channel - 0.5));
    let half = normalize(std::array::from_fn(|axis| light[axis] + view[axis]));
    let n_dot_l = dot(normal, light).max(1e-3);
    let n_dot_v = dot(normal, view).max(1e-3);
    let n_dot_h = dot(normal, half).max(1e-3);
    let alpha_squared = roughness.max(0.1).powi(4);
    let distribution = ggx_distribution(n_dot_h, alpha_squared);
    let visibility =
        smith_visibility(n_dot_l, alpha_squared) * smith_visibility(n_dot_v, alpha_squared);
    // A sky that is brightest towards the light, for a smooth surface to reflect.
    let reflected = std::array::from_fn(|axis| 2.0 * n_dot_v * normal[axis] - view[axis]);
    let sky = 1.0 + 7.0 * dot(reflected, light).max(0.0).powi(2);
    Rgb(albedo.map(|base_color| {
        let diffuse = base_color * (1.0 - metallic);
        let f0 = DIELECTRIC_F0 + metallic * (base_color - DIELECTRIC_F0);
        let direct = LIGHT_INTENSITY * n_dot_l * (diffuse / PI + f0 * distribution * visibility);
        let ambient = AMBIENT_INTENSITY * occlusion * (diffuse + f0 * sky);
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

fn normalize(vector: Vec3) -> Vec3 {
    let length = dot(vector, vector).sqrt().max(1e-6);
    vector.map(|component| component / length)
}

fn direction(from: Vec3, to: Vec3) -> Vec3 {
    normalize(std::array::from_fn(|axis| to[axis] - from[axis]))
}
