//! Running a Marigold model: material maps, normals or depth from an image, whole or in tiles.

use image::{DynamicImage, GrayImage, Luma, Rgb};

use super::denoise::posterior_mean;
use super::material_request::MaterialRequest;
use super::pixels::{dimensions, size_of_image, with_alpha_of};
use super::request_seeds::random_seed;
use super::stages::Pipeline;
use super::tiled_vae::Source;
use super::tiling::{TileGrid, Tiling};
use crate::error::{Error, Result};
use crate::models::{Branch, Conditioning, DenoiserInputs, Task};
use crate::ops::{Array, Circular, Size};
use crate::picture::raster::{Field, Kernel, Raster};
use crate::picture::to_srgb;
use crate::progress::{Monitor, Stage};
use crate::sampling::{Ddim, NoiseGenerator, to_f32, to_f64};
use crate::text::Prompt;

/// What a Marigold model predicts.
pub(crate) struct Estimate {
    /// In [0, 1], at the input's size. A normals model gives one: directions with X right and Y up,
    /// not yet of unit length. So does a depth model, in which farther is lighter.
    pub targets: Vec<Field<3>>,
    linear_albedo: bool,
    processing_size: Size,
    steps: u32,
    seed: u64,
}

pub(crate) struct Maps {
    pub albedo: DynamicImage,
    pub roughness: GrayImage,
    pub metallic: GrayImage,
    pub processing_size: (u32, u32),
    pub steps: u32,
    pub seed: u64,
}

impl Estimate {
    /// An appearance model's two targets as 8-bit maps.
    pub fn into_maps(self, request: &MaterialRequest, monitor: &Monitor) -> Result<Maps> {
        let circular = request.circular;
        let raster = Raster { circular, monitor };
        let size = self.targets[0].dimensions();
        let to_level = |value: f32| (255.0 * value).round() as u8;
        let albedo_level = if self.linear_albedo {
            to_srgb
        } else {
            to_level
        };
        let albedo = raster.image(size, |x, y| Rgb(self.targets[0][(x, y)].map(albedo_level)))?;
        let material = |channel: usize| {
            raster.image(size, |x, y| {
                Luma([to_level(self.targets[1][(x, y)][channel])])
            })
        };
        Ok(Maps {
            albedo: with_alpha_of(raster, albedo, &request.image)?,
            roughness: material(0)?,
            metallic: material(1)?,
            processing_size: dimensions(self.processing_size),
            steps: self.steps,
            seed: self.seed,
        })
    }
}

/// From 0 to 1, with all the precision that the image has.
fn float_colors(raster: Raster, image: &DynamicImage) -> Result<Field<3>> {
    let (width, height) = (image.width(), image.height());
    let mut data = Vec::with_capacity(width as usize * height as usize);
    for y in 0..height {
        raster.pace()?;
        let row = image.crop_imm(0, y, width, 1).into_rgb32f();
        data.extend(row.pixels().map(|&Rgb(color)| color));
    }
    Ok(Field {
        width,
        height,
        data,
    })
}

/// What every tile of one request has in common.
struct Estimator<'a> {
    ddim: &'a Ddim,
    prompt: &'a Conditioning,
    steps: usize,
    targets: usize,
}

