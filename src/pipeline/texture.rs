//! The picture that a material is made from: generated so that it tiles, or cut from a photograph.

use image::{DynamicImage, GenericImageView, Luma, Rgb, RgbImage};

use super::limits::in_range;
use super::material_request::MaterialRequest;
use super::pixels::dimensions;
use super::request::Request;
use super::settings::Settings;
use super::texture_request::TextureRequest;
use crate::error::{Error, Result};
use crate::material::{flatten_lighting, make_tileable, seams_of};
use crate::models::{Defaults, SurfaceNetwork};
use crate::ops::Circular;
use crate::picture::MAX_SIDE;
use crate::picture::raster::{Dimensions, Raster, limited, resize_crop, to_byte, to_unit};
use crate::progress::Monitor;

/// A photograph is scaled down to this longer side, unless a size is given.
const MAX_PHOTOGRAPH_SIDE: f32 = 1024.0;
/// It is read at up to this multiple of its final size, since joining its ends shortens it.
const PHOTOGRAPH_MARGIN: f32 = 1.3;
/// The surface network sees a photograph with at most the area of a square of this side.
const PHOTOGRAPH_SURFACE_SIDE: f32 = 384.0;
const MAX_SURFACE_SIDE: u32 = 1024;
/// How far the inpainted band reaches to each side of a join, as a share of the image.
const SEAM_BAND: f32 = 0.125;
const DEFAULT_SEAM_STRENGTH: f32 = 0.5;
/// The denoiser works at up to this multiple of its own size.
const MAX_DENOISING_SCALE: u32 = 4;
/// A Marigold model sees the picture at up to this longer side.
const MAX_MARIGOLD_SIDE: u32 = 2048;

pub(crate) struct TexturePlan {
    /// What is to be generated.
    pub request: Request,
    /// It tiles, and is the request's image.
    photograph: Option<RgbImage>,
    /// How often the upscaler runs whatever the size.
    pub upscale_repeats: u32,
    /// That of what is generated.
    generated_size: Dimensions,
    /// That of the material.
    pub size: Dimensions,
    /// That at which the surface network sees it.
    pub surface_size: Dimensions,
}

fn scaled((width, height): Dimensions, factor: f32) -> Dimensions {
    let scale = |side: u32| ((side as f32 * factor).round() as u32).max(1);
    (scale(width), scale(height))
}

fn with_longer_side(size: Dimensions, side: u32) -> Dimensions {
    scaled(size, side as f32 / size.0.max(size.1) as f32)
}

impl TexturePlan {
    /// `texture` is valid. `redraws_seams` says whether the model can be trusted with a photograph.
    pub fn new(
        texture: &TextureRequest,
        model: &Defaults,
        redraws_seams: bool,
        monitor: &Monitor,
    ) -> Result<Self> {
        let repeats = texture.picture.upscale_repeats;
        let mut plan = match &texture.picture.image {
            Some(image) => Self::for_photograph(texture, image, model, redraws_seams, monitor)?,
            None => Self::for_prompt(texture, model)?,
        };
        plan.request.upscale_repeats = 0;
        if repeats > 0 && model.upscale_factor.is_none() {
            return Err(Error::setting(
                "upscale_model",
                "there is no upscaler loaded",
            ));
        }
        if texture.size.is_none() {
            let scale = model.upscale_scale(repeats);
            let [width, height] = [plan.size.0, plan.size.1].map(|side| side.saturating_mul(scale));
            let name = "upscale_repeats: the longest side";
            in_range(name, width.max(height), 1..=MAX_SIDE)?;
            plan.size = (width, height);
        }
        let multiple = SurfaceNetwork::SIZE_MULTIPLE;
        let round = |side: u32| ((side + multiple / 2) / multiple).max(1) * multiple;
        let (width, height) = limited(plan.surface_size, MAX_SURFACE_SIDE);
        plan.surface_size = (round(width), round(height));
        Ok(plan)
    }

