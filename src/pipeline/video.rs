//! Generating video: the pictures that it starts and ends on, and its frames as they are decoded.

use image::{DynamicImage, RgbImage};

use super::denoise::posterior_mean;
use super::inputs::{stretched, unit_pixels};
use super::pixels::{resize_nearest, to_array, to_image};
use super::request::Request;
use super::settings::Settings;
use super::stages::Pipeline;
use super::tiled_video::VideoDecoder;
use super::video_settings::VideoSettings;
use crate::error::{Error, Result};
use crate::models::{DenoiserInputs, StartFrame};
use crate::ops::{Array, Size};
use crate::picture::raster::Kernel;
use crate::progress::Stage;

/// Takes each frame, with its index.
pub(crate) type FrameSink<'a> = &'a dyn Fn(usize, RgbImage, &Settings) -> Result<()>;

impl Pipeline<'_> {
    /// Plans any request to a video model. A batch can only be of single frames.
    pub fn plan_video(&mut self, request: &Request) -> Result<()> {
        if request.frames == Some(1) {
            return self.generate(request).map(drop);
        }
        self.video(request, false, &|_, _, _| Ok(())).map(drop)
    }

    /// `keeps_frames` says whether `sink` holds them all in RAM.
    pub fn video(
        &mut self,
        request: &Request,
        keeps_frames: bool,
        sink: FrameSink,
    ) -> Result<Settings> {
        let mut settings = self.settings(request)?;
        let Some(video) = settings.video.clone() else {
            let problem = format!(
                "{} makes no video; Wan and LTX-Video do",
                self.defaults.family
            );
            return Err(Error::setting("model", problem));
        };
        if settings.batch > 1 {
            return Err(Error::setting("batch", "a request makes one video"));
        }
        let size = settings.size();
        let result_pixels = self
            .upscaled_size(size, settings.upscale_repeats)?
            .positions();
        let kept = if keeps_frames { video.frames } else { 1 } as usize;
        let held_bytes =
            3 * (kept * result_pixels + video.faded_frames as usize * size.positions());
        if video.latent_frames == 1 {
            let images = self.pass(request, &mut settings, held_bytes)?;
            let image = self.upscale_results(images, &settings)?.pop();
            if self.runtime.is_dry_run() {
                self.plan_screening()?;
            } else if let Some(image) = image {
                self.check_picture(settings.seed, || Ok(image.clone()))?;
                sink(0, image.into_rgb8(), &settings)?;
            }
            return Ok(settings);
        }

        let inputs = self.inputs(request, &settings);
        let latents = self.latents(request, &mut settings, &inputs, held_bytes)?;
        let vae = self.vae(
            self.autoencoder()?,
            settings.latent_size(self.defaults),
            request.circular,
        );
        let mut decoder = VideoDecoder::new(vae, self.temporal_tiling);
        settings.vae_tiled |= decoder.is_tiled();
        if self.temporal_tiling.is_some() && !decoder.is_tiled() && self.autoencoder()?.is_causal()
        {
            tracing::warn!(
                "temporal tiles are only used with spatial ones here: this VAE already decodes a few \
                 frames at a time, and exactly"
            );
        }
        self.held_bytes += decoder.host_bytes();
        self.declare_pixels(size.positions());
        if self.runtime.is_dry_run() {
            decoder.bind()?;
            self.standing_for(video.frames as usize, |this| {
                this.plan_screening()?;
                this.plan_upscaling(size, settings.upscale_repeats, request.circular)
            })?;
            return Ok(settings);
        }
        self.stage(Stage::Decoding, decoder.run_count(), |this| {
            let mut sequence = Sequence::new(&video);
            decoder.decode(&latents[0], &|| this.monitor.advance(1), &mut |pixels| {
                let Some((index, frame)) = sequence.add(to_image(this.plain_raster(), &pixels)?)
                else {
                    return Ok(());
                };
                this.check_picture(settings.seed, || Ok(frame.clone().into()))?;
                let frame = this.upscale(
                    frame.into(),
                    settings.upscale_repeats,
                    request.circular,
                    &|| (),
                )?;
                this.monitor.check()?;
                this.monitor
                    .uncounted(|| sink(index, frame.into_rgb8(), &settings))
            })
        })?;
        Ok(settings)
    }

    /// Gives the denoiser a video's first and last pictures. Returns the latent of the first, if that
    /// is to be the first latent frame.
    pub(super) fn encode_end_frames(
        &mut self,
        request: &Request,
        settings: &mut Settings,
        inputs: &mut DenoiserInputs,
    ) -> Result<Option<Array>> {
        let size = settings.size();
        match (
            self.defaults.video.and_then(|video| video.start_frame),
            &request.image,
        ) {
            (Some(StartFrame::Latent), Some(image)) => {
                let means = |_, moments: &[f32]| posterior_mean(moments);
                let source = stretched(self.plain_raster(), image, size);
                let mut encoded = self.encode_images(&[source], request.circular, means)?;
                settings.vae_tiled |= encoded.is_tiled;
                inputs.has_clean_first_frame = true;
                Ok(encoded.latents.pop())
            }
            (Some(StartFrame::Concat), _) => {
                inputs.image_features = self.encode_image_features(request)?;
                inputs.concat = Some(self.encode_condition(request, settings)?);
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// See [`StartFrame::Concat`].
    fn encode_condition(&mut self, request: &Request, settings: &mut Settings) -> Result<Array> {
        let autoencoder = self.autoencoder()?;
        let factor = autoencoder.frame_factor();
        let size = settings.latent_size(self.defaults);
        let mut encoder = self.vae(autoencoder, size, request.circular).for_encoding();
        settings.vae_tiled |= encoder.tile_count() > 1;
        self.declare_pixels(2 * settings.size().positions());
        if self.runtime.is_dry_run() {
            encoder.bind(None)?;
            return Ok(Array::placeholder(
                &size.dims(1, factor + autoencoder.latent_channels()),
            ));
        }
        let raster = self.plain_raster();
        let pixels = |image: &DynamicImage| {
            to_array(raster, &resize_nearest(raster, image, settings.size())?)
        };
        let first = request.image.as_deref().map(pixels).transpose()?;
        let last = request.end_image.as_deref().map(pixels).transpose()?;
        let runs = encoder.tile_count() * size.frames.unwrap_or(1);
        let latent = self.stage(Stage::EncodingImage, runs, |this| {
            encoder.encode_ends(first.as_ref(), last.as_ref(), &|| this.monitor.advance(1))
        })?;
        Ok(Array::concat(
            [
                &frame_mask(size, factor, first.is_some(), last.is_some())?,
                &latent,
            ],
            4,
        ))
    }

    /// CLIP sees the whole of each picture, stretched to a square.
    fn encode_image_features(&mut self, request: &Request) -> Result<Option<Array>> {
        let Some(encoder) = &self.model.image_feature_encoder else {
            return Ok(None);
        };
        let images = [&request.image, &request.end_image];
        let images = &images[..1 + usize::from(encoder.takes_last_frame)];
        self.stage(Stage::EncodingImage, images.len(), |this| {
            let side = encoder.image_size();
            let mut features = Vec::new();
            for image in images {
                let pixels = match image.as_deref().filter(|_| !this.runtime.is_dry_run()) {
                    Some(image) => {
                        let raster = this.plain_raster();
                        let square = (side as u32, side as u32);
                        let resized = raster.resample(Kernel::CatmullRom, image, square)?;
                        unit_pixels(raster, &resized.into())?
                    }
                    None => Array::filled(&[1, side, side, 3], 0.5),
                };
                features.push(encoder.encode(this.runtime, &pixels)?);
                this.monitor.advance(1);
            }
            Ok(Some(Array::concat(&features, 1)))
        })
    }
}

/// Each latent frame has a channel for each of its frames, which is 1 if that frame is given.
fn frame_mask(size: Size, factor: usize, has_first: bool, has_last: bool) -> Result<Array> {
    let mut mask = Array::zeros(&size.dims(1, factor))?;
    let frame_len = size.height * size.width * factor;
    let (first, later) = mask.data.split_at_mut(frame_len);
    first.fill(f32::from(has_first));
    for cell in later.rchunks_mut(factor).take(frame_len / factor) {
        cell[factor - 1] = f32::from(has_last);
    }
    Ok(mask)
}

/// Turns the decoded frames into those that were asked for. It drops any that are past the end, and
/// for a loop it holds back the first ones and fades them in over the last.
struct Sequence {
    frames: usize,
    faded_frames: usize,
    decoded: usize,
    head: Vec<RgbImage>,
}

impl Sequence {
    fn new(video: &VideoSettings) -> Self {
        Self {
            frames: video.frames as usize,
            faded_frames: video.faded_frames as usize,
            decoded: 0,
            head: Vec::new(),
        }
    }

    /// Takes the next decoded frame, and gives the next of the result with its index, if any.
    fn add(&mut self, mut frame: RgbImage) -> Option<(usize, RgbImage)> {
        let index = self.decoded;
        self.decoded += 1;
        if index < self.faded_frames {
            self.head.push(frame);
            return None;
        }
        if let Some(into_fade) = index.checked_sub(self.frames) {
            let weight = (into_fade + 1) as f32 / self.faded_frames.max(1) as f32;
            for (level, &head) in frame.iter_mut().zip(self.head.get(into_fade)?.iter()) {
                let tail = f32::from(*level);
                *level = (tail + weight * (f32::from(head) - tail)).round() as u8;
            }
        }
        Some((index - self.faded_frames, frame))
    }
}
