//! The flags of inpainting and outpainting.

use std::path::PathBuf;

use clap::Args;
use rushlight::{Margins, Request};

const DEFAULT_PADDING: u32 = 32;

#[derive(Args, Clone, Default, PartialEq)]
pub struct MaskArgs {
    /// Inpaint only where this picture is white, or where a copy of the picture is erased
    #[arg(long, value_name = "FILE", help_heading = "Inpainting")]
    pub mask: Option<PathBuf>,
    /// Soften the mask's edge by a Gaussian blur of this standard deviation [default: 0]
    #[arg(long, value_name = "PIXELS", help_heading = "Inpainting")]
    mask_blur: Option<f32>,
    /// Redraw what the mask does not mark
    #[arg(long, help_heading = "Inpainting")]
    invert_mask: bool,
    /// Show the model only the masked area, at the size of -W and -H. The result keeps the picture's size
    #[arg(long, help_heading = "Inpainting")]
    only_masked: bool,
    /// How much of the picture around that area it sees [default: 32]
    #[arg(
        long,
        value_name = "PIXELS",
        requires = "only_masked",
        help_heading = "Inpainting"
    )]
    mask_padding: Option<u32>,
    /// Draw margins around the picture, in pixels: ALL, SIDES,ENDS or LEFT,TOP,RIGHT,BOTTOM
    #[arg(long, value_name = "MARGINS", help_heading = "Inpainting")]
    outpaint: Option<Margins>,
}

impl MaskArgs {
    /// All but the mask's picture.
    pub fn apply(&self, mut request: Request) -> Request {
        if let Some(sigma) = self.mask_blur {
            request = request.mask_blur(sigma);
        }
        if self.only_masked {
            request = request.only_masked(self.mask_padding.unwrap_or(DEFAULT_PADDING));
        }
        if let Some(margins) = self.outpaint {
            request = request.outpaint(margins);
        }
        request.invert_mask(self.invert_mask)
    }

    /// Whether the pictures go to the engine uncropped, whatever `-W` and `-H` say.
    pub fn keeps_whole_picture(&self) -> bool {
        self.only_masked || self.outpaint.is_some()
    }
}
