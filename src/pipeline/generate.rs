//! Generating images: txt2img, img2img, inpainting and editing, in one pass or two.

use std::cell::Cell;

use image::DynamicImage;
use image::imageops::FilterType;

use super::compatibility::check_complete;
use super::denoise::BatchSampler;
use super::hires::Hires;
use super::inputs::Inputs;
use super::pixels::{dimensions, resize_nearest, to_image, with_alpha_of};
use super::prepare::Prepared;
use super::request::Request;
use super::settings::Settings;
use super::stages::Pipeline;
use crate::error::Result;
use crate::models::{Concat, Task};
use crate::ops::{Array, Circular};
use crate::picture::resize_circular;
use crate::progress::Stage;
use crate::sampling::{to_f32, to_f64};

/// The `tracing` target of the line in which each request says which defaults it took, and why.
pub const DEFAULTS_LOG_TARGET: &str = "rushlight::defaults";

/// What stands for an image on a dry run.
fn placeholder_image() -> DynamicImage {
    DynamicImage::new_rgb8(1, 1)
}

impl Pipeline<'_> {
    /// There are no images if the request has a texture to write to.
    pub fn generate(&mut self, request: &Request) -> Result<(Vec<DynamicImage>, Settings)> {
        let mut settings = Settings::checked(request, self.defaults)?;
        if !self.runtime.is_dry_run() {
            check_complete(request, self.defaults)?;
        }
        settings.warn_of_unused(request);
        let defaults = settings.describe_defaults(request, self.defaults);
        tracing::info!(target: DEFAULTS_LOG_TARGET, "{defaults}");
        let batch = settings.batch as usize;
        let first_pass = self.pass(request, &mut settings, batch)?;
        let Some(hires) = request.hires else {
            return Ok((first_pass, settings));
        };
        let mut images = Vec::new();
        for (index, image) in (0..).zip(first_pass) {
            let second = self.second_pass(request, hires, &settings, &image)?;
            let second = second.seed(settings.seed.wrapping_add(index));
            let mut second_settings = Settings::checked(&second, self.defaults)?;
            images.extend(self.pass(&second, &mut second_settings, 2 * batch - 1)?);
            settings.vae_tiled |= second_settings.vae_tiled;
            settings.hires = Some(Box::new(second_settings));
        }
        Ok((images, settings))
    }

    /// The request that refines one image of the `first` pass.
    fn second_pass(
        &self,
        request: &Request,
        hires: Hires,
        first: &Settings,
        image: &DynamicImage,
    ) -> Result<Request> {
        let size = hires.size_after(first.size(), self.defaults.size_multiple)?;
        let (width, height) = dimensions(size);
        let mut upscaled = placeholder_image();
        if !self.runtime.is_dry_run() {
            let filter = FilterType::CatmullRom;
            let colors =
                resize_circular(&image.to_rgb8(), (width, height), request.circular, filter);
            upscaled = with_alpha_of(colors, &resize_nearest(image, size));
        }
        let edited = request
            .image
            .iter()
            .filter(|_| self.defaults.task == Task::Editing);
        let second = Request {
            references: edited.chain(&request.references).cloned().collect(),
            steps: hires.steps.or(request.steps),
            sigmas: request.sigmas.clone().filter(|_| hires.steps.is_none()),
            hires: None,
            first_pass_steps: Some(first.steps_run()),
            force_img2img: true,
            late_circular: false,
            ..request.clone()
        };
        Ok(second
            .image(upscaled)
            .size(width, height)
            .strength(hires.strength)
            .batch(1))
    }

    /// `images_held` is the most results of this size that the job has in RAM at once.
    fn pass(
        &mut self,
        request: &Request,
        settings: &mut Settings,
        images_held: usize,
    ) -> Result<Vec<DynamicImage>> {
        let inputs = Inputs::new(request, settings, self.defaults)?;
        let is_dry_run = self.runtime.is_dry_run();
        if settings.strength == Some(0.0) && request.target.is_none() {
            if is_dry_run {
                return Ok(vec![placeholder_image()]);
            }
            if let Some(unchanged) = inputs.unchanged() {
                return Ok(vec![unchanged; settings.batch as usize]);
            }
        }
        let pixels = settings.size().positions();
        let latent_size = settings.latent_size(self.defaults);
        self.hold(4 * pixels * images_held, latent_size);
        let prepared = self.prepare(request, settings, &inputs)?;

        self.declare_pixels(if request.previews { pixels } else { 0 });
        let steps = settings.steps_run() * settings.batch as usize;
        let latents = self.stage(Stage::Sampling, steps, |this| {
            this.sample(request, settings, &inputs, prepared)
        })?;

        self.declare_pixels(pixels);
        let mut decoder = self.vae(self.autoencoder, latent_size, request.circular);
        if is_dry_run {
            decoder.bind(request.target.as_ref())?;
            return Ok(vec![placeholder_image()]);
        }
        let images = self.stage(
            Stage::Decoding,
            decoder.tile_count() * latents.len(),
            |this| {
                let advance = &|| this.monitor.advance(1);
                let mut images = Vec::new();
                for latent in &latents {
                    match &request.target {
                        Some(target) => decoder.decode_into(latent, target, advance)?,
                        None => images
                            .push(inputs.composite(to_image(&decoder.decode(latent, advance)?))),
                    }
                }
                Ok(images)
            },
        )?;
        settings.vae_tiled |= decoder.tile_count() > 1;
        Ok(images)
    }

    /// The finished latent of each image of the batch.
    fn sample(
        &self,
        request: &Request,
        settings: &Settings,
        inputs: &Inputs,
        prepared: Prepared,
    ) -> Result<Vec<Array>> {
        let size = prepared.denoiser_inputs.latent_size;
        let plain_steps = if request.late_circular {
            settings.steps_run() / 4
        } else {
            0
        };
        let first_circular_timestep = settings
            .noise_model
            .timestep(settings.sigmas_run()[plain_steps]);
        let circular_at = |timestep: f64| {
            if plain_steps == 0 || timestep <= first_circular_timestep {
                request.circular
            } else {
                Circular::default()
            }
        };

        let is_tiling = request.circular != Circular::default();
        if settings.step_cache.is_some() && is_tiling && self.model.denoiser.has_fixed_positions() {
            tracing::warn!("the step cache has no effect while this model tiles");
        }
        let circular = circular_at(f64::INFINITY);
        let mut denoiser = self.model.denoiser.bind(
            self.runtime,
            prepared.branches(prepared.steps[0]),
            &prepared.denoiser_inputs,
            circular,
        )?;
        let taesd = self
            .model
            .autoencoders
            .taesd
            .as_ref()
            .filter(|_| request.previews);
        let mut preview = taesd.map(|taesd| self.vae(taesd, size, request.circular));
        if self.runtime.is_dry_run() {
            if let Some(preview) = &mut preview {
                preview.bind(request.target.as_ref())?;
            }
            let mut planned = Vec::new();
            for &step in &prepared.steps {
                if !planned.contains(&step) {
                    planned.push(step);
                    denoiser.update(prepared.branches(step), circular)?;
                    denoiser.update(prepared.branches(step), request.circular)?;
                }
            }
            return Ok(Vec::new());
        }

        let step = Cell::new(0);
        let network = &mut |latent: &[f32], timestep| {
            let branches = prepared.branches(prepared.steps[step.get()]);
            denoiser.update(branches, circular_at(timestep))?;
            let cache = settings.step_cache.as_ref();
            let reuse = cache.and_then(|cache| cache.reuse_at(step.get(), prepared.steps.len()));
            let latent = Array::from_channels_first(latent, size);
            Ok(denoiser
                .predict_with(&latent, timestep, reuse)?
                .to_channels_first())
        };
        let show_preview = &mut |denoised: &[f64]| {
            let Some(decoder) = &mut preview else {
                return Ok(());
            };
            let latent = Array::from_channels_first(&to_f32(denoised, 1.0), size);
            match &request.target {
                Some(target) => decoder.decode_into(&latent, target, &|| ())?,
                None => self
                    .monitor
                    .set_preview(to_image(&decoder.decode(&latent, &|| ())?)),
            }
            Ok(())
        };
        let blank = || Array::zeros(&size.dims(1, self.defaults.latent_channels));
        let init_latent = prepared.init_latent.clone().map_or_else(blank, Ok)?;
        // A denoiser that was trained to inpaint keeps the rest of the image by itself.
        let applies_mask = inputs.has_mask() && !self.defaults.concat.is_some_and(Concat::inpaints);
        let mut sampler = BatchSampler {
            settings,
            init_latent: to_f64(&init_latent.to_channels_first()[0]),
            mask: applies_mask.then(|| to_f64(&inputs.latent_mask().data)),
            network,
            on_denoised: show_preview,
            on_step: &|| {
                step.set((step.get() + 1) % prepared.steps.len());
                self.monitor.advance(1);
            },
        };
        let mut latents = Vec::new();
        for index in 0..u64::from(settings.batch) {
            latents.push(Array::from_channels_first(&sampler.sample(index)?, size));
        }
        Ok(latents)
    }
}
