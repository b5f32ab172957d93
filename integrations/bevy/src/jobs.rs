//! From an entity's request to its material. No system here waits.

use std::sync::Arc;

use bevy::prelude::*;
use rushlight::{
    Engine, EngineBuilder, Error, FrameBudget, Job, Preset, Progress, Request, TextureRequest,
};

use crate::RushlightSettings;
use crate::images::MaterialImages;

/// Asks for a material. The entity gets it as a [`MeshMaterial3d`], with the settings of the one that
/// it had, and this component is then removed.
///
/// Removing it earlier cancels the job, and replacing it starts another.
#[derive(Component, Clone, Debug)]
#[component(immutable)]
pub struct GenerateMaterial(pub TextureRequest);

impl GenerateMaterial {
    /// Takes the prompt as plain text, as a player's has to be. The seed is random.
    pub fn from_prompt(prompt: impl Into<String>) -> Self {
        Self(TextureRequest::new(Request::new(prompt).literal(true)))
    }
}

/// On an entity whose job has been started.
#[derive(Component)]
pub struct MaterialProgress(Job<rushlight::Material>);

impl MaterialProgress {
    /// How far it has come. Its `fraction` is for a progress bar.
    pub fn get(&self) -> Progress {
        self.0.progress()
    }
}

/// Triggered on an entity when its job ends, unless it was cancelled.
#[derive(EntityEvent, Clone, Debug)]
pub struct MaterialFinished {
    /// The one that asked.
    pub entity: Entity,
    /// What a filter withholds is [`Error::Blocked`]. If the model did not load, that is every job's
    /// error.
    pub result: Result<MaterialImages, Arc<Error>>,
}

#[derive(Resource)]
pub(crate) struct Generator {
    loading: Job<Engine>,
    engine: Option<Result<Engine, Arc<Error>>>,
    budget: FrameBudget,
}

impl Generator {
    pub fn new(builder: EngineBuilder) -> Self {
        let budget = FrameBudget::ticked();
        Self {
            loading: builder.paced(budget.clone()).spawn(),
            engine: None,
            budget,
        }
    }
}

/// Polls the loading, and gives it or the engine its slice of this frame.
pub(crate) fn load(mut generator: ResMut<Generator>, settings: Res<RushlightSettings>) {
    if let Some(loaded) = generator.loading.poll() {
        let paced = loaded.map(|engine| engine.paced(generator.budget.clone()));
        generator.engine = Some(paced.map_err(Arc::new));
    }
    match settings.frame_budget {
        Some(slice) => generator.budget.tick(slice),
        None => generator.budget.lift(),
    }
}

pub(crate) fn start(
    mut commands: Commands,
    generator: Res<Generator>,
    settings: Res<RushlightSettings>,
    requests: Query<(Entity, &GenerateMaterial), Without<MaterialProgress>>,
) {
    for (entity, GenerateMaterial(request)) in requests {
        match &generator.engine {
            None => return,
            Some(Ok(engine)) => {
                let request = request.clone().pack(Preset::Gltf, settings.compression);
                let progress = MaterialProgress(engine.spawn_texture(request));
                commands.entity(entity).try_insert(progress);
            }
            Some(Err(error)) => end(&mut commands, entity, Err(error.clone())),
        }
    }
}

pub(crate) fn finish(
    mut commands: Commands,
    mut images: ResMut<Assets<Image>>,
    mut materials: ResMut<Assets<StandardMaterial>>,
    jobs: Query<(
        Entity,
        &mut MaterialProgress,
        Option<&MeshMaterial3d<StandardMaterial>>,
    )>,
) {
    for (entity, mut progress, current) in jobs {
        let Some(result) = progress.0.poll() else {
            continue;
        };
        let result = result.map_err(Arc::new).map(|material| {
            let textures = material.textures.expect("the request asked to pack them");
            MaterialImages::new(textures, &mut images)
        });
        if let Ok(maps) = &result {
            let current = current.and_then(|handle| materials.get(handle));
            let mut material = current.cloned().unwrap_or_default();
            maps.apply(&mut material);
            let handle = MeshMaterial3d(materials.add(material));
            commands.entity(entity).try_insert(handle);
        }
        end(&mut commands, entity, result);
    }
}

fn end(commands: &mut Commands, entity: Entity, result: Result<MaterialImages, Arc<Error>>) {
    if let Err(error) = &result {
        warn!("no material for {entity}: {error}");
    }
    commands.entity(entity).try_remove::<GenerateMaterial>();
    commands.trigger(MaterialFinished { entity, result });
}

/// Dropping a job cancels it.
pub(crate) fn cancel(discard: On<Discard, GenerateMaterial>, mut commands: Commands) {
    commands
        .entity(discard.entity)
        .try_remove::<MaterialProgress>();
}
