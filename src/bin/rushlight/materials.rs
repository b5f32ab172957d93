//! `materials`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rushlight::{MaterialMaps, MaterialRequest, Rng, picture};

use crate::args::{CircularArgs, named, with};
use crate::console::Console;
use crate::engine_args::{Demo, EngineArgs};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    request: MaterialArgs,
    /// The folder for albedo.png, roughness.png and metallic.png; it is made if need be
    #[arg(short, long, value_name = "DIR", default_value = "materials")]
    output: PathBuf,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(clap::Args)]
pub struct MaterialArgs {
    /// The picture. The maps have its size
    #[arg(short, long, value_name = "FILE")]
    pub init_img: PathBuf,
    /// The width at which the model sees it, a multiple of 64 [default: the model's, keeping the aspect]
    #[arg(short = 'W', long)]
    pub width: Option<u32>,
    /// The height, likewise
    #[arg(short = 'H', long)]
    pub height: Option<u32>,
    /// Denoising steps [default: the model's]
    #[arg(long)]
    pub steps: Option<u32>,
    /// The seed; a negative one is replaced by a random one
    #[arg(short, long, default_value_t = 42)]
    pub seed: i64,
    /// The noise generator [default: cuda]
    #[arg(long, value_name = "NAME", value_parser = named::<Rng>())]
    pub rng: Option<Rng>,
    #[command(flatten)]
    pub circular: CircularArgs,
}

impl MaterialArgs {
    pub fn request(&self) -> Result<MaterialRequest> {
        let mut request =
            with(MaterialRequest::new(picture::open(&self.init_img)?), self.width, MaterialRequest::processing_width);
        request = with(request, self.height, MaterialRequest::processing_height);
        request = with(request, self.steps, MaterialRequest::steps);
        request = with(request, self.seed.try_into().ok(), MaterialRequest::seed);
        request = with(request, self.rng, MaterialRequest::rng);
        let (across, down) = self.circular.ways();
        request.validate()?;
        Ok(request.circular(across, down))
    }
}

/// Fails if the maps could not be written, without making the folder.
pub fn check_writable(folder: &Path) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    let nearest = folder.ancestors().find(|path| path.exists()).unwrap_or(&folder);
    MaterialMaps::paths(nearest)
        .iter()
        .try_for_each(picture::check_writable)
        .with_context(|| format!("-o {}", folder.display()))
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let request = args.request.request()?;
    check_writable(&args.output)?;
    let maps = console
        .follow(console.follow(args.engine.builder(Demo::Materials, console)?.spawn())?.spawn_materials(request))?;
    maps.save(&args.output)?;
    for path in MaterialMaps::paths(&args.output) {
        // The maps are safe, so a closed pipe is no failure.
        let _ = writeln!(stdout(), "wrote {} (seed {})", path.display(), maps.seed);
    }
    Ok(())
}
