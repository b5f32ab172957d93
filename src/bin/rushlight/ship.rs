//! `ship`: a quantized model, its baked prompts and its card, in an NVIGI model repository.

use std::path::PathBuf;

use anyhow::Result;
use rushlight::{DeviceInfo, WeightType};

use crate::bake::BakedPromptArgs;
use crate::companion_args::MapModelArgs;
use crate::console::Console;
use crate::demo::DemoModel;
use crate::model_args::ModelArgs;
use crate::parsers::enum_parser;
use crate::placement_args::PlacementArgs;
use crate::repository::{ModelFolder, RepositoryArgs};

#[derive(clap::Args)]
pub struct ShipArgs {
    #[command(flatten)]
    repository: RepositoryArgs,
    #[command(flatten)]
    prompts: BakedPromptArgs,
    /// The type to write. Sensitive tensors stay at 16 bits
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_parser = enum_parser::<WeightType>(),
        ignore_case = true,
        default_value = "q8_0"
    )]
    weight_type: WeightType,
    /// Block prompts and pictures: a .txt of words, a classifier, or a .json that names both
    #[arg(long, value_name = "FILE")]
    filter: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    maps: MapModelArgs,
    #[command(flatten)]
    placement: PlacementArgs,
}

pub fn run(args: &ShipArgs, console: &Console) -> Result<()> {
    let requests = args.prompts.requests()?;
    let main = DemoModel::Textures.unless_named(args.model.main_path())?;
    if args.model.main_path().is_none() {
        console.note(DemoModel::Textures.notice());
    }
    let threads = DeviceInfo::cpu().cores;
    let original = args.model.builder(main.clone()).threads(threads);
    let mut whole = args.maps.apply(original.clone())?;
    if let Some(filter) = &args.filter {
        whole = whole.filter(filter);
    }
    let mut folder = ModelFolder::begin(&args.repository, &args.model, whole, console)?;

    // The text encoders are not shipped, so they bake at their own precision.
    let engine = console.wait(args.placement.apply(original).spawn())?;
    let baked = folder.bake(&engine, requests)?;
    drop(engine);

    let stripped = args.model.baked_builder(main, &baked).threads(threads);
    folder.pack(stripped, args.weight_type, Some(&baked))?;
    folder.add_map_models(&args.maps, Some(args.weight_type))?;
    if let Some(filter) = &args.filter {
        folder.add_filter(filter)?;
    }
    folder.finish()
}
