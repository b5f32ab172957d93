//! `bake`: encoding a list of prompts ahead of time.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rushlight::Request;

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::list::read_prompts;
use crate::output::print_status;
use crate::parsers::named_output;

#[derive(clap::Args)]
pub struct BakeArgs {
    #[command(flatten)]
    prompts: BakedPromptArgs,
    /// The safetensors file to write, for --baked
    #[arg(short, long, value_name = "FILE", value_parser = named_output("file"))]
    output: PathBuf,
    #[command(flatten)]
    engine: EngineArgs,
}

#[derive(clap::Args)]
pub struct BakedPromptArgs {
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
}

impl BakedPromptArgs {
    /// One validated request for each prompt and each negative prompt.
    pub fn requests(&self) -> Result<Vec<Request>> {
        let mut requests = Vec::new();
        if let Some(path) = &self.list {
            for line in read_prompts(path)? {
                requests.push(self.request(&line.prompt));
            }
        }
        for prompt in &self.prompt {
            requests.push(self.request(prompt));
        }
        for negative in &self.negative_prompt {
            requests.push(self.request("").negative_prompt(negative));
        }
        for request in &requests {
            request.validate()?;
        }
        Ok(requests)
    }

    fn request(&self, prompt: &str) -> Request {
        let mut request = Request::new(prompt).literal(self.literal);
        if let Some(layer) = self.clip_skip {
            request = request.clip_skip(layer);
        }
        request
    }
}

pub fn run(args: &BakeArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    ensure!(
        args.engine.prompts.filter.is_none(),
        "--filter checks prompts when they are used, not when they are baked"
    );
    invocation.check_not_input(&args.output)?;
    let requests = args.prompts.requests()?;
    let count = requests.len();
    let name = args.output.display();
    // Fails before the model is loaded if the output's folder is not writable.
    let folder = std::path::absolute(&args.output)?.with_file_name("");
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write {name}"))?;

    let builder = args.engine.builder(DemoModel::Textures, console)?;
    let engine = console.wait(builder.spawn())?;
    console.wait_for_outcome(engine.bake(requests, &args.output))?;
    print_status(&format!("wrote {name} ({count} prompts)"));
    Ok(())
}
