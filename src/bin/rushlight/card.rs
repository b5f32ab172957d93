//! `card`: adding a model to an NVIGI model repository.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rushlight::{Task, WeightType};
use serde_json::{Map, json};
use uuid::Uuid;

use crate::args::named;
use crate::console::Console;
use crate::engine_args::{Demo, ModelArgs};

#[derive(clap::Args)]
pub struct Args {
    /// The repository: what a host gives as utf8PathToModels. It is made if need be
    #[arg(short = 'o', long, value_name = "DIR")]
    repository: PathBuf,
    /// The model's GUID [default: a new one]
    #[arg(long)]
    guid: Option<Uuid>,
    /// The name that hosts show [default: the model's]
    #[arg(long)]
    name: Option<String>,
    /// The memory that hosts are told it needs, in MB [default: its weights and a half]
    #[arg(long, value_name = "MB")]
    vram: Option<u64>,
    /// Pack all the parts into one GGUF file of this type, in place of copying them. A hub name needs it
    #[arg(long = "type", value_name = "TYPE", value_parser = named::<WeightType>(), ignore_case = true)]
    weight_type: Option<WeightType>,
    /// Add the demo materials model, and not the demo picture model
    #[arg(long, conflicts_with_all = ["model", "diffusion_model"])]
    materials: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// Copies a file, or a folder without its hidden files, following links.
fn copy(from: &Path, to: &Path) -> Result<()> {
    ensure!(from.exists(), "{} is not a local file: give --type to download it and pack it", from.display());
    let shown = |entry: &walkdir::DirEntry| entry.depth() == 0 || !entry.file_name().to_string_lossy().starts_with('.');
    for entry in walkdir::WalkDir::new(from).follow_links(true).into_iter().filter_entry(shown) {
        let entry = entry?;
        let target: PathBuf = to.join(entry.path().strip_prefix(from)?).components().collect();
        let copied = if entry.file_type().is_dir() {
            std::fs::create_dir(&target)
        } else {
            std::fs::copy(entry.path(), &target).map(drop)
        };
        copied.with_context(|| format!("cannot copy {}", entry.path().display()))?;
    }
    Ok(())
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let guid = format!("{:X}", args.guid.unwrap_or_else(Uuid::new_v4).braced());
    let parent = args.repository.join("nvigi.plugin.sd.ggml");
    let target = parent.join(&guid);
    ensure!(!target.exists(), "{} is already there", target.display());
    let demo = if args.materials { Demo::Materials } else { Demo::Textures };
    let builder = args.model.builder(args.model.named().map_or_else(|| demo.source(), |path| Ok(path.into()))?);
    let mut model = console.follow(builder.clone().inspect())?;

    // The folder takes its name only when it is whole.
    let made = std::fs::create_dir_all(&parent).and_then(|()| tempfile::tempdir_in(&parent));
    let temporary = made.with_context(|| format!("cannot write in {}", parent.display()))?;
    let folder = temporary.path().join(&guid);
    std::fs::create_dir(&folder)?;
    let main_key = if model.task == Task::Materials { "marigold_intrinsics" } else { "diffusion" };
    let mut files = Map::new();
    if let (None, Some(main)) = (args.weight_type, args.model.named()) {
        let parts = args.model.parts().into_iter().filter_map(|(key, path, _)| Some((key, path?)));
        for (key, path) in std::iter::once((main_key, main)).chain(parts) {
            let name = Path::new(key).with_extension(path.extension().filter(|_| path.is_file()).unwrap_or_default());
            copy(path, &folder.join(&name))?;
            files.insert(key.into(), name.to_string_lossy().into());
        }
    } else {
        let packed = folder.join("model.gguf");
        console.follow(builder.convert(args.weight_type.unwrap_or(WeightType::F32), &packed))?;
        model.parts = console.follow(rushlight::Engine::builder(packed).inspect())?.parts;
        files.insert(main_key.into(), "model.gguf".into());
    }
    let vram = args.vram.unwrap_or((model.parts.iter().map(|part| part.bytes).sum::<u64>() * 3 / 2).div_ceil(1 << 20));
    let mut card = json!({"name": args.name.as_ref().unwrap_or(&model.name), "vram": vram, "model": files});
    match model.task {
        Task::Materials => card["mode"] = main_key.into(),
        Task::Editing => card["capabilities"] = json!({"reference_image_editing": true}),
        _ => {}
    }
    let written = std::fs::write(folder.join("nvigi.model.config.json"), format!("{card:#}\n"));
    written
        .and_then(|()| std::fs::rename(&folder, &target))
        .with_context(|| format!("cannot write {}", target.display()))?;
    Ok(writeln!(stdout(), "{guid}")?)
}
