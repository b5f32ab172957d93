//! What a request gives back.

use std::path::Path;
use std::time::Duration;

use image::DynamicImage;

use crate::error::{Error, Result};
use crate::exec::{Created, OpTime};
use crate::filter::Blocked;
use crate::parameters::Parameters;
use crate::picture;
use crate::pipeline::Settings;
use crate::placement::Fit;
use crate::progress::Stage;

/// Where a request ran, and the time and memory that it took.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The time of each stage, in order.
    pub stages: Vec<(Stage, Duration)>,
    /// The time of each op, the slowest first.
    pub ops: Vec<OpTime>,
    /// The length of each slice, if it had a frame budget.
    pub slices: Vec<Duration>,
    /// The placement that it ended with, and that placement's promise.
    pub fit: Fit,
    /// The most bytes that the engine held on each GPU, by the GPU's name.
    pub card_peaks: Vec<(String, u64)>,
    /// What it had to trace, compile and allocate.
    pub created: Created,
}

/// An enlarged picture.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Upscaled {
    /// 8-bit RGB, or RGBA if the picture had alpha.
    pub image: DynamicImage,
    /// Where it ran, and what that took.
    pub report: Report,
}

/// The pictures of one request, and how they were made.
#[derive(Clone, Debug)]
pub struct Output {
    pub(super) images: Vec<DynamicImage>,
    /// Where each of those was in the batch.
    pub(super) batch_indices: Vec<usize>,
    pub(super) blocked: Vec<Blocked>,
    pub(super) settings: Settings,
    /// Those of each image.
    pub(super) parameters: Vec<Parameters>,
    pub(super) report: Report,
}

impl Output {
    /// The first picture: 8-bit RGB, or RGBA if the starting picture had alpha.
    pub fn image(&self) -> &DynamicImage {
        &self.images[0]
    }

    /// Every picture of the batch that was not [blocked](Output::blocked).
    pub fn images(&self) -> &[DynamicImage] {
        &self.images
    }

    /// Takes the pictures.
    pub fn into_images(self) -> Vec<DynamicImage> {
        self.images
    }

    /// The seed of picture `index`.
    pub fn seed(&self, index: usize) -> u64 {
        self.settings.seeds_of(self.batch_index(index)).0
    }

    /// The variation seed of picture `index`, if it is a [variation](crate::Request::variation_seed).
    pub fn variation_seed(&self, index: usize) -> Option<u64> {
        self.settings.seeds_of(self.batch_index(index)).1
    }

    fn batch_index(&self, index: usize) -> usize {
        self.batch_indices.get(index).copied().unwrap_or(index)
    }

    /// The pictures of the batch that the engine's [filter](crate::EngineBuilder::filter) withheld.
    pub fn blocked(&self) -> &[Blocked] {
        &self.blocked
    }

    /// The settings that were used, seed included.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Where it ran, and what that took.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// Saves picture `index` as [`picture::save`] does, with its
    /// [`parameters`](Output::parameters).
    pub fn save(&self, index: usize, path: impl AsRef<Path>) -> Result<()> {
        let Some(image) = self.images.get(index) else {
            let problem = format!("the batch has only {} pictures", self.images.len());
            return Err(Error::setting("index", problem));
        };
        picture::save(image, path, Some(&self.parameters(index)))
    }

    /// The settings of picture `index`, as the `parameters` text that AUTOMATIC1111 and its kin put
    /// in a PNG. It parses as [`Parameters`].
    pub fn parameters(&self, index: usize) -> String {
        let parameters = self.parameters.get(index);
        parameters.map(Parameters::to_string).unwrap_or_default()
    }
}
