//! The public face: an engine, how it is built, its jobs and their results.

mod adapters;
mod builder;
mod core;
mod info;
mod job;
mod loaded;
mod loading;
mod maps;
mod output;
mod weight_type;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;

pub use builder::EngineBuilder;
pub use info::{ModelInfo, PartInfo};
pub use job::Job;
pub use maps::MaterialMaps;
pub use output::{Output, Report};
pub use weight_type::WeightType;

use self::core::Core;
use self::worker::Worker;
use crate::error::Result;
use crate::material::Material;
use crate::pace::{FrameBudget, Scheduling};
use crate::pipeline::{MaterialRequest, PromptCache, Request, Settings, TextureRequest};
use crate::placement::{DeviceInfo, Fit};
use crate::progress::{Monitor, lock};
use crate::weights::ModelSource;

/// A loaded model, with the threads that run it.
///
/// Clones share the model, and may be used from any thread. Requests run one at a time, in the order
/// in which they came. The threads end when the last clone and the last [`Job`] are dropped.
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, ModelSource, Request};
///
/// let engine = Engine::builder(ModelSource::demo()).max_vram("cpu=1").build()?;
/// let request = Request::new("red brick wall").size(64, 64).steps(2);
/// assert!(engine.fit(request.clone()).wait()?.fits);
/// assert_eq!(engine.generate(&request)?.image().height(), 64);
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone)]
pub struct Engine {
    core: Arc<Core>,
    worker: Arc<Worker>,
    budget: Option<FrameBudget>,
}

impl Engine {
    /// Begins to set up an engine for a model: a file, a diffusers folder, a hub name, or bytes.
    pub fn builder(model: impl Into<ModelSource>) -> EngineBuilder {
        EngineBuilder::new(model.into())
    }

