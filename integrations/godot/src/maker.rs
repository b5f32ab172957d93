//! The node.

use std::path::PathBuf;
use std::time::Duration;

use godot::classes::{GeometryInstance3D, ProjectSettings, StandardMaterial3D};
use godot::prelude::*;
use rushlight::{
    Compression, Engine, EngineBuilder, Error, FrameBudget, Job, Material, ModelSource, Preset,
    Request, TextureRequest,
};

use crate::upload::Upload;

/// The properties that an engine is loaded from.
#[derive(Clone, PartialEq)]
struct EngineSettings {
    model: String,
    materials_model: String,
    normals_model: String,
    filter: String,
    max_vram: String,
}

enum Work {
    Loading(Job<Engine>, EngineSettings, Box<TextureRequest>),
    Generating(Job<Material>),
    Uploading(Upload),
}

/// Makes a seamless StandardMaterial3D from a prompt, in the background.
#[derive(GodotClass)]
#[class(init, base = Node)]
pub struct RushlightMaterialMaker {
    /// What to make. It is plain text, so a player may type it.
    #[export]
    prompt: GString,
    /// The seed, or -1 for a random one.
    #[export]
    #[init(val = -1)]
    seed: i64,
    /// The side of the textures, or 0 for the model's own.
    #[export(range = (0.0, 16384.0))]
    size: u32,
    /// The number of denoising steps, or 0 for the model's own.
    #[export(range = (0.0, 1000.0))]
    steps: u32,
    /// It gets each finished material as its override.
    #[export]
    target: Option<Gd<GeometryInstance3D>>,
    /// Generates as soon as the node is ready.
    #[export]
    autostart: bool,
    /// How long the engine loads or works in each frame, or 0 for no limit.
    #[export(range = (0.0, 100.0))]
    #[init(val = 8.0)]
    frame_budget_ms: f32,
    /// Block-compresses the textures, for a desktop GPU.
    #[export]
    compress: bool,
    /// Turns the material's height mapping on.
    #[export]
    parallax: bool,

    /// A file, a folder or a hub name. It has to lie outside the game's PCK. Empty is the demo model.
    #[export]
    model: GString,
    /// A Marigold appearance model. Empty is the built-in surface network.
    #[export]
    materials_model: GString,
    /// A Marigold normals model, likewise.
    #[export]
    normals_model: GString,
    /// A word list, a classifier, or a JSON file that names both.
    #[export]
    filter: GString,
    /// The memory budget in GiB, such as "2" or "cuda0=2,cpu=1.5".
    #[export]
    max_vram: GString,

    /// That of the last finished material.
    #[var(no_set)]
    last_seed: i64,

    engine: Option<(Engine, EngineSettings)>,
    work: Option<Work>,
    #[init(val = FrameBudget::ticked())]
    budget: FrameBudget,
    base: Base<Node>,
}

#[godot_api]
impl RushlightMaterialMaker {
    /// The material is finished.
    #[signal]
    fn material_ready(material: Gd<StandardMaterial3D>);

    /// The filter has withheld it.
    #[signal]
    fn blocked(reason: GString);

    /// It could not be made.
    #[signal]
    fn failed(message: GString);

    /// Starts on the node's properties as they are now, in place of any unfinished material.
    #[func]
    fn generate(&mut self) {
        let request = self.request();
        let settings = self.engine_settings();
        self.work = match (self.work.take(), &self.engine) {
            (_, Some((engine, loaded))) if *loaded == settings => {
                Some(Work::Generating(engine.spawn_texture(request)))
            }
            (Some(Work::Loading(job, loading, _)), _) if loading == settings => {
                Some(Work::Loading(job, settings, request.into()))
            }
            _ => {
                self.engine = None;
                let job = settings.builder().paced(self.budget.clone()).spawn();
                Some(Work::Loading(job, settings, request.into()))
            }
        };
    }

    /// Drops any unfinished material. No signal follows.
    #[func]
    fn cancel(&mut self) {
        self.work = None;
    }

    /// Whether a material is on its way.
    #[func]
    fn is_busy(&self) -> bool {
        self.work.is_some()
    }

    /// How much of the material is made, from 0 to 1. It is 0 while the model loads, and when idle.
    #[func]
    fn get_progress(&self) -> f32 {
        match &self.work {
            Some(Work::Generating(job)) => job.progress().fraction,
            Some(Work::Uploading(_)) => 1.0,
            Some(Work::Loading(..)) | None => 0.0,
        }
    }

