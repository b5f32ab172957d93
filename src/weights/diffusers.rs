//! Reading a model from a folder in the diffusers layout. Only the files that are needed are
//! opened, and so only they are downloaded.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::checkpoint::Checkpoint;
use super::folder::{Folder, single_weight_file};
use super::formats::{self, WeightFile};
use super::part::Part;
use super::vocabulary::Vocabulary;
use crate::error::{Error, Result};

/// The subfolders of a pipeline that hold networks, each with its default role.
const NETWORK_SUBFOLDERS: &[(&str, Part)] = &[
    ("unet/", Part::Denoiser),
    ("transformer/", Part::Denoiser),
    ("transformer_2/", Part::Denoiser),
    ("high_noise_model/", Part::HighNoiseDenoiser),
    ("low_noise_model/", Part::Denoiser),
    ("text_encoder/", Part::Clip),
    ("text_encoder_2/", Part::ClipG),
    ("text_encoder_3/", Part::T5),
    ("vae/", Part::Vae),
    ("image_encoder/", Part::ClipVision),
];

const WEIGHT_STEMS: &[&str] = &["diffusion_pytorch_model", "model", "pytorch_model"];
/// In order of preference. The fp16 variant halves both the memory and the download.
const WEIGHT_SUFFIXES: &[&str] = &[
    ".fp16.safetensors",
    ".safetensors.index.fp16.json",
    ".fp16.safetensors.index.json",
    ".safetensors",
    ".safetensors.index.json",
    ".fp16.bin",
    ".bin",
    ".bin.index.json",
];

/// Reads the `wanted` networks of a pipeline, or a folder that holds one network or one checkpoint.
pub(super) fn read(folder: &dyn Folder, wanted: &dyn Fn(Part) -> bool) -> Result<Checkpoint> {
    let subfolders: Vec<_> = NETWORK_SUBFOLDERS
        .iter()
        .filter(|(subfolder, _)| has_subfolder(folder, subfolder))
        .collect();
    if subfolders.iter().all(|(_, part)| *part == Part::ClipVision) {
        return read_single_model(folder);
    }
    let mut checkpoint = Checkpoint {
        label: folder.label(""),
        scheduler: read_json(folder, "scheduler/scheduler_config.json")?.unwrap_or_default(),
        index: read_json(folder, "model_index.json")?.unwrap_or_default(),
        ..Checkpoint::default()
    };
    for &(subfolder, default_part) in subfolders {
        let part = part_in_subfolder(folder, subfolder, default_part)?;
        // Elsewhere an image encoder is there for an IP-Adapter, which brings its own.
        let is_wan = checkpoint.index["_class_name"]
            .as_str()
            .is_some_and(|name| name.starts_with("Wan"));
        if !wanted(part) || (part == Part::ClipVision && !is_wan) {
            continue;
        }
        let Some(mut network) = read_network(folder, subfolder)? else {
            let problem = "the folder has no weight file, such as a .safetensors";
            return Err(Error::model(folder.label(subfolder), problem));
        };
        let components = network.take_network(part)?;
        checkpoint.files.extend(&network.files);
        if part == Part::Denoiser {
            checkpoint.marks = network.marks;
        }
        for mut component in components {
            // A CLIP in `text_encoder_2` has the role of CLIP-G, whatever its size.
            if part == Part::ClipG && component.part == Part::Clip {
                component.part = Part::ClipG;
            }
            checkpoint.parts.insert(component.part, component);
        }
    }
    Ok(checkpoint)
}

fn has_subfolder(folder: &dyn Folder, subfolder: &str) -> bool {
    folder
        .file_names()
        .iter()
        .any(|name| name.starts_with(subfolder))
}

/// Identifies a text encoder from its config, so that an unwanted one is never downloaded.
fn part_in_subfolder(folder: &dyn Folder, subfolder: &str, default_part: Part) -> Result<Part> {
    if subfolder == "transformer/" && has_subfolder(folder, "transformer_2/") {
        return Ok(Part::HighNoiseDenoiser);
    }
    if !default_part.encodes_text() {
        return Ok(default_part);
    }
    let config = read_json(folder, &format!("{subfolder}config.json"))?.unwrap_or_default();
    Ok(match config["model_type"].as_str() {
        Some("t5" | "umt5") => Part::T5,
        Some("qwen3" | "qwen2_5_vl") => Part::Llm,
        _ => default_part,
    })
}

