//! Where a model is loaded from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::adapters::Lora;
use super::baked::BakedPrompts;
use super::bytes::Bytes;
use super::checkpoint::Checkpoint;
#[cfg(feature = "demo")]
use super::demo::DemoModel;
use super::folder::{Folder, LocalFolder, single_weight_file};
#[cfg(feature = "hub")]
use super::hub::{self, HubEntry, HubName};
use super::part::Part;
use super::vocabulary::Vocabulary;
use super::{diffusers, formats};
use crate::error::{Error, Result};
use crate::options::stored_path;
use crate::progress::Monitor;

/// A model file or folder, a name on the Hugging Face hub, or bytes in memory.
///
/// Paths and strings convert into this. A relative path that does not exist, of the form
/// `owner/name[@revision][/path]`, is downloaded from the hub (feature `hub`). A file's format is
/// detected from its contents.
///
/// Files are memory-mapped. While an engine uses one, it may be deleted or replaced by a rename.
/// If it is overwritten in place, the engine's jobs fail from then on.
#[derive(Clone, Debug)]
pub struct ModelSource(Source);

#[derive(Clone, Debug)]
enum Source {
    Path(PathBuf),
    Bytes(Bytes),
    #[cfg(feature = "demo")]
    Demo(DemoModel),
}

impl<P: Into<PathBuf>> From<P> for ModelSource {
    fn from(path: P) -> Self {
        Self(Source::Path(path.into()))
    }
}

