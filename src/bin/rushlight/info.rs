//! `info` and `devices`.

use std::fs::File;
use std::io::{Read, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::image::{ImageFormat, guess_format};
use rushlight::{DeviceInfo, Task, picture};

use crate::console::Console;
use crate::engine_args::{Demo, ModelArgs};

#[derive(clap::Args)]
pub struct Args {
    /// A model, or a PNG
    #[arg(conflicts_with_all = ["model", "diffusion_model"])]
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
    let (mut out, file) = (stdout(), args.file.as_deref().or(args.parts.named()));
    if let Some(path) = file.filter(|path| is_png(path)) {
        let none = || format!("{} is a PNG with no settings in it", path.display());
        return Ok(writeln!(out, "{}", picture::parameters(path)?.unwrap_or_else(none))?);
    }
    let main = file.map_or_else(|| Demo::Textures.source(), |path| Ok(path.into()))?;
    let model = match console.follow(args.parts.builder(main).inspect()) {
        // Saying what it is answers the question.
        Err(part) if matches!(part.downcast_ref(), Some(rushlight::Error::Incomplete { .. })) => {
            return Ok(writeln!(out, "{part}")?);
        }
        model => model?,
    };
    writeln!(out, "{}: {}", model.name, model.family)?;
    for part in &model.parts {
        let (millions, types) = (part.parameters as f64 / 1e6, part.types.join(" and "));
        writeln!(out, "  {}: {millions:.1} million parameters, {} as {types}", part.role, HumanBytes(part.bytes))?;
        if let [first, ..] = &part.unused_tensors[..] {
            writeln!(out, "    {} tensors are not used, such as {first}", part.unused_tensors.len())?;
        }
    }
    match model.task {
        Task::Editing => writeln!(out, "  It also edits reference pictures (-r).")?,
        Task::Materials => writeln!(out, "  It estimates material maps (rushlight materials).")?,
        _ => {}
    }
    let defaults = &model.defaults;
    writeln!(out, "defaults:")?;
    writeln!(out, "  size: {}x{}, in multiples of {}", defaults.width, defaults.height, model.size_multiple)?;
    writeln!(out, "  steps: {}\n  cfg-scale: {}\n  sampler: {}", defaults.steps, defaults.guidance, defaults.sampler)?;
    defaults.distilled_guidance.iter().try_for_each(|guidance| writeln!(out, "  guidance: {guidance}"))?;
    defaults.scheduler.iter().try_for_each(|scheduler| writeln!(out, "  scheduler: {scheduler}"))?;
    Ok(writeln!(out, "  prediction: {}", defaults.prediction)?)
}

pub fn devices() -> Result<()> {
    for device in rushlight::devices() {
        let describe = |device: DeviceInfo| {
            let cores = if device.cores > 0 { format!(", {} cores", device.cores) } else { String::new() };
            format!("{}: {}{cores}, {} free", device.name, device.description, HumanBytes(device.free_memory))
        };
        writeln!(stdout(), "{}", device.map_or_else(|why| why.to_string(), describe))?;
    }
    Ok(())
}
