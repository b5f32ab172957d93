//! What a request says of a video.

use std::sync::Arc;

use image::DynamicImage;

use super::limits::{MAX_STEPS, check_range};
use super::request::Request;
use crate::error::Result;
use crate::models::Defaults;
use crate::sampling::Sampler;
use crate::weights::{LoraStrength, ModelSource};

impl Request {
    /// The most frames of a video.
    pub const MAX_FRAMES: u32 = 1024;
    /// The highest frame rate.
    pub const MAX_FPS: u32 = 120;

    /// The length of a [video](crate::Engine::video), from 1 to 1,024 frames.
    ///
    /// Wan makes 4n + 1 frames and LTX-Video 8n + 1. Any other number is cut from the next such one,
    /// unless there is an [end picture](Request::end_image).
    pub fn frames(self, frames: u32) -> Self {
        Self {
            frames: Some(frames),
            ..self
        }
    }

    /// The frames to a second, from 1 to 120. LTX-Video paces its motion by it. For Wan it only sets
    /// how fast the video plays.
    pub fn fps(self, fps: u32) -> Self {
        Self {
            fps: Some(fps),
            ..self
        }
    }

    /// The picture that a video ends on, for the Wan models that take one.
    pub fn end_image(self, image: impl Into<DynamicImage>) -> Self {
        Self {
            end_image: Some(Arc::new(image.into())),
            ..self
        }
    }

    /// Makes a video's last frame lead into its first. A quarter more frames are made, up to a second's
    /// worth, and as many from the start are faded in over them. So the video begins that long after
    /// any starting picture.
    pub fn looping(self, looping: bool) -> Self {
        Self { looping, ..self }
    }

    /// How the first of Wan 2.2's two denoisers is sampled.
    pub fn high_noise(self, high_noise: HighNoise) -> Self {
        Self { high_noise, ..self }
    }

    /// Adds a LoRA to that denoiser. Any [other](Request::lora) goes to the second.
    pub fn high_noise_lora(mut self, source: impl Into<ModelSource>, strength: f32) -> Self {
        let strength = LoraStrength {
            is_high_noise: true,
            ..LoraStrength::both(strength)
        };
        self.loras.push((source.into(), strength));
        self
    }

    /// As a picture, which to a video model is one frame.
    pub(crate) fn for_picture(&self, model: &Defaults) -> Self {
        Self {
            frames: self.frames.or(model.video.map(|_| 1)),
            ..self.clone()
        }
    }
}

/// The sampling of Wan 2.2's high-noise denoiser, for [`Request::high_noise`]. By default it has the
/// request's settings, and takes those of the request's steps that lie above the model's boundary.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct HighNoise {
    pub(super) steps: Option<u32>,
    pub(super) boundary: Option<f32>,
    pub(super) guidance: Option<f32>,
    pub(super) sampler: Option<Sampler>,
    pub(super) eta: Option<f32>,
}

impl HighNoise {
    /// Gives it this many steps, before the request's own.
    pub fn steps(mut self, steps: u32) -> Self {
        self.steps = Some(steps);
        self
    }

    /// The sigma down to which it runs, from 0 to 1, if it has no steps of its own.
    pub fn boundary(mut self, sigma: f32) -> Self {
        self.boundary = Some(sigma);
        self
    }

    /// Its CFG scale.
    pub fn guidance(mut self, guidance: f32) -> Self {
        self.guidance = Some(guidance);
        self
    }

    /// Its sampler.
    pub fn sampler(mut self, sampler: Sampler) -> Self {
        self.sampler = Some(sampler);
        self
    }

    /// Its sampler's fresh noise.
    pub fn eta(mut self, eta: f32) -> Self {
        self.eta = Some(eta);
        self
    }

    pub(super) fn validate(&self) -> Result<()> {
        check_range("high_noise_steps", self.steps, 0..=MAX_STEPS)?;
        check_range("moe_boundary", self.boundary, 0.0..=1.0)?;
        check_range("high_noise_cfg_scale", self.guidance, 0.0..=100.0)?;
        check_range("high_noise_eta", self.eta, 0.0..=10.0)
    }
}
