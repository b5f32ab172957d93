//! The parts of a model that can be placed apart.

use std::fmt;

/// What the fit planner takes a module for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// Runs at every step.
    Denoiser,
    /// Runs briefly, before sampling.
    TextEncoder,
    /// Has few weights and large activations.
    Vae,
}

struct ModuleInfo {
    /// stable-diffusion.cpp's name, and then its aliases.
    names: &'static [&'static str],
    role: Role,
    /// The module that it goes with, unless the user places it.
    follows: Option<Module>,
}

/// A new module is one row here, after any that it follows, and one constant below.
const MODULES: &[ModuleInfo] = &[
    ModuleInfo {
        names: &["diffusion", "unet", "dit", "model"],
        role: Role::Denoiser,
        follows: None,
    },
    ModuleInfo {
        names: &["te", "clip", "llm", "t5xxl"],
        role: Role::TextEncoder,
        follows: None,
    },
    ModuleInfo {
        names: &["vae"],
        role: Role::Vae,
        follows: None,
    },
    ModuleInfo {
        names: &["controlnet"],
        role: Role::Denoiser,
        follows: Some(Module::DENOISER),
    },
    ModuleInfo {
        names: &["upscaler", "esrgan"],
        role: Role::Vae,
        follows: None,
    },
];

/// A row of the table of modules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Module(usize);

impl Module {
    pub const DENOISER: Self = Self(0);
    pub const TEXT_ENCODER: Self = Self(1);
    pub const VAE: Self = Self(2);
    pub const CONTROL_NET: Self = Self(3);
    pub const UPSCALER: Self = Self(4);

    pub fn all() -> impl Iterator<Item = Self> {
        (0..MODULES.len()).map(Self)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|module| MODULES[module.0].names.contains(&name))
    }

    pub fn role(self) -> Role {
        MODULES[self.0].role
    }

    pub fn follows(self) -> Option<Self> {
        MODULES[self.0].follows
    }
}

impl fmt::Display for Module {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(MODULES[self.0].names[0])
    }
}
