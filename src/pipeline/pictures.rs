//! Making pictures: from text alone, from a starting picture, within a mask, or after references.

use image::DynamicImage;

use super::autoencode::{Autoencoder, Source};
use super::denoise::{self, Start};
use super::inputs::Inputs;
use super::survey::Outline;
use super::{Pipeline, Request, Settings, pixels};
use crate::error::Result;
use crate::models::{Condition, Guides};
use crate::ops::Array;
use crate::plan::Workload;
use crate::progress::Stage;
use crate::sampling::{narrowed, widened};

impl Pipeline<'_> {
    /// All that [`Pipeline::generate`] would run. Of two passes, it is the larger.
    pub fn survey(&self, request: &Request) -> Result<Workload> {
        let settings = Settings::checked(request, self.defaults)?;
        match request.hires {
            Some(hires) => self.survey(&hires.pass(request, &settings, self.defaults, (0, None))?),
            None => self.survey_pass(request, &settings, &Inputs::new(request, &settings, self.defaults)),
        }
    }

    fn survey_pass(&self, request: &Request, settings: &Settings, inputs: &Inputs) -> Result<Workload> {
        let sources = inputs.sources(self.defaults);
        self.workload(Outline {
            prompts: &settings.prompts(self.inversions)?,
            guides: &self.guides(inputs, settings, self.blank_latents(&sources))?.1,
            sources: &sources,
            previews: request.previews,
            result_bytes: 4 * settings.width as usize * settings.height as usize * settings.batch as usize,
            on_surface: request.surface.is_some() || request.target.is_some(),
        })
    }

    /// There are no pictures if the request has a surface to draw on.
    pub fn generate(&mut self, request: &Request) -> Result<(Vec<DynamicImage>, Settings)> {
        let mut settings = Settings::resolve(request, self.defaults)?;
        let Some(hires) = request.hires else { return Ok((self.pass(request, &mut settings)?, settings)) };
        // Settled now, so that the second pass is never refused after the first.
        self.device.expect(self.survey(request)?)?;
        let (mut images, plain) = (Vec::new(), Request { target: None, ..request.clone() });
        for (index, image) in (0..).zip(self.pass(&plain, &mut settings)?) {
            let second = hires.pass(request, &settings, self.defaults, (index, Some(&image)))?;
            let mut own = Settings::checked(&second, self.defaults)?;
            images.extend(self.pass(&second, &mut own)?);
            settings.vae_tiled |= own.vae_tiled;
            settings.hires = Some(Box::new(own));
        }
        Ok((images, settings))
    }

    fn pass(&mut self, request: &Request, settings: &mut Settings) -> Result<Vec<DynamicImage>> {
        let inputs = Inputs::new(request, settings, self.defaults);
        if let Some(unchanged) =
            inputs.unchanged().filter(|_| settings.strength == Some(0.0) && request.target.is_none())
        {
            return Ok(vec![unchanged; settings.batch as usize]);
        }
        // Settled now, so that a request never runs out of memory after its last step.
        self.device.expect(self.survey_pass(request, settings, &inputs)?)?;
        let (size, wraps) = (settings.latent_size(self.defaults), request.wraps);
        let conditions = self.encode_text(&settings.prompts(self.inversions)?)?;
        let (encoded, tiled) =
            self.encode(&inputs.sources(self.defaults), wraps, |moments| denoise::sample_posterior(moments, settings))?;
        let (start, mut guides) = self.guides(&inputs, settings, encoded)?;
        let taesd = self.model.codec.taesd.as_ref().filter(|_| request.previews);
        let mut preview = taesd.map(|taesd| Autoencoder::decoder(self, taesd, size, wraps));
        let latents = self.stage(Stage::Sampling, settings.steps_run() * settings.batch as usize, |this| {
            // Prompts of one length go through the denoiser as a batch, which reads its weights once.
            let conditions: Vec<&Condition> = conditions.iter().map(|condition| &**condition).collect();
            let plain_steps = if request.wraps_late { settings.steps_run() / 4 } else { 0 };
            let (wraps_from, mut denoisers) = (settings.noise.timestep(settings.sigmas_run()[plain_steps]), Vec::new());
            let network = &mut |latent: &[f32], timestep| {
                let wanted = wraps.map(|wraps| wraps && (plain_steps == 0 || timestep <= wraps_from));
                if denoisers.is_empty() || wanted != guides.wraps {
                    let batches = conditions.chunk_by(|a, b| a.context.dims == b.context.dims);
                    guides.wraps = wanted;
                    denoisers = batches
                        .map(|batch| this.model.denoiser.start(this.device, batch, &guides))
                        .collect::<Result<_>>()?;
                }
                let (latent, mut predictions) = (Array::from_planes(latent, size), Vec::new());
                for denoiser in &mut denoisers {
                    predictions.extend(denoiser(&latent, timestep)?.finite("denoiser")?.to_planes());
                }
                Ok(predictions)
            };
            let show = &mut |estimate: &[f64]| {
                let latent = || Array::from_planes(&narrowed(estimate, 1.0), size);
                preview.iter_mut().try_for_each(|decoder| match &request.target {
                    Some(surface) => decoder.draw(&latent(), surface, &|| ()),
                    None => {
                        decoder.decode(&latent(), &|| ()).map(|pixels| this.monitor.show(pixels::to_image(&pixels)))
                    }
                })
            };
            denoise::batch(settings, &start, network, show, &|| this.monitor.advance(1))
        })?;
        drop(preview);
        let mut decoder = Autoencoder::decoder(self, self.coder, size, wraps);
        let images = self.stage(Stage::Decoding, decoder.tiles() * latents.len(), |this| {
            let (advance, mut images) = (|| this.monitor.advance(1), Vec::new());
            for latent in latents.iter().map(|latent| Array::from_planes(latent, size)) {
                match &request.target {
                    Some(surface) => decoder.draw(&latent, surface, &advance)?,
                    None => images.push(inputs.finish(pixels::to_image(&decoder.decode(&latent, &advance)?))),
                }
            }
            Ok(images)
        })?;
        settings.vae_tiled = tiled || decoder.tiles() > 1;
        Ok(images)
    }

    /// `latents` are those of [`Inputs::sources`].
    fn guides(&self, inputs: &Inputs, settings: &Settings, mut latents: Vec<Array>) -> Result<(Start, Guides)> {
        let (size, channels) = (settings.latent_size(self.defaults), self.defaults.channels);
        let (mask, references) =
            (inputs.latent_mask(self.defaults.scale, size), latents.drain(..inputs.reference_count()).collect());
        let blank = Array::zeros(&[1, size[0], size[1], channels])?;
        let start = Start {
            latent: widened(&latents.first().unwrap_or(&blank).to_planes()[0]),
            // A denoiser that was trained to inpaint keeps the rest by itself.
            redrawn: (inputs.has_mask() && !self.defaults.inpaints).then(|| widened(&mask.data)),
        };
        let control = inputs.control.as_ref().map(pixels::to_array).transpose()?;
        let guides = Guides {
            size,
            references,
            inpaint: self.defaults.inpaints.then(|| Array::concat([&mask, latents.get(1).unwrap_or(&blank)], 3)),
            control: control.map(|picture| picture.map(|value| (value + 1.0) / 2.0)).zip(settings.control_strength),
            distilled_guidance: settings.distilled_guidance.unwrap_or(0.0),
            wraps: [settings.circular.1, settings.circular.0],
        };
        Ok((start, guides))
    }

    /// The latent of each picture, and whether any was tiled. `choose` takes the planes of the means and
    /// log-variances, and gives the latent's.
    pub(super) fn encode(
        &mut self,
        sources: &[Source],
        wraps: [bool; 2],
        choose: impl Fn(&[f32]) -> Vec<f32>,
    ) -> Result<(Vec<Array>, bool)> {
        if sources.is_empty() {
            return Ok((Vec::new(), false));
        }
        let encoders: Vec<_> = sources.iter().map(|source| Autoencoder::encoder(self, source, wraps)).collect();
        let tiles = encoders.iter().map(Autoencoder::tiles).sum();
        self.stage(Stage::EncodingImage, tiles, |this| {
            let encode = |(mut encoder, source): (Autoencoder, &Source)| {
                let moments = encoder.encode(source, &|| this.monitor.advance(1))?;
                Ok(Array::from_planes(&choose(&moments.to_planes()[0]), [moments.dims[1], moments.dims[2]]))
            };
            Ok((encoders.into_iter().zip(sources).map(encode).collect::<Result<_>>()?, tiles > sources.len()))
        })
    }
}
