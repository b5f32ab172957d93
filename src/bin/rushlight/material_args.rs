//! The flags that describe material maps to estimate.

use std::path::PathBuf;

use anyhow::Result;
use rushlight::{MaterialRequest, Rng};

use crate::circular_args::CircularArgs;
use crate::parsers::enum_parser;
use crate::seed_args::Seed;
use crate::streams::open_picture;

#[derive(clap::Args)]
pub struct MaterialArgs {
    /// The picture, or - for standard input. The maps have its size
    #[arg(short, long, value_name = "FILE")]
    pub init_img: PathBuf,
    /// The width at which the model sees it, a multiple of 64 [default: the model's, keeping the
    /// aspect]
    #[arg(short = 'W', long)]
    pub width: Option<u32>,
    /// The height, likewise
    #[arg(short = 'H', long)]
    pub height: Option<u32>,
    /// Denoising steps [default: the model's]
    #[arg(long)]
    pub steps: Option<u32>,
    /// The seed; a negative one is replaced by a random one
    #[arg(short, long, default_value = "42")]
    pub seed: Seed,
    /// The noise generator [default: cuda]
    #[arg(long, value_name = "NAME", value_parser = enum_parser::<Rng>())]
    pub rng: Option<Rng>,
    #[command(flatten)]
    pub circular: CircularArgs,
}

impl MaterialArgs {
    pub fn request(&self) -> Result<MaterialRequest> {
        let image = open_picture(&self.init_img)?.into_image()?;
        let mut request =
            MaterialRequest::new(image).circular(self.circular.x(), self.circular.y());
        if let Some(width) = self.width {
            request = request.processing_width(width);
        }
        if let Some(height) = self.height {
            request = request.processing_height(height);
        }
        if let Some(steps) = self.steps {
            request = request.steps(steps);
        }
        if let Some(rng) = self.rng {
            request = request.rng(rng);
        }
        if let Some(seed) = self.seed.0 {
            request = request.seed(seed);
        }
        request.validate()?;
        Ok(request)
    }
}
