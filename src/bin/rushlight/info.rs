//! `info` and `devices`.

use std::fs::File;
use std::io::{Read, Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::Result;
use indicatif::HumanBytes;
use rushlight::image::{ImageFormat, guess_format};
use rushlight::{DeviceInfo, Error, MaterialInfo, ModelInfo, Task, picture};

use crate::console::Console;
use crate::demo::DemoModel;
use crate::model_args::ModelArgs;
use crate::output::printable;

#[derive(clap::Args)]
pub struct InfoArgs {
    /// A model, a material's folder or one of its files, or a PNG
    #[arg(conflicts_with_all = ["model", "diffusion_model"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &InfoArgs, console: &Console) -> Result<()> {
    let file = args.file.as_deref().or(args.model.main_path());
    if let Some(path) = file.filter(|path| may_be_material(path)) {
        let materials = MaterialInfo::find(path)?;
        if !materials.is_empty() {
            return materials.iter().try_for_each(print_material);
        }
    }
    if let Some(path) = file
        && is_png(path)
    {
        return print_png_settings(path);
    }
    let builder = args.model.builder(DemoModel::Textures.unless_named(file)?);
    match console.wait(builder.inspect()) {
        Ok(model) => {
            print_model(&model)?;
            match model.task {
                Task::Upscaling | Task::Classifying => Ok(()),
                _ => print_defaults(&model),
            }
        }
        // This error says what the file is, which answers the question.
        Err(error) if matches!(error.downcast_ref(), Some(Error::Incomplete { .. })) => {
            writeln!(stdout(), "{}", printable(&error.to_string()))?;
            Ok(())
        }
        Err(error) => Err(error),
    }
}

fn may_be_material(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let is_known = ["glb", "png", "dds", "ktx2"]
        .iter()
        .any(|known| extension == *known);
    path.is_dir() || is_known && path.is_file()
}

fn print_material(material: &MaterialInfo) -> Result<()> {
    let path = material.path.display();
    if material.settings.is_empty() {
        writeln!(stdout(), "{path} is a material with no settings in it")?;
        return Ok(());
    }
    let MaterialInfo {
        name,
        width,
        height,
        height_scale,
        ..
    } = material;
    let mut lines = vec![
        format!("{name}: a material of {width}x{height}, in {path}"),
        format!("  (its height spans {height_scale:.4} of its longer side)"),
    ];
    if material
        .settings
        .iter()
        .all(|(name, _)| name != "model" && name != "init-img")
    {
        lines.push("  (made with the demo model)".into());
    }
    for (name, value) in &material.settings {
        lines.push(match value {
            Some(value) => format!("  {name}: {value}"),
            None => format!("  {name}"),
        });
    }
    writeln!(stdout(), "{}", printable(&lines.join("\n")))?;
    Ok(())
}

fn is_png(path: &Path) -> bool {
    if !path.is_file() {
        return false;
    }
    let mut signature = [0; 8];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut signature));
    read.is_ok() && matches!(guess_format(&signature), Ok(ImageFormat::Png))
}

fn print_png_settings(path: &Path) -> Result<()> {
    let text = match picture::parameters(path)? {
        Some(settings) => settings,
        None => format!("{} is a PNG with no settings in it", path.display()),
    };
    writeln!(stdout(), "{}", printable(&text))?;
    Ok(())
}

fn print_model(model: &ModelInfo) -> Result<()> {
    let mut out = stdout();
    writeln!(out, "{}: {}", printable(&model.name), model.family)?;
    for reason in &model.reasons {
        writeln!(out, "  ({})", printable(reason))?;
    }
    for part in &model.parts {
        let millions = part.parameters as f64 / 1e6;
        let size = HumanBytes(part.bytes);
        let types = part.types.join(" and ");
        writeln!(
            out,
            "  {}: {millions:.1} million parameters, {size} as {types}",
            part.role
        )?;
    }
    match model.task {
        Task::Editing => writeln!(out, "  It also edits reference pictures (-r).")?,
        Task::Materials => writeln!(out, "  It estimates material maps (rushlight materials).")?,
        Task::Video => writeln!(out, "  It makes video (rushlight video).")?,
        Task::Normals => writeln!(out, "  It estimates normals (--normals-model).")?,
        Task::Depth => writeln!(out, "  It estimates depth (--depth-model).")?,
        Task::Classifying => writeln!(out, "  It classifies pictures (--filter).")?,
        _ => {}
    }
    if let Some(factor) = model.upscale_factor {
        writeln!(
            out,
            "  It enlarges pictures {factor} times (rushlight upscale)."
        )?;
    }
    Ok(())
}

fn print_defaults(model: &ModelInfo) -> Result<()> {
    let defaults = &model.defaults;
    let mut out = stdout();
    writeln!(out, "defaults:")?;
    writeln!(
        out,
        "  size: {}x{}, in multiples of {}",
        defaults.width, defaults.height, model.size_multiple
    )?;
    if let Some(video) = &defaults.video {
        writeln!(out, "  video-frames: {}", video.frames)?;
        writeln!(out, "  fps: {}", video.fps)?;
    }
    writeln!(out, "  steps: {}", defaults.steps)?;
    writeln!(out, "  cfg-scale: {}", defaults.guidance)?;
    writeln!(out, "  sampler: {}", defaults.sampler)?;
    if let Some(guidance) = defaults.distilled_guidance {
        writeln!(out, "  guidance: {guidance}")?;
    }
    if let Some(scheduler) = defaults.scheduler {
        writeln!(out, "  scheduler: {scheduler}")?;
    }
    writeln!(out, "  prediction: {}", defaults.prediction)?;
    Ok(())
}

pub fn print_devices() -> Result<()> {
    for device in rushlight::devices() {
        match device {
            Ok(device) => writeln!(stdout(), "{}", describe_device(&device))?,
            Err(error) => writeln!(stdout(), "{error}")?,
        }
    }
    Ok(())
}

pub fn describe_device(device: &DeviceInfo) -> String {
    let mut text = format!("{}: {}", device.name, device.description);
    if device.cores > 0 {
        text += &format!(", {} cores", device.cores);
    }
    format!("{text}, {} free", HumanBytes(device.free_memory))
}
