//! The flags for what an engine loads beside its model: baked prompts, a filter, and the models of a
//! material's maps.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use rushlight::EngineBuilder;

use crate::demo::DemoModel;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct PromptArgs {
    /// Prompts from `rushlight bake`, in place of the text encoders
    #[arg(long, value_name = "FILE")]
    pub baked: Option<PathBuf>,
    /// Block prompts and pictures: a .txt of words, a classifier, or a .json that names both
    #[arg(long, value_name = "FILE")]
    pub filter: Option<PathBuf>,
}

impl PromptArgs {
    pub fn apply(&self, mut builder: EngineBuilder) -> EngineBuilder {
        if let Some(path) = &self.baked {
            builder = builder.baked(path);
        }
        if let Some(path) = &self.filter {
            builder = builder.filter(path);
        }
        builder
    }
}

#[derive(Args)]
#[command(next_help_heading = "Maps")]
pub struct MapModelArgs {
    /// A Marigold appearance model, for the albedo, roughness and metallic [default: the built-in
    /// surface network]
    #[arg(long, value_name = "MODEL")]
    pub materials_model: Option<PathBuf>,
    /// Take the demo's Marigold model for them, which knows only the demo's textures
    #[arg(long, conflicts_with = "materials_model")]
    pub demo_materials: bool,
    /// A Marigold normals model, for the height, normals and occlusion [default: the built-in surface
    /// network]
    #[arg(long, value_name = "MODEL")]
    pub normals_model: Option<PathBuf>,
    /// A Marigold depth model, in its place
    #[arg(long, value_name = "MODEL", conflicts_with = "normals_model")]
    pub depth_model: Option<PathBuf>,
}

impl MapModelArgs {
    pub fn apply(&self, mut builder: EngineBuilder) -> Result<EngineBuilder> {
        let materials = self.materials_model.as_deref();
        if materials.is_some() || self.demo_materials {
            builder = builder.materials_model(DemoModel::Materials.unless_named(materials)?);
        }
        if let Some(path) = &self.normals_model {
            builder = builder.normals_model(path);
        }
        if let Some(path) = &self.depth_model {
            builder = builder.depth_model(path);
        }
        Ok(builder)
    }
}
