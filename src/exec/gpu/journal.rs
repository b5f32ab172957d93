//! What is known of one GPU, driver and build, kept from one process to the next.
//!
//! It is a file of JSON lines, each a key and a value, to which any process appends. A line that
//! cannot be read or written only means that its work is done again.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use tempfile::NamedTempFile;

use crate::progress::lock;

const FILE_NAME: &str = "journal.jsonl";
const ATTEMPT_SUFFIX: &str = ".attempt";

/// Without a folder it lasts only as long as the engine.
#[derive(Default)]
pub(super) struct Journal {
    folder: Option<PathBuf>,
    entries: Mutex<HashMap<String, String>>,
}

impl Journal {
    pub fn open(folder: PathBuf) -> Self {
        let bytes = fs::read(folder.join(FILE_NAME)).unwrap_or_default();
        let lines = bytes.split(|&byte| byte == b'\n');
        let entries =
            lines.filter_map(|line| serde_json::from_slice::<(String, String)>(line).ok());
        Self {
            entries: Mutex::new(entries.collect()),
            folder: Some(folder),
        }
    }

    pub fn get(&self, key: &str) -> Option<String> {
        lock(&self.entries).get(key).cloned()
    }

    /// The entries whose keys start with `prefix`, without it.
    pub fn with_prefix(&self, prefix: &str) -> Vec<(String, String)> {
        let entries = lock(&self.entries);
        let found = entries
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone())));
        found.collect()
    }

    pub fn put(&self, key: String, value: String) {
        // The line end comes first, to part it from a line that a crash has cut short.
        let line = format!("\n{}", serde_json::json!([key, value]));
        lock(&self.entries).insert(key, value);
        self.in_folder(|folder| {
            let mut options = OpenOptions::new();
            let file = options.create(true).append(true);
            file.open(folder.join(FILE_NAME))?
                .write_all(line.as_bytes())
        });
    }

    pub fn clear(&self) {
        lock(&self.entries).clear();
        self.in_folder(|folder| File::create(folder.join(FILE_NAME)));
    }

    /// A file that names what is being tried, and is locked until it is dropped, which deletes it.
    pub fn begin_attempt(&self, name: &str) -> Option<NamedTempFile> {
        self.in_folder(|folder| {
            let mut file = NamedTempFile::with_suffix_in(ATTEMPT_SUFFIX, folder)?;
            file.as_file().lock()?;
            file.write_all(name.as_bytes())?;
            // A hung GPU can take the whole machine with it.
            file.as_file().sync_data()?;
            Ok(file)
        })
    }

    /// The attempts whose processes have died: their files remain, and nobody locks them.
    pub fn take_abandoned_attempts(&self) -> Vec<String> {
        let abandoned = |path: PathBuf| {
            path.to_str()?.strip_suffix(ATTEMPT_SUFFIX)?;
            let file = File::open(&path).ok()?;
            file.try_lock().ok()?;
            // An empty one is about to be locked.
            let name = io::read_to_string(&file)
                .ok()
                .filter(|name| !name.is_empty())?;
            // One that has ended since it was opened is gone already.
            match fs::remove_file(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                _ => Some(name),
            }
        };
        let entries = self
            .folder
            .iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| abandoned(entry.path()))
            .collect()
    }

    fn in_folder<T>(&self, write: impl FnOnce(&Path) -> io::Result<T>) -> Option<T> {
        let folder = self.folder.as_ref()?;
        let written = fs::create_dir_all(folder).and_then(|()| write(folder));
        let log = |error: &io::Error| tracing::debug!("cannot write {}: {error}", folder.display());
        written.inspect_err(log).ok()
    }
}
