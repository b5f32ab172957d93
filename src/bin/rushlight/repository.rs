//! A model's folder in an NVIGI model repository, which appears whole or not at all.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rushlight::{Engine, EngineBuilder, Filter, Mode, ModelInfo, Request, Task, WeightType};
use serde_json::{Map, Value, json};
use tempfile::TempDir;
use uuid::Uuid;
use walkdir::WalkDir;

use crate::companion_args::MapModelArgs;
use crate::console::Console;
use crate::demo::DemoModel;
use crate::invocation::is_hidden;
use crate::model_args::ModelArgs;
use crate::output::staging_for;
use crate::parsers::named_output;

const PLUGIN_FOLDER: &str = "nvigi.plugin.sd.ggml";
const CARD_FILE: &str = "nvigi.model.config.json";
const PACKED_FILE: &str = "model.gguf";
const BAKED_FILE: &str = "baked.safetensors";
const FILTER_FILE: &str = "filter.json";
const MARIGOLD_MODE: &str = "marigold_intrinsics";

#[derive(clap::Args)]
pub struct RepositoryArgs {
    /// The repository: what a host gives as utf8PathToModels. It is made if need be
    #[arg(short = 'o', long, value_name = "DIR", value_parser = named_output("folder"))]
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
}

/// A model's folder while it is being filled. Dropping it leaves nothing behind.
pub struct ModelFolder<'a> {
    args: &'a RepositoryArgs,
    console: &'a Console,
    guid: String,
    _staging: TempDir,
    folder: PathBuf,
    /// Its parts are all that the engine loads.
    model: ModelInfo,
    /// The card's names for the files.
    files: Map<String, Value>,
}

impl<'a> ModelFolder<'a> {
    /// `builder` is that of `model`'s flags, and has the filter and the maps' models too.
    pub fn begin(
        args: &'a RepositoryArgs,
        model: &ModelArgs,
        builder: EngineBuilder,
        console: &'a Console,
    ) -> Result<Self> {
        let guid = format!("{:X}", args.guid.unwrap_or_else(Uuid::new_v4).braced());
        let parent = args.repository.join(PLUGIN_FOLDER);
        let target = parent.join(&guid);
        ensure!(!target.exists(), "{} is already there", target.display());
        ensure!(
            !model.has_ip_adapter(),
            "the C ABI has no input for an IP-Adapter's picture"
        );

        let model = console.wait(builder.clone().inspect())?;
        // Planning opens every file, so a wrong one is found before any is copied.
        let smallest = Request::like(Mode::TextToPicture, 64, 64).guidance(1.0);
        console.wait(builder.fit_on("cpu=1024", smallest.frames(1)))?;

        // The temporary folder has private permissions, so the folder to keep is inside it.
        let staging = staging_for(&parent)?;
        let folder = staging.path().join(&guid);
        std::fs::create_dir(&folder)?;
        Ok(Self {
            args,
            console,
            guid,
            _staging: staging,
            folder,
            model,
            files: Map::new(),
        })
    }

    /// The card's key for the main file.
    pub fn main_key(&self) -> &'static str {
        match self.model.task {
            Task::Materials => MARIGOLD_MODE,
            _ => "diffusion",
        }
    }

    pub fn copy(&mut self, key: &str, source: &Path) -> Result<()> {
        self.console.check_signals()?;
        let name = copy_part(key, source, &self.folder)?;
        self.files.insert(key.into(), name.into());
        Ok(())
    }

    /// Encodes prompts into the folder, and returns their file.
    pub fn bake(&mut self, engine: &Engine, requests: Vec<Request>) -> Result<PathBuf> {
        let path = self.folder.join(BAKED_FILE);
        self.console.wait(engine.bake(requests, &path))?;
        self.files.insert("baked".into(), BAKED_FILE.into());
        Ok(path)
    }

    /// Writes all of the model's parts as one file. `baked` is the builder's own.
    pub fn pack(
        &mut self,
        builder: EngineBuilder,
        weight_type: WeightType,
        baked: Option<&Path>,
    ) -> Result<()> {
        let path = self.folder.join(PACKED_FILE);
        self.console.wait(builder.convert(weight_type, &path))?;
        let mut packed = Engine::builder(path);
        if let Some(baked) = baked {
            packed = packed.baked(baked);
        }
        self.model.parts = self.console.wait(packed.inspect())?.parts;
        self.files
            .insert(self.main_key().into(), PACKED_FILE.into());
        Ok(())
    }

    /// Copies them, or with a `weight_type` packs them.
    pub fn add_map_models(
        &mut self,
        maps: &MapModelArgs,
        weight_type: Option<WeightType>,
    ) -> Result<()> {
        for (key, path, is_demo) in [
            (
                "materials_model",
                maps.materials_model.as_deref(),
                maps.demo_materials,
            ),
            ("normals_model", maps.normals_model.as_deref(), false),
            ("depth_model", maps.depth_model.as_deref(), false),
        ] {
            let name = match (path, weight_type) {
                (None, _) if !is_demo => continue,
                (Some(path), None) => copy_part(key, path, &self.folder)?,
                (_, weight_type) => {
                    let name = format!("{key}.gguf");
                    let builder = Engine::builder(DemoModel::Materials.unless_named(path)?);
                    let weight_type = weight_type.unwrap_or(WeightType::F32);
                    self.console
                        .wait(builder.convert(weight_type, self.folder.join(&name)))?;
                    name
                }
            };
            self.count_weights(&name)?;
            self.files.insert(key.into(), name.into());
        }
        Ok(())
    }

    pub fn add_filter(&mut self, path: &Path) -> Result<()> {
        let mut filter = Filter::open(path)?;
        if let Some(path) = filter.classifier_path() {
            ensure!(
                path.exists(),
                "the classifier {} is not a local folder: download it",
                path.display()
            );
            let name = copy_part("classifier", path, &self.folder)?;
            self.count_weights(&name)?;
            filter = filter.classifier(name);
        }
        std::fs::write(self.folder.join(FILTER_FILE), filter.to_json()? + "\n")?;
        self.files.insert("filter".into(), FILTER_FILE.into());
        Ok(())
    }

    fn count_weights(&mut self, name: &str) -> Result<()> {
        let builder = Engine::builder(self.folder.join(name));
        self.model
            .parts
            .extend(self.console.wait(builder.inspect())?.parts);
        Ok(())
    }

    /// Writes the card, moves the folder into place, and prints its GUID.
    pub fn finish(self) -> Result<()> {
        let parent = self.args.repository.join(PLUGIN_FOLDER);
        let target = parent.join(&self.guid);
        self.console.check_signals()?;
        std::fs::write(self.folder.join(CARD_FILE), format!("{:#}\n", self.card()))
            .and_then(|()| std::fs::create_dir_all(&parent))
            .and_then(|()| std::fs::rename(&self.folder, &target))
            .with_context(|| format!("cannot write {}", target.display()))?;
        writeln!(stdout(), "{}", self.guid)?;
        Ok(())
    }

    fn card(&self) -> Value {
        let weight_bytes: u64 = self.model.parts.iter().map(|part| part.bytes).sum();
        let default_vram_mb = (weight_bytes * 3 / 2).div_ceil(1 << 20);
        let mut card = json!({
            "name": self.args.name.as_ref().unwrap_or(&self.model.name),
            "vram": self.args.vram.unwrap_or(default_vram_mb),
            "model": self.files,
        });
        match self.model.task {
            Task::Materials => card["mode"] = json!(MARIGOLD_MODE),
            Task::Editing => card["capabilities"] = json!({"reference_image_editing": true}),
            _ => {}
        }
        card
    }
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
