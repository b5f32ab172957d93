//! `bake`: encoding a list of prompts ahead of time.

use std::io::{Write, stdout};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rushlight::Request;

use crate::args::with;
use crate::console::Console;
use crate::engine_args::{Demo, EngineArgs};

#[derive(clap::Args)]
#[group(id = "bake")]
pub struct Args {
    /// A file of prompts, one on each line
    #[arg(long, value_name = "FILE", required_unless_present = "prompt")]
    list: Option<PathBuf>,
    /// A prompt; it may be given several times
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// A negative prompt, likewise. The empty one is always baked
    #[arg(short, long, allow_hyphen_values = true, value_name = "PROMPT")]
    negative_prompt: Vec<String>,
    /// Bake them as plain text. They must then be used with --literal
    #[arg(long)]
    literal: bool,
    /// The CLIP layer that they will be used with [default: the model's]
    #[arg(long, value_name = "LAYER")]
    clip_skip: Option<u32>,
    /// The safetensors file to write, for --baked
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let listed = args.list.as_deref().map(crate::list::lines).transpose()?.unwrap_or_default();
    let prompts = listed.into_iter().map(|line| line.1).chain(args.prompt.iter().cloned()).map(Request::new);
    let negatives = args.negative_prompt.iter().map(|negative| Request::new("").negative_prompt(negative));
    let requests: Vec<Request> = prompts
        .chain(negatives)
        .map(|request| with(request.literal(args.literal), args.clip_skip, Request::clip_skip))
        .collect();
    requests.iter().try_for_each(Request::validate)?;
    let folder = std::path::absolute(&args.output)?.with_file_name("");
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write {}", args.output.display()))?;
    let (engine, count) = (console.follow(args.engine.builder(Demo::Textures, console)?.spawn())?, requests.len());
    console.follow(engine.bake(requests, &args.output))?;
    let _ = writeln!(stdout(), "wrote {} ({count} prompts)", args.output.display());
    Ok(())
}