    fn for_prompt(texture: &TextureRequest, model: &Defaults) -> Result<Self> {
        let mut request = texture.picture.clone();
        let first = Settings::checked(&request.before_loras(model)?, model)?.size();
        let mut size = dimensions(first);
        if let Some(side) = texture.size {
            let is_larger = side as usize > first.longest_side();
            size = with_longer_side(size, side);
            let is_refined = is_larger && request.upscale_repeats == 0 && !model.is_small;
            if is_refined || request.hires.is_some() {
                let limit = (MAX_DENOISING_SCALE * model.size).max(first.longest_side() as u32);
                let (width, height) = limited(size, limit);
                let hires = request.hires.unwrap_or_default();
                request.hires = Some(hires.width(width).height(height));
            }
        } else if let Some(hires) = request.hires {
            size = dimensions(hires.size_after(first, model.size_multiple)?);
        }
        request.hires = request.hires.map(|hires| hires.keeping_pattern(model));
        let second = request
            .hires
            .map(|hires| hires.size_after(first, model.size_multiple));
        let scale = SurfaceNetwork::SIZE as f32 / model.size as f32;
        Ok(Self {
            generated_size: dimensions(second.transpose()?.unwrap_or(first)),
            upscale_repeats: request.upscale_repeats,
            request,
            photograph: None,
            size,
            surface_size: scaled(dimensions(first), scale),
        })
    }

    fn for_photograph(
        texture: &TextureRequest,
        image: &DynamicImage,
        model: &Defaults,
        redraws_seams: bool,
        monitor: &Monitor,
    ) -> Result<Self> {
        let request = texture.picture.clone();
        let circular = request.circular;
        let is_redrawn = redraws_seams && circular != Circular::default();
        let strength = request
            .strength
            .unwrap_or(f32::from(is_redrawn) * DEFAULT_SEAM_STRENGTH);
        if strength == 0.0
            && (request.steps.is_some() || request.guidance.is_some() || request.sampler.is_some())
        {
            tracing::warn!(
                "sampling settings have no effect unless a photograph's seams are redrawn"
            );
        }

        let size = photograph_size(texture, image, model.size_multiple);
        let own_scale =
            (image.width() as f32 / size.0 as f32).min(image.height() as f32 / size.1 as f32);
        let own_size = scaled(size, own_scale.min(1.0));
        let longest = if strength > 0.0 {
            let longer = own_size.0.max(own_size.1);
            longer.clamp(model.size, MAX_DENOISING_SCALE * model.size)
        } else {
            own_size.0.max(own_size.1)
        };
        let (width, height) = limited(size, longest);
        let [width, height] =
            [width, height].map(|side| side.next_multiple_of(model.size_multiple));

        let raster = Raster { circular, monitor };
        let read_size = scaled(size, own_scale.min(PHOTOGRAPH_MARGIN));
        let tile = tile_from(raster, image, read_size, texture.keeps_lighting)?;
        let photograph = raster.resize_picture(&tile, (width, height))?;
        let mask = raster.image((width, height), |x, y| {
            let is_in_band = seam_weight(&photograph, circular, x, y) > 0.0;
            Luma([if is_in_band { 255_u8 } else { 0 }])
        })?;
        let mut request = request
            .image(photograph.clone())
            .size(width, height)
            .mask(mask)
            .strength(strength);
        request.force_img2img = true;
        let side = (own_size.0 as f32 * own_size.1 as f32).sqrt();
        Ok(Self {
            upscale_repeats: request.upscale_repeats,
            request,
            photograph: Some(photograph),
            generated_size: (width, height),
            size,
            surface_size: scaled(own_size, (PHOTOGRAPH_SURFACE_SIDE / side).min(1.0)),
        })
    }

    pub fn circular(&self) -> Circular {
        self.request.circular
    }

