//! `convert`.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::HumanBytes;
use rushlight::WeightType;

use crate::args::named;
use crate::console::Console;
use crate::engine_args::ModelArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The type to write. Sensitive tensors stay at 16 bits
    #[arg(long = "type", value_name = "TYPE", value_parser = named::<WeightType>(), ignore_case = true)]
    weight_type: WeightType,
    /// The .gguf or .safetensors file to write. It holds every part that is named
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let first = args.model.named().or(args.model.parts().into_iter().find_map(|part| part.1));
    let builder = args.model.builder(first.context("name what to convert with -m, or with a part's flag")?.into());
    console.follow(builder.convert(args.weight_type, &args.output))?;
    let _ = writeln!(stdout(), "wrote {} ({})", args.output.display(), HumanBytes(args.output.metadata()?.len()));
    Ok(())
}
