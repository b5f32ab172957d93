//! The sampling stage: binding each denoiser in turn, and running the batch through its steps.

use std::cell::Cell;
use std::ops::Range;

use super::denoise::{BatchSampler, Trajectory, rescale_cfg};
use super::inputs::Inputs;
use super::pixels::to_image;
use super::prepare::Prepared;
use super::request::Request;
use super::settings::Settings;
use super::stages::Pipeline;
use super::tiled_vae::TiledVae;
use super::video_settings::StepSettings;
use crate::error::Result;
use crate::models::{Concat, Denoiser};
use crate::ops::{Array, Circular, Size};
use crate::sampling::{to_f32, to_f64};

/// Above this sigma a denoiser still decides where things are. With circular padding from the start
/// the demo model draws no metal plates at all, and from a sigma of 4 it loses a third of them.
const MIN_LAYOUT_SIGMA: f64 = 1.7;

/// About the share of the steps that may come from a step cache that do.
const CACHED_SHARE: f64 = 0.6;

/// One request's sampling.
struct Sampling<'a> {
    pipeline: &'a Pipeline<'a>,
    request: &'a Request,
    settings: &'a Settings,
    prepared: &'a Prepared,
    size: Size,
    /// Channels first. Both are empty on a dry run.
    init_latent: Vec<f64>,
    mask: Option<Vec<f64>>,
}

impl Pipeline<'_> {
    /// The finished latent of each item of the batch. On a dry run they are placeholders.
    pub(super) fn sample(
        &self,
        request: &Request,
        settings: &Settings,
        inputs: &Inputs,
        prepared: &Prepared,
    ) -> Result<Vec<Array>> {
        let size = prepared.denoiser_inputs.latent_size;
        let dims = size.dims(1, self.defaults.latent_channels);
        let mut sampling = Sampling {
            pipeline: self,
            request,
            settings,
            prepared,
            size,
            init_latent: Vec::new(),
            mask: None,
        };
        if !self.runtime.is_dry_run() {
            let mut init_latent = Array::zeros(&dims)?;
            if let Some(given) = &prepared.init_latent {
                // A video's is its first frame.
                init_latent.data[..given.data.len()].copy_from_slice(&given.data);
            }
            sampling.init_latent = to_f64(&init_latent.to_channels_first()[0]);
            sampling.mask = sampling.mask(inputs)?;
        }

        let high_noise = settings
            .high_noise()
            .zip(self.model.high_noise_denoiser.as_ref());
        let mut trajectories = Vec::new();
        let mut first_step = 0;
        for (part, denoiser) in high_noise
            .into_iter()
            .chain([(settings.last_steps(), self.model.denoiser()?)])
        {
            let steps = first_step..first_step + part.steps as usize;
            first_step = steps.end;
            if !steps.is_empty() {
                sampling.run(denoiser, part, steps, &mut trajectories)?;
            }
        }
        if self.runtime.is_dry_run() {
            return Ok(vec![Array::placeholder(&dims)]);
        }
        let finish =
            |trajectory: Trajectory| Array::from_channels_first(&trajectory.finish(settings), size);
        Ok(trajectories.into_iter().map(finish).collect())
    }
}