    /// Fades a photograph's inpainted band into it, since the VAE shifts colours a little.
    pub fn feather(&self, raster: Raster, generated: RgbImage) -> Result<RgbImage> {
        let Some(photograph) = &self.photograph else {
            return Ok(generated);
        };
        raster.image(photograph.dimensions(), |x, y| {
            let weight = (2.0 * seam_weight(photograph, self.circular(), x, y)).min(1.0);
            let [from, to] = [photograph, &generated].map(|image| image[(x, y)].0.map(to_unit));
            Rgb([0, 1, 2].map(|i| to_byte(from[i] + weight * (to[i] - from[i]))))
        })
    }

    /// The size of the picture that goes into each run of the upscaler.
    pub fn upscaler_inputs(&self, model: &Defaults) -> Vec<Dimensions> {
        let scale = model.upscale_factor.unwrap_or(1);
        let enough = (self.size.0.div_ceil(scale), self.size.1.div_ceil(scale));
        let mut inputs = Vec::new();
        let mut size = self.generated_size;
        loop {
            let is_asked_for = inputs.len() < self.upscale_repeats as usize;
            let is_short = size.0 < self.size.0 || size.1 < self.size.1;
            if !(is_asked_for || is_short && scale > 1) {
                return inputs;
            }
            // A run that was not asked for need not pass the size.
            if !is_asked_for && size.0 > enough.0 {
                size = enough;
            }
            inputs.push(size);
            size = (size.0.saturating_mul(scale), size.1.saturating_mul(scale));
        }
    }

    /// That of the picture that a Marigold model is given.
    pub fn marigold_size(&self) -> Dimensions {
        limited(self.size, MAX_MARIGOLD_SIDE)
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

/// The size of a photograph's material, before any upscaling that has no size to reach.
fn photograph_size(texture: &TextureRequest, image: &DynamicImage, multiple: u32) -> Dimensions {
    let Request { width, height, .. } = texture.picture;
    let longer = image.width().max(image.height());
    let scale = match (width, height, texture.size) {
        (None, None, Some(side)) => return (side, side),
        (Some(width), ..) => width as f32 / image.width() as f32,
        (None, Some(height), _) => height as f32 / image.height() as f32,
        (None, None, None) => (MAX_PHOTOGRAPH_SIDE / longer as f32).min(1.0),
    };
    let own = scaled(image.dimensions(), scale);
    let sides = [width.unwrap_or(own.0), height.unwrap_or(own.1)];
    let [width, height] = sides.map(|side| side.min(MAX_SIDE).next_multiple_of(multiple));
    match texture.size {
        Some(side) => with_longer_side((width, height), side),
        None => (width, height),
    }
}

/// A tile from the middle of a photograph, which is read at `size`. One that tiles already is taken
/// as it is.
fn tile_from(
    raster: Raster,
    image: &DynamicImage,
    size: Dimensions,
    keeps_lighting: bool,
) -> Result<RgbImage> {
    let plain = raster.plain();
    let mut picture = resize_crop(plain, image, size)?;
    let seams = seams_of(&picture);
    if !keeps_lighting && seams != Circular::default() {
        let circular = Circular {
            x: !seams.x,
            y: !seams.y,
        };
        picture = flatten_lighting(Raster { circular, ..raster }, &picture)?;
    }
    let to_join = Circular {
        x: seams.x && raster.circular.x,
        y: seams.y && raster.circular.y,
    };
    make_tileable(plain, picture, to_join)
}

/// 1 at both ends of `len`, falling smoothly to 0 at the edge of the band.
fn edge_weight(position: u32, len: u32) -> f32 {
    let distance = 0.5 - ((position as f32 + 0.5) / len as f32 - 0.5).abs();
    let t = (1.0 - distance / SEAM_BAND).clamp(0.0, 1.0);
    t * t * (3.0 - 2.0 * t)
}

fn seam_weight(image: &RgbImage, circular: Circular, x: u32, y: u32) -> f32 {
    let along_x = f32::from(circular.x) * edge_weight(x, image.width());
    let along_y = f32::from(circular.y) * edge_weight(y, image.height());
    along_x.max(along_y)
}
