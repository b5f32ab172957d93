//! Generating images: txt2img, img2img, inpainting and editing, in one pass or two.

use std::sync::Arc;

use image::DynamicImage;

use super::compatibility::check_complete;
use super::hires::{Hires, HiresUpscaler, enlarge_latent};
use super::inputs::Inputs;
use super::pixels::{dimensions, resample, to_image};
use super::request::Request;
use super::settings::Settings;
use super::stages::Pipeline;
use crate::error::{Error, Result};
use crate::models::Task;
use crate::ops::{Array, Size};
use crate::plan::Strategy;
use crate::progress::Stage;

/// The `tracing` target of the line in which each request says which defaults it took, and why.
pub const DEFAULTS_LOG_TARGET: &str = "rushlight::defaults";

/// What stands for an image on a dry run.
fn placeholder_image() -> DynamicImage {
    DynamicImage::new_rgb8(1, 1)
}

impl<'a> Pipeline<'a> {
    /// Checks a request, and tells the user what it makes of it.
    pub(super) fn settings(&self, request: &Request) -> Result<Settings> {
        let mut settings = Settings::checked(request, self.defaults)?;
        if !self.runtime.is_dry_run() {
            check_complete(request, self.defaults)?;
            settings.strategy = self.strategy();
        }
        settings.warn_of_unused(request);
        if settings.strength != Some(0.0) {
            let defaults = settings.describe_defaults(request, self.defaults);
            tracing::info!(target: DEFAULTS_LOG_TARGET, "{defaults}");
        }
        Ok(settings)
    }

    /// The fit planner's choices, where the engine has none of its own.
    fn strategy(&self) -> Strategy {
        let runtime = self.runtime;
        let upscale_tile_size = runtime.upscale_tile_size(0);
        Strategy {
            vae_tile_size: runtime.vae_tile_size(0).filter(|_| self.tiling.is_none()),
            temporal_tiling: runtime.temporal_tiling() && self.temporal_tiling.is_none(),
            upscale_tile_size: upscale_tile_size.filter(|_| self.upscale_tile_size.is_none()),
            sequential_cfg: runtime.sequential_cfg(),
        }
    }

    /// See [`Pipeline::generate`].
    pub(super) fn generate_unscreened(
        &mut self,
        request: &Request,
    ) -> Result<(Vec<DynamicImage>, Settings)> {
        let request = &request.on_canvas(self.defaults, self.monitor)?;
        let mut settings = self.settings(request)?;
        if settings
            .video
            .as_ref()
            .is_some_and(|video| video.frames > 1)
        {
            return Err(Error::setting(
                "video_frames",
                "a picture is one frame: ask for a video",
            ));
        }
        if self.temporal_tiling.is_some() {
            tracing::warn!("temporal tiling has no effect on a picture");
        }
        let mut images = match request.hires {
            Some(hires) => self.two_passes(request, hires, &mut settings)?,
            None => {
                let held_bytes = 4 * settings.result_size.positions() * settings.batch as usize;
                self.pass(request, &mut settings, held_bytes)?
            }
        };
        if self.runtime.is_dry_run() {
            images.resize(settings.batch as usize, placeholder_image());
        }
        Ok((self.upscale_results(images, &settings)?, settings))
    }

    fn two_passes(
        &mut self,
        request: &Request,
        hires: Hires,
        settings: &mut Settings,
    ) -> Result<Vec<DynamicImage>> {
        let batch = settings.batch as usize;
        let size = hires.size_after(settings.size(), self.defaults.size_multiple)?;
        let upscaler = hires.upscaler_for(self.defaults);
        let second = self.second_pass(request, hires, settings, size);
        let held_bytes = 4 * settings.size().positions() * batch;
        // A dry run has one result of the first pass, which stands for them all.
        let stands_for = if self.runtime.is_dry_run() { batch } else { 1 };
        let mut requests = Vec::new();
        if upscaler.enlarges_latent() {
            let inputs = self.inputs(request, settings);
            let patch_size = self.autoencoder()?.patch_size();
            let latent_size = size.map_sides(|side| side / self.defaults.vae_scale_factor);
            for latent in self.latents(request, settings, &inputs, held_bytes)? {
                let enlarged = if self.runtime.is_dry_run() {
                    Array::placeholder(&latent_size.dims(1, latent.width()))
                } else {
                    enlarge_latent(&latent, latent_size, patch_size, upscaler, request.circular)?
                };
                requests.push(Request {
                    init_latent: Some(Arc::new(enlarged)),
                    ..second.clone()
                });
            }
        } else {
            for mut image in self.pass(request, settings, held_bytes)? {
                if upscaler == HiresUpscaler::Model {
                    image = self.standing_for(stands_for, |this| {
                        this.upscale_past(image, settings.size(), size, request)
                    })?;
                }
                if !self.runtime.is_dry_run() {
                    image = resample(self.raster(request.circular), &image, size)?;
                }
                requests.push(second.clone().image(image));
            }
        }

        let mut images = Vec::new();
        for (index, mut second) in requests.into_iter().enumerate() {
            let (seed, variation_seed) = settings.seeds_of(index);
            second.seed = Some(seed);
            second.variation_seed = variation_seed;
            let mut second_settings = Settings::checked(&second, self.defaults)?;
            let held_bytes = 4 * size.positions() * (2 * batch - 1);
            images.extend(self.standing_for(stands_for, |this| {
                this.pass(&second, &mut second_settings, held_bytes)
            })?);
            settings.vae_tiled |= second_settings.vae_tiled;
            settings.hires = Some(Box::new(second_settings));
        }
        settings.hires_upscaler = Some(upscaler);
        Ok(images)
    }

