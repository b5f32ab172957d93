//! `upscale`: enlarging a picture with an ESRGAN model.

use std::path::PathBuf;

use anyhow::{Context, Result};
use rushlight::{Engine, UpscaleRequest, picture};

use crate::circular_args::CircularArgs;
use crate::console::Console;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::output::{Target, print_status};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct UpscaleArgs {
    /// The picture to enlarge
    #[arg(short, long, value_name = "FILE")]
    init_img: PathBuf,
    /// Where to write [default: output.png, or the first of output-2.png, ... that is free]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// How many times to run the upscaler
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    upscale_repeats: u32,
    #[command(flatten)]
    circular: CircularArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &UpscaleArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    let model = args.engine.only_upscaler()?;
    let model = model.context("upscale needs an ESRGAN model: name one with --upscale-model")?;
    let request = UpscaleRequest::new(picture::open(&args.init_img)?)
        .repeats(args.upscale_repeats)
        .circular(args.circular.x(), args.circular.y());
    // An enlarged picture still tells how it was made.
    let parameters = picture::parameters(&args.init_img).ok().flatten();
    let target = Target::named_or(args.output.as_deref(), "output.png");
    invocation.check_not_input(&target.path())?;
    picture::check_writable(target.path())?;
    let engine = console.wait(args.engine.apply(Engine::builder(model))?.spawn())?;
    let image = console.wait(engine.spawn_upscale(request))?.image;
    let path = target.write(|path| picture::save(&image, path, parameters.as_deref()))?;
    print_status(&format!(
        "wrote {} ({}x{})",
        path.display(),
        image.width(),
        image.height()
    ));
    Ok(())
}
