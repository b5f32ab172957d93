//! Writing a model's used weights to one GGUF or safetensors file.
//!
//! Tensors keep their file's own names. What a folder's JSON said, and any vocabulary, goes into one
//! metadata entry, so that the file alone makes the same pictures.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Checkpoint, Encoding, Vocabulary, gguf, precision, safetensors};
use crate::destination::Destination;
use crate::error::{Error, Result};
use crate::progress::{Monitor, Stage};

/// The key of that entry, whose value is the JSON of [`Notes`].
pub(super) const NOTES: &str = "rushlight";
const FORMAT: u32 = 1;
/// The tensors outside any network that a model's meaning depends on.
const EXTRAS: [&str; 3] = ["alphas_cumprod", "v_pred", "edm_vpred.sigma_max"];

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Notes {
    format: u32,
    name: String,
    scheduler: Value,
    index: Value,
    /// Each network's config and vocabulary, by the prefix that it has when there are several.
    parts: BTreeMap<String, (Option<Value>, Option<Vocabulary>)>,
}

/// Puts back what the notes in a converted file say.
pub(super) fn restore(checkpoint: &mut Checkpoint, notes: &str) -> Result<()> {
    let refuse = |problem: String| Error::model(&checkpoint.label, problem);
    let mut notes: Notes =
        serde_json::from_str(notes).map_err(|error| refuse(format!("its metadata is damaged: {error}")))?;
    if notes.format > FORMAT {
        return Err(refuse(format!("a newer rushlight wrote it, in format {}: upgrade", notes.format)));
    }
    (checkpoint.name, checkpoint.scheduler, checkpoint.index) = (notes.name, notes.scheduler, notes.index);
    for (part, component) in &mut checkpoint.parts {
        let (config, vocabulary) = notes.parts.remove(part.prefix()).unwrap_or_default();
        (component.config, component.vocabulary) = (config, vocabulary.map(Arc::new));
    }
    Ok(())
}

/// A file that a model is to be written to.
pub(crate) struct Conversion<'a> {
    path: &'a Path,
    destination: Destination,
    target: Encoding,
    is_gguf: bool,
}

impl<'a> Conversion<'a> {
    /// Fails at once if the file cannot be written, or cannot hold the type.
    pub fn to(path: &'a Path, target: Encoding) -> Result<Self> {
        let is_gguf = match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "gguf" => true,
            Some(extension) if extension == "safetensors" && target.block() == 1 => false,
            _ if target.block() > 1 => return Err(Error::write(path)(format!("{target} needs a .gguf file"))),
            _ => return Err(Error::write(path)("its extension is not .gguf or .safetensors")),
        };
        Ok(Self { path, destination: Destination::open(path).map_err(Error::write(path))?, target, is_gguf })
    }

    /// Writes the weights that networks have asked `checkpoint` for. Runs on the current rayon pool.
    pub fn write(mut self, checkpoint: &Checkpoint, monitor: &Monitor) -> Result<()> {
        let Checkpoint { name, scheduler, index, .. } = checkpoint.clone();
        let (mut notes, mut tensors) =
            (Notes { format: FORMAT, name, scheduler, index, parts: BTreeMap::new() }, Vec::new());
        for (&part, component) in &checkpoint.parts {
            notes
                .parts
                .insert(part.prefix().into(), (component.config.clone(), component.vocabulary.as_deref().cloned()));
            // A network by itself keeps bare names, as other programs expect of such a file.
            let prefix = match component.prefix {
                "" if checkpoint.parts.len() > 1 => part.prefix(),
                own => own,
            };
            for (name, weight) in component.used() {
                tensors.push((
                    format!("{prefix}{name}"),
                    precision::chosen(part, &weight, self.target)?,
                    weight,
                    Some(component),
                ));
            }
        }
        let extras = EXTRAS.iter().filter_map(|&name| Some((name, checkpoint.extras.get(name)?)));
        let extras = extras.filter(|(_, weight)| weight.unusable_type().is_none());
        tensors.extend(extras.map(|(name, weight)| (name.into(), Encoding::F32, weight.clone(), None)));

        let listed: Vec<_> = tensors.iter().map(|(name, to, weight, _)| (name.as_str(), weight.dims(), *to)).collect();
        let notes = serde_json::to_string(&notes).map_err(Error::write(self.path))?;
        let (header, alignment) = match self.is_gguf {
            true => (gguf::header(&listed, &[("general.architecture", "rushlight"), (NOTES, &notes)]), gguf::ALIGNMENT),
            false => (safetensors::header(&listed, &notes), 1),
        };
        monitor.begin(Stage::Converting, tensors.iter().map(|tensor| tensor.2.byte_len()).sum());
        let mut file = BufWriter::new(self.destination.file().map_err(Error::write(self.path))?);
        file.write_all(&header).map_err(Error::write(self.path))?;
        for (_, to, weight, component) in &tensors {
            monitor.check()?;
            component.iter().try_for_each(|component| component.check(weight))?;
            let bytes = weight.encoded(*to)?;
            let padding = vec![0; bytes.len().next_multiple_of(alignment) - bytes.len()];
            file.write_all(&bytes).and_then(|()| file.write_all(&padding)).map_err(Error::write(self.path))?;
            weight.release();
            monitor.advance(weight.byte_len());
        }
        file.flush().map_err(Error::write(self.path))?;
        drop(file);
        self.destination.finish().map_err(Error::write(self.path))
    }
}
