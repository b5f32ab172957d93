//! The flags that only a video has.

use std::path::PathBuf;

use clap::Args;
use rushlight::{HighNoise, Request, Sampler};

use crate::parsers::enum_parser;

#[derive(Args, Clone, Default, PartialEq)]
pub struct VideoArgs {
    /// The number of frames, up to 1024 [default: the model's]
    #[arg(long, value_name = "COUNT", help_heading = "Video")]
    pub video_frames: Option<u32>,
    /// The frames to a second, up to 120 [default: the model's]
    #[arg(long, help_heading = "Video")]
    fps: Option<u32>,
    /// Make the last frame lead into the first
    #[arg(long = "loop", help_heading = "Video")]
    looping: bool,
    /// The picture to end on, for the Wan models that take one
    #[arg(long, value_name = "FILE", help_heading = "Video")]
    pub end_img: Option<PathBuf>,
    /// Steps for Wan 2.2's high-noise denoiser, before --steps; -1 for those of --steps that lie above
    /// the boundary [default: -1]
    #[arg(
        long,
        value_name = "STEPS",
        value_parser = clap::value_parser!(i32).range(-1..),
        help_heading = "Video"
    )]
    high_noise_steps: Option<i32>,
    /// That boundary, as a sigma [default: the model's, or 0.875]
    #[arg(long, value_name = "SIGMA", help_heading = "Video")]
    moe_boundary: Option<f32>,
    /// That denoiser's CFG scale [default: --cfg-scale]
    #[arg(long, value_name = "SCALE", help_heading = "Video")]
    high_noise_cfg_scale: Option<f32>,
    /// Its sampler [default: --sampling-method]
    #[arg(long, value_name = "NAME", value_parser = enum_parser::<Sampler>(), help_heading = "Video")]
    high_noise_sampling_method: Option<Sampler>,
    /// Its sampler's fresh noise [default: --eta]
    #[arg(long, value_name = "ETA", help_heading = "Video")]
    high_noise_eta: Option<f32>,
}

impl VideoArgs {
    /// All but the picture.
    pub fn apply(&self, mut request: Request) -> Request {
        if let Some(frames) = self.video_frames {
            request = request.frames(frames);
        }
        if let Some(fps) = self.fps {
            request = request.fps(fps);
        }
        request.looping(self.looping).high_noise(self.high_noise())
    }

    fn high_noise(&self) -> HighNoise {
        let mut high_noise = HighNoise::default();
        if let Some(Ok(steps)) = self.high_noise_steps.map(u32::try_from) {
            high_noise = high_noise.steps(steps);
        }
        if let Some(sigma) = self.moe_boundary {
            high_noise = high_noise.boundary(sigma);
        }
        if let Some(scale) = self.high_noise_cfg_scale {
            high_noise = high_noise.guidance(scale);
        }
        if let Some(sampler) = self.high_noise_sampling_method {
            high_noise = high_noise.sampler(sampler);
        }
        if let Some(eta) = self.high_noise_eta {
            high_noise = high_noise.eta(eta);
        }
        high_noise
    }
}
