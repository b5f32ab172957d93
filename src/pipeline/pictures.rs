//! Making pictures: from text alone, from a starting picture, within a mask, or after references.

use image::DynamicImage;

use super::autoencode::Autoencoder;
use super::denoise::{self, Start};
use super::inputs::Inputs;
use super::{Pipeline, Request, Settings, pixels};
use crate::error::Result;
use crate::models::{Condition, Guides};
use crate::ops::Array;
use crate::progress::Stage;
use crate::sampling::{narrowed, widened};

impl Pipeline<'_> {
    pub fn generate(&mut self, request: &Request) -> Result<(Vec<DynamicImage>, Settings)> {
        let mut settings = Settings::resolve(request, self.defaults)?;
        let inputs = Inputs::new(request, &settings, self.defaults);
        if let Some(unchanged) = inputs.unchanged().filter(|_| settings.strength == Some(0.0)) {
            return Ok((vec![unchanged; settings.batch as usize], settings));
        }
        // Settled now, so that a request never runs out of memory after its last step.
        let size = settings.latent_size(self.defaults);
        let decoder = Autoencoder::decoder(self, self.coder, size)?;
        settings.vae_tiled = decoder.tiles() > 1;
        let taesd = self.model.codec.taesd.as_ref().filter(|_| request.previews);
        let preview = taesd.map(|taesd| Autoencoder::decoder(self, taesd, size)).transpose()?;

        let conditions = self.encode_text(&settings.prompts(self.inversions)?)?;
        let (start, guides) = self.encode_pictures(&inputs, &settings)?;
        let latents = self.stage(Stage::Sampling, settings.steps_run() * settings.batch as usize, |this| {
            // Prompts of one length go through the denoiser as a batch, which reads its weights once.
            let conditions: Vec<&Condition> = conditions.iter().map(|condition| &**condition).collect();
            let batches = conditions.chunk_by(|a, b| a.context.dims == b.context.dims);
            let mut denoisers = batches
                .map(|batch| this.model.denoiser.start(this.device, batch, &guides))
                .collect::<Result<Vec<_>>>()?;
            let network = &mut |latent: &[f32], timestep| {
                let (latent, mut predictions) = (Array::from_planes(latent, size), Vec::new());
                for denoiser in &mut denoisers {
                    predictions.extend(denoiser(&latent, timestep)?.finite("denoiser")?.to_planes());
                }
                Ok(predictions)
            };
            let mut preview = preview.map(|preview| preview.start(&|| ())).transpose()?;
            let show = &mut |estimate: &[f64]| {
                preview.iter_mut().try_for_each(|decode| {
                    this.monitor.show(pixels::to_image(&decode(&Array::from_planes(&narrowed(estimate, 1.0), size))?));
                    Ok(())
                })
            };
            denoise::batch(&settings, &start, network, show, &|| this.monitor.advance(1))
        })?;
        let images = self.stage(Stage::Decoding, decoder.tiles() * latents.len(), |this| {
            let advance = || this.monitor.advance(1);
            let mut decode = decoder.start(&advance)?;
            latents
                .iter()
                .map(|latent| Ok(inputs.finish(pixels::to_image(&decode(&Array::from_planes(latent, size))?))))
                .collect()
        })?;
        Ok((images, settings))
    }

    fn encode_pictures(&mut self, inputs: &Inputs, settings: &Settings) -> Result<(Start, Guides)> {
        let (size, channels) = (settings.latent_size(self.defaults), self.defaults.channels);
        let mask = inputs.latent_mask(self.defaults.scale, size);
        let masked = if self.defaults.inpaints { inputs.masked()? } else { None };
        let mut pictures =
            inputs.references.iter().chain(&inputs.start).map(pixels::to_array).collect::<Result<Vec<_>>>()?;
        pictures.extend(masked);
        let mut latents = self.encode(&pictures, |moments| denoise::sample_posterior(moments, settings))?;

        let references = latents.drain(..inputs.references.len()).collect();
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
        };
        Ok((start, guides))
    }

    /// The latent of each picture. `choose` takes the planes of the means and log-variances, and gives the latent's.
    pub(super) fn encode(&mut self, pictures: &[Array], choose: impl Fn(&[f32]) -> Vec<f32>) -> Result<Vec<Array>> {
        if pictures.is_empty() {
            return Ok(Vec::new());
        }
        let size = |picture: &Array| [1, 2].map(|axis| picture.dims[axis] / self.defaults.scale);
        let encoders = pictures
            .iter()
            .map(|picture| Autoencoder::encoder(self, self.coder, size(picture)))
            .collect::<Result<Vec<_>>>()?;
        self.stage(Stage::EncodingImage, encoders.iter().map(Autoencoder::tiles).sum(), |this| {
            let encode = |(encoder, picture): (Autoencoder, &Array)| {
                let moments = encoder.start(&|| this.monitor.advance(1))?(picture)?;
                Ok(Array::from_planes(&choose(&moments.to_planes()[0]), [moments.dims[1], moments.dims[2]]))
            };
            encoders.into_iter().zip(pictures).map(encode).collect()
        })
    }
}
