//! A second pass, which enlarges a finished picture and redraws its detail.

use std::sync::Arc;

use image::DynamicImage;
use image::imageops::FilterType;

use super::{Request, Settings, in_range, pixels};
use crate::error::Result;
use crate::models::{Defaults, Task};
use crate::picture::{self, MAX_SIDE};

/// The settings of a second pass, for [`Request::hires`]. The default doubles each side, at a strength of 0.4.
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Hires {
    scale: f32,
    size: [Option<u32>; 2],
    steps: Option<u32>,
    strength: f32,
}

impl Default for Hires {
    fn default() -> Self {
        Self { scale: 2.0, size: [None; 2], steps: None, strength: 0.4 }
    }
}

impl Hires {
    /// What each side is multiplied by, from 1 to 16.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The final width, in place of the scale. Alone, it keeps the aspect.
    pub fn width(self, width: u32) -> Self {
        Self { size: [Some(width), self.size[1]], ..self }
    }

    /// The final height, likewise.
    pub fn height(self, height: u32) -> Self {
        Self { size: [self.size[0], Some(height)], ..self }
    }

    /// Its steps before the strength skips any. The default is the first pass's.
    pub fn steps(self, steps: u32) -> Self {
        Self { steps: Some(steps), ..self }
    }

    /// How much it redraws, from 0 to 1.
    pub fn strength(self, strength: f32) -> Self {
        Self { strength, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        in_range("hires_scale", self.scale, 1.0..=16.0)?;
        in_range("hires_denoising_strength", self.strength, 0.0..=1.0)?;
        let counts = [
            ("hires_width", self.size[0], MAX_SIDE),
            ("hires_height", self.size[1], MAX_SIDE),
            ("hires_steps", self.steps, 1000),
        ];
        counts.into_iter().try_for_each(|(name, count, most)| in_range(name, count.unwrap_or(1), 1..=most).map(drop))
    }

    /// The request that redraws picture `index` of the `first` pass. Without that picture it is only for planning.
    pub(super) fn pass(
        &self,
        request: &Request,
        first: &Settings,
        model: &Defaults,
        (index, picture): (u64, Option<&DynamicImage>),
    ) -> Result<Request> {
        let own = [first.width, first.height];
        let scale = (0..2).find_map(|axis| Some(self.size[axis]? as f32 / own[axis] as f32)).unwrap_or(self.scale);
        let side = |axis: usize| {
            in_range("hires_scale", self.size[axis].unwrap_or((own[axis] as f32 * scale).round() as u32), 1..=MAX_SIDE)
        };
        let [width, height] = [side(0)?, side(1)?].map(|side| side.next_multiple_of(model.multiple));
        let enlarged = |picture: &DynamicImage| {
            let colours =
                picture::resize_wrapping(&picture.to_rgb8(), (width, height), request.wraps, FilterType::CatmullRom);
            pixels::with_alpha_of(colours, &pixels::scale_nearest(picture, width, height))
        };
        let edited = request.image.iter().filter(|_| model.task == Task::Editing);
        let pass = Request {
            references: edited.chain(&request.references).cloned().collect(),
            image: Some(Arc::new(picture.map_or_else(|| DynamicImage::new_rgb8(1, 1), enlarged))),
            steps: self.steps.or(request.steps),
            sigmas: request.sigmas.clone().filter(|_| self.steps.is_none()),
            hires: None,
            redraws: true,
            wraps_late: false,
            ..request.clone()
        };
        Ok(pass.size(width, height).strength(self.strength).seed(first.seed.wrapping_add(index)).batch(1))
    }
}
