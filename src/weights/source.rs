//! Where a model comes from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{self, Files, OnDisk};
use super::{Baked, Bytes, Checkpoint, Lora, Part, file};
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
    Demo(super::demo::Demo),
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
        Self(Source::Demo(super::demo::Demo::Textures))
    }

    /// The small built-in materials model, which knows only the textures that the other one draws.
    #[cfg(feature = "demo")]
    pub fn demo_materials() -> Self {
        Self(Source::Demo(super::demo::Demo::Materials))
    }

    /// Something that differs when the source, or its file's contents, do. It holds while `self` is kept.
    pub(crate) fn fingerprint(&self) -> String {
        match &self.0 {
            Source::Path(path) => format!("{path:?} {:?}", path.metadata().map(|file| (file.len(), file.modified()))),
            Source::Bytes(bytes) => format!("{:?}", bytes.as_ptr_range()),
            #[cfg(feature = "demo")]
            Source::Demo(_) => self.name(),
        }
    }

    /// A short name for people, such as the file's.
    pub(crate) fn name(&self) -> String {
        match &self.0 {
            Source::Path(path) => path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned(),
            Source::Bytes(_) => "memory".into(),
            #[cfg(feature = "demo")]
            Source::Demo(_) => "rushlight-demo".into(),
        }
    }

    /// Reads headers only. Of a folder, only the `wanted` networks are opened or downloaded.
    pub(crate) fn open(&self, wanted: &dyn Fn(Part) -> bool, monitor: &Arc<Monitor>) -> Result<Checkpoint> {
        let mut checkpoint = match self.locate(monitor)? {
            Located::File(label, bytes) => Checkpoint::from_contents(&label, file::read(&label, &bytes)?)?,
            Located::Folder(files) => folder::read(&*files, wanted)?,
        };
        if checkpoint.name.is_empty() {
            checkpoint.name = self.name();
        }
        Ok(checkpoint)
    }

    pub(crate) fn open_lora(&self, strength: f32, monitor: &Arc<Monitor>) -> Result<Lora> {
        let (label, bytes) = self.one_file(monitor)?;
        Lora::new(&label, file::read(&label, &bytes)?.tensors, strength)
    }

    pub(crate) fn open_baked(&self, monitor: &Arc<Monitor>) -> Result<Baked> {
        self.one_file(monitor).and_then(|(label, bytes)| Baked::read(&label, &bytes))
    }

    /// Whether it can be opened without the hub.
    pub(crate) fn is_local(&self) -> bool {
        !matches!(&self.0, Source::Path(path) if !path.exists())
    }

    fn one_file(&self, monitor: &Arc<Monitor>) -> Result<(String, Bytes)> {
        Ok(match self.locate(monitor)? {
            Located::File(label, bytes) => (label, bytes),
            Located::Folder(files) => {
                folder::only_file(&*files).and_then(|name| Ok((files.label(name), files.open(name)?)))?
            }
        })
    }

    #[cfg_attr(not(feature = "hub"), expect(unused_variables))]
    fn locate(&self, monitor: &Arc<Monitor>) -> Result<Located> {
        match &self.0 {
            Source::Path(path) => {
                #[cfg(feature = "hub")]
                if let Some(name) = super::hub::HubName::parse(path) {
                    return match super::hub::find(name, monitor)? {
                        super::hub::Found::Local(path) => Located::on_disk(&path),
                        super::hub::Found::Folder(files) => Ok(Located::Folder(files)),
                    };
                }
                Located::on_disk(path)
            }
            Source::Bytes(bytes) => Ok(Located::File("the model in memory".into(), bytes.clone())),
            #[cfg(feature = "demo")]
            Source::Demo(demo) => Ok(Located::Folder(Box::new(demo.files()))),
        }
    }
}

enum Located {
    /// What errors call it, and its contents.
    File(String, Bytes),
    Folder(Box<dyn Files>),
}

impl Located {
    fn on_disk(path: &Path) -> Result<Self> {
        Ok(if path.is_dir() {
            Self::Folder(Box::new(OnDisk::new(path)?))
        } else {
            Self::File(path.display().to_string(), Bytes::map(path)?)
        })
    }
}
