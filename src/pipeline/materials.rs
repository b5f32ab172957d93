//! Estimating a picture's material maps.

use std::sync::Arc;

use image::imageops::{self, FilterType};
use image::{DynamicImage, GrayImage, Luma, Rgb32FImage};

use super::autoencode::Autoencoder;
use super::settings::random_seed;
use super::{Pipeline, Request, in_range, pixels};
use crate::error::{Error, Result};
use crate::models::Guides;
use crate::ops::Array;
use crate::picture::{MAX_SIDE, to_srgb};
use crate::progress::Stage;
use crate::sampling::{Noise, Rng, narrowed, widened};
use crate::text::Prompt;

/// A picture whose material maps are wanted. Whatever is not set comes from the model.
#[derive(Clone, Debug)]
#[must_use]
pub struct MaterialRequest {
    image: Arc<DynamicImage>,
    width: Option<u32>,
    height: Option<u32>,
    steps: Option<u32>,
    seed: Option<u64>,
    rng: Rng,
}

impl MaterialRequest {
    /// The maps have the size of `image`, each side of which may be up to 16,384 pixels.
    pub fn new(image: impl Into<DynamicImage>) -> Self {
        Self { image: Arc::new(image.into()), width: None, height: None, steps: None, seed: None, rng: Rng::default() }
    }

    /// The size at which the model sees the picture, in multiples of 64. By default the longer side is the
    /// model's own size, and a side that is not set keeps the picture's aspect.
    pub fn processing_size(self, width: u32, height: u32) -> Self {
        self.processing_width(width).processing_height(height)
    }

    /// The width alone. See [`MaterialRequest::processing_size`].
    pub fn processing_width(self, width: u32) -> Self {
        Self { width: Some(width), ..self }
    }

    /// The height alone. See [`MaterialRequest::processing_size`].
    pub fn processing_height(self, height: u32) -> Self {
        Self { height: Some(height), ..self }
    }

    /// The number of denoising steps, from 1 to 1,000.
    pub fn steps(self, steps: u32) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// The seed. Without one it is random.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// The generator of the noise.
    pub fn rng(self, rng: Rng) -> Self {
        Self { rng, ..self }
    }

    /// Checks every limit that does not depend on the model.
    pub fn validate(&self) -> Result<()> {
        let Self { width, height, steps, .. } = *self;
        Request { width, height, steps, image: Some(self.image.clone()), ..Request::default() }.validate()?;
        match [("width", width), ("height", height)].into_iter().find(|side| side.1.is_some_and(|side| side % 64 != 0))
        {
            Some((name, _)) => Err(Error::setting(name, "the processing size must be a multiple of 64")),
            None => Ok(()),
        }
    }

    fn size(&self, longest: u32, multiple: u32) -> Result<(u32, u32)> {
        let (width, height) = (f64::from(self.image.width()), f64::from(self.image.height()));
        let set = self.width.map(|side| f64::from(side) / width).or(self.height.map(|side| f64::from(side) / height));
        let factor = set.unwrap_or(f64::from(longest) / width.max(height));
        let side = |name, set: Option<u32>, own: f64| {
            let rounded = (own * factor / f64::from(multiple)).round().max(1.0) * f64::from(multiple);
            in_range(name, set.unwrap_or(rounded as u32), 1..=MAX_SIDE).map(|side| side.next_multiple_of(multiple))
        };
        Ok((side("width", self.width, width)?, side("height", self.height, height)?))
    }
}

pub(crate) struct Maps {
    pub albedo: DynamicImage,
    pub roughness: GrayImage,
    pub metallic: GrayImage,
    pub size: (u32, u32),
    pub steps: u32,
    pub seed: u64,
}

/// Bilinear, and averaging where it shrinks, as in the model's training.
fn resized(picture: Rgb32FImage, (width, height): (u32, u32)) -> Rgb32FImage {
    if picture.dimensions() == (width, height) {
        picture
    } else {
        imageops::resize(&picture, width, height, FilterType::Triangle)
    }
}

impl Pipeline<'_> {
    pub fn materials(&mut self, request: &MaterialRequest) -> Result<Maps> {
        let model = self.defaults;
        let problem = || {
            format!(
                "{} makes pictures: material maps need a Marigold model, such as prs-eth/marigold-iid-appearance-v1-1",
                model.family
            )
        };
        let ddim = model.ddim.as_ref().ok_or_else(|| Error::setting("model", problem()))?;
        request.validate()?;
        let ((width, height), input) = (request.size(model.size, model.multiple)?, &*request.image);
        let (steps, seed) = (request.steps.unwrap_or(model.steps), request.seed.unwrap_or_else(random_seed));
        let size = [height, width].map(|side| side as usize / model.scale);
        let decoder = Autoencoder::decoder(self, self.coder, size)?;

        let empty =
            Prompt { text: String::new(), literal: true, clip_skip: 1, negative: false, inversions: Vec::new() };
        let conditions = self.encode_text(&[empty])?;
        let picture = Array::new(
            &[1, height as usize, width as usize, 3],
            resized(input.to_rgb32f(), (width, height)).into_raw(),
        );
        let references =
            self.encode(&[picture.map(|level| 2.0 * level - 1.0)], |moments| moments[..moments.len() / 2].to_vec())?;
        let latents = self.stage(Stage::Sampling, steps as usize, |this| {
            let mut denoiser = this.model.denoiser.start(
                this.device,
                &[&conditions[0]],
                &Guides { size, references, ..Guides::default() },
            )?;
            let noise = Noise::new(request.rng, seed).draw(2 * model.channels * size[0] * size[1]);
            ddim.run(noise, steps as usize, model.noise.prediction, |latents, timestep| {
                let prediction =
                    denoiser(&Array::from_planes(&narrowed(latents, 1.0), size), timestep)?.finite("denoiser")?;
                this.monitor.advance(1);
                Ok(widened(&prediction.to_planes()[0]))
            })
        })?;
        let pictures = self.stage(Stage::Decoding, 2 * decoder.tiles(), |this| {
            let advance = || this.monitor.advance(1);
            let mut decode = decoder.start(&advance)?;
            let picture = |latent: &[f64]| {
                let levels = decode(&Array::from_planes(&narrowed(latent, 1.0), size))?
                    .map(|value| ((value + 1.0) / 2.0).clamp(0.0, 1.0));
                let picture = Rgb32FImage::from_raw(width, height, levels.data)
                    .ok_or_else(|| Error::Shape("a map's size".into()))?;
                Ok(resized(picture, (input.width(), input.height())))
            };
            latents.chunks(latents.len() / 2).map(picture).collect::<Result<Vec<_>>>()
        })?;

        let level = |value: f32| (255.0 * value).round() as u8;
        let channel = |channel| {
            GrayImage::from_fn(input.width(), input.height(), |x, y| Luma([level(pictures[1][(x, y)][channel])]))
        };
        let colour = |x, y| image::Rgb(pictures[0][(x, y)].0.map(if model.linear_albedo { to_srgb } else { level }));
        let albedo = pixels::with_alpha_of(image::RgbImage::from_fn(input.width(), input.height(), colour), input);
        Ok(Maps { albedo, roughness: channel(0), metallic: channel(1), size: (width, height), steps, seed })
    }
}
