//! `convert`: writing a model in another weight type.

use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use rushlight::WeightType;

use crate::console::Console;
use crate::invocation::Invocation;
use crate::model_args::ModelArgs;
use crate::output::print_status;
use crate::parsers::enum_parser;

#[derive(clap::Args)]
pub struct ConvertArgs {
    /// The type to write. Sensitive tensors stay at 16 bits
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_parser = enum_parser::<WeightType>(),
        ignore_case = true
    )]
    weight_type: WeightType,
    /// The .gguf or .safetensors file to write. It holds every part that is named
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Prompts from `rushlight bake`. The text encoders that they replace are left out
    #[arg(long, value_name = "FILE")]
    baked: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &ConvertArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    invocation.check_not_input(&args.output)?;
    let first_part = args.model.parts().first().map(|part| part.path);
    let main_path = args.model.main_path().or(first_part);
    let main_path = main_path.context("name what to convert with -m, or with a part's flag")?;
    let mut builder = args.model.builder(main_path.into());
    if let Some(baked) = &args.baked {
        builder = args.model.baked_builder(main_path.into(), baked);
    }
    // The job opens its temporary file at once.
    console.signals.defer();
    console.wait_for_outcome(builder.convert(args.weight_type, &args.output))?;
    let size = HumanBytes(args.output.metadata()?.len());
    print_status(&format!("wrote {} ({size})", args.output.display()));
    Ok(())
}
