//! A command line as a whole: the files that it reads, and the settings that shape its results.
//! Both come from the parsed flags, so that no new flag can be left out.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

/// The flags that name what is written, or a result that is read whole before anything is.
const OUTPUT_FLAGS: &[&str] = &["output", "repository", "from"];
/// With those under the heading "Placement", the flags that do not shape a list's results.
const INCIDENTAL_FLAGS: &[&str] = &[
    "list",
    "shard",
    "json",
    "verbose",
    "threads",
    "mode",
    "_always_on",
];
/// The flags for folders of which only the files that a prompt names are read.
const ADAPTER_FLAGS: &[&str] = &["lora_model_dir", "embd_dir"];

/// A file is digested from this many evenly spread pieces of this size, which cover a small one.
const PIECES: u64 = 256;
const PIECE_BYTES: u64 = 256 << 10;

struct Flag {
    id: String,
    /// Its values as they were typed, unless they are paths.
    values: Vec<Vec<u8>>,
    paths: Vec<PathBuf>,
    is_incidental: bool,
}

pub struct TypedFlag {
    pub long: String,
    pub values: Vec<OsString>,
}

pub struct Invocation {
    /// The flags that were given, but for the output and for any that only repeats its default.
    flags: Vec<Flag>,
    typed: Vec<TypedFlag>,
    /// What is read though no flag names it.
    other_inputs: Vec<PathBuf>,
}

impl Invocation {
    pub fn new(command: &Command, matches: &ArgMatches) -> Self {
        let mut flags = Vec::new();
        let mut typed = Vec::new();
        for arg in command.get_arguments() {
            let id = arg.get_id().as_str();
            let Ok(Some(values)) = matches.try_get_raw(id) else {
                continue;
            };
            if let Some(long) = arg.get_long()
                && matches.value_source(id) == Some(ValueSource::CommandLine)
            {
                typed.push(TypedFlag {
                    long: long.into(),
                    values: values.clone().map(OsString::from).collect(),
                });
            }
            let defaults = arg
                .get_default_values()
                .iter()
                .map(|value| value.as_os_str());
            if OUTPUT_FLAGS.contains(&id) || values.clone().eq(defaults) {
                continue;
            }
            let paths = matches.try_get_many::<PathBuf>(id).ok().flatten();
            let values = values.filter(|_| paths.is_none());
            flags.push(Flag {
                id: id.into(),
                values: values
                    .map(|value| value.as_encoded_bytes().to_vec())
                    .collect(),
                paths: paths.into_iter().flatten().cloned().collect(),
                is_incidental: INCIDENTAL_FLAGS.contains(&id)
                    || arg.get_help_heading() == Some("Placement"),
            });
        }
        flags.sort_by(|a, b| a.id.cmp(&b.id));
        Self {
            flags,
            typed,
            other_inputs: Vec::new(),
        }
    }

    pub fn typed_flags(&self) -> &[TypedFlag] {
        &self.typed
    }

    pub fn add_input(&mut self, path: &Path) {
        self.other_inputs.push(path.into());
    }

    /// Fails if `output` is a file that is read, however its path is spelled or linked.
    pub fn check_not_input(&self, output: &Path) -> Result<()> {
        if !output.is_file() {
            return Ok(());
        }
        // A model's folder may also hold pictures, which are not read.
        let is_picture = rushlight::image::ImageFormat::from_path(output).is_ok();
        let named = self.flags.iter().flat_map(|flag| &flag.paths);
        for path in named.chain(&self.other_inputs) {
            if path.is_dir() && is_picture {
                continue;
            }
            let is_output =
                |input: &PathBuf| same_file::is_same_file(input, output).unwrap_or(false);
            if let Some(input) = files_under(path).find(is_output) {
                bail!(
                    "cannot write {}: that would replace the input {}",
                    output.display(),
                    input.display()
                );
            }
        }
        Ok(())
    }

    pub fn digest_settings(&self) -> io::Result<SettingsDigest> {
        let mut digest = SettingsDigest {
            hasher: Sha256::new(),
            adapters: Vec::new(),
        };
        for flag in self.flags.iter().filter(|flag| !flag.is_incidental) {
            if ADAPTER_FLAGS.contains(&flag.id.as_str()) {
                digest
                    .adapters
                    .extend(flag.paths.iter().flat_map(|path| files_under(path)));
                continue;
            }
            add(&mut digest.hasher, flag.id.as_bytes());
            for value in &flag.values {
                add(&mut digest.hasher, value);
            }
            for path in &flag.paths {
                // A model's name can decide its defaults, and is all that is known of one on the
                // hub.
                let name = path.file_name().filter(|_| path.exists());
                add(
                    &mut digest.hasher,
                    name.unwrap_or(path.as_os_str()).as_encoded_bytes(),
                );
                for file in files_under(path).filter(|file| file == path || is_model_file(file)) {
                    add_file(&mut digest.hasher, &file)?;
                }
            }
        }
        Ok(digest)
    }
}

/// All that a list's results depend on, but for their prompts.
pub struct SettingsDigest {
    hasher: Sha256,
    /// The files that a prompt may name.
    adapters: Vec<PathBuf>,
}

impl SettingsDigest {
    /// Sixteen hexadecimal digits for the result of `prompt`.
    pub fn checksum(&self, prompt: &str, negative_prompt: &str) -> io::Result<String> {
        let mut hasher = self.hasher.clone();
        add(&mut hasher, prompt.as_bytes());
        let words = format!("{prompt}\n{negative_prompt}").to_lowercase();
        for file in self.adapters.iter().filter(|file| is_model_file(file)) {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            if words.contains(&name.to_lowercase()) {
                add_file(&mut hasher, file)?;
            }
        }
        Ok(format!("{:.16x}", hasher.finalize()))
    }
}

/// A file itself, or the files in a folder and its subfolders that are not hidden.
fn files_under(path: &Path) -> impl Iterator<Item = PathBuf> {
    let walk = WalkDir::new(path).follow_links(true).sort_by_file_name();
    let entries = walk
        .into_iter()
        .filter_entry(|entry| !is_hidden(entry))
        .flatten();
    entries
        .filter(|entry| entry.file_type().is_file())
        .map(|entry| entry.into_path())
}

pub fn is_hidden(entry: &walkdir::DirEntry) -> bool {
    entry.depth() > 0 && entry.file_name().to_string_lossy().starts_with('.')
}

/// Whether a file in a folder is one that a model or an adapter may be read from.
fn is_model_file(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    let known = [
        "bin",
        "ckpt",
        "gguf",
        "json",
        "pt",
        "pth",
        "safetensors",
        "sft",
    ];
    known
        .iter()
        .any(|known| extension.eq_ignore_ascii_case(known))
}

/// With its length, so that neighbours cannot run together.
fn add(hasher: &mut Sha256, bytes: &[u8]) {
    hasher.update((bytes.len() as u64).to_le_bytes());
    hasher.update(bytes);
}

fn add_file(hasher: &mut Sha256, path: &Path) -> io::Result<()> {
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    hasher.update(len.to_le_bytes());
    let stride = len.div_ceil(PIECES).max(PIECE_BYTES);
    for start in (0..len).step_by(stride as usize) {
        file.seek(SeekFrom::Start(start))?;
        io::copy(&mut (&file).take(PIECE_BYTES), hasher)?;
    }
    Ok(())
}