    /// What it is doing, as in "sampling 35%". It is empty when it is idle.
    #[func]
    fn get_status(&self) -> GString {
        let progress = match &self.work {
            Some(Work::Loading(job, ..)) => job.progress(),
            Some(Work::Generating(job)) => job.progress(),
            Some(Work::Uploading(_)) => return "uploading".into(),
            None => return GString::new(),
        };
        (&format!("{} {:.0}%", progress.stage, 100.0 * progress.fraction)).into()
    }
}

impl RushlightMaterialMaker {
    fn request(&self) -> TextureRequest {
        let mut request = Request::new(self.prompt.to_string()).literal(true);
        if let Ok(seed) = u64::try_from(self.seed) {
            request = request.seed(seed);
        }
        if self.steps > 0 {
            request = request.steps(self.steps);
        }
        let compression = if self.compress {
            Compression::Block
        } else {
            Compression::None
        };
        let mut request = TextureRequest::new(request).pack(Preset::Godot, compression);
        if self.size > 0 {
            request = request.size(self.size);
        }
        request
    }

    fn engine_settings(&self) -> EngineSettings {
        let path = |path: &GString| {
            ProjectSettings::singleton()
                .globalize_path(path)
                .to_string()
        };
        EngineSettings {
            model: path(&self.model),
            materials_model: path(&self.materials_model),
            normals_model: path(&self.normals_model),
            filter: path(&self.filter),
            max_vram: self.max_vram.to_string(),
        }
    }

    /// Takes `work` one frame further, without waiting. Gives what is left of it.
    fn advance(&mut self, mut work: Work) -> Result<Option<Work>, Failure> {
        match &mut work {
            Work::Loading(job, settings, request) => {
                if let Some(engine) = job.poll().transpose()? {
                    let engine = engine.paced(self.budget.clone());
                    let job = engine.spawn_texture((**request).clone());
                    self.engine = Some((engine, settings.clone()));
                    work = Work::Generating(job);
                }
            }
            Work::Generating(job) => {
                if let Some(material) = job.poll().transpose()? {
                    self.last_seed = material.seed as i64;
                    let textures = material.textures.expect("the request asked to pack them");
                    let upload = Upload::new(textures, material.height_scale, self.parallax);
                    work = Work::Uploading(upload);
                }
            }
            Work::Uploading(upload) => {
                if upload.step().map_err(Failure::Failed)? {
                    self.deliver(&upload.material);
                    return Ok(None);
                }
            }
        }
        Ok(Some(work))
    }

    fn deliver(&mut self, material: &Gd<StandardMaterial3D>) {
        if let Some(target) = &mut self.target
            && target.is_instance_valid()
        {
            target.set_material_override(material);
        }
        self.signals().material_ready().emit(material);
    }
}

enum Failure {
    Blocked(String),
    Failed(String),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Blocked(_) => Self::Blocked(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}

impl EngineSettings {
    fn builder(&self) -> EngineBuilder {
        let named = |path: &String| (!path.is_empty()).then(|| PathBuf::from(path));
        let model = match named(&self.model) {
            #[cfg(feature = "demo")]
            None => ModelSource::demo(),
            path => ModelSource::from(path.unwrap_or_default()),
        };
        let mut builder = Engine::builder(model).max_vram(&self.max_vram);
        if let Some(path) = named(&self.materials_model) {
            builder = builder.materials_model(path);
        }
        if let Some(path) = named(&self.normals_model) {
            builder = builder.normals_model(path);
        }
        if let Some(path) = named(&self.filter) {
            builder = builder.filter(path);
        }
        builder
    }
}

#[godot_api]
impl INode for RushlightMaterialMaker {
    fn ready(&mut self) {
        if self.autostart {
            self.generate();
        }
    }

    fn process(&mut self, _delta: f64) {
        let Some(work) = self.work.take() else {
            return;
        };
        match Duration::try_from_secs_f32(self.frame_budget_ms / 1000.0) {
            Ok(slice) if !slice.is_zero() => self.budget.tick(slice),
            _ => self.budget.lift(),
        }
        // A signal's handler may have started the next material.
        match self.advance(work) {
            Ok(Some(work)) => self.work = Some(work),
            Ok(None) => {}
            Err(Failure::Blocked(reason)) => self.signals().blocked().emit(&reason),
            Err(Failure::Failed(message)) => {
                godot_warn!("rushlight: {message}");
                self.signals().failed().emit(&message);
            }
        }
    }
}
