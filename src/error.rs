//! The one error type.

use std::fmt::Display;
use std::io;
use std::path::PathBuf;

use crate::filter::Blocked;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names the file, tensor or setting at fault, and includes its
/// cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be opened or read.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read {
        /// The file.
        path: PathBuf,
        /// What the system reported.
        cause: io::Error,
    },
    /// A file could not be written. An earlier file of that name is unchanged.
    #[error("cannot write {}: {problem}", path.display())]
    #[non_exhaustive]
    Write {
        /// The file.
        path: PathBuf,
        /// Why not.
        problem: String,
    },
    /// A model file is damaged, or not a model that rushlight runs.
    #[error("{file}: {problem}")]
    #[non_exhaustive]
    Model {
        /// The file's path, or a description of bytes that have none.
        file: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A file is valid, but is not a whole model: it lacks parts, is itself only a part, or adjusts
    /// another model.
    #[error("{file}: {description}")]
    #[non_exhaustive]
    Incomplete {
        /// The file's path, or a description of bytes that have none.
        file: String,
        /// What it is, and how to name what it lacks.
        description: String,
    },
    /// A picture file is damaged or too large.
    #[error("cannot use the picture {}: {problem}", path.display())]
    #[non_exhaustive]
    Picture {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: String,
    },
    /// A setting has a value that cannot be used.
    #[error("invalid {name}: {problem}")]
    #[non_exhaustive]
    Setting {
        /// The setting, as this API spells it: `"steps"`, `"guidance"`.
        name: &'static str,
        /// What is wrong with the value.
        problem: String,
    },
    /// A model could not be fetched from the Hugging Face hub.
    #[error(
        "{name} is not a local file, and cannot be downloaded from the Hugging Face hub: {problem}"
    )]
    #[non_exhaustive]
    Download {
        /// The `owner/name` or `owner/name/file` that was asked for.
        name: String,
        /// Why not.
        problem: String,
    },
    /// A GPU or its driver is absent or has failed, or the GPU is too old.
    #[error("{0}")]
    Device(String),
    /// A GPU's driver needs an update.
    #[error("{0}")]
    OldDriver(String),
    /// The work needs more memory than the device has free.
    #[error(
        "out of memory: {} MiB more cannot be allocated; \
         try a smaller picture or a quantized model",
        bytes.div_ceil(1 << 20)
    )]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation that cannot be made.
        bytes: u64,
    },
    /// No placement keeps a request within the memory budget, or the one that was given does not.
    #[error("{0}")]
    DoesNotFit(String),
    /// The strategy has changed, so the VAE restarts its image or the denoiser its step.
    /// It never reaches a caller.
    #[doc(hidden)]
    #[error("the stage has to start again")]
    Restart,
    /// A stage gave NaN or infinity, so its picture would have been blank.
    #[error(
        "the {stage} gave values that are not finite; \
         check the guidance, the sigmas and the prompt's weights"
    )]
    #[non_exhaustive]
    NotFinite {
        /// The network or step that produced them.
        stage: &'static str,
    },
    /// Tensors that an operation cannot combine, as when a model's parts do not belong together.
    #[error("tensor shapes do not fit: {0}")]
    Shape(String),
    /// candle failed.
    #[error(transparent)]
    Candle(#[from] candle_core::Error),
    /// A worker thread could not start, or ended abnormally.
    #[error("the worker thread failed: {0}")]
    Worker(String),
    /// The engine's [filter](crate::EngineBuilder::filter) blocked the prompt, or every picture.
    #[error("{0}")]
    Blocked(Blocked),
    /// The job was cancelled.
    #[error("cancelled")]
    Cancelled,
}

impl Error {
    pub(crate) fn model(file: impl Display, problem: impl Display) -> Self {
        Self::Model {
            file: file.to_string(),
            problem: problem.to_string(),
        }
    }

    pub(crate) fn setting(name: &'static str, problem: impl Display) -> Self {
        Self::Setting {
            name,
            problem: problem.to_string(),
        }
    }

    pub(crate) fn no_surface() -> Self {
        Self::setting(
            "texture",
            "a texture needs the VAE to run on the host's wgpu device alone",
        )
    }

    pub(crate) fn write<P: Display>(path: impl Into<PathBuf>) -> impl FnOnce(P) -> Self {
        |problem| Self::Write {
            path: path.into(),
            problem: problem.to_string(),
        }
    }

    pub(crate) fn read(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Read {
            path: path.into(),
            cause,
        }
    }
}
