//! Prompts that were encoded ahead of time: one safetensors file, with `<i>.context` and `<i>.pooled` for each.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Bytes, Checkpoint, Encoding, Tensors, Weight, safetensors};
use crate::destination::Destination;
use crate::error::{Error, Result};

const VERSION: u64 = 1;

/// What a prompt's encoding depends on.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct BakedPrompt {
    pub text: String,
    pub literal: bool,
    pub clip_skip: usize,
    pub negative: bool,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Contents {
    baked_prompts: u64,
    /// The family, and the member of it.
    pub family: String,
    pub model: String,
    /// Each text encoder's fingerprint, by its flag.
    encoders: BTreeMap<String, u32>,
    pub prompts: Vec<BakedPrompt>,
}

pub(crate) struct Baked {
    pub label: String,
    pub contents: Contents,
    tensors: Tensors,
}

/// Those of a checkpoint's text encoders.
pub(crate) fn fingerprints(checkpoint: &Checkpoint) -> BTreeMap<String, u32> {
    let encoders = checkpoint.parts.values().filter(|component| component.part.encodes_text());
    encoders.map(|component| (component.part.option().to_string(), component.fingerprint())).collect()
}

fn names(index: usize) -> [String; 2] {
    ["context", "pooled"].map(|kind| format!("{index}.{kind}"))
}

impl Contents {
    pub fn new(family: &str, model: &str, encoders: BTreeMap<String, u32>, prompts: Vec<BakedPrompt>) -> Self {
        Self { baked_prompts: VERSION, family: family.into(), model: model.into(), encoders, prompts }
    }

    /// `shapes` has each prompt's one or two, and `encode` gives a prompt's values in that order.
    pub fn write(
        &self,
        path: &Path,
        shapes: &[Vec<Vec<usize>>],
        mut encode: impl FnMut(usize) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let named: Vec<_> =
            shapes.iter().enumerate().flat_map(|(index, shapes)| names(index).into_iter().zip(shapes)).collect();
        let tensors: Vec<_> = named.iter().map(|(name, dims)| (name.as_str(), &dims[..], Encoding::F32)).collect();
        let mut destination = Destination::open(path).map_err(Error::write(path))?;
        let mut file = destination.file().map_err(Error::write(path))?;
        file.write_all(&safetensors::header(&tensors, &serde_json::json!(self).to_string()))
            .map_err(Error::write(path))?;
        for index in 0..shapes.len() {
            file.write_all(&Encoding::F32.encode(&encode(index)?).unwrap_or_default()).map_err(Error::write(path))?;
        }
        destination.finish().map_err(Error::write(path))
    }
}

impl Baked {
    pub(super) fn read(label: &str, bytes: &Bytes) -> Result<Self> {
        let refuse = |problem: &str| Error::model(label, problem);
        let file = super::file::read(label, bytes)?;
        let notes: Value = file.notes.and_then(|notes| serde_json::from_str(&notes).ok()).unwrap_or_default();
        match notes["baked_prompts"].as_u64() {
            Some(..=VERSION) => {}
            Some(_) => return Err(refuse("these prompts were baked by a newer rushlight")),
            None => return Err(refuse("this is not a file of baked prompts: make one with `rushlight bake`")),
        }
        let contents =
            Contents::deserialize(notes).map_err(|why| refuse(&format!("its list of prompts is damaged: {why}")))?;
        let baked = Self { label: label.into(), contents, tensors: file.tensors };
        let sound =
            |weight: &Weight, rank| weight.dims().len() == rank && weight.dims()[0] == 1 && weight.byte_len() > 0;
        let whole = |index| matches!(baked.tensors_of(index), [Some(context), pooled] if sound(context, 3) && pooled.is_none_or(|pooled| sound(pooled, 2)));
        if (0..baked.contents.prompts.len()).all(whole) {
            Ok(baked)
        } else {
            Err(refuse("a prompt's tensors are missing or damaged"))
        }
    }

    /// The context and the pooled output of the prompt at this place in the list.
    pub fn tensors_of(&self, index: usize) -> [Option<&Weight>; 2] {
        names(index).map(|name| self.tensors.get(&name))
    }

    pub fn mismatch(&self) -> Error {
        Error::model(
            &self.label,
            format!(
                "these prompts were baked for another text encoder, of {}: bake them again with this model",
                self.contents.model
            ),
        )
    }

    /// Fails unless it is for this family, and for whichever text encoders the checkpoint has.
    pub fn check(&self, family: &str, checkpoint: &Checkpoint) -> Result<()> {
        let same = fingerprints(checkpoint).iter().all(|(part, sum)| self.contents.encoders.get(part) == Some(sum));
        if same && self.contents.family == family { Ok(()) } else { Err(self.mismatch()) }
    }
}
