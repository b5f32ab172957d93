//! Makes PBR materials from prompts while a Bevy app keeps rendering.
//!
//! ```no_run
//! use bevy::prelude::*;
//! use bevy_rushlight::rushlight::Engine;
//! use bevy_rushlight::{GenerateMaterial, RushlightPlugin};
//!
//! App::new()
//!     .add_plugins(DefaultPlugins)
//!     .add_plugins(RushlightPlugin::new(Engine::builder("model.gguf")))
//!     .add_systems(Startup, |mut commands: Commands, mut meshes: ResMut<Assets<Mesh>>| {
//!         let cube = Mesh::from(Cuboid::default());
//!         commands.spawn((Mesh3d(meshes.add(cube)), GenerateMaterial::from_prompt("mossy cobblestone")));
//!     })
//!     .run();
//! ```
//!
//! A mesh needs tangents to show the normals.

mod images;
mod jobs;

use std::time::Duration;

use bevy::prelude::*;
pub use images::MaterialImages;
pub use jobs::{GenerateMaterial, MaterialFinished, MaterialProgress};
pub use rushlight;
use rushlight::{Compression, EngineBuilder};

/// Loads a model in the background, and makes each entity's [`GenerateMaterial`] in turn.
pub struct RushlightPlugin {
    /// The model, with any filter and memory budget.
    pub builder: EngineBuilder,
    /// The first value of the resource.
    pub settings: RushlightSettings,
}

/// It may be changed at any time.
#[derive(Resource, Clone, Copy, Debug)]
pub struct RushlightSettings {
    /// How long the engine loads or works in each frame, or `None` for all of it, as on a loading
    /// screen.
    pub frame_budget: Option<Duration>,
    /// Block compression needs a GPU that has it, as desktop ones do, and sides that are multiples
    /// of 4.
    pub compression: Compression,
}

impl RushlightPlugin {
    /// With a frame budget of 8 ms, and no compression.
    pub fn new(builder: EngineBuilder) -> Self {
        let settings = RushlightSettings {
            frame_budget: Some(Duration::from_millis(8)),
            compression: Compression::None,
        };
        Self { builder, settings }
    }
}

impl Plugin for RushlightPlugin {
    fn build(&self, app: &mut App) {
        let systems = (jobs::load, jobs::start, jobs::finish).chain();
        app.insert_resource(self.settings)
            .insert_resource(jobs::Generator::new(self.builder.clone()))
            .add_observer(jobs::cancel)
            .add_systems(Update, systems);
    }
}
