//! A folder of LoRAs or textual inversions. A prompt can name the files in it, and no others.

use std::path::{Path, PathBuf};

use super::folder::{Folder, LocalFolder, strip_weight_extension};
use crate::error::Result;

#[derive(Clone, Debug)]
pub(crate) struct AdapterFolder(pub PathBuf);

impl AdapterFolder {
    /// The weight files now in the folder and its direct subfolders: the relative name of each
    /// without its extension, and its path.
    ///
    /// A name from a prompt is looked up in this list, and never joined to a path.
    pub fn entries(&self) -> Result<Vec<(String, PathBuf)>> {
        let root = &self.0;
        let mut entries = Vec::new();
        for name in LocalFolder::new(root)?.file_names() {
            if let Some(stem) = strip_weight_extension(name) {
                entries.push((stem.to_owned(), root.join(name)));
            }
        }
        Ok(entries)
    }

    /// The file that `name`, with or without its extension, refers to.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        for (stem, path) in self.entries()?.into_iter().rev() {
            if stem == name || path.strip_prefix(&self.0) == Ok(Path::new(name)) {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }
}