    /// Runs the upscaler until a picture has at least the size `to`.
    fn upscale_past(
        &mut self,
        image: DynamicImage,
        from: Size,
        to: Size,
        request: &Request,
    ) -> Result<DynamicImage> {
        let scale = self.defaults.upscale_factor.unwrap_or(1) as usize;
        let ratio = to
            .width
            .div_ceil(from.width)
            .max(to.height.div_ceil(from.height));
        let repeats = 1 + ratio
            .saturating_sub(1)
            .max(1)
            .checked_ilog(scale)
            .unwrap_or(0);
        let mut images = self.upscale_all(vec![image], from, repeats, request.circular)?;
        Ok(images.swap_remove(0))
    }

    /// The request that refines one result of the `first` pass, still without that result.
    fn second_pass(
        &self,
        request: &Request,
        hires: Hires,
        first: &Settings,
        size: Size,
    ) -> Request {
        let (width, height) = dimensions(size);
        let edited = request
            .image
            .iter()
            .filter(|_| self.defaults.task == Task::Editing);
        let second = Request {
            references: edited.chain(&request.references).cloned().collect(),
            steps: hires.steps.or(request.steps),
            sigmas: request.sigmas.clone().filter(|_| hires.steps.is_none()),
            hires: None,
            vae_seed: None,
            shared_latents: None,
            first_pass_steps: Some(first.steps_run()),
            force_img2img: true,
            ..request.clone()
        };
        second
            .size(width, height)
            .strength(hires.strength_for(self.defaults))
            .batch(1)
    }

    pub(super) fn inputs<'b>(&self, request: &'b Request, settings: &Settings) -> Inputs<'b>
    where
        'a: 'b,
    {
        Inputs::new(request, settings, self.defaults, self.monitor)
    }

    /// Samples the batch. `held_bytes` is the most RAM that the job's results take at once.
    pub(super) fn latents(
        &mut self,
        request: &Request,
        settings: &mut Settings,
        inputs: &Inputs,
        held_bytes: usize,
    ) -> Result<Vec<Array>> {
        self.hold(
            held_bytes,
            settings.latent_size(self.defaults),
            settings.batch,
        );
        let prepared = self.prepare(request, settings, inputs)?;
        self.declare_pixels(if request.previews {
            settings.size().positions()
        } else {
            0
        });
        let steps = settings.steps_run() * settings.batch as usize;
        self.stage(Stage::Sampling, steps, |this| {
            this.sample(request, settings, inputs, &prepared)
        })
    }

    /// Samples and decodes the batch. See [`Pipeline::latents`].
    pub(super) fn pass(
        &mut self,
        request: &Request,
        settings: &mut Settings,
        held_bytes: usize,
    ) -> Result<Vec<DynamicImage>> {
        let inputs = self.inputs(request, settings);
        let is_dry_run = self.runtime.is_dry_run();
        if settings.strength == Some(0.0)
            && request.target.is_none()
            && request.init_latent.is_none()
        {
            if is_dry_run {
                return Ok(vec![placeholder_image()]);
            }
            if let Some(unchanged) = inputs.unchanged()? {
                return Ok(vec![unchanged; settings.batch as usize]);
            }
        }
        let latents = self.latents(request, settings, &inputs, held_bytes)?;

        self.declare_pixels(settings.size().positions());
        let latent_size = settings.latent_size(self.defaults).with_frames(None);
        let mut decoder = self.vae(self.autoencoder()?, latent_size, request.circular);
        if is_dry_run {
            self.standing_for(settings.batch as usize, |_| {
                decoder.bind(request.target.as_ref())
            })?;
            if request.target.is_some() {
                self.plan_screening()?;
            }
            return Ok(vec![placeholder_image()]);
        }
        let images = self.stage(
            Stage::Decoding,
            decoder.tile_count() * latents.len(),
            |this| {
                let advance = &|| this.monitor.advance(1);
                let raster = this.plain_raster();
                let mut images = Vec::new();
                for mut latent in latents {
                    // A video model's has one frame.
                    latent.dims = latent_size.dims(1, latent.width());
                    match &request.target {
                        Some(target) => {
                            let decode =
                                || Ok(to_image(raster, &decoder.decode(&latent, &|| ())?)?.into());
                            this.check_picture(settings.seed, decode)?;
                            decoder.decode_into(&latent, target, advance)?;
                        }
                        None => {
                            let decoded = to_image(raster, &decoder.decode(&latent, advance)?)?;
                            images.push(inputs.composite(decoded)?);
                        }
                    }
                }
                Ok(images)
            },
        )?;
        settings.vae_tiled |= decoder.tile_count() > 1;
        Ok(images)
    }
}
