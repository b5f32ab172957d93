//! Generating images: txt2img, img2img, inpainting and editing, in one pass or two.

use std::sync::Arc;

use image::DynamicImage;
use image::imageops::FilterType;

use super::denoise::{BatchSampler, sample_posterior};
use super::hires::Hires;
use super::inputs::Inputs;
use super::pixels::{dimensions, resize_nearest, to_image, with_alpha_of};
use super::request::Request;
use super::settings::Settings;
use super::stages::Pipeline;
use crate::error::Result;
use crate::models::{Conditioning, Control, DenoiserInputs, Task};
use crate::ops::{Array, Circular};
use crate::picture::resize_circular;
use crate::progress::Stage;
use crate::sampling::{to_f32, to_f64};

/// What sampling starts from.
struct Prepared {
    prompts: Vec<Arc<Conditioning>>,
    denoiser_inputs: DenoiserInputs,
    init_latent: Option<Array>,
}

/// What stands for an image on a dry run.
fn placeholder_image() -> DynamicImage {
    DynamicImage::new_rgb8(1, 1)
}

impl Pipeline<'_> {
    /// There are no images if the request has a texture to write to.
    pub fn generate(&mut self, request: &Request) -> Result<(Vec<DynamicImage>, Settings)> {
        let mut settings = Settings::checked(request, self.defaults)?;
        settings.warn_of_unused(request);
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
        let inputs = Inputs::new(request, settings, self.defaults);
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

    /// Encodes the prompts and the images.
    fn prepare(
        &mut self,
        request: &Request,
        settings: &mut Settings,
        inputs: &Inputs,
    ) -> Result<Prepared> {
        let prompts = self.encode_text(&settings.prompts(self.inversions)?)?;
        let mut sources = inputs.references();
        let reference_count = sources.len();
        sources.extend(inputs.init_images());
        let sample = |moments: &[f32]| sample_posterior(moments, settings);
        let encoded = self.encode_images(&sources, request.circular, sample)?;
        settings.vae_tiled = encoded.is_tiled;

        let is_dry_run = self.runtime.is_dry_run();
        let size = settings.latent_size(self.defaults);
        let channels = self.defaults.latent_channels;
        let mut latents = encoded.latents.into_iter();
        let mut denoiser_inputs = DenoiserInputs::new(size);
        denoiser_inputs.references = latents.by_ref().take(reference_count).collect();
        denoiser_inputs.distilled_guidance = settings.distilled_guidance.unwrap_or(0.0);
        let init_latent = latents.next();
        if self.defaults.is_inpainting {
            denoiser_inputs.inpaint = Some(if is_dry_run {
                Array::placeholder(&size.dims(1, 1 + channels))
            } else {
                let blank = || Array::zeros(&size.dims(1, channels));
                let masked_latent = latents.next().map_or_else(blank, Ok)?;
                Array::concat([&inputs.latent_mask(), &masked_latent], 3)
            });
        }
        if let (Some(image), Some(strength)) = (&request.control_image, settings.control_strength) {
            let image = if is_dry_run {
                Array::placeholder(&settings.size().dims(1, 3))
            } else {
                inputs.control_pixels(image)?
            };
            denoiser_inputs.control = Some(Control { image, strength });
        }
        Ok(Prepared {
            prompts,
            denoiser_inputs,
            init_latent,
        })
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

        let prompts: Vec<&Conditioning> = prepared.prompts.iter().map(Arc::as_ref).collect();
        let circular = circular_at(f64::INFINITY);
        let mut denoiser = self.model.denoiser.bind(
            self.runtime,
            &prompts,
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
            denoiser.set_circular(request.circular)?;
            return Ok(Vec::new());
        }

        let network = &mut |latent: &[f32], timestep| {
            denoiser.set_circular(circular_at(timestep))?;
            let predictions =
                denoiser.predict(&Array::from_channels_first(latent, size), timestep)?;
            Ok(predictions.to_channels_first())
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
        let init_latent = prepared.init_latent.map_or_else(blank, Ok)?;
        // A denoiser that was trained to inpaint keeps the rest of the image by itself.
        let applies_mask = inputs.has_mask() && !self.defaults.is_inpainting;
        let mut sampler = BatchSampler {
            settings,
            init_latent: to_f64(&init_latent.to_channels_first()[0]),
            mask: applies_mask.then(|| to_f64(&inputs.latent_mask().data)),
            network,
            on_denoised: show_preview,
            on_step: &|| self.monitor.advance(1),
        };
        let mut latents = Vec::new();
        for index in 0..u64::from(settings.batch) {
            latents.push(Array::from_channels_first(&sampler.sample(index)?, size));
        }
        Ok(latents)
    }
}
