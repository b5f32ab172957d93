//! Running a Marigold model: material maps or normals from a picture, whole or in tiles.

use image::imageops::FilterType;
use image::{DynamicImage, GrayImage, Luma, Rgb32FImage};

use super::autoencode::{Autoencoder, Pixels, Source};
use super::settings::random_seed;
use super::survey::Outline;
use super::tiling::{Grid, Tiling};
use super::{MaterialRequest, Pipeline, pixels};
use crate::error::{Error, Result};
use crate::models::{Guides, Task};
use crate::ops::Array;
use crate::picture::{resize_wrapping, to_srgb};
use crate::plan::Workload;
use crate::progress::Stage;
use crate::sampling::{Ddim, Noise, narrowed, widened};
use crate::text::Prompt;

pub(crate) struct Maps {
    pub albedo: DynamicImage,
    pub roughness: GrayImage,
    pub metallic: GrayImage,
    pub size: (u32, u32),
    pub steps: u32,
    pub seed: u64,
}

/// The model's pictures in [0, 1] at the input's size, the processing size, the steps and the seed.
type Estimate = (Vec<Rgb32FImage>, (u32, u32), u32, u64);

fn empty_prompt() -> [Prompt; 1] {
    [Prompt { text: String::new(), literal: true, clip_skip: 1, negative: false, inversions: Vec::new() }]
}

impl<'a> Pipeline<'a> {
    /// The sampler, and the number of pictures that the model predicts.
    fn estimator(&self, task: Task) -> Result<(&'a Ddim, usize)> {
        let wanted = if task == Task::Normals { "normals-v1-1" } else { "iid-appearance-v1-1" };
        let problem = || {
            format!(
                "{} does not predict these maps: they need a Marigold model, such as prs-eth/marigold-{wanted}",
                self.defaults.family
            )
        };
        let ddim = self
            .defaults
            .ddim
            .as_ref()
            .filter(|_| self.defaults.task == task)
            .ok_or_else(|| Error::setting("model", problem()))?;
        Ok((ddim, if task == Task::Normals { 1 } else { 2 }))
    }

    /// The processing size, and the parts of it that the model sees in turn.
    fn layout(&self, request: &MaterialRequest) -> Result<((u32, u32), Grid)> {
        request.validate()?;
        let (model, side) =
            (self.defaults, self.defaults.size.next_multiple_of(self.defaults.multiple) / self.defaults.scale as u32);
        let (width, height) = request.size(model.size, model.multiple)?;
        let cells = [height, width].map(|side| side as usize / model.scale);
        let tiles = || Tiling::default().size(side, side).overlap(0.25).grid(cells, 1.0).wrapping(request.wraps);
        // Wrapped padding shifts these models' colours, so they are shown some of the far side instead.
        let extra = (model.multiple as usize / model.scale) << usize::from(width.min(height) >= 512);
        Ok((
            (width, height),
            if request.tiled { tiles() } else { Grid::whole(cells) }.overhanging(request.wraps, extra),
        ))
    }

    /// All that the request would run.
    pub fn survey_maps(&self, request: &MaterialRequest) -> Result<Workload> {
        let (((width, height), grid), input) = (self.layout(request)?, &request.image);
        let sources = [Source {
            size: grid.tile_size(self.defaults.scale),
            pixels: Pixels::Host(Box::new(|| Array::zeros(&[0]))),
        }];
        let guides = Guides { size: grid.tile_size(1), references: self.blank_latents(&sources), ..Guides::default() };
        let result_bytes =
            48 * width as usize * height as usize + 32 * input.width() as usize * input.height() as usize;
        self.workload(Outline {
            prompts: &empty_prompt(),
            sources: &sources,
            guides: &guides,
            previews: false,
            result_bytes,
            on_surface: false,
        })
    }

