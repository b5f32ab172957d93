//! The engine: a cheap handle to a loaded model and its thread.

use std::path::PathBuf;
use std::sync::Arc;

use super::core::Core;
use super::info::ModelInfo;
use super::job::Job;
use super::maps::MaterialMaps;
use super::output::{Output, Upscaled};
use super::worker::Worker;
use crate::error::Result;
use crate::material::Material;
use crate::pace::{FrameBudget, Scheduling};
use crate::pipeline::{MaterialRequest, Request, Settings, TextureRequest, UpscaleRequest};
use crate::placement::{DeviceInfo, Fit};
use crate::progress::Monitor;

/// A loaded model, with the threads that run it.
///
/// Clones share the model, and may be used from any thread. Requests run one at a time, in the
/// order in which they came. The threads end when the last clone and the last [`Job`] are dropped.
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
    pub(super) fn start(core: Core) -> Result<Self> {
        Ok(Self {
            core: Arc::new(core),
            worker: Arc::new(Worker::start()?),
            budget: None,
        })
    }

    pub(super) fn job<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Core, &Arc<Monitor>) -> Result<T> + Send + 'static,
    ) -> Job<T> {
        let core = self.core.clone();
        let budget = self.budget.clone().unwrap_or_default();
        Job::queued(self.worker.clone(), budget, move |monitor| {
            let files = core.models.files();
            monitor.measure(&core.speed, || {
                files.while_unchanged(|| work(&core, monitor))
            })
        })
    }

    /// Runs a request, and waits for it. A video model makes one frame.
    pub fn generate(&self, request: &Request) -> Result<Output> {
        self.spawn(request.clone()).wait()
    }

    /// Says at once whether this model can take the request's settings, and whether its prompt as
    /// typed passes the filter's word list. It opens no file that the request names.
    pub fn check(&self, request: &Request) -> Result<()> {
        self.core.models.words.check(request.prompt_text())?;
        let defaults = &self.core.models.main.defaults;
        Settings::checked(&request.before_loras(defaults)?, defaults).map(drop)
    }

    /// Queues a request, and returns at once.
    pub fn spawn(&self, request: Request) -> Job<Output> {
        self.job(move |core, monitor| core.generate(&request, monitor))
    }

    /// Queues a request whose picture, and whose previews, are written to a texture of the [host's
    /// device](crate::EngineBuilder::wgpu_host) without leaving the GPU.
    ///
    /// The texture sets the size, which must be a multiple of
    /// [the model's](ModelInfo::size_multiple). It must be 8-bit RGBA or BGRA, with the usage
    /// `COPY_DST`, and gets sRGB values and an opaque alpha. It only ever changes whole.
    #[cfg(feature = "wgpu")]
    pub fn spawn_into(&self, request: Request, texture: &wgpu::Texture) -> Job<Settings> {
        let target = crate::exec::wgpu::surface(texture, wgpu::TextureUsages::COPY_DST);
        self.job(move |core, monitor| {
            let request = request.with_target(target?);
            Ok(core.generate(&request, monitor)?.settings)
        })
    }

    /// [`Engine::spawn_into`], with another texture, or the same one, as the request's
    /// [picture](Request::image). That needs the usage `COPY_SRC`, and is stretched to the result's
    /// size.
    #[cfg(feature = "wgpu")]
    pub fn spawn_between(
        &self,
        request: Request,
        from: &wgpu::Texture,
        to: &wgpu::Texture,
    ) -> Job<Settings> {
        let source = crate::exec::wgpu::surface(from, wgpu::TextureUsages::COPY_SRC);
        let target = crate::exec::wgpu::surface(to, wgpu::TextureUsages::COPY_DST);
        self.job(move |core, monitor| {
            let request = request.with_source(source?).with_target(target?);
            Ok(core.generate(&request, monitor)?.settings)
        })
    }

    /// Estimates a picture's material maps with a Marigold model, and waits for them.
    pub fn materials(&self, request: &MaterialRequest) -> Result<MaterialMaps> {
        self.spawn_materials(request.clone()).wait()
    }

    /// Queues a request for material maps, and returns at once.
    pub fn spawn_materials(&self, request: MaterialRequest) -> Job<MaterialMaps> {
        self.job(move |core, monitor| core.materials(&request, monitor))
    }

    /// Makes a whole game material, and waits for it. Its maps come from the built-in surface network,
    /// unless the engine has [Marigold models](crate::EngineBuilder::materials_model).
    pub fn texture(&self, request: &TextureRequest) -> Result<Material> {
        self.spawn_texture(request.clone()).wait()
    }

    /// Queues a request for a game material, and returns at once.
    pub fn spawn_texture(&self, request: TextureRequest) -> Job<Material> {
        self.job(move |core, monitor| core.texture(&request, monitor))
    }

    /// Enlarges a picture with the engine's [upscaler](crate::EngineBuilder::upscale_model), and waits
    /// for it.
    pub fn upscale(&self, request: &UpscaleRequest) -> Result<Upscaled> {
        self.spawn_upscale(request.clone()).wait()
    }

    /// Queues a picture to enlarge, and returns at once.
    pub fn spawn_upscale(&self, request: UpscaleRequest) -> Job<Upscaled> {
        self.job(move |core, monitor| core.upscale(&request, monitor))
    }

    /// Plans a request without running it: where each module would go, and the memory that it would
    /// take. For a Marigold model the request gives the picture and the processing size, and for
    /// an upscaler alone the size to enlarge. For a video model it is always planned as a video.
    pub fn fit(&self, request: Request) -> Job<Fit> {
        self.job(move |core, monitor| core.fit(&request, monitor))
    }

    /// Encodes these requests' prompts and negative prompts into one file, for
    /// [`EngineBuilder::baked`](crate::EngineBuilder::baked).
    pub fn bake(&self, requests: Vec<Request>, path: impl Into<PathBuf>) -> Job<()> {
        let path = path.into();
        self.job(move |core, monitor| core.bake(&requests, &path, monitor))
    }

    /// A clone whose jobs keep to `budget` from their start. Without one, each job is unlimited
    /// until it is [ticked](Job::tick).
    #[must_use]
    pub fn paced(&self, budget: FrameBudget) -> Self {
        Self {
            budget: Some(budget),
            ..self.clone()
        }
    }

    /// Changes the [memory budget](crate::EngineBuilder::max_vram), and returns at once. A running
    /// job keeps to it from its next step or tile, and fails if it cannot. An idle engine frees
    /// what it has no room for.
    pub fn set_max_vram(&self, budget: &str) -> Result<()> {
        self.core.machine.set_max_vram(budget)?;
        let core = self.core.clone();
        self.worker.submit(move || core.trim())
    }

    /// Says whose work comes first on a GPU, from the next job on.
    pub fn set_scheduling(&self, mode: Scheduling) {
        self.core.machine.set_scheduling(mode);
    }

    /// The `CUstream`s that its kernels last went to, for a host that sets their scheduling through
    /// NVIDIA's libraries.
    #[cfg(feature = "cuda")]
    pub fn cuda_streams(&self) -> Vec<*mut std::ffi::c_void> {
        let addresses = self.core.machine.cuda_streams().into_iter();
        addresses
            .map(std::ptr::with_exposed_provenance_mut)
            .collect()
    }

    /// What the model is, and its defaults.
    pub fn model(&self) -> &ModelInfo {
        &self.core.info
    }

    /// The device that the denoiser runs on if it fits. [`Report::fit`](crate::Report::fit) says
    /// where a request did run.
    pub fn device(&self) -> &DeviceInfo {
        self.core.machine.main_device()
    }

    /// Forgets the encodings of recent prompts, which the engine otherwise keeps and reuses.
    pub fn forget_prompts(&self) {
        for loaded in self.core.models.iter() {
            loaded.prompt_cache.clear();
            loaded.adapters.forget_prompts();
        }
        self.core.machine.forget_setups();
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("model", &self.model().name)
            .field("device", &self.device().name)
            .finish()
    }
}
