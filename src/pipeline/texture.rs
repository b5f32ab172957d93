//! The picture that a material is made from: drawn so that it tiles, or a photograph that is made to.

use std::sync::Arc;

use image::{DynamicImage, GrayImage, Luma, Rgb, RgbImage};

use super::{MaterialRequest, Pipeline, Request, Settings, in_range};
use crate::error::{Error, Result};
use crate::picture::{MAX_SIDE, crop_and_resize};

/// A photograph is scaled down to this longer side, unless a size is given.
const PHOTOGRAPH: f32 = 1024.0;
/// How far the redrawn band reaches to each side of a seam, as a share of the picture.
const BAND: f32 = 0.125;

/// A game material to make. See [`Engine::texture`](crate::Engine::texture).
#[derive(Clone, Debug)]
#[must_use]
pub struct TextureRequest {
    pub(crate) picture: Request,
    size: Option<u32>,
}

impl TextureRequest {
    /// From a prompt, or from the photograph that is the request's [`image`](Request::image). It tiles both ways.
    pub fn new(picture: Request) -> Self {
        Self { picture: picture.circular(true, true), size: None }
    }

    /// The side of a square result, up to 16,384. Above the model's own size, the picture is drawn at that and refined
    /// by a [second pass](Request::hires), and its maps are estimated in tiles. A photograph is cropped to it.
    pub fn size(self, side: u32) -> Self {
        Self { size: Some(side), ..self }
    }

    /// Which ways it tiles.
    pub fn circular(self, across: bool, down: bool) -> Self {
        Self { picture: self.picture.circular(across, down), ..self }
    }

    /// Checks every limit that does not depend on the models.
    pub fn validate(&self) -> Result<()> {
        let Request { batch, mask, width, height, image, hires, .. } = &self.picture;
        in_range("size", self.size.unwrap_or(1), 1..=MAX_SIDE)?;
        let refusals = [
            (batch.is_some_and(|count| count != 1), "batch", "a texture is one picture: use a list for several"),
            (mask.is_some(), "mask", "a texture's seams are masked by themselves"),
            (self.size.and(width.or(*height)).is_some(), "size", "it takes the place of a width and a height"),
            (image.is_some() && hires.is_some(), "hires", "a photograph has no first pass: give a size"),
        ];
        let refusal = refusals.into_iter().find(|refusal| refusal.0);
        refusal.map_or_else(|| self.picture.validate(), |(_, name, problem)| Err(Error::setting(name, problem)))
    }

    /// The request for its picture's maps.
    pub(crate) fn maps(picture: &DynamicImage, settings: &Settings) -> MaterialRequest {
        let (across, down) = settings.circular;
        MaterialRequest::new(picture.clone()).seed(settings.seed).rng(settings.rng).circular(across, down)
    }
}

/// 1 at the middle of `len`, falling smoothly to 0 at `reach` of it from there.
fn nearness(at: u32, len: u32, reach: f32) -> f32 {
    let t = (1.0 - ((at as f32 + 0.5) / len as f32 - 0.5).abs() / reach).clamp(0.0, 1.0);
    t * t * (3.0 - 2.0 * t)
}

fn mixed(a: Rgb<u8>, b: Rgb<u8>, share: f32) -> Rgb<u8> {
    Rgb(std::array::from_fn(|c| (f32::from(a[c]) + share * (f32::from(b[c]) - f32::from(a[c]))).round() as u8))
}

/// Moves a picture's edges to its middle along one axis, and fades the old middle over the seam that they make there.
fn shifted(picture: &RgbImage, across: bool) -> RgbImage {
    let (width, height) = picture.dimensions();
    RgbImage::from_fn(width, height, |x, y| match across {
        true => mixed(picture[((x + width / 2) % width, y)], picture[(x, y)], nearness(x, width, BAND / 2.0)),
        false => mixed(picture[(x, (y + height / 2) % height)], picture[(x, y)], nearness(y, height, BAND / 2.0)),
    })
}

impl Pipeline<'_> {
    pub fn texture_picture(&mut self, request: &TextureRequest) -> Result<(DynamicImage, Settings)> {
        request.validate()?;
        let (model, plain) = (self.defaults, Request { wraps_late: true, ..request.picture.clone() });
        let (drawn, settings) = match (&plain.image, request.size) {
            (Some(photograph), _) => self.mend(request, photograph)?,
            (None, Some(side)) if side > model.size => {
                let hires = plain.hires.unwrap_or_default().width(side).height(side);
                self.one(&plain.hires(hires))?
            }
            _ => self.one(&plain)?,
        };
        let size = request.size.map_or((drawn.width(), drawn.height()), |side| (side, side));
        Ok((
            crate::picture::resize_wrapping(&drawn, size, request.picture.wraps, image::imageops::CatmullRom).into(),
            settings,
        ))
    }

    fn one(&mut self, request: &Request) -> Result<(RgbImage, Settings)> {
        self.generate(request).map(|(mut images, settings)| (images.swap_remove(0).into_rgb8(), settings))
    }

    fn mend(&mut self, request: &TextureRequest, photograph: &DynamicImage) -> Result<(RgbImage, Settings)> {
        let (plain, own) = (&request.picture, [photograph.width(), photograph.height()].map(|side| side as f32));
        let scale =
            plain.width.map(|width| width as f32 / own[0]).or(plain.height.map(|height| height as f32 / own[1]));
        let scale = scale.unwrap_or((PHOTOGRAPH / own[0].max(own[1])).min(1.0));
        let side = |asked: Option<u32>, own: f32| {
            request
                .size
                .or(asked)
                .unwrap_or((own * scale) as u32)
                .clamp(1, MAX_SIDE)
                .next_multiple_of(self.defaults.multiple)
        };
        let (width, height, [down, across]) = (side(plain.width, own[0]), side(plain.height, own[1]), plain.wraps);
        let axes = [(across, true), (down, false)].into_iter().filter(|axis| axis.0);
        let start = axes
            .fold(crop_and_resize(photograph, width, height).into_rgb8(), |picture, axis| shifted(&picture, axis.1));
        let near =
            |x, y| f32::max(f32::from(across) * nearness(x, width, BAND), f32::from(down) * nearness(y, height, BAND));
        let mask = GrayImage::from_fn(width, height, |x, y| Luma([if near(x, y) > 0.0 { 255 } else { 0 }]));
        let strength = if across || down { plain.strength.unwrap_or(0.5) } else { 0.0 };
        let redraw = Request { image: Some(Arc::new(start.clone().into())), redraws: true, ..plain.clone() };
        let (drawn, settings) = self.one(&redraw.size(width, height).mask(mask).strength(strength))?;
        // Feathered, since the VAE shifts colours a little.
        Ok((
            RgbImage::from_fn(width, height, |x, y| mixed(start[(x, y)], drawn[(x, y)], (2.0 * near(x, y)).min(1.0))),
            settings,
        ))
    }
}
