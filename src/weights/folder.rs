//! diffusers folders, wherever their files come from. Only the files that are needed are opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::file::{self, Contents};
use super::{Bytes, Checkpoint, Part, Vocabulary};
use crate::error::{Error, Result};

/// A folder on disk, on the hub, or in this binary. Names are relative, with `/` between their parts.
pub(super) trait Files {
    /// What errors call the file `name`, or the folder itself if that is empty.
    fn label(&self, name: &str) -> String;

    /// The names of its files and of those in its subfolders.
    fn names(&self) -> &[String];

    fn open(&self, name: &str) -> Result<Bytes>;
}

/// The subfolders of a pipeline that hold networks, each with its usual role.
const NETWORKS: &[(&str, Part)] = &[
    ("unet/", Part::Denoiser),
    ("transformer/", Part::Denoiser),
    ("text_encoder/", Part::Clip),
    ("text_encoder_2/", Part::ClipG),
    ("text_encoder_3/", Part::T5),
    ("vae/", Part::Vae),
];

const STEMS: &[&str] = &["diffusion_pytorch_model", "model", "pytorch_model"];
/// In order of preference: half precision takes half the memory, and half the download.
const ENDINGS: &[&str] = &[
    ".fp16.safetensors",
    ".safetensors.index.fp16.json",
    ".fp16.safetensors.index.json",
    ".safetensors",
    ".safetensors.index.json",
    ".fp16.bin",
    ".bin",
    ".bin.index.json",
];

/// The extensions of files that hold weights.
pub(super) const EXTENSIONS: &[&str] = &[".safetensors", ".sft", ".ckpt", ".pt", ".pth", ".bin", ".gguf"];

/// Reads a pipeline's `wanted` networks, or a folder that holds one network or one checkpoint.
pub(super) fn read(files: &dyn Files, wanted: &dyn Fn(Part) -> bool) -> Result<Checkpoint> {
    let folder = Folder(files);
    let present = |network: &&(&str, Part)| files.names().iter().any(|name| name.starts_with(network.0));
    let networks: Vec<_> = NETWORKS.iter().filter(present).collect();
    if networks.is_empty() {
        return folder.lone_model();
    }
    let [scheduler, index] = ["scheduler/scheduler_config.json", "model_index.json"].map(|name| folder.json(name));
    let (scheduler, index) = (scheduler?.unwrap_or_default(), index?.unwrap_or_default());
    let mut checkpoint = Checkpoint { label: files.label(""), scheduler, index, ..Checkpoint::default() };
    for &(subfolder, usual) in networks {
        // A text encoder's kind is read from its config, so that an unwanted one is never downloaded.
        let config = if usual.encodes_text() { folder.json(&format!("{subfolder}config.json"))? } else { None };
        let part = match config.as_ref().and_then(|config| config["model_type"].as_str()) {
            Some("t5") => Part::T5,
            Some("qwen3") => Part::Llm,
            _ => usual,
        };
        if wanted(part) {
            let missing =
                || Error::model(files.label(subfolder), "the folder has no weight file, such as a .safetensors");
            let mut component = folder.network(subfolder)?.ok_or_else(missing)?.into_part(part)?;
            if (component.part, part) == (Part::Clip, Part::ClipG) {
                component.part = part;
            }
            checkpoint.parts.insert(component.part, component);
        }
    }
    Ok(checkpoint)
}

struct Folder<'a>(&'a dyn Files);

