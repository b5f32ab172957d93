//! A video's length, rate and denoisers, with their gaps filled from the model.

use super::request::Request;
use super::settings::Settings;
use crate::error::{Error, Result};
use crate::models::VideoDefaults;
use crate::ops::Size;
use crate::sampling::Sampler;

const MAX_SIDE: u32 = 4096;
/// Of all frames together: 517 frames of 1920×1080.
const MAX_PIXELS: u64 = 1 << 30;

/// The settings that only a video has.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VideoSettings {
    /// The number of frames.
    pub frames: u32,
    /// The frames to a second.
    pub fps: u32,
    /// Whether the last frame leads into the first.
    pub looping: bool,
    /// How the first steps were sampled, if the model has a denoiser of its own for them.
    pub high_noise: Option<StepSettings>,
    /// The frames that a loop fades over.
    pub(super) faded_frames: u32,
    pub(super) latent_frames: usize,
}

/// How some of a request's steps are sampled.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepSettings {
    /// Their number.
    pub steps: u32,
    /// The CFG scale.
    pub guidance: f32,
    /// The sampler.
    pub sampler: Sampler,
    /// The sampler's fresh noise.
    pub eta: f32,
}

impl VideoDefaults {
    /// The size of a video that starts from a picture: the picture's, unless that is larger than the
    /// model's own in area.
    pub(super) fn size_for(&self, picture: Size) -> Size {
        let area = f64::from(self.size.0 * self.size.1);
        let factor = (area / picture.positions() as f64).sqrt().min(1.0);
        picture.map_sides(|side| ((side as f64 * factor) as usize).max(1))
    }
}

impl VideoSettings {
    /// Without the high-noise denoiser's, which follow from the sigmas.
    pub(super) fn fill(request: &Request, model: &VideoDefaults) -> Self {
        let asked = request.frames.unwrap_or(model.frames);
        let fps = request.fps.unwrap_or(model.fps);
        let faded_frames = if request.looping {
            asked.div_ceil(4).min(fps).min(asked - 1)
        } else {
            0
        };
        let factor = model.frame_factor as u32;
        let later_latents = (asked + faded_frames - 1).div_ceil(factor);
        Self {
            frames: if request.end_image.is_some() {
                1 + factor * later_latents
            } else {
                asked
            },
            fps,
            looping: request.looping,
            high_noise: None,
            faded_frames,
            latent_frames: 1 + later_latents as usize,
        }
    }

    pub(super) fn check_size(&self, width: u32, height: u32) -> Result<()> {
        for (name, side) in [("width", width), ("height", height)] {
            if side > MAX_SIDE && self.frames > 1 {
                let problem =
                    format!("a video's side is limited to {MAX_SIDE}, and this is {side}");
                return Err(Error::setting(name, problem));
            }
        }
        if u64::from(self.frames) * u64::from(width) * u64::from(height) > MAX_PIXELS {
            let most = MAX_PIXELS / (u64::from(width) * u64::from(height));
            let problem = format!(
                "a video is limited to {MAX_PIXELS} pixels in all, which at {width}x{height} is \
                 {most} frames"
            );
            return Err(Error::setting("video_frames", problem));
        }
        Ok(())
    }
}

impl StepSettings {
    /// The high-noise denoiser's, once `settings` has its sigmas.
    pub(super) fn high_noise(request: &Request, settings: &Settings, model_boundary: f32) -> Self {
        let asked = request.high_noise;
        let boundary = asked.boundary.unwrap_or(model_boundary);
        let sigmas = &settings.sigmas[..settings.sigmas.len() - 1];
        let above = sigmas.partition_point(|&sigma| sigma as f32 >= boundary);
        let sampler = asked.sampler.unwrap_or(settings.sampler);
        let eta = sampler
            .default_eta()
            .map(|default| asked.eta.or(request.eta).unwrap_or(default as f32));
        Self {
            steps: asked.steps.unwrap_or(above as u32).min(sigmas.len() as u32),
            guidance: asked.guidance.unwrap_or(settings.guidance),
            sampler,
            eta: eta.unwrap_or(0.0),
        }
    }
}
