//! Applying an engine's filter to a request's prompts, and to each picture before it is handed over.

use image::{DynamicImage, GenericImageView, RgbImage};

use super::inputs::unit_pixels;
use super::request::Request;
use super::settings::Settings;
use super::stages::Pipeline;
use crate::error::{Error, Result};
use crate::filter::{Blocked, LabelRule};
use crate::models::Classifier;
use crate::ops::Array;
use crate::picture::raster::{Kernel, Raster};
use crate::text::Prompt;

/// A very long picture is squeezed into this many squares.
const MAX_CROPS: u32 = 8;

#[derive(Clone, Copy)]
pub(crate) struct PictureFilter<'a> {
    pub classifier: &'a Classifier,
    pub rule: &'a LabelRule,
}

/// A batch, without its blocked pictures.
pub(crate) struct Screened {
    /// Each with its index in the batch.
    pub images: Vec<(usize, DynamicImage)>,
    pub blocked: Vec<Blocked>,
    pub settings: Settings,
}

impl PictureFilter<'_> {
    /// What the classifier is shown. A ViT was trained on pictures that were stretched to a square.
    /// The safety checker takes squares, so they are cut to cover all of the picture.
    fn views(self, raster: Raster, image: &DynamicImage) -> Result<Vec<RgbImage>> {
        let side = self.classifier.image_size() as u32;
        if self.classifier.labels().is_some() {
            return Ok(vec![raster.resample(
                Kernel::Triangle,
                image,
                (side, side),
            )?]);
        }
        let (width, height) = image.dimensions();
        let longer = width.max(height);
        let count = longer.div_ceil(width.min(height)).min(MAX_CROPS);
        let len = width.min(height).max(longer.div_ceil(count));
        let crop = |index| {
            let start = (longer - len) * index / (count - 1).max(1);
            let crop = if width > height {
                image.view(start, 0, len, height)
            } else {
                image.view(0, start, width, len)
            };
            raster.resample(Kernel::CatmullRom, &*crop, (side, side))
        };
        (0..count).map(crop).collect()
    }
}

impl Pipeline<'_> {
    /// `prompts` are all that the request's two texts become.
    pub(super) fn check_prompts(&self, prompts: &[Prompt], settings: &Settings) -> Result<()> {
        if self.words.is_empty() {
            return Ok(());
        }
        // A negative prompt names what to avoid, unless the CFG scale turns it around.
        let high_noise = settings.high_noise().map(|part| part.guidance);
        let is_reversed = high_noise.is_some_and(|scale| scale < 1.0) || settings.guidance < 1.0;
        for prompt in prompts {
            if !prompt.negative || is_reversed {
                self.words.check(&prompt.text)?;
                self.words.check(&Prompt::strip_syntax(&prompt.text))?;
            }
        }
        Ok(())
    }

    /// In place of screening, on a dry run.
    pub(super) fn plan_screening(&self) -> Result<()> {
        if let Some(PictureFilter { classifier, .. }) = self.picture_filter {
            classifier.classify(self.runtime, &Array::placeholder(&[]))?;
        }
        Ok(())
    }

    /// `None` if the picture may be handed over. It is made only if there is a classifier.
    pub(super) fn screen(
        &self,
        seed: u64,
        image: impl FnOnce() -> Result<DynamicImage>,
    ) -> Result<Option<Blocked>> {
        let Some(filter) = self.picture_filter else {
            return Ok(None);
        };
        let raster = self.plain_raster();
        for view in filter.views(raster, &image()?)? {
            let pixels = unit_pixels(raster, &view.into())?;
            let scores = filter.classifier.classify(self.runtime, &pixels)?;
            if let Some(blocked) = filter.rule.judge(&scores, seed) {
                return Ok(Some(blocked));
            }
        }
        Ok(None)
    }

    /// Fails if the picture is blocked.
    pub(super) fn check_picture(
        &self,
        seed: u64,
        image: impl FnOnce() -> Result<DynamicImage>,
    ) -> Result<()> {
        let blocked = self.screen(seed, image)?;
        blocked.map_or(Ok(()), |blocked| Err(Error::Blocked(blocked)))
    }

    /// Generates a batch, and fails if all of it is blocked. There are no images if the request has
    /// a texture to write to.
    pub fn generate(&mut self, request: &Request) -> Result<Screened> {
        let (images, settings) = self.generate_unscreened(request)?;
        let mut batch = Screened {
            images: Vec::new(),
            blocked: Vec::new(),
            settings,
        };
        if self.runtime.is_dry_run() {
            self.standing_for(images.len(), |this| this.plan_screening())?;
            return Ok(batch);
        }
        for (index, image) in images.into_iter().enumerate() {
            let (seed, _) = batch.settings.seeds_of(index);
            match self.screen(seed, || Ok(image.clone()))? {
                Some(blocked) => batch.blocked.push(blocked),
                None => batch.images.push((index, image)),
            }
        }
        if batch.images.is_empty() && !batch.blocked.is_empty() {
            return Err(Error::Blocked(batch.blocked.swap_remove(0)));
        }
        Ok(batch)
    }
}