impl Folder<'_> {
    fn has(&self, name: &str) -> bool {
        self.0.names().iter().any(|present| present == name)
    }

    fn bytes(&self, name: &str) -> Result<Option<Bytes>> {
        self.has(name).then(|| self.0.open(name)).transpose()
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        let text = |bytes: Bytes| str::from_utf8(&bytes).map(|text| text.trim_start_matches('\u{FEFF}').to_owned());
        self.bytes(name)?.map(text).transpose().map_err(|error| Error::model(self.0.label(name), error))
    }

    fn json(&self, name: &str) -> Result<Option<Value>> {
        let parsed = self.text(name)?.map(|text| text.parse()).transpose();
        parsed.map_err(|error| Error::model(self.0.label(name), format!("this is not valid JSON: {error}")))
    }

    /// The vocabulary of the text encoder in `subfolder`: in the matching `tokenizer` folder, or else beside it.
    fn vocabulary(&self, subfolder: &str) -> Result<Option<Vocabulary>> {
        let [tokens, merges, json] = ["vocab.json", "merges.txt", "tokenizer.json"]
            .map(|name| subfolder.replace("text_encoder", "tokenizer") + name);
        if self.has(&tokens) && self.has(&merges) {
            return Ok(self
                .text(&tokens)?
                .zip(self.text(&merges)?)
                .map(|(tokens, merges)| Vocabulary::Files { tokens, merges }));
        }
        Ok(self.text(&json)?.map(Vocabulary::Json))
    }

    /// The tensors of a weight file, or of the shards that an index names.
    fn tensors(&self, subfolder: &str, name: &str) -> Result<Contents> {
        let read = |name: &str| match self.bytes(name)? {
            Some(bytes) => file::read(&self.0.label(name), &bytes),
            None => Err(Error::model(self.0.label(name), "this shard is missing: download it")),
        };
        let Some(index) = name.ends_with(".json").then(|| self.json(name)).transpose()?.flatten() else {
            return read(name);
        };
        let map = index["weight_map"].as_object().ok_or_else(|| Error::model(self.0.label(name), "no weight_map"))?;
        let shards: std::collections::BTreeSet<&str> = map.values().filter_map(Value::as_str).collect();
        let mut contents = Contents::default();
        for shard in shards {
            contents.tensors.extend(read(&format!("{subfolder}{shard}"))?.tensors);
        }
        Ok(contents)
    }

    /// The network that diffusers or transformers saved in `subfolder`, if it has weights.
    fn network(&self, subfolder: &str) -> Result<Option<Checkpoint>> {
        let mut names =
            ENDINGS.iter().flat_map(|ending| STEMS.iter().map(move |stem| format!("{subfolder}{stem}{ending}")));
        let Some(name) = names.find(|name| self.has(name)) else { return Ok(None) };
        let config = self.json(&format!("{subfolder}config.json"))?;
        let mut checkpoint = Checkpoint::from_contents(&self.0.label(&name), self.tensors(subfolder, &name)?)?;
        for component in checkpoint.parts.values_mut() {
            component.config = config.clone().or(component.config.take());
            if component.part.encodes_text() {
                component.vocabulary = self.vocabulary(subfolder)?.map(Arc::new).or(component.vocabulary.take());
            }
        }
        Ok(Some(checkpoint))
    }

    fn lone_model(&self) -> Result<Checkpoint> {
        if let Some(checkpoint) = self.network("")? {
            return Ok(checkpoint);
        }
        let name = only_file(self.0)?;
        Checkpoint::from_contents(&self.0.label(name), self.tensors("", name)?)
    }
}

/// The name of a folder's one weight file, in the best format that it has.
pub(super) fn only_file(files: &dyn Files) -> Result<&str> {
    let names = || files.names().iter().map(String::as_str).filter(|name| !name.contains('/'));
    let ending_in = |extension: &&str| names().filter(|name| name.ends_with(extension)).collect::<Vec<_>>();
    let problem = match EXTENSIONS.iter().map(ending_in).find(|names| !names.is_empty()).as_deref() {
        Some([name]) => return Ok(name),
        Some(names) => format!("the folder holds several models, so name one of: {}", names.join(", ")),
        None => "the folder holds no model: neither a diffusers pipeline nor a weight file".into(),
    };
    Err(Error::model(files.label(""), problem))
}

pub(super) struct OnDisk {
    root: PathBuf,
    names: Vec<String>,
}

impl OnDisk {
    pub fn new(root: &Path) -> Result<Self> {
        let list = |folder: &Path| -> std::io::Result<Vec<String>> {
            folder.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        };
        let mut names = Vec::new();
        for name in list(root).map_err(Error::read(root))? {
            match list(&root.join(&name)) {
                Ok(inner) => names.extend(inner.iter().map(|inner| format!("{name}/{inner}"))),
                Err(_) => names.push(name),
            }
        }
        names.sort();
        Ok(Self { root: root.into(), names })
    }
}

impl Files for OnDisk {
    fn label(&self, name: &str) -> String {
        (if name.is_empty() { self.root.clone() } else { self.root.join(name) }).display().to_string()
    }

    fn names(&self) -> &[String] {
        &self.names
    }

    fn open(&self, name: &str) -> Result<Bytes> {
        Bytes::map(&self.root.join(name))
    }
}