    fn estimate(&mut self, request: &MaterialRequest, task: Task) -> Result<Estimate> {
        let (model, (ddim, targets), ((width, height), grid)) =
            (self.defaults, self.estimator(task)?, self.layout(request)?);
        let (steps, seed) = (request.steps.unwrap_or(model.steps), request.seed.unwrap_or_else(random_seed));
        self.device.expect(self.survey_maps(request)?)?;
        let conditions = self.encode_text(&empty_prompt())?;
        // Bilinear, and averaging where it shrinks, as in the model's training.
        let resized = |picture: &Rgb32FImage, size| resize_wrapping(picture, size, request.wraps, FilterType::Triangle);
        let picture = Array::new(
            &[1, height as usize, width as usize, 3],
            resized(&request.image.to_rgb32f(), (width, height)).into_raw(),
        );
        // One field of noise for all the tiles, so that they agree where they overlap.
        let (cells, size, wraps) = (grid.size(), grid.tile_size(1), [false; 2]);
        let noise = Array::from_planes(
            &narrowed(&Noise::new(request.rng, seed).draw(targets * model.channels * cells[0] * cells[1]), 1.0),
            cells,
        );
        let levels = grid.blend(|tile| {
            let pixels = Pixels::Host(Box::new(|| Ok(grid.cut(&picture, tile).map(|level| 2.0 * level - 1.0))));
            let (references, _) =
                self.encode(&[Source { size: grid.tile_size(model.scale), pixels }], wraps, |moments| {
                    moments[..moments.len() / 2].to_vec()
                })?;
            let latents = self.stage(Stage::Sampling, steps as usize, |this| {
                let mut denoiser = this.model.denoiser.start(
                    this.device,
                    &[&conditions[0]],
                    &Guides { size, references, ..Guides::default() },
                )?;
                ddim.run(
                    widened(&grid.cut(&noise, tile).to_planes()[0]),
                    steps as usize,
                    model.noise.prediction,
                    |latents, timestep| {
                        let prediction = denoiser(&Array::from_planes(&narrowed(latents, 1.0), size), timestep)?
                            .finite("denoiser")?;
                        this.monitor.advance(1);
                        Ok(widened(&prediction.to_planes()[0]))
                    },
                )
            })?;
            let mut decoder = Autoencoder::decoder(self, self.coder, size, wraps);
            self.stage(Stage::Decoding, targets * decoder.tiles(), |this| {
                let decode = |latent: &[f64]| {
                    decoder.decode(&Array::from_planes(&narrowed(latent, 1.0), size), &|| this.monitor.advance(1))
                };
                let pictures = latents.chunks(latents.len() / targets).map(decode).collect::<Result<Vec<_>>>()?;
                Ok(Array::concat(&pictures, 3).map(|value| ((value + 1.0) / 2.0).clamp(0.0, 1.0)))
            })
        })?;
        let target = |target: usize| {
            let at = |x, y| {
                image::Rgb(levels.data.as_chunks().0[(y as usize * width as usize + x as usize) * targets + target])
            };
            resized(&Rgb32FImage::from_fn(width, height, at), (request.image.width(), request.image.height()))
        };
        Ok(((0..targets).map(target).collect(), (width, height), steps, seed))
    }

    pub fn materials(&mut self, request: &MaterialRequest) -> Result<Maps> {
        let ((pictures, size, steps, seed), input) = (self.estimate(request, Task::Materials)?, &*request.image);
        let level = |value: f32| (255.0 * value).round() as u8;
        let channel = |channel| {
            GrayImage::from_fn(input.width(), input.height(), |x, y| Luma([level(pictures[1][(x, y)][channel])]))
        };
        let colour =
            |x, y| image::Rgb(pictures[0][(x, y)].0.map(if self.defaults.linear_albedo { to_srgb } else { level }));
        let albedo = pixels::with_alpha_of(image::RgbImage::from_fn(input.width(), input.height(), colour), input);
        Ok(Maps { albedo, roughness: channel(0), metallic: channel(1), size, steps, seed })
    }

    /// Directions with X right and Y up, mapped to [0, 1]. They are not yet of unit length.
    pub fn normals(&mut self, request: &MaterialRequest) -> Result<Rgb32FImage> {
        Ok(self.estimate(request, Task::Normals)?.0.swap_remove(0))
    }
}
