//! What a caller who wants material maps asks for.

use std::sync::Arc;

use image::DynamicImage;

use super::{Request, in_range};
use crate::error::{Error, Result};
use crate::picture::MAX_SIDE;
use crate::sampling::Rng;

/// A picture whose material maps are wanted. Whatever is not set comes from the model.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, MaterialRequest, ModelSource, image::RgbImage};
///
/// let engine = Engine::builder(ModelSource::demo_materials()).build()?;
/// let maps = engine.materials(&MaterialRequest::new(RgbImage::new(90, 60)).processing_size(64, 64))?;
/// assert_eq!(maps.roughness.dimensions(), (90, 60));
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct MaterialRequest {
    pub(super) image: Arc<DynamicImage>,
    width: Option<u32>,
    height: Option<u32>,
    pub(super) steps: Option<u32>,
    pub(super) seed: Option<u64>,
    pub(super) rng: Rng,
    /// Down and across.
    pub(super) wraps: [bool; 2],
    pub(super) tiled: bool,
}

impl MaterialRequest {
    /// The maps have the size of `image`, each side of which may be up to 16,384 pixels.
    pub fn new(image: impl Into<DynamicImage>) -> Self {
        Self::like(&Request::new("").image(image))
    }

    /// The picture, size and wrap of another kind of request, for planning.
    pub(crate) fn like(request: &Request) -> Self {
        let (&Request { width, height, wraps, .. }, (steps, seed, rng, tiled)) = (request, Default::default());
        let image = request.image.clone().unwrap_or_else(|| Arc::new(DynamicImage::new_rgb8(1, 1)));
        Self { image, width, height, steps, seed, rng, wraps, tiled }
    }

    /// Says that the picture tiles, so that its maps do too.
    pub fn circular(self, across: bool, down: bool) -> Self {
        Self { wraps: [down, across], ..self }
    }

    /// Shows the model overlapping tiles of its own size, which keeps a large picture's detail. The processing size
    /// is then by default the picture's own.
    pub fn tiled(self, tiled: bool) -> Self {
        Self { tiled, ..self }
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

    pub(super) fn size(&self, longest: u32, multiple: u32) -> Result<(u32, u32)> {
        let (width, height) = (f64::from(self.image.width()), f64::from(self.image.height()));
        let set = self.width.map(|side| f64::from(side) / width).or(self.height.map(|side| f64::from(side) / height));
        let factor = set.unwrap_or(if self.tiled { 1.0 } else { f64::from(longest) / width.max(height) });
        let side = |name, set: Option<u32>, own: f64| {
            let rounded = (own * factor / f64::from(multiple)).round().max(1.0) * f64::from(multiple);
            in_range(name, set.unwrap_or(rounded as u32), 1..=MAX_SIDE).map(|side| side.next_multiple_of(multiple))
        };
        Ok((side("width", self.width, width)?, side("height", self.height, height)?))
    }
}
