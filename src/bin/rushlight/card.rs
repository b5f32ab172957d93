//! `card`: adding a model to an NVIGI model repository.

use anyhow::Result;
use rushlight::WeightType;

use crate::companion_args::{MapModelArgs, PromptArgs};
use crate::console::Console;
use crate::demo::DemoModel;
use crate::model_args::ModelArgs;
use crate::parsers::enum_parser;
use crate::repository::{ModelFolder, RepositoryArgs};

#[derive(clap::Args)]
pub struct CardArgs {
    #[command(flatten)]
    repository: RepositoryArgs,
    /// Pack all the parts into one GGUF file of this type, in place of copying them. A hub name
    /// needs it
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_parser = enum_parser::<WeightType>(),
        ignore_case = true
    )]
    weight_type: Option<WeightType>,
    /// Add the demo materials model, and not the demo picture model
    #[arg(long, conflicts_with_all = ["model", "diffusion_model"])]
    materials: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    prompts: PromptArgs,
    #[command(flatten)]
    maps: MapModelArgs,
}

pub fn run(args: &CardArgs, console: &Console) -> Result<()> {
    let demo = if args.materials {
        DemoModel::Materials
    } else {
        DemoModel::Textures
    };
    let main_path = args.model.main_path();
    let builder = args
        .prompts
        .apply(args.model.builder(demo.unless_named(main_path)?));
    let whole = args.maps.apply(builder.clone())?;
    let mut folder = ModelFolder::begin(&args.repository, &args.model, whole, console)?;

    let baked = args.prompts.baked.as_deref();
    if let Some(main_path) = main_path
        && args.weight_type.is_none()
    {
        folder.copy(folder.main_key(), main_path)?;
        for part in args.model.parts() {
            folder.copy(part.key, part.path)?;
        }
    } else {
        folder.pack(builder, args.weight_type.unwrap_or(WeightType::F32), baked)?;
    }
    folder.add_map_models(&args.maps, args.weight_type)?;
    if let Some(baked) = baked {
        folder.copy("baked", baked)?;
    }
    if let Some(filter) = &args.prompts.filter {
        folder.add_filter(filter)?;
    }
    folder.finish()
}