impl<'a> Pipeline<'a> {
    fn ddim(&self, task: Task) -> Result<&'a Ddim> {
        if let Some(ddim) = &self.defaults.ddim
            && self.defaults.task == task
        {
            return Ok(ddim);
        }
        let family = self.defaults.family;
        let name = match task {
            Task::Normals => "normals",
            Task::Depth => "depth",
            _ => "iid-appearance",
        };
        let problem = format!(
            "{family} does not predict these maps: they need a Marigold model, such as \
             prs-eth/marigold-{name}-v1-1"
        );
        Err(Error::setting("model", problem))
    }

    /// The parts of the image that the model sees one after another.
    fn tile_grid(&self, request: &MaterialRequest, size: Size) -> TileGrid {
        let model = self.defaults;
        let scale = model.vae_scale_factor;
        let latent_size = size.map_sides(|side| side / scale);
        let mut grid = TileGrid::whole(latent_size);
        if request.tiled {
            let side = model.size.next_multiple_of(model.size_multiple) / scale as u32;
            let tiling = Tiling::default().size(side, side).overlap(0.25);
            grid = tiling.grid(latent_size, 1.0).wrapping(request.circular);
        }
        // Circular padding shifts these models' colours, so they see some of the far side instead.
        let multiples = if size.width.min(size.height) >= 512 {
            2
        } else {
            1
        };
        grid.overhanging(
            request.circular,
            multiples * (model.size_multiple as usize / scale),
        )
    }

    /// On a dry run there are no targets.
    pub fn estimate(&mut self, request: &MaterialRequest, task: Task) -> Result<Estimate> {
        let model = self.defaults;
        let ddim = self.ddim(task)?;
        request.validate()?;
        let size = request.resolve_size(model.size, model.size_multiple)?;
        let input_size = size_of_image(&*request.image);
        let grid = self.tile_grid(request, size);
        let mut estimate = Estimate {
            targets: Vec::new(),
            linear_albedo: model.linear_albedo,
            processing_size: size,
            steps: request.steps.unwrap_or(model.steps),
            seed: request.seed.unwrap_or_else(random_seed),
        };

        self.hold(
            48 * size.positions() + 32 * input_size.positions(),
            grid.tile_size(1),
            1,
        );
        let empty = Prompt {
            text: String::new(),
            literal: true,
            clip_skip: 1,
            negative: false,
            inversions: Vec::new(),
            images: Vec::new(),
        };
        let prompts = self.encode_text(&[empty])?;
        let targets = if task == Task::Materials { 2 } else { 1 };
        let estimator = Estimator {
            ddim,
            prompt: &prompts[0],
            steps: estimate.steps as usize,
            targets,
        };
        let tile_size = grid.tile_size(model.vae_scale_factor);
        if self.runtime.is_dry_run() {
            let image = Source::on_host(tile_size, || Ok(Array::placeholder(&[])));
            let noise = Array::placeholder(&grid.tile_size(1).dims(1, 0));
            self.standing_for(grid.count(), |this| {
                this.estimate_tile(&estimator, image, &noise)
            })?;
            return Ok(estimate);
        }

        // Bilinear, and averaging where it shrinks, as in the model's training.
        let raster = self.raster(request.circular);
        let colors = float_colors(raster, &request.image)?;
        let source = |x, y| colors[(x, y)];
        let resized = raster.filtered(
            Kernel::Triangle,
            colors.dimensions(),
            source,
            dimensions(size),
        )?;
        drop(colors);
        let pixels = resized.data.into_flattened();
        let image = Array::new(&size.dims(1, 3), pixels).map(|value| 2.0 * value - 1.0);
        // One field of noise for all the tiles, so that they agree where they overlap.
        let noise_len = targets * model.latent_channels * grid.size().positions();
        let noise = NoiseGenerator::new(request.rng, estimate.seed).draw(noise_len);
        let noise = Array::from_channels_first(&to_f32(&noise, 1.0), grid.size());
        let blended = grid.blend(|tile| {
            let source = Source::on_host(tile_size, || Ok(grid.crop(&image, tile)));
            self.estimate_tile(&estimator, source, &grid.crop(&noise, tile))
        })?;

        let (colors, _) = blended.data.as_chunks();
        for target in 0..targets {
            let pixel = |x, y| colors[(y as usize * size.width + x as usize) * targets + target];
            let [from, to] = [size, input_size].map(dimensions);
            let map = raster.filtered(Kernel::Triangle, from, pixel, to)?;
            estimate.targets.push(map);
        }
        Ok(estimate)
    }

    /// The targets side by side in the channels, in [0, 1].
    fn estimate_tile(
        &mut self,
        estimator: &Estimator,
        image: Source,
        noise: &Array,
    ) -> Result<Array> {
        let size = noise.size();
        let pixels = image.size.positions();
        let circular = Circular::default();
        let means = |_, moments: &[f32]| posterior_mean(moments);
        let mut inputs = DenoiserInputs::new(size);
        inputs.references = self.encode_images(&[image], circular, means)?.latents;

        self.declare_pixels(0);
        let latents = self.stage(Stage::Sampling, estimator.steps, |this| {
            let branches = vec![Branch::positive(estimator.prompt)];
            let mut denoiser =
                this.model
                    .denoiser()?
                    .bind(this.runtime, branches, &inputs, circular)?;
            if this.runtime.is_dry_run() {
                denoiser.declare_runs(estimator.steps as f64, 0.0);
                return Ok(Vec::new());
            }
            let network = |latents: &[f64], timestep| {
                let latents = Array::from_channels_first(&to_f32(latents, 1.0), size);
                let prediction = denoiser.predict(&latents, timestep)?;
                this.monitor.advance(1);
                Ok(to_f64(&prediction.to_channels_first()[0]))
            };
            let noise = to_f64(&noise.to_channels_first()[0]);
            let prediction = this.defaults.noise_model.prediction;
            estimator
                .ddim
                .run(noise, estimator.steps, prediction, network)
        })?;

        self.declare_pixels(pixels);
        let mut decoder = self.vae(self.autoencoder()?, size, circular);
        if self.runtime.is_dry_run() {
            self.standing_for(estimator.targets, |_| decoder.bind(None))?;
            return Ok(Array::placeholder(&[]));
        }
        self.stage(
            Stage::Decoding,
            estimator.targets * decoder.tile_count(),
            |this| {
                let mut images = Vec::new();
                for latent in latents.chunks(latents.len() / estimator.targets) {
                    let latent = Array::from_channels_first(&to_f32(latent, 1.0), size);
                    images.push(decoder.decode(&latent, &|| this.monitor.advance(1))?);
                }
                Ok(Array::concat(&images, 3).map(|value| ((value + 1.0) / 2.0).clamp(0.0, 1.0)))
            },
        )
    }
}
