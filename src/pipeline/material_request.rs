//! What a caller who wants material maps asks for.

use std::sync::Arc;

use image::DynamicImage;

use super::limits::in_range;
use super::request::Request;
use crate::error::{Error, Result};
use crate::ops::{Circular, Size};
use crate::picture::MAX_SIDE;
use crate::sampling::Rng;

/// A picture whose material maps are wanted. Whatever is not set comes from the model.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, MaterialRequest, ModelSource, image::RgbImage};
///
/// let engine = Engine::builder(ModelSource::demo_materials()).build()?;
/// let request = MaterialRequest::new(RgbImage::new(90, 60)).processing_size(64, 64);
/// let maps = engine.materials(&request)?;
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
    pub(super) circular: Circular,
    pub(super) tiled: bool,
}

impl MaterialRequest {
    /// The maps have the size of `image`, each side of which may be up to 16,384 pixels.
    pub fn new(image: impl Into<DynamicImage>) -> Self {
        Self::like(&Request::new("").image(image))
    }

    /// The image, size and circular axes of another kind of request, for planning.
    pub(crate) fn like(request: &Request) -> Self {
        let blank = || Arc::new(DynamicImage::new_rgb8(1, 1));
        Self {
            image: request.image.clone().unwrap_or_else(blank),
            width: request.width,
            height: request.height,
            steps: None,
            seed: None,
            rng: Rng::default(),
            circular: request.circular,
            tiled: false,
        }
    }

    /// Says along which axes the picture tiles, so that its maps do too.
    pub fn circular(self, x: bool, y: bool) -> Self {
        Self {
            circular: Circular { x, y },
            ..self
        }
    }

    /// Shows the model overlapping tiles of its own size, which keeps a large picture's detail. The
    /// processing size is then by default the picture's own.
    pub fn tiled(self, tiled: bool) -> Self {
        Self { tiled, ..self }
    }

    /// The size at which the model sees the picture, in multiples of 64. By default the longer side
    /// is the model's own size, and a side that is not set keeps the picture's aspect.
    pub fn processing_size(self, width: u32, height: u32) -> Self {
        self.processing_width(width).processing_height(height)
    }

    /// The width alone. See [`MaterialRequest::processing_size`].
    pub fn processing_width(self, width: u32) -> Self {
        Self {
            width: Some(width),
            ..self
        }
    }

    /// The height alone. See [`MaterialRequest::processing_size`].
    pub fn processing_height(self, height: u32) -> Self {
        Self {
            height: Some(height),
            ..self
        }
    }

    /// The number of denoising steps, from 1 to 1,000.
    pub fn steps(self, steps: u32) -> Self {
        Self {
            steps: Some(steps),
            ..self
        }
    }

    /// The seed. Without one it is random.
    pub fn seed(self, seed: u64) -> Self {
        Self {
            seed: Some(seed),
            ..self
        }
    }

    /// The generator of the noise.
    pub fn rng(self, rng: Rng) -> Self {
        Self { rng, ..self }
    }

    /// Checks every limit that does not depend on the model.
    pub fn validate(&self) -> Result<()> {
        let request = Request {
            width: self.width,
            height: self.height,
            steps: self.steps,
            image: Some(self.image.clone()),
            ..Request::default()
        };
        request.validate()?;
        for (name, side) in [("width", self.width), ("height", self.height)] {
            if side.is_some_and(|side| side % 64 != 0) {
                return Err(Error::setting(
                    name,
                    "the processing size must be a multiple of 64",
                ));
            }
        }
        Ok(())
    }

    /// The processing size, for a model of this size.
    pub(super) fn resolve_size(&self, model_size: u32, multiple: u32) -> Result<Size> {
        let image_width = f64::from(self.image.width());
        let image_height = f64::from(self.image.height());
        let factor = match (self.width, self.height) {
            (Some(width), _) => f64::from(width) / image_width,
            (None, Some(height)) => f64::from(height) / image_height,
            (None, None) if self.tiled => 1.0,
            (None, None) => f64::from(model_size) / image_width.max(image_height),
        };
        let side = |name, requested: Option<u32>, original: f64| -> Result<usize> {
            let multiples = (original * factor / f64::from(multiple)).round().max(1.0);
            let side = requested.unwrap_or((multiples * f64::from(multiple)) as u32);
            Ok(in_range(name, side, 1..=MAX_SIDE)?.next_multiple_of(multiple) as usize)
        };
        let width = side("width", self.width, image_width)?;
        let height = side("height", self.height, image_height)?;
        Ok(Size::image(height, width))
    }
}
