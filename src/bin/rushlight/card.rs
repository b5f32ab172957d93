//! `card`: adding a model to an NVIGI model repository.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rushlight::{Engine, EngineBuilder, Filter, Mode, ModelInfo, Request, Task, WeightType};
use serde_json::{Map, Value, json};
use uuid::Uuid;
use walkdir::WalkDir;

use crate::companion_args::{MapModelArgs, PromptArgs};
use crate::console::Console;
use crate::demo::DemoModel;
use crate::invocation::is_hidden;
use crate::model_args::ModelArgs;
use crate::parsers::enum_parser;

const PLUGIN_FOLDER: &str = "nvigi.plugin.sd.ggml";
const CARD_FILE: &str = "nvigi.model.config.json";
const PACKED_FILE: &str = "model.gguf";
const FILTER_FILE: &str = "filter.json";
const MARIGOLD_MODE: &str = "marigold_intrinsics";

#[derive(clap::Args)]
pub struct CardArgs {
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
    let guid = args.guid.unwrap_or_else(Uuid::new_v4);
    let guid = format!("{:X}", guid.braced());
    let parent = args.repository.join(PLUGIN_FOLDER);
    let target = parent.join(&guid);
    ensure!(!target.exists(), "{} is already there", target.display());

    ensure!(
        !args.model.has_ip_adapter(),
        "the C ABI has no input for an IP-Adapter's picture"
    );

    let demo = if args.materials {
        DemoModel::Materials
    } else {
        DemoModel::Textures
    };
    let main_path = args.model.main_path();
    let with_baked = |builder: EngineBuilder| match &args.prompts.baked {
        Some(baked) => builder.baked(baked),
        None => builder,
    };
    let builder = with_baked(args.model.builder(demo.unless_named(main_path)?));
    let mut model = console.wait(builder.clone().inspect())?;
    let main_key = match model.task {
        Task::Materials => MARIGOLD_MODE,
        _ => "diffusion",
    };

    // Planning opens every file, so a wrong one is found before any is copied.
    let whole = args.maps.apply(args.prompts.apply(builder.clone()))?;
    let smallest = Request::like(Mode::TextToPicture, 64, 64).guidance(1.0);
    console.wait(whole.fit_on("cpu=1024", smallest.frames(1)))?;

    // The folder is moved into place only when it is complete.
    let temporary = std::fs::create_dir_all(&parent)
        .and_then(|()| tempfile::tempdir_in(&parent))
        .with_context(|| format!("cannot write in {}", parent.display()))?;
    let folder = temporary.path().join(&guid);
    std::fs::create_dir(&folder)?;

    let mut files = Map::new();
    if let Some(main_path) = main_path
        && args.weight_type.is_none()
    {
        let name = copy_part(main_key, main_path, &folder)?;
        files.insert(main_key.into(), name.into());
        for part in args.model.parts() {
            console.check_signals()?;
            let name = copy_part(part.key, part.path, &folder)?;
            files.insert(part.key.into(), name.into());
        }
    } else {
        let packed = folder.join(PACKED_FILE);
        let weight_type = args.weight_type.unwrap_or(WeightType::F32);
        console.wait(builder.convert(weight_type, &packed))?;
        model.parts = console
            .wait(with_baked(Engine::builder(packed)).inspect())?
            .parts;
        files.insert(main_key.into(), PACKED_FILE.into());
    }

    add_companions(args, &folder, &mut files, &mut model, console)?;

    let card = model_card(args, &model, files);
    console.check_signals()?;
    std::fs::write(folder.join(CARD_FILE), format!("{card:#}\n"))
        .and_then(|()| std::fs::rename(&folder, &target))
        .with_context(|| format!("cannot write {}", target.display()))?;
    writeln!(stdout(), "{guid}")?;
    Ok(())
}

