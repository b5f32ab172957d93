//! Writing a model's used weights to one GGUF or safetensors file.
//!
//! Tensors keep the names that they had in their source file. The JSON configs and vocabularies go
//! into one metadata entry, so that the file alone generates the same images.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use super::checkpoint::Checkpoint;
use super::component::Component;
use super::encoding::Encoding;
use super::fingerprint::fingerprints;
use super::formats::{METADATA_KEY, TensorSpec, gguf, safetensors};
use super::metadata::{FORMAT_VERSION, ModelMetadata};
use super::part::Part;
use super::precision;
use super::weight::Weight;
use crate::destination::Destination;
use crate::error::{Error, Result};
use crate::progress::{Monitor, Stage};

#[derive(Clone, Copy)]
enum FileFormat {
    Gguf,
    Safetensors,
}

impl FileFormat {
    fn header(self, tensors: &[OutputTensor], metadata: &str) -> Vec<u8> {
        let specs: Vec<_> = tensors.iter().map(OutputTensor::spec).collect();
        match self {
            Self::Gguf => {
                let entries = [
                    ("general.architecture", "rushlight"),
                    (METADATA_KEY, metadata),
                ];
                gguf::header(&specs, &entries)
            }
            Self::Safetensors => safetensors::header(&specs, metadata),
        }
    }

    /// Each tensor's data is padded to a multiple of this.
    fn alignment(self) -> usize {
        match self {
            Self::Gguf => gguf::DEFAULT_ALIGNMENT,
            Self::Safetensors => 1,
        }
    }
}

struct OutputTensor<'a> {
    name: String,
    encoding: Encoding,
    source: Weight,
    /// `None` for a mark.
    component: Option<&'a Component>,
}

impl OutputTensor<'_> {
    fn spec(&self) -> TensorSpec {
        TensorSpec {
            name: self.name.clone(),
            dims: self.source.dims().to_vec(),
            encoding: self.encoding,
        }
    }
}

/// The output file of a conversion.
pub(crate) struct Conversion<'a> {
    path: &'a Path,
    destination: Destination,
    target: Encoding,
    format: FileFormat,
}

impl<'a> Conversion<'a> {
    /// Fails early if the file cannot be written, or if its format cannot store `target`.
    pub fn new(path: &'a Path, target: Encoding) -> Result<Self> {
        let extension = path.extension().unwrap_or_default();
        let format = if extension.eq_ignore_ascii_case("gguf") {
            FileFormat::Gguf
        } else if target.block_size() > 1 {
            return Err(Error::write(path)(format!("{target} needs a .gguf file")));
        } else if extension.eq_ignore_ascii_case("safetensors") {
            FileFormat::Safetensors
        } else {
            return Err(Error::write(path)(
                "its extension is not .gguf or .safetensors",
            ));
        };
        Ok(Self {
            path,
            destination: Destination::open(path).map_err(Error::write(path))?,
            target,
            format,
        })
    }

    /// Writes the weights that networks have requested from `checkpoint`. Runs on the current rayon
    /// pool.
    pub fn write(mut self, checkpoint: &Checkpoint, monitor: &Monitor) -> Result<()> {
        let path = self.path;
        checkpoint.files.check_not_replaced_by(path)?;
        let tensors = output_tensors(checkpoint, self.target)?;
        let metadata =
            serde_json::to_string(&metadata_of(checkpoint)).map_err(Error::write(path))?;
        let header = self.format.header(&tensors, &metadata);

        let source_bytes = tensors.iter().map(|tensor| tensor.source.byte_len()).sum();
        monitor.begin_share(Stage::Converting, source_bytes, 1.0);
        let mut file = BufWriter::new(self.destination.file().map_err(Error::write(path))?);
        file.write_all(&header).map_err(Error::write(path))?;
        for tensor in &tensors {
            monitor.check()?;
            if let Some(component) = tensor.component {
                component.check_finite(&tensor.source, monitor)?;
            }
            let data = tensor.source.encoded(tensor.encoding, monitor)?;
            let padded_len = data.len().next_multiple_of(self.format.alignment());
            let padding = vec![0; padded_len - data.len()];
            file.write_all(&data).map_err(Error::write(path))?;
            file.write_all(&padding).map_err(Error::write(path))?;
            tensor.source.release();
            monitor.advance(tensor.source.byte_len());
        }
        file.flush().map_err(Error::write(path))?;
        drop(file);
        checkpoint.files.check_unchanged()?;
        // Syncing can take long, so a cancel may come during it.
        self.destination.sync().map_err(Error::write(path))?;
        monitor.check()?;
        self.destination.finish().map_err(Error::write(path))
    }
}

fn output_tensors(checkpoint: &Checkpoint, target: Encoding) -> Result<Vec<OutputTensor<'_>>> {
    let mut tensors = Vec::new();
    for (&part, component) in &checkpoint.parts {
        // A single network keeps its unprefixed names, which other programs expect of such a file.
        // Both experts' own files have a denoiser's prefix.
        let needs_prefix = component.prefix.is_empty() || part == Part::HighNoiseDenoiser;
        let prefix = if needs_prefix && checkpoint.parts.len() > 1 {
            part.prefix()
        } else {
            component.prefix
        };
        for (name, weight) in component.used() {
            tensors.push(OutputTensor {
                name: format!("{prefix}{name}"),
                encoding: precision::encoding_for(part, &weight, target)?,
                source: weight,
                component: Some(component),
            });
        }
    }
    for (&name, weight) in &checkpoint.marks.tensors {
        tensors.push(OutputTensor {
            name: name.into(),
            encoding: Encoding::F32,
            source: weight.clone(),
            component: None,
        });
    }
    Ok(tensors)
}

fn metadata_of(checkpoint: &Checkpoint) -> ModelMetadata {
    let mut parts = BTreeMap::new();
    for (part, component) in &checkpoint.parts {
        let config = component.config.clone();
        let vocabulary = component.vocabulary.as_deref().cloned();
        parts.insert(part.prefix().to_owned(), (config, vocabulary));
    }
    ModelMetadata {
        format: FORMAT_VERSION,
        name: checkpoint.name.clone(),
        scheduler: checkpoint.scheduler.clone(),
        index: checkpoint.index.clone(),
        header: checkpoint.marks.header.clone(),
        parts,
        encoders: fingerprints(checkpoint),
    }
}
