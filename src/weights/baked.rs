//! Baked prompts: conditioning that was encoded ahead of time.
//!
//! They are stored in one safetensors file, as the tensors `<i>.context` and `<i>.pooled` for
//! prompt `i`.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::bytes::Bytes;
use super::encoding::Encoding;
use super::formats::{self, METADATA_KEY, TensorSpec, safetensors};
use super::mapping::SourceFiles;
use super::part::Part;
use super::tensor_map::TensorMap;
use super::weight::Weight;
use crate::destination::Destination;
use crate::error::{Error, Result};

const FORMAT_VERSION: u64 = 1;

/// Everything that a prompt's conditioning depends on.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct BakedPrompt {
    pub text: String,
    pub literal: bool,
    pub clip_skip: usize,
    pub negative: bool,
}

/// The metadata of a file of baked prompts.
#[derive(Deserialize, Serialize)]
pub(crate) struct BakedHeader {
    /// The format version.
    baked_prompts: u64,
    pub family: String,
    /// The member of that family, such as "SD-Turbo".
    pub model: String,
    /// The fingerprint of each text encoder, by its command-line flag.
    pub(super) encoders: BTreeMap<String, u32>,
    pub prompts: Vec<BakedPrompt>,
}

/// An open file of baked prompts.
pub(crate) struct BakedPrompts {
    /// The file, for error messages.
    pub label: String,
    pub header: BakedHeader,
    pub files: SourceFiles,
    tensors: TensorMap,
}

/// One prompt's conditioning.
pub(crate) struct BakedTensors<'a> {
    pub context: &'a Weight,
    pub pooled: Option<&'a Weight>,
}

impl BakedTensors<'_> {
    fn is_valid(&self) -> bool {
        is_batch_of_one(self.context, 3)
            && self.pooled.is_none_or(|pooled| is_batch_of_one(pooled, 2))
    }
}

/// The names of a prompt's context and of its pooled output.
fn tensor_names(index: usize) -> [String; 2] {
    [format!("{index}.context"), format!("{index}.pooled")]
}

impl BakedHeader {
    pub fn new(
        family: &str,
        model: &str,
        encoders: BTreeMap<String, u32>,
        prompts: Vec<BakedPrompt>,
    ) -> Self {
        Self {
            baked_prompts: FORMAT_VERSION,
            family: family.into(),
            model: model.into(),
            encoders,
            prompts,
        }
    }

    /// Writes the file. `shapes[i]` has the shape of prompt `i`'s context and, if there is one, of
    /// its pooled output. `encode(i)` returns the data of those tensors, concatenated.
    pub fn write(
        &self,
        path: &Path,
        shapes: &[Vec<Vec<usize>>],
        mut encode: impl FnMut(usize) -> Result<Vec<f32>>,
    ) -> Result<()> {
        let mut tensors = Vec::new();
        for (index, prompt_shapes) in shapes.iter().enumerate() {
            for (name, dims) in tensor_names(index).into_iter().zip(prompt_shapes) {
                tensors.push(TensorSpec {
                    name,
                    dims: dims.clone(),
                    encoding: Encoding::F32,
                });
            }
        }
        let header = safetensors::header(&tensors, &json!(self).to_string());

        let mut destination = Destination::open(path).map_err(Error::write(path))?;
        let mut file = destination.file().map_err(Error::write(path))?;
        file.write_all(&header).map_err(Error::write(path))?;
        for index in 0..shapes.len() {
            let data = Encoding::F32.encode(&encode(index)?).unwrap_or_default();
            file.write_all(&data).map_err(Error::write(path))?;
        }
        destination.finish().map_err(Error::write(path))
    }

    /// Parses the metadata of the file `label`.
    fn parse(label: &str, json: &str) -> Result<Self> {
        let metadata: Value = serde_json::from_str(json).unwrap_or_default();
        let Some(version) = metadata["baked_prompts"].as_u64() else {
            let problem = "this is not a file of baked prompts: make one with `rushlight bake`";
            return Err(Error::model(label, problem));
        };
        if version > FORMAT_VERSION {
            let problem = "these prompts were baked by a newer rushlight";
            return Err(Error::model(label, problem));
        }
        Self::deserialize(metadata).map_err(|error| {
            Error::model(label, format!("its list of prompts is corrupt: {error}"))
        })
    }
}

impl BakedPrompts {
    pub(super) fn read(label: &str, bytes: &Bytes) -> Result<Self> {
        let file = formats::read(label, bytes)?;
        let baked = Self {
            label: label.into(),
            header: BakedHeader::parse(
                label,
                file.header.get(METADATA_KEY).map_or("", String::as_str),
            )?,
            files: file.files,
            tensors: file.tensors,
        };
        for index in 0..baked.header.prompts.len() {
            let tensors = baked.prompt_tensors(index);
            if !tensors.is_some_and(|tensors| tensors.is_valid()) {
                return Err(Error::model(
                    label,
                    "a prompt's tensors are missing or corrupt",
                ));
            }
        }
        Ok(baked)
    }

    /// The tensors of prompt `index`, or `None` if the file lacks its context.
    pub fn prompt_tensors(&self, index: usize) -> Option<BakedTensors<'_>> {
        let [context, pooled] = tensor_names(index);
        Some(BakedTensors {
            context: self.tensors.get(&context)?,
            pooled: self.tensors.get(&pooled),
        })
    }

    /// Whether the text encoder `part` had a share in them.
    pub fn were_encoded_by(&self, part: Part) -> bool {
        self.header.encoders.contains_key(part.flag())
    }

    /// The error for a model that these prompts were not baked for.
    pub fn mismatch(&self) -> Error {
        let model = &self.header.model;
        let problem = format!(
            "these prompts were baked for another text encoder, of {model}: \
             bake them again with this model"
        );
        Error::model(&self.label, problem)
    }
}

/// Whether `tensor` has `rank` axes, a batch size of one, and readable data.
fn is_batch_of_one(tensor: &Weight, rank: usize) -> bool {
    tensor.dims().len() == rank && tensor.dims()[0] == 1 && tensor.byte_len() > 0
}
