//! `info` and `devices`.

use std::fs::File;
use std::io::{Read, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::image::{ImageFormat, guess_format};
use rushlight::picture;

use crate::args::ModelArgs;
use crate::console::Console;

#[derive(clap::Args)]
pub struct Args {
    /// A model, or a PNG
    #[arg(conflicts_with = "model")]
    file: Option<PathBuf>,
    #[command(flatten)]
    parts: ModelArgs,
}

fn is_png(path: &Path) -> bool {
    let mut start = [0; 8];
    let read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    read && guess_format(&start).is_ok_and(|format| format == ImageFormat::Png)
}

pub fn describe(args: &Args, console: &Console) -> Result<()> {
    let mut out = stdout();
    if let Some(path) = args.file.as_ref().or(args.parts.model.as_ref()).filter(|path| is_png(path)) {
        let none = || format!("{} is a PNG with no settings in it", path.display());
        return Ok(writeln!(out, "{}", picture::parameters(path)?.unwrap_or_else(none))?);
    }
    let model = console.follow(args.parts.builder(args.file.as_deref())?.inspect())?;
    writeln!(out, "{}: {}", model.name, model.family)?;
    for part in &model.parts {
        let (millions, types) = (part.parameters as f64 / 1e6, part.types.join(" and "));
        writeln!(out, "  {}: {millions:.1} million parameters, {} as {types}", part.role, HumanBytes(part.bytes))?;
        if let [first, ..] = &part.unused_tensors[..] {
            writeln!(out, "    {} tensors are not used, such as {first}", part.unused_tensors.len())?;
        }
    }
    let defaults = &model.defaults;
    writeln!(out, "defaults:")?;
    writeln!(out, "  size: {}x{}, in multiples of {}", defaults.width, defaults.height, model.size_multiple)?;
    writeln!(out, "  steps: {}\n  cfg-scale: {}\n  sampler: {}", defaults.steps, defaults.guidance, defaults.sampler)?;
    defaults.scheduler.iter().try_for_each(|scheduler| writeln!(out, "  scheduler: {scheduler}"))?;
    Ok(writeln!(out, "  prediction: {}", defaults.prediction)?)
}

pub fn devices() -> Result<()> {
    for device in rushlight::devices() {
        let free = HumanBytes(device.free_memory);
        writeln!(stdout(), "{}: {}, {} cores, {free} free", device.name, device.description, device.cores)?;
    }
    Ok(())
}
