//! `upscale`: enlarging a picture with an ESRGAN model.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rushlight::image::GenericImageView;
use rushlight::{Engine, UpscaleRequest};

use crate::circular_args::CircularArgs;
use crate::context::CommandContext;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::output::Target;
use crate::reporter::{JsonArgs, Written};
use crate::streams::open_picture;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct UpscaleArgs {
    /// The picture to enlarge, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    init_img: PathBuf,
    /// Where to write, or - for a PNG on standard output [default: output.png, or the first of
    /// output-2.png, ... that is free]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub json: JsonArgs,
    /// How many times to run the upscaler
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    upscale_repeats: u32,
    #[command(flatten)]
    circular: CircularArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(
    args: &UpscaleArgs,
    invocation: &Invocation,
    context: &mut CommandContext,
) -> Result<()> {
    let model = args.engine.only_upscaler()?;
    let model = model.context("upscale needs an ESRGAN model: name one with --upscale-model")?;
    let file = open_picture(&args.init_img)?;
    // An enlarged picture still tells how it was made.
    let parameters = file.parameters().ok().flatten();
    let request = UpscaleRequest::new(file.into_image()?)
        .repeats(args.upscale_repeats)
        .circular(args.circular.x(), args.circular.y());
    let target = Target::named_or(args.output.as_deref(), "output.png");
    target.check_picture(invocation)?;
    let engine = context.engine(args.engine.apply(Engine::builder(model))?)?;
    let image = context.console.wait(engine.spawn_upscale(request))?.image;
    let path = target.write_picture(&image, parameters.as_deref())?;
    context
        .reporter
        .wrote(Written::new(path, image.dimensions()));
    Ok(())
}
