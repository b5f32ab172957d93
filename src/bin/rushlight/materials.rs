//! `materials`: estimating an image's material maps.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rushlight::MaterialMaps;

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::material_args::MaterialArgs;
use crate::output::{Target, print_status};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct MaterialsArgs {
    #[command(flatten)]
    request: MaterialArgs,
    /// The folder for albedo.png, roughness.png and metallic.png; it is made if need be
    /// [default: materials, or the first of materials-2, ... that is free]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &MaterialsArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    ensure!(
        args.engine.prompts.filter.is_none(),
        "--filter is for generated pictures, and materials makes none"
    );
    let request = args.request.request()?;
    let target = Target::named_or(args.output.as_deref(), "materials");
    let folder = target.path();
    for path in MaterialMaps::paths(&folder) {
        invocation.check_not_input(&path)?;
    }
    for path in MaterialMaps::check_writable(&folder)? {
        invocation.check_not_input(&path)?;
    }
    let builder = args.engine.builder(DemoModel::Materials, console)?;
    let engine = console.wait(builder.spawn())?;
    let maps = console.wait(engine.spawn_materials(request))?;
    let folder = target.write(|folder| maps.save(folder))?;
    for path in MaterialMaps::paths(folder) {
        print_status(&format!("wrote {} (seed {})", path.display(), maps.seed));
    }
    Ok(())
}
