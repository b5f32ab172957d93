//! `materials`: estimating an image's material maps.

use std::path::PathBuf;

use anyhow::Result;
use rushlight::MaterialMaps;

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::material_args::MaterialArgs;
use crate::output::{check_folder_writable, print_status};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct MaterialsArgs {
    #[command(flatten)]
    request: MaterialArgs,
    /// The folder for albedo.png, roughness.png and metallic.png; it is made if need be
    #[arg(short, long, value_name = "DIR", default_value = "materials")]
    output: PathBuf,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &MaterialsArgs, console: &Console) -> Result<()> {
    let request = args.request.request()?;
    check_folder_writable(&args.output)?;
    let builder = args.engine.builder(DemoModel::Materials, console)?;
    let engine = console.wait(builder.spawn())?;
    let maps = console.wait(engine.spawn_materials(request))?;
    maps.save(&args.output)?;
    for path in MaterialMaps::paths(&args.output) {
        print_status(&format!("wrote {} (seed {})", path.display(), maps.seed));
    }
    Ok(())
}