/// Copies or packs what the engine loads beside its model, and counts its weights among the model's.
fn add_companions(
    args: &CardArgs,
    folder: &Path,
    files: &mut Map<String, Value>,
    model: &mut ModelInfo,
    console: &Console,
) -> Result<()> {
    let mut count_weights = |name: &str| -> Result<()> {
        let info = console.wait(Engine::builder(folder.join(name)).inspect())?;
        model.parts.extend(info.parts);
        Ok(())
    };
    let maps = &args.maps;
    for (key, path, is_demo) in [
        (
            "materials_model",
            maps.materials_model.as_deref(),
            maps.demo_materials,
        ),
        ("normals_model", maps.normals_model.as_deref(), false),
        ("depth_model", maps.depth_model.as_deref(), false),
    ] {
        let name = match (path, args.weight_type) {
            (None, _) if !is_demo => continue,
            (Some(path), None) => copy_part(key, path, folder)?,
            (_, weight_type) => {
                let name = format!("{key}.gguf");
                let builder = Engine::builder(DemoModel::Materials.unless_named(path)?);
                let weight_type = weight_type.unwrap_or(WeightType::F32);
                console.wait(builder.convert(weight_type, folder.join(&name)))?;
                name
            }
        };
        count_weights(&name)?;
        files.insert(key.into(), name.into());
    }
    if let Some(path) = &args.prompts.baked {
        files.insert("baked".into(), copy_part("baked", path, folder)?.into());
    }
    if let Some(path) = &args.prompts.filter {
        let mut filter = Filter::open(path)?;
        if let Some(path) = filter.classifier_path() {
            ensure!(
                path.exists(),
                "the classifier {} is not a local folder: download it",
                path.display()
            );
            let name = copy_part("classifier", path, folder)?;
            count_weights(&name)?;
            filter = filter.classifier(name);
        }
        std::fs::write(folder.join(FILTER_FILE), filter.to_json()? + "\n")?;
        files.insert("filter".into(), FILTER_FILE.into());
    }
    Ok(())
}

fn model_card(args: &CardArgs, model: &ModelInfo, files: Map<String, Value>) -> Value {
    let weight_bytes: u64 = model.parts.iter().map(|part| part.bytes).sum();
    let default_vram_mb = (weight_bytes * 3 / 2).div_ceil(1 << 20);
    let mut card = json!({
        "name": args.name.as_ref().unwrap_or(&model.name),
        "vram": args.vram.unwrap_or(default_vram_mb),
        "model": files,
    });
    match model.task {
        Task::Materials => card["mode"] = json!(MARIGOLD_MODE),
        Task::Editing => card["capabilities"] = json!({"reference_image_editing": true}),
        _ => {}
    }
    card
}

/// Copies a part into `folder`, named after its key, and returns that name.
fn copy_part(key: &str, source: &Path, folder: &Path) -> Result<String> {
    ensure!(
        source.exists(),
        "{} is not a local file: give --type to download it and pack it",
        source.display()
    );
    let mut name = PathBuf::from(key);
    if let Some(extension) = source.extension()
        && source.is_file()
    {
        name.set_extension(extension);
    }
    copy_recursively(source, &folder.join(&name))?;
    Ok(name.to_string_lossy().into_owned())
}

/// Copies a file, or a folder without its hidden files, following links.
fn copy_recursively(source: &Path, target: &Path) -> Result<()> {
    let entries = WalkDir::new(source).follow_links(true).into_iter();
    for entry in entries.filter_entry(|entry| !is_hidden(entry)) {
        let entry = entry?;
        let path = entry.path();
        // Joining an empty path leaves a trailing slash, which `components` removes.
        let joined = target.join(path.strip_prefix(source)?);
        let destination: PathBuf = joined.components().collect();
        let result = if entry.file_type().is_dir() {
            std::fs::create_dir(&destination)
        } else {
            std::fs::copy(path, &destination).map(|_| ())
        };
        result.with_context(|| format!("cannot copy {}", path.display()))?;
    }
    Ok(())
}