impl Sampling<'_> {
    /// For each latent pixel, 1 if it is sampled and 0 if it is given.
    fn mask(&self, inputs: &Inputs) -> Result<Option<Vec<f64>>> {
        if self.prepared.denoiser_inputs.has_clean_first_frame {
            let mut mask = vec![1.0; self.size.positions()];
            mask[..self.size.height * self.size.width].fill(0.0);
            return Ok(Some(mask));
        }
        // A denoiser that was trained to inpaint keeps the rest of the image by itself.
        let inpaints = self.pipeline.defaults.concat.is_some_and(Concat::inpaints);
        if !inputs.has_mask() || inpaints {
            return Ok(None);
        }
        Ok(Some(to_f64(&inputs.latent_mask()?.data)))
    }

    /// A small model keeps its edges while it lays the picture out, but never in the last
    /// of several steps.
    fn circular_at(&self, step: usize) -> Circular {
        let sigmas = self.settings.sigmas_run();
        let is_last_of_several = step > 0 && step + 2 >= sigmas.len();
        let lays_out = !is_last_of_several && sigmas[step] > MIN_LAYOUT_SIGMA;
        if self.pipeline.defaults.is_small && lays_out {
            Circular::default()
        } else {
            self.request.circular
        }
    }

    /// A video's preview is its middle frame. One that the filter blocks is left out.
    fn show_preview(&self, decoder: &mut TiledVae, denoised: &[f64]) -> Result<()> {
        let mut latent = Array::from_channels_first(&to_f32(denoised, 1.0), self.size);
        if let Some(frames) = self.size.frames {
            latent = latent.frame(frames / 2);
        }
        let pipeline = self.pipeline;
        let seed = self.settings.seed;
        let mut decode = || to_image(pipeline.plain_raster(), &decoder.decode(&latent, &|| ())?);
        if let Some(target) = &self.request.target {
            if pipeline
                .screen(seed, || decode().map(Into::into))?
                .is_none()
            {
                decoder.decode_into(&latent, target, &|| ())?;
            }
        } else {
            let image = decode()?;
            if pipeline
                .screen(seed, || Ok(image.clone().into()))?
                .is_none()
            {
                pipeline.monitor.set_preview(image);
            }
        }
        Ok(())
    }

    /// About how often `steps` run the denoiser in full, and how often from the step cache.
    fn evaluations(&self, part: StepSettings, steps: impl Iterator<Item = usize>) -> (f64, f64) {
        let count = self.prepared.steps.len();
        let cache = self.settings.step_cache.as_ref();
        let mut all = 0.0;
        let mut cached = 0.0;
        for step in steps {
            let is_last = step + 1 == count;
            let runs = f64::from(if is_last {
                1
            } else {
                part.sampler.evaluations()
            });
            all += runs;
            if cache.is_some_and(|cache| cache.reuse_at(step, count).is_some()) {
                cached += CACHED_SHARE * runs;
            }
        }
        (all - cached, cached)
    }

    /// Takes each item of the batch through `steps`, and starts those that `trajectories` lacks.
    fn run(
        &self,
        denoiser: &Denoiser,
        part: StepSettings,
        steps: Range<usize>,
        trajectories: &mut Vec<Trajectory>,
    ) -> Result<()> {
        let &Self {
            pipeline,
            request,
            settings,
            prepared,
            size,
            ..
        } = self;
        let is_tiling = request.circular != Circular::default();
        if settings.step_cache.is_some() && is_tiling && denoiser.has_fixed_positions() {
            tracing::warn!("the step cache has no effect while this model tiles");
        }
        let circular = self.circular_at(steps.start);
        let branches = prepared.branches(prepared.steps[steps.start]);
        let mut denoiser = denoiser.bind(
            pipeline.runtime,
            branches,
            &prepared.denoiser_inputs,
            circular,
        )?;
        let previewer = pipeline
            .model
            .autoencoders
            .previewer()
            .filter(|_| request.previews);
        let mut preview =
            previewer.map(|vae| pipeline.vae(vae, size.with_frames(None), request.circular));
        if pipeline.runtime.is_dry_run() {
            let batch = settings.batch as usize;
            if let Some(preview) = &mut preview {
                let start = pipeline.runtime.cost();
                preview.bind(request.target.as_ref())?;
                pipeline.runtime.declare_repeats(start, batch * steps.len());
            }
            let mut planned = Vec::new();
            for &step in &prepared.steps[steps.clone()] {
                if !planned.contains(&step) {
                    planned.push(step);
                    for circular in [circular, request.circular] {
                        denoiser.update(prepared.branches(step), circular)?;
                        if preview.is_some() {
                            pipeline.plan_screening()?;
                        }
                    }
                    let alike = steps.clone().filter(|&index| prepared.steps[index] == step);
                    let (full, cached) = self.evaluations(part, alike);
                    denoiser.declare_runs(batch as f64 * full, batch as f64 * cached);
                }
            }
            return Ok(());
        }

        let step = Cell::new(steps.start);
        let network = &mut |latent: &[f32], timestep| {
            let branches = prepared.branches(prepared.steps[step.get()]);
            denoiser.update(branches, self.circular_at(step.get()))?;
            let cache = settings.step_cache.as_ref();
            let reuse = cache.and_then(|cache| cache.reuse_at(step.get(), prepared.steps.len()));
            let mut latent = Array::from_channels_first(latent, size);
            if prepared.denoiser_inputs.has_clean_first_frame
                && let Some(frame) = &prepared.init_latent
            {
                latent.data[..frame.data.len()].copy_from_slice(&frame.data);
            }
            let mut predictions = denoiser.predict_with(&latent, timestep, reuse)?;
            if pipeline.defaults.rescales_cfg {
                rescale_cfg(&mut predictions, part.guidance);
            }
            Ok(predictions.to_channels_first())
        };
        let mut sampler = BatchSampler {
            settings,
            part,
            init_latent: &self.init_latent,
            mask: self.mask.as_deref(),
            network,
            on_denoised: &mut |denoised| match &mut preview {
                Some(decoder) => self.show_preview(decoder, denoised),
                None => Ok(()),
            },
            on_step: &|| {
                step.set(step.get() + 1);
                pipeline.monitor.advance(1);
            },
        };
        for index in 0..settings.batch as usize {
            if index == trajectories.len() {
                trajectories.push(Trajectory::start(settings, &self.init_latent, size, index));
            }
            step.set(steps.start);
            sampler.advance(
                &mut trajectories[index],
                &settings.sigmas_run()[steps.start..=steps.end],
            )?;
        }
        Ok(())
    }
}
