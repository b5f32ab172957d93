//! The built-in models that a command uses when none is named.

use std::path::Path;

use anyhow::Result;
use rushlight::ModelSource;

#[derive(Clone, Copy)]
pub enum DemoModel {
    Textures,
    Materials,
}

impl DemoModel {
    /// The model at `path`, or this demo model if there is no path.
    pub fn unless_named(self, path: Option<&Path>) -> Result<ModelSource> {
        match path {
            Some(path) => Ok(path.into()),
            None => self.source(),
        }
    }

    #[cfg(feature = "demo")]
    fn source(self) -> Result<ModelSource> {
        Ok(match self {
            Self::Textures => ModelSource::demo(),
            Self::Materials => ModelSource::demo_materials(),
        })
    }

    #[cfg(not(feature = "demo"))]
    fn source(self) -> Result<ModelSource> {
        anyhow::bail!("this build has no demo model: name a model with -m")
    }

    /// What the user is told when this model is used.
    pub fn notice(self) -> &'static str {
        match self {
            Self::Textures => {
                "Using the built-in demo model, which generates only game textures. \
                 Name a real one with -m FILE or -m owner/name."
            }
            Self::Materials => {
                "Using the built-in demo materials model, which knows only the demo's textures. \
                 Name a real one with -m prs-eth/marigold-iid-appearance-v1-1."
            }
        }
    }
}
