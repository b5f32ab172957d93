//! The image that a material is made from: generated so that it tiles, or a photograph whose seams
//! are inpainted.

use image::imageops::FilterType;
use image::{DynamicImage, GrayImage, Luma, Rgb, RgbImage};

use super::limits::{check_range, in_range};
use super::material_request::MaterialRequest;
use super::request::Request;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::models::Defaults;
use crate::ops::Circular;
use crate::picture::{MAX_SIDE, crop_and_resize, resize_circular};

/// A photograph is scaled down to this longer side, unless a size is given.
const MAX_PHOTOGRAPH_SIDE: f32 = 1024.0;
/// How far the inpainted band reaches to each side of a seam, as a share of the image.
const SEAM_BAND: f32 = 0.125;

/// A game material to make. See [`Engine::texture`](crate::Engine::texture).
#[derive(Clone, Debug)]
#[must_use]
pub struct TextureRequest {
    picture: Request,
    size: Option<u32>,
}

impl TextureRequest {
    /// From a prompt, or from the photograph that is the request's [`image`](Request::image). It
    /// tiles both ways.
    pub fn new(picture: Request) -> Self {
        Self {
            picture: picture.circular(true, true),
            size: None,
        }
    }

    /// The side of a square result, up to 16,384. Above the model's own size, the picture is
    /// generated at that and refined by a [second pass](Request::hires), and its maps are estimated
    /// in tiles. A photograph is cropped to it.
    pub fn size(mut self, side: u32) -> Self {
        self.size = Some(side);
        self
    }

    /// The axes along which it tiles.
    pub fn circular(mut self, x: bool, y: bool) -> Self {
        self.picture = self.picture.circular(x, y);
        self
    }

    /// Checks every limit that does not depend on the models.
    pub fn validate(&self) -> Result<()> {
        let picture = &self.picture;
        check_range("size", self.size, 1..=MAX_SIDE)?;
        if picture.batch.is_some_and(|count| count != 1) {
            return Err(Error::setting(
                "batch",
                "a texture is one picture: use a list for several",
            ));
        }
        if picture.mask.is_some() {
            return Err(Error::setting(
                "mask",
                "a texture's seams are masked by themselves",
            ));
        }
        if self.size.is_some() && (picture.width.is_some() || picture.height.is_some()) {
            return Err(Error::setting(
                "size",
                "it takes the place of a width and a height",
            ));
        }
        if self.size.is_some() && picture.hires.is_some_and(|hires| hires.has_size()) {
            let problem = "it takes the place of the hires pass's scale, width and height";
            return Err(Error::setting("size", problem));
        }
        let has_seams = picture.circular.x || picture.circular.y;
        if picture.image.is_some() && picture.strength.is_some() && !has_seams {
            let problem = "it is that of a photograph's seams, and one that does not tile has none";
            return Err(Error::setting("strength", problem));
        }
        if picture.image.is_some() && picture.hires.is_some() {
            return Err(Error::setting(
                "hires",
                "a photograph has no first pass: give a size",
            ));
        }
        if picture.image.is_some() && picture.upscale_repeats > 0 {
            let problem = "a photograph keeps its own pixels: upscale it first";
            return Err(Error::setting("upscale_repeats", problem));
        }
        picture.validate()
    }

    /// How a model makes its image.
    pub(crate) fn plan(&self, model: &Defaults) -> Result<TexturePlan> {
        self.validate()?;
        let mut request = self.picture.clone();
        let mut photograph = None;
        if let Some(image) = &self.picture.image {
            let (width, height) = self.photograph_size(image, model.size_multiple);
            let circular = request.circular;
            let start =
                move_seams_to_middle(crop_and_resize(image, width, height).into_rgb8(), circular);
            let mask = GrayImage::from_fn(width, height, |x, y| {
                let is_in_band = seam_weight(&start, circular, x, y) > 0.0;
                Luma([if is_in_band { 255 } else { 0 }])
            });
            let has_seams = circular.x || circular.y;
            let strength = if has_seams {
                request.strength.unwrap_or(0.5)
            } else {
                0.0
            };
            request = request
                .image(start.clone())
                .size(width, height)
                .mask(mask)
                .strength(strength);
            request.force_img2img = true;
            photograph = Some(start);
        } else {
            request.late_circular = true;
            let is_upscaled = request.upscale_repeats > 0;
            if let Some(side) = self.size
                && (side > model.size && !is_upscaled || request.hires.is_some())
            {
                request.hires = Some(request.hires.unwrap_or_default().width(side).height(side));
            }
            request.hires = request.hires.map(|hires| hires.keeping_pattern(model));
        }
        Ok(TexturePlan {
            request,
            photograph,
            size: self.size,
        })
    }