    fn job<T: Send + 'static>(&self, work: impl FnOnce(&Core, &Arc<Monitor>) -> Result<T> + Send + 'static) -> Job<T> {
        let core = self.core.clone();
        Job::on(self.worker.clone(), self.budget.clone().unwrap_or_default(), move |monitor| work(&core, monitor))
    }

    /// Runs a request, and waits for it.
    pub fn generate(&self, request: &Request) -> Result<Output> {
        self.spawn(request.clone()).wait()
    }

    /// Says at once whether this model can take the request's settings. It opens no file that the request names.
    pub fn check(&self, request: &Request) -> Result<()> {
        Settings::checked(request, &self.core.main.defaults).map(drop)
    }

    /// Queues a request, and returns at once.
    pub fn spawn(&self, request: Request) -> Job<Output> {
        self.job(move |core, monitor| core.generate(&request, monitor))
    }

    /// Queues a request whose picture, and whose previews, are drawn on a texture of the [host's
    /// device](EngineBuilder::wgpu_host) without leaving the card.
    ///
    /// The texture sets the size, which must be a multiple of [the model's](ModelInfo::size_multiple). It must be 8-bit
    /// RGBA or BGRA, with the usage `COPY_DST`, and gets sRGB values and an opaque alpha. It only ever changes whole.
    #[cfg(feature = "wgpu")]
    pub fn spawn_into(&self, request: Request, texture: &wgpu::Texture) -> Job<Settings> {
        let surface = crate::exec::wgpu::surface(texture, wgpu::TextureUsages::COPY_DST);
        self.job(move |core, monitor| Ok(core.generate(&request.onto(surface?), monitor)?.settings))
    }

    /// [`Engine::spawn_into`], with another texture, or the same one, as the request's [picture](Request::image). That
    /// needs the usage `COPY_SRC`, and is stretched to the result's size.
    #[cfg(feature = "wgpu")]
    pub fn spawn_between(&self, request: Request, from: &wgpu::Texture, to: &wgpu::Texture) -> Job<Settings> {
        use wgpu::TextureUsages as Usage;
        let [from, to] = [(from, Usage::COPY_SRC), (to, Usage::COPY_DST)]
            .map(|(texture, usage)| crate::exec::wgpu::surface(texture, usage));
        self.job(move |core, monitor| Ok(core.generate(&request.starting_on(from?).onto(to?), monitor)?.settings))
    }

    /// Estimates a picture's material maps with a Marigold model, and waits for them.
    pub fn materials(&self, request: &MaterialRequest) -> Result<MaterialMaps> {
        self.spawn_materials(request.clone()).wait()
    }

    /// Queues a request for material maps, and returns at once.
    pub fn spawn_materials(&self, request: MaterialRequest) -> Job<MaterialMaps> {
        self.job(move |core, monitor| core.materials(&request, monitor))
    }

    /// Makes a whole game material, and waits for it. The engine needs a [materials model](EngineBuilder::materials_model).
    pub fn texture(&self, request: &TextureRequest) -> Result<Material> {
        self.spawn_texture(request.clone()).wait()
    }

    /// Queues a request for a game material, and returns at once.
    pub fn spawn_texture(&self, request: TextureRequest) -> Job<Material> {
        self.job(move |core, monitor| core.texture(&request, monitor))
    }

    /// Plans a request without running it: where each module would go, and the memory that it would take. For a
    /// Marigold model the request gives the picture and the processing size.
    pub fn fit(&self, request: Request) -> Job<Fit> {
        self.job(move |core, monitor| core.fit(&request, monitor))
    }

    /// Encodes these requests' prompts and negative prompts into one file, for [`EngineBuilder::baked`].
    pub fn bake(&self, requests: Vec<Request>, path: impl Into<PathBuf>) -> Job<()> {
        let path = path.into();
        self.job(move |core, monitor| core.bake(&requests, &path, monitor))
    }

    /// A clone whose jobs keep to `budget` from their start. Without one, each job is unlimited until it is [ticked](Job::tick).
    #[must_use]
    pub fn paced(&self, budget: FrameBudget) -> Self {
        Self { budget: Some(budget), ..self.clone() }
    }

    /// Changes the [memory budget](EngineBuilder::max_vram), and returns at once. A running job keeps to it from its
    /// next step or tile, and fails if it cannot. An idle engine frees what it has no room for.
    pub fn set_max_vram(&self, budget: &str) -> Result<()> {
        self.core.machine.set_max_vram(budget)?;
        let core = self.core.clone();
        self.worker.submit(move || {
            core.machine.trim().unwrap_or_else(|why| tracing::warn!("{why}"));
            core.models().filter(|_| core.machine.caps_ram()).for_each(loaded::Loaded::release);
        })
    }

    /// Says whose work comes first on a card, from the next job on.
    pub fn set_scheduling(&self, mode: Scheduling) {
        self.core.machine.set_scheduling(mode);
    }

    /// The `CUstream`s that its kernels last went to, for a host that sets their scheduling through NVIDIA's libraries.
    #[cfg(feature = "cuda")]
    pub fn cuda_streams(&self) -> Vec<*mut std::ffi::c_void> {
        self.core.machine.cuda_streams().into_iter().map(std::ptr::with_exposed_provenance_mut).collect()
    }

    /// What the model is, and its defaults.
    pub fn model(&self) -> &ModelInfo {
        &self.core.info
    }

    /// The device that the denoiser runs on if it fits. [`Report::fit`] says where a request did run.
    pub fn device(&self) -> &DeviceInfo {
        self.core.machine.home()
    }

    /// Forgets the encodings of recent prompts, which the engine otherwise keeps and reuses.
    pub fn forget_prompts(&self) {
        for loaded in self.core.models() {
            loaded.prompts.clear();
            lock(&loaded.adapters.last).iter().flat_map(|adapted| &adapted.prompts).for_each(PromptCache::clear);
        }
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("model", &self.model().name).field("device", &self.device().name).finish()
    }
}
