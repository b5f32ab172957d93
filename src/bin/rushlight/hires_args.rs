//! The flags of a second pass.

use clap::Args;
use rushlight::{Hires, HiresUpscaler};

use crate::parsers::enum_parser;

#[derive(Args, Clone, Copy, Default, PartialEq)]
pub struct HiresArgs {
    /// Upscale the picture, and denoise it in a second pass. The other --hires flags imply it
    #[arg(long, help_heading = "Second pass")]
    hires: bool,
    /// What each side is multiplied by [default: 2]
    #[arg(long, value_name = "FACTOR", help_heading = "Second pass")]
    hires_scale: Option<f32>,
    /// The final width, in place of the scale
    #[arg(long, value_name = "WIDTH", help_heading = "Second pass")]
    hires_width: Option<u32>,
    /// The final height, likewise
    #[arg(long, value_name = "HEIGHT", help_heading = "Second pass")]
    hires_height: Option<u32>,
    /// Its steps [default: the first pass's]
    #[arg(long, value_name = "STEPS", help_heading = "Second pass")]
    hires_steps: Option<u32>,
    /// Its denoising strength, from 0 to 1 [default: 0.7 for a latent, and 0.4 for a picture]
    #[arg(long, value_name = "STRENGTH", help_heading = "Second pass")]
    hires_denoising_strength: Option<f32>,
    /// What enlarges the first pass [default: model if there is an --upscale-model, or else latent; for a texture, lanczos]
    #[arg(
        long,
        value_name = "NAME",
        ignore_case = true,
        help_heading = "Second pass"
    )]
    #[arg(value_parser = enum_parser::<HiresUpscaler>())]
    hires_upscaler: Option<HiresUpscaler>,
}

impl HiresArgs {
    /// `None` if none of the flags was given.
    pub fn hires(self) -> Option<Hires> {
        if self == Self::default() {
            return None;
        }
        let mut hires = Hires::default();
        if let Some(scale) = self.hires_scale {
            hires = hires.scale(scale);
        }
        if let Some(width) = self.hires_width {
            hires = hires.width(width);
        }
        if let Some(height) = self.hires_height {
            hires = hires.height(height);
        }
        if let Some(steps) = self.hires_steps {
            hires = hires.steps(steps);
        }
        if let Some(strength) = self.hires_denoising_strength {
            hires = hires.strength(strength);
        }
        if let Some(upscaler) = self.hires_upscaler {
            hires = hires.upscaler(upscaler);
        }
        Some(hires)
    }

    /// Whether an upscaler that is loaded goes to the second pass.
    pub fn takes_upscaler(self) -> bool {
        self != Self::default()
            && self
                .hires_upscaler
                .is_none_or(|name| name == HiresUpscaler::Model)
    }
}
