//! Folders of LoRAs and of textual inversions, whose files a prompt may name. It can name no others.

use std::path::{Path, PathBuf};

use super::folder::{EXTENSIONS, Files, OnDisk};
use super::{Bytes, file, lora};
use crate::error::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Library(pub PathBuf);

/// A textual inversion (Gal et al. 2022): learnt token embeddings.
#[derive(Debug, PartialEq)]
pub(crate) struct Inversion {
    pub label: String,
    /// For each text encoder that it was made for, the width and the rows.
    pub tables: Vec<(usize, Vec<f32>)>,
}

impl Library {
    /// The weight files that are in the folder and its subfolders now, as their names without the extension.
    /// A name is looked up in this list, and never joined to a path.
    pub fn entries(&self) -> Result<Vec<(String, PathBuf)>> {
        let entry = |name: &String| {
            Some((EXTENSIONS.iter().find_map(|end| name.strip_suffix(end))?.to_owned(), self.0.join(name)))
        };
        Ok(OnDisk::new(&self.0)?.names().iter().filter_map(entry).collect())
    }

    /// The file that `name`, with or without its extension, stands for.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        let named =
            |(stem, path): &(String, PathBuf)| stem == name || path.strip_prefix(&self.0) == Ok(Path::new(name));
        Ok(self.entries()?.into_iter().rfind(named).map(|entry| entry.1))
    }
}

impl Inversion {
    pub fn read(path: &Path) -> Result<Self> {
        let label = path.display().to_string();
        let tensors = file::read(&label, &Bytes::map(path)?)?.tensors;
        let tables: Vec<_> =
            tensors.values().filter(|table| table.unusable_type().is_none() && table.count() > 1).collect();
        if !(1..=3).contains(&tables.len()) || tables.iter().any(|table| table.dims().len() > 2) {
            return Err(Error::model(label, "this is not a textual inversion"));
        }
        let tables =
            tables.iter().map(|table| Ok((table.dims()[table.dims().len() - 1], lora::finite(&label, table)?)));
        Ok(Self { tables: tables.collect::<Result<_>>()?, label })
    }
}
