//! A folder of LoRAs or textual inversions. A prompt can name the files in it, and no others.

use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{Error, Result};
use crate::weights::folder::WEIGHT_EXTENSIONS;

/// How many levels of subfolders are searched.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct AdapterFolder(pub PathBuf);

impl AdapterFolder {
    /// The weight files that are now in the folder and its subfolders.
    pub fn list(&self) -> Result<AdapterFiles> {
        let root = &self.0;
        root.read_dir().map_err(Error::read(root))?;
        let walk = WalkDir::new(root)
            .follow_links(true)
            .max_depth(MAX_DEPTH + 1);
        // A subfolder that cannot be read has no files.
        let entries = walk.into_iter().flatten();
        let mut files: Vec<_> = entries
            .filter(|entry| entry.file_type().is_file())
            .filter_map(|entry| AdapterFile::new(root, entry.into_path()))
            .collect();
        files.sort_by(|a, b| (&a.name, a.extension).cmp(&(&b.name, b.extension)));
        let root = std::path::absolute(root)
            .map_err(Error::read(root))?
            .join("");
        Ok(AdapterFiles {
            root: root.to_string_lossy().replace('\\', "/"),
            files,
        })
    }
}

struct AdapterFile {
    /// Its path within the folder, with `/` as the separator and without the extension.
    name: String,
    /// An index into [`WEIGHT_EXTENSIONS`].
    extension: usize,
    path: PathBuf,
}

impl AdapterFile {
    fn new(root: &Path, path: PathBuf) -> Option<Self> {
        let relative = path.strip_prefix(root).ok()?.to_str()?.replace('\\', "/");
        let (name, ending) = relative.split_at(relative.rfind('.')?);
        let is_ending = |extension: &&str| extension.eq_ignore_ascii_case(ending);
        Some(Self {
            name: name.into(),
            extension: WEIGHT_EXTENSIONS.iter().position(is_ending)?,
            path,
        })
    }
}

/// A name from a prompt is looked up in this list, and never joined to a path.
#[derive(Default)]
pub(crate) struct AdapterFiles {
    /// The folder's absolute path, with `/` between its parts and at its end.
    root: String,
    files: Vec<AdapterFile>,
}

impl AdapterFiles {
    /// Each file's name, without its folders and its extension.
    pub fn bare_names(&self) -> impl Iterator<Item = &str> {
        self.files
            .iter()
            .filter_map(|file| file.name.rsplit('/').next())
    }

    /// The file that `name` refers to. Its subfolders, its extension and its letter case matter
    /// only where they tell files apart. It may start with the folder's absolute path.
    pub fn find(&self, name: &str) -> Result<Option<&Path>> {
        let name = name.trim().replace('\\', "/");
        let name = match name.split_at_checked(self.root.len()) {
            Some((start, rest)) if start.eq_ignore_ascii_case(&self.root) => rest,
            _ => &name,
        };
        let matchers: [&dyn Fn(&str) -> bool; 4] = [
            &|known| known == name,
            &|known| known.ends_with(&format!("/{name}")),
            &|known| known.to_lowercase() == name.to_lowercase(),
            &|known| {
                known
                    .to_lowercase()
                    .ends_with(&format!("/{name}").to_lowercase())
            },
        ];
        for matches in matchers {
            let mut found = self.files.iter().filter(|file| {
                let extension = WEIGHT_EXTENSIONS[file.extension];
                matches(&file.name) || matches(&format!("{}{extension}", file.name))
            });
            let Some(first) = found.next() else {
                continue;
            };
            if let Some(other) = found.find(|other| other.name != first.name) {
                let problem = format!(
                    "{name:?} could be {:?} or {:?}: write the whole name",
                    first.name, other.name
                );
                return Err(Error::setting("prompt", problem));
            }
            return Ok(Some(&first.path));
        }
        Ok(None)
    }
}