    fn photograph_size(&self, image: &DynamicImage, multiple: u32) -> (u32, u32) {
        let Request { width, height, .. } = self.picture;
        let image_width = image.width() as f32;
        let image_height = image.height() as f32;
        let scale = match (width, height) {
            (Some(width), _) => width as f32 / image_width,
            (None, Some(height)) => height as f32 / image_height,
            (None, None) => (MAX_PHOTOGRAPH_SIDE / image_width.max(image_height)).min(1.0),
        };
        let side = |requested: Option<u32>, original: f32| {
            let side = self.size.or(requested).unwrap_or((original * scale) as u32);
            side.clamp(1, MAX_SIDE).next_multiple_of(multiple)
        };
        (side(width, image_width), side(height, image_height))
    }
}

pub(crate) struct TexturePlan {
    /// What is to be generated.
    pub request: Request,
    /// With its seams in the middle.
    photograph: Option<RgbImage>,
    size: Option<u32>,
}

impl TexturePlan {
    pub fn circular(&self) -> Circular {
        self.request.circular
    }

    /// The size of [`TexturePlan::finish`]'s image.
    pub fn dimensions(&self, model: &Defaults) -> Result<(u32, u32)> {
        if let Some(side) = self.size {
            return Ok((side, side));
        }
        let mut size = Settings::checked(&self.request, model)?.size();
        if let Some(hires) = self.request.hires {
            size = hires.size_after(size, model.size_multiple)?;
        }
        let scale = model.upscale_scale(self.request.upscale_repeats) as usize;
        let size = size.map_sides(|side| side.saturating_mul(scale));
        in_range(
            "upscale_repeats: the longest side",
            size.longest_side(),
            1..=MAX_SIDE as usize,
        )?;
        Ok(super::pixels::dimensions(size))
    }

    /// The texture's image, from what was generated.
    pub fn finish(&self, mut generated: RgbImage) -> RgbImage {
        if let Some(photograph) = &self.photograph {
            // Feathered, since the VAE shifts colours a little.
            for (x, y, pixel) in generated.enumerate_pixels_mut() {
                let weight = (2.0 * seam_weight(photograph, self.circular(), x, y)).min(1.0);
                *pixel = lerp(photograph[(x, y)], *pixel, weight);
            }
        }
        let size = self
            .size
            .map_or(generated.dimensions(), |side| (side, side));
        resize_circular(&generated, size, self.circular(), FilterType::CatmullRom)
    }

    /// The request for the maps of its `image`, to a Marigold model.
    pub fn maps_request(&self, image: RgbImage, model: &Defaults) -> MaterialRequest {
        let Circular { x, y } = self.circular();
        let is_large = image.width().max(image.height()) > model.size;
        MaterialRequest::new(image)
            .rng(self.request.rng)
            .circular(x, y)
            .tiled(is_large)
    }
}

/// 1 at the middle of `len`, falling smoothly to 0 at `reach` of it from there.
fn center_weight(position: u32, len: u32, reach: f32) -> f32 {
    let distance = ((position as f32 + 0.5) / len as f32 - 0.5).abs();
    let t = (1.0 - distance / reach).clamp(0.0, 1.0);
    t * t * (3.0 - 2.0 * t)
}

/// 1 on a seam in the middle of an image, falling to 0 at the edge of its band.
fn seam_weight(image: &RgbImage, circular: Circular, x: u32, y: u32) -> f32 {
    let along_x = f32::from(circular.x) * center_weight(x, image.width(), SEAM_BAND);
    let along_y = f32::from(circular.y) * center_weight(y, image.height(), SEAM_BAND);
    along_x.max(along_y)
}

fn lerp(from: Rgb<u8>, to: Rgb<u8>, weight: f32) -> Rgb<u8> {
    Rgb(std::array::from_fn(|channel| {
        let from = f32::from(from[channel]);
        (from + weight * (f32::from(to[channel]) - from)).round() as u8
    }))
}

/// Rolls an image by half along each circular axis, and fades its old middle over the new seam.
fn move_seams_to_middle(mut image: RgbImage, circular: Circular) -> RgbImage {
    let (width, height) = image.dimensions();
    if circular.x {
        image = RgbImage::from_fn(width, height, |x, y| {
            let rolled = image[((x + width / 2) % width, y)];
            lerp(
                rolled,
                image[(x, y)],
                center_weight(x, width, SEAM_BAND / 2.0),
            )
        });
    }
    if circular.y {
        image = RgbImage::from_fn(width, height, |x, y| {
            let rolled = image[(x, (y + height / 2) % height)];
            lerp(
                rolled,
                image[(x, y)],
                center_weight(y, height, SEAM_BAND / 2.0),
            )
        });
    }
    image
}
