//! A folder of model files, wherever it is stored.

use std::io;
use std::path::{Path, PathBuf};

use super::bytes::Bytes;
use crate::error::{Error, Result};
use crate::text_file;

/// The extensions of weight files, in order of preference.
pub(super) const WEIGHT_EXTENSIONS: &[&str] = &[
    ".safetensors",
    ".sft",
    ".ckpt",
    ".pt",
    ".pth",
    ".bin",
    ".gguf",
];

/// A folder on disk, on the hub or embedded in the binary. File names are relative to it, with `/`
/// as the separator.
pub(super) trait Folder {
    /// How error messages refer to the file `name`, or to the folder itself if `name` is empty.
    fn label(&self, name: &str) -> String;

    /// The names of the files in the folder and its subfolders.
    fn file_names(&self) -> &[String];

    fn open(&self, name: &str) -> Result<Bytes>;

    /// Called once all the files that a load needs have been opened.
    fn mark_complete(&self) {}

    fn contains(&self, name: &str) -> bool {
        self.file_names().iter().any(|file| file == name)
    }

    fn read_text(&self, name: &str) -> Result<String> {
        text_file::decode(&self.open(name)?)
            .map_err(|problem| Error::model(self.label(name), problem))
    }
}

/// `name` without its extension, or `None` if it is not the name of a weight file.
#[cfg(feature = "hub")]
pub(super) fn strip_weight_extension(name: &str) -> Option<&str> {
    WEIGHT_EXTENSIONS
        .iter()
        .find_map(|extension| name.strip_suffix(extension))
}

/// The name of the only top-level weight file in the most preferred format that the folder has.
pub(super) fn single_weight_file(folder: &dyn Folder) -> Result<&str> {
    for extension in WEIGHT_EXTENSIONS {
        let names: Vec<&str> = folder
            .file_names()
            .iter()
            .map(String::as_str)
            .filter(|name| !name.contains('/') && name.ends_with(extension))
            .collect();
        if names.len() > 1 {
            let names = names.join(", ");
            let problem = format!("the folder holds several models, so name one of: {names}");
            return Err(Error::model(folder.label(""), problem));
        }
        if let Some(name) = names.first() {
            return Ok(name);
        }
    }
    let problem = "the folder holds no model: neither a diffusers pipeline nor a weight file";
    Err(Error::model(folder.label(""), problem))
}

/// A folder on disk, listed to a depth of one subfolder.
pub(super) struct LocalFolder {
    root: PathBuf,
    file_names: Vec<String>,
}

impl LocalFolder {
    pub fn new(root: &Path) -> Result<Self> {
        let mut file_names = Vec::new();
        for name in list_directory(root).map_err(Error::read(root))? {
            let Ok(children) = list_directory(&root.join(&name)) else {
                file_names.push(name);
                continue;
            };
            for child in children {
                file_names.push(format!("{name}/{child}"));
            }
        }
        file_names.sort();
        Ok(Self {
            root: root.into(),
            file_names,
        })
    }
}

fn list_directory(path: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in path.read_dir()? {
        names.push(entry?.file_name().to_string_lossy().into_owned());
    }
    Ok(names)
}

impl Folder for LocalFolder {
    fn label(&self, name: &str) -> String {
        if name.is_empty() {
            self.root.display().to_string()
        } else {
            self.root.join(name).display().to_string()
        }
    }

    fn file_names(&self) -> &[String] {
        &self.file_names
    }

    fn open(&self, name: &str) -> Result<Bytes> {
        Bytes::map(&self.root.join(name))
    }
}