fn read_single_model(folder: &dyn Folder) -> Result<Checkpoint> {
    if let Some(checkpoint) = read_network(folder, "")? {
        return Ok(checkpoint);
    }
    let name = single_weight_file(folder)?;
    Checkpoint::from_file(&folder.label(name), read_weight_file(folder, name)?)
}

/// Reads the network that diffusers or transformers saved in `subfolder`, if it has weights.
fn read_network(folder: &dyn Folder, subfolder: &str) -> Result<Option<Checkpoint>> {
    let Some(name) = find_weights(folder, subfolder) else {
        return Ok(None);
    };
    let config = read_json(folder, &format!("{subfolder}config.json"))?;
    let file = if name.ends_with(".json") {
        read_shards(folder, subfolder, &name)?
    } else {
        read_weight_file(folder, &name)?
    };
    let mut checkpoint = Checkpoint::from_file(&folder.label(&name), file)?;
    for component in checkpoint.parts.values_mut() {
        if config.is_some() {
            component.config = config.clone();
        }
        if component.part == Part::Classifier
            && let Some(Value::Object(config)) = &mut component.config
            && let Some(json) = read_json(folder, &format!("{subfolder}preprocessor_config.json"))?
        {
            config.insert("_preprocessor".into(), json);
        }
        if component.part.encodes_text()
            && component.part != Part::LlmVision
            && let Some(vocabulary) = read_vocabulary(folder, subfolder)?
        {
            component.vocabulary = Some(Arc::new(vocabulary));
        }
    }
    Ok(Some(checkpoint))
}

/// The name of the preferred weight file or shard index in `subfolder`.
fn find_weights(folder: &dyn Folder, subfolder: &str) -> Option<String> {
    for suffix in WEIGHT_SUFFIXES {
        for stem in WEIGHT_STEMS {
            let name = format!("{subfolder}{stem}{suffix}");
            if folder.contains(&name) {
                return Some(name);
            }
        }
    }
    None
}

fn read_weight_file(folder: &dyn Folder, name: &str) -> Result<WeightFile> {
    formats::read(&folder.label(name), &folder.open(name)?)
}

/// Merges the tensors of all the shards that an index file lists.
fn read_shards(folder: &dyn Folder, subfolder: &str, index_name: &str) -> Result<WeightFile> {
    let index = read_json(folder, index_name)?.unwrap_or_default();
    let Some(weight_map) = index["weight_map"].as_object() else {
        return Err(Error::model(folder.label(index_name), "no weight_map"));
    };
    let shards: BTreeSet<&str> = weight_map.values().filter_map(Value::as_str).collect();
    let mut merged = WeightFile::default();
    for shard in shards {
        let name = format!("{subfolder}{shard}");
        if !folder.contains(&name) {
            let problem = "this shard is missing: download it";
            return Err(Error::model(folder.label(&name), problem));
        }
        let file = read_weight_file(folder, &name)?;
        merged.tensors.extend(file.tensors);
        merged.header.extend(file.header);
        merged.files.extend(&file.files);
    }
    Ok(merged)
}

/// Reads the vocabulary of the text encoder in `subfolder`. In a pipeline it is in the matching
/// `tokenizer` folder, and otherwise it is next to the weights.
pub(super) fn read_vocabulary(folder: &dyn Folder, subfolder: &str) -> Result<Option<Vocabulary>> {
    let tokenizer_folder = subfolder.replace("text_encoder", "tokenizer");
    let tokens = format!("{tokenizer_folder}vocab.json");
    let merges = format!("{tokenizer_folder}merges.txt");
    if folder.contains(&tokens) && folder.contains(&merges) {
        return Ok(Some(Vocabulary::Files {
            tokens: folder.read_text(&tokens)?,
            merges: folder.read_text(&merges)?,
        }));
    }
    let json = format!("{tokenizer_folder}tokenizer.json");
    if folder.contains(&json) {
        return Ok(Some(Vocabulary::Json(folder.read_text(&json)?)));
    }
    Ok(None)
}

/// Returns `None` if the file does not exist.
fn read_json(folder: &dyn Folder, name: &str) -> Result<Option<Value>> {
    if !folder.contains(name) {
        return Ok(None);
    }
    // Python writes this into the settings of DPM-Solver, although JSON has no such number.
    match folder.read_text(name)?.replace("-Infinity", "null").parse() {
        Ok(json) => Ok(Some(json)),
        Err(error) => {
            let problem = format!("this is not valid JSON: {error}");
            Err(Error::model(folder.label(name), problem))
        }
    }
}
