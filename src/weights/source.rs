//! Where a model comes from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{self, OnDisk};
use super::{Bytes, Checkpoint, Part, file};
use crate::error::Result;
use crate::progress::Monitor;

/// A model file or folder, a name on the Hugging Face hub, or bytes in memory.
///
/// Paths and strings convert into this. A relative path that does not exist, of the form `owner/name`
/// or `owner/name/file`, is downloaded from the hub (feature `hub`). A file's format is told from its
/// contents.
///
/// Files are mapped into memory. While an engine uses one it may be deleted or renamed over, but it
/// must not be overwritten in place.
#[derive(Clone, Debug)]
pub struct ModelSource(Source);

#[derive(Clone, Debug)]
enum Source {
    Path(PathBuf),
    Bytes(Bytes),
    #[cfg(feature = "demo")]
    Demo,
}

impl<P: Into<PathBuf>> From<P> for ModelSource {
    fn from(path: P) -> Self {
        Self(Source::Path(path.into()))
    }
}

impl ModelSource {
    /// The contents of a model file that the host already holds. They are used in place, not copied.
    pub fn bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Source::Bytes(Bytes::held(bytes)))
    }

    /// The small built-in model, which draws 256×256 game textures and nothing else.
    #[cfg(feature = "demo")]
    pub fn demo() -> Self {
        Self(Source::Demo)
    }

    /// A short name for people, such as the file's.
    pub(crate) fn name(&self) -> String {
        match &self.0 {
            Source::Path(path) => path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned(),
            Source::Bytes(_) => "memory".into(),
            #[cfg(feature = "demo")]
            Source::Demo => "rushlight-demo".into(),
        }
    }

    /// Reads headers only. Of a folder, only the `wanted` networks are opened or downloaded.
    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    pub(crate) fn open(&self, wanted: &dyn Fn(Part) -> bool, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        match &self.0 {
            Source::Path(path) => {
                #[cfg(feature = "hub")]
                if let Some(name) = super::hub::HubName::parse(path) {
                    return match super::hub::find(name, monitor)? {
                        super::hub::Found::Local(path) => open_path(&path, wanted),
                        super::hub::Found::Folder(files) => folder::read(&*files, wanted),
                    };
                }
                open_path(path, wanted)
            }
            Source::Bytes(bytes) => open_file("the model in memory", bytes),
            #[cfg(feature = "demo")]
            Source::Demo => folder::read(&super::demo::Embedded::textures(), wanted),
        }
    }
}

fn open_path(path: &Path, wanted: &dyn Fn(Part) -> bool) -> Result<Checkpoint> {
    if path.is_dir() {
        folder::read(&OnDisk::new(path)?, wanted)
    } else {
        open_file(&path.display().to_string(), &Bytes::map(path)?)
    }
}

fn open_file(label: &str, bytes: &Bytes) -> Result<Checkpoint> {
    Checkpoint::from_tensors(label, file::read(label, bytes)?)
}
