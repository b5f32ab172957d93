//! `materials`: estimating an image's material maps.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use rushlight::MaterialMaps;

use crate::context::CommandContext;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::material_args::MaterialArgs;
use crate::output::Target;
use crate::parsers::named_output;
use crate::reporter::{JsonArgs, Written};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct MaterialsArgs {
    #[command(flatten)]
    request: MaterialArgs,
    /// The folder for albedo.png, roughness.png and metallic.png; it is made if need be
    /// [default: materials, or the first of materials-2, ... that is free]
    #[arg(short, long, value_name = "DIR", value_parser = named_output("folder"))]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub json: JsonArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(
    args: &MaterialsArgs,
    invocation: &Invocation,
    context: &mut CommandContext,
) -> Result<()> {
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
    let builder = args
        .engine
        .builder(DemoModel::Materials, &context.console)?;
    let engine = context.engine(builder)?;
    let maps = context.console.wait(engine.spawn_materials(request))?;
    let (folder, _) = target.write(|folder| maps.save(folder))?;
    context.reporter.wrote(Written {
        files: MaterialMaps::paths(&folder).into(),
        seed: Some(maps.seed),
        ..Written::new(folder, maps.roughness.dimensions())
    });
    Ok(())
}
