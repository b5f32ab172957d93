//! diffusers folders, wherever their files come from. Only the files that are needed are opened.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Bytes, Checkpoint, Part, Tensors, file};
use crate::error::{Error, Result};

/// A folder on disk, on the hub, or in this binary. Names are relative, with `/` between their parts.
pub(super) trait Files {
    /// What errors call the file `name`, or the folder itself if that is empty.
    fn label(&self, name: &str) -> String;

    /// The names of its files and of those in its subfolders.
    fn names(&self) -> &[String];

    fn open(&self, name: &str) -> Result<Bytes>;
}

/// The subfolders of a pipeline that hold networks, each with that of its vocabulary.
const NETWORKS: &[(&str, Part, Option<&str>)] = &[
    ("unet/", Part::Denoiser, None),
    ("transformer/", Part::Denoiser, None),
    ("text_encoder/", Part::Clip, Some("tokenizer/")),
    ("vae/", Part::Vae, None),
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
    let present = |&&(subfolder, ..): &&(&str, Part, _)| files.names().iter().any(|name| name.starts_with(subfolder));
    let networks: Vec<_> = NETWORKS.iter().filter(present).collect();
    if networks.is_empty() {
        return folder.lone_model();
    }
    let scheduler = folder.json("scheduler/scheduler_config.json")?;
    let mut checkpoint = Checkpoint { label: files.label(""), scheduler, ..Checkpoint::default() };
    for &(subfolder, part, tokenizer) in networks.into_iter().filter(|network| wanted(network.1)) {
        let missing = || Error::model(files.label(subfolder), "the folder has no weight file, such as a .safetensors");
        let mut component = folder.network(subfolder)?.ok_or_else(missing)?.into_part(part)?;
        if let Some(tokenizer) = tokenizer {
            let [tokens, merges] = ["vocab.json", "merges.txt"].map(|name| folder.bytes(&format!("{tokenizer}{name}")));
            component.vocabulary = tokens?.zip(merges?);
        }
        checkpoint.parts.insert(part, component);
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

    fn json(&self, name: &str) -> Result<Option<Value>> {
        let parse = |bytes: Bytes| serde_json::from_slice(bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(&bytes));
        let parsed = self.bytes(name)?.map(parse).transpose();
        parsed.map_err(|error| Error::model(self.0.label(name), format!("this is not valid JSON: {error}")))
    }

    /// The tensors of a weight file, or of the shards that an index names.
    fn tensors(&self, subfolder: &str, name: &str) -> Result<Tensors> {
        let read = |name: &str| match self.bytes(name)? {
            Some(bytes) => file::read(&self.0.label(name), &bytes),
            None => Err(Error::model(self.0.label(name), "this shard is missing: download it")),
        };
        let Some(index) = name.ends_with(".json").then(|| self.json(name)).transpose()?.flatten() else {
            return read(name);
        };
        let map = index["weight_map"].as_object().ok_or_else(|| Error::model(self.0.label(name), "no weight_map"))?;
        let shards: std::collections::BTreeSet<&str> = map.values().filter_map(Value::as_str).collect();
        let mut tensors = Tensors::new();
        for shard in shards {
            tensors.extend(read(&format!("{subfolder}{shard}"))?);
        }
        Ok(tensors)
    }

    /// The network that diffusers or transformers saved in `subfolder`, if it has weights.
    fn network(&self, subfolder: &str) -> Result<Option<Checkpoint>> {
        let mut names =
            ENDINGS.iter().flat_map(|ending| STEMS.iter().map(move |stem| format!("{subfolder}{stem}{ending}")));
        let Some(name) = names.find(|name| self.has(name)) else { return Ok(None) };
        let config = self.json(&format!("{subfolder}config.json"))?;
        let mut checkpoint = Checkpoint::from_tensors(&self.0.label(&name), self.tensors(subfolder, &name)?)?;
        checkpoint.parts.values_mut().for_each(|component| component.config.clone_from(&config));
        Ok(Some(checkpoint))
    }

    fn lone_model(&self) -> Result<Checkpoint> {
        if let Some(checkpoint) = self.network("")? {
            return Ok(checkpoint);
        }
        let names = || self.0.names().iter().map(String::as_str).filter(|name| !name.contains('/'));
        let ending_in = |extension: &&str| names().filter(|name| name.ends_with(extension)).collect::<Vec<_>>();
        let problem = match EXTENSIONS.iter().map(ending_in).find(|names| !names.is_empty()).as_deref() {
            Some([name]) => return Checkpoint::from_tensors(&self.0.label(name), self.tensors("", name)?),
            Some(names) => format!("the folder holds several models, so name one of: {}", names.join(", ")),
            None => "the folder holds no model: neither a diffusers pipeline nor a weight file".into(),
        };
        Err(Error::model(self.0.label(""), problem))
    }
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