impl ModelSource {
    /// The contents of a model file that are already in memory. They are used in place, not copied.
    pub fn bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self(Source::Bytes(Bytes::from_buffer(bytes)))
    }

    /// The small built-in model, which generates 256×256 game textures and nothing else.
    #[cfg(feature = "demo")]
    pub fn demo() -> Self {
        Self(Source::Demo(DemoModel::Textures))
    }

    /// The small built-in materials model, which knows only the textures of [`Self::demo`].
    #[cfg(feature = "demo")]
    pub fn demo_materials() -> Self {
        Self(Source::Demo(DemoModel::Materials))
    }

    /// A cache key that changes with the source or its file's contents. It is valid only while
    /// `self` is alive, since bytes in memory are identified by their address.
    pub(crate) fn fingerprint(&self) -> String {
        match &self.0 {
            Source::Path(path) => {
                let size_and_time = path.metadata().map(|file| (file.len(), file.modified()));
                format!("{path:?} {size_and_time:?}")
            }
            Source::Bytes(bytes) => format!("{:?}", bytes.as_ptr_range()),
            #[cfg(feature = "demo")]
            Source::Demo(_) => self.name(),
        }
    }

    /// Its path or hub name.
    pub(crate) fn path(&self) -> Option<&Path> {
        match &self.0 {
            Source::Path(path) => Some(path),
            _ => None,
        }
    }

    /// How a result's settings name it, or `None` for a demo model.
    pub(crate) fn stored_path(&self) -> Option<String> {
        match &self.0 {
            Source::Path(path) => Some(stored_path(path)),
            Source::Bytes(_) => Some("(a model in memory)".into()),
            #[cfg(feature = "demo")]
            Source::Demo(_) => None,
        }
    }

    /// A short display name, such as the file name.
    pub(crate) fn name(&self) -> String {
        match &self.0 {
            Source::Path(path) => {
                let name = path.file_name().unwrap_or(path.as_os_str());
                name.to_string_lossy().into_owned()
            }
            Source::Bytes(_) => "memory".into(),
            #[cfg(feature = "demo")]
            Source::Demo(_) => "rushlight-demo".into(),
        }
    }

    /// Reads headers only. In a folder, only the `wanted` networks are opened or downloaded.
    pub(crate) fn open(
        &self,
        wanted: &dyn Fn(Part) -> bool,
        monitor: &Arc<Monitor>,
    ) -> Result<Checkpoint> {
        let mut checkpoint = match self.resolve(monitor)? {
            Resolved::File { label, bytes } => {
                Checkpoint::from_file(&label, formats::read(&label, &bytes)?)?
            }
            Resolved::Folder(folder) => {
                let checkpoint = diffusers::read(&*folder, wanted)?;
                folder.mark_complete();
                checkpoint
            }
        };
        if checkpoint.name.is_empty() {
            checkpoint.name = self.name();
        }
        Ok(checkpoint)
    }

    /// A LoRA that PEFT saved has its settings in a file beside its weights.
    pub(crate) fn open_lora(&self, monitor: &Arc<Monitor>) -> Result<Lora> {
        const PEFT_CONFIG: &str = "adapter_config.json";
        let resolved = self.resolve(monitor)?;
        let parent = self.peft_folder().map(|folder| folder.resolve(monitor));
        let peft_config = match parent.transpose()?.as_ref().unwrap_or(&resolved) {
            Resolved::Folder(folder) if folder.contains(PEFT_CONFIG) => {
                Some(folder.read_text(PEFT_CONFIG)?)
            }
            _ => None,
        };
        let (label, bytes) = resolved.into_single_file()?;
        let read = || Lora::new(&label, formats::read(&label, &bytes)?, peft_config, monitor);
        bytes.files().while_unchanged(read)
    }

    /// The folder of a file that has PEFT's name for an adapter's weights.
    fn peft_folder(&self) -> Option<Self> {
        let Source::Path(path) = &self.0 else {
            return None;
        };
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let is_peft = path.file_stem()? == "adapter_model" && !path.is_dir();
        is_peft.then(|| folder.unwrap_or(Path::new(".")).into())
    }

    pub(crate) fn open_baked(&self, monitor: &Arc<Monitor>) -> Result<BakedPrompts> {
        let (label, bytes) = self.resolve(monitor)?.into_single_file()?;
        BakedPrompts::read(&label, &bytes)
    }

    /// A `tokenizer.json` or a SentencePiece model, or a folder that has the former.
    pub(crate) fn open_vocabulary(&self, monitor: &Arc<Monitor>) -> Result<Vocabulary> {
        match self.resolve(monitor)? {
            Resolved::File { label, bytes } => {
                let read =
                    || Vocabulary::parse(&bytes).map_err(|problem| Error::model(&label, problem));
                bytes.files().while_unchanged(read)
            }
            Resolved::Folder(folder) => {
                let missing = || Error::model(folder.label(""), "the folder has no tokenizer.json");
                diffusers::read_vocabulary(&*folder, "")?.ok_or_else(missing)
            }
        }
    }

    /// Whether it can be opened without the hub.
    pub(crate) fn is_local(&self) -> bool {
        match &self.0 {
            Source::Path(path) => path.exists(),
            _ => true,
        }
    }

    fn resolve(&self, monitor: &Arc<Monitor>) -> Result<Resolved> {
        monitor.pace()?;
        match &self.0 {
            Source::Path(path) => {
                #[cfg(feature = "hub")]
                if let Some(name) = HubName::parse(path) {
                    return match hub::find(&name, monitor)? {
                        HubEntry::File(path) => Resolved::local(&path),
                        HubEntry::Folder(folder) => Ok(Resolved::Folder(folder)),
                    };
                }
                Resolved::local(path)
            }
            Source::Bytes(bytes) => Ok(Resolved::File {
                label: "the model in memory".into(),
                bytes: bytes.clone(),
            }),
            #[cfg(feature = "demo")]
            Source::Demo(model) => Ok(Resolved::Folder(Box::new(model.folder()))),
        }
    }
}

/// What a [`ModelSource`] refers to.
enum Resolved {
    File {
        /// How error messages refer to the file.
        label: String,
        bytes: Bytes,
    },
    Folder(Box<dyn Folder>),
}

impl Resolved {
    fn local(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder(Box::new(LocalFolder::new(path)?)));
        }
        Ok(Self::File {
            label: path.display().to_string(),
            bytes: Bytes::map(path)?,
        })
    }

    /// The label and contents of the file, or of a folder's only weight file.
    fn into_single_file(self) -> Result<(String, Bytes)> {
        match self {
            Self::File { label, bytes } => Ok((label, bytes)),
            Self::Folder(folder) => {
                let name = single_weight_file(&*folder)?;
                let bytes = folder.open(name)?;
                folder.mark_complete();
                Ok((folder.label(name), bytes))
            }
        }
    }
}
