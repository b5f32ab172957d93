//! Choosing an engine's files and settings.

use std::path::PathBuf;
use std::time::Duration;

use super::handle::Engine;
use super::runner::PipelineOptions;
use super::weight_type::WeightType;
use crate::filter::Filter;
use crate::pace::FrameBudget;
use crate::pipeline::{Request, TemporalTiling, Tiling};
use crate::placement::MachineOptions;
use crate::sampling::Prediction;
use crate::weights::{AdapterFolder, ModelSource, Part};

/// The settings of an [`Engine`]. Start from [`Engine::builder`].
///
/// ```
/// # #[cfg(feature = "demo")] {
/// use rushlight::{Engine, ModelSource, Request};
///
/// let builder = Engine::builder(ModelSource::demo()).threads(2).params_backend("te=disk");
/// let request = Request::new("").size(1024, 1024);
/// let fit = builder.clone().fit_on("cpu=4", request).wait()?; // loads nothing
/// println!("{}", fit.args.join(" "));
/// assert_eq!(builder.build()?.model().defaults.width, 256);
/// # }
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineBuilder {
    pub(super) model: ModelSource,
    pub(super) parts: Vec<(Part, ModelSource)>,
    pub(super) tokenizer: Option<ModelSource>,
    pub(super) baked: Option<ModelSource>,
    pub(super) materials: Option<ModelSource>,
    pub(super) normals: Option<ModelSource>,
    pub(super) depth: Option<ModelSource>,
    pub(super) filter: Option<Filter>,
    pub(super) pipeline: PipelineOptions,
    pub(super) placement: MachineOptions,
    pub(super) planned_request: Option<Request>,
    pub(super) budget: FrameBudget,
    pub(super) eager_load: bool,
    pub(super) mmap: bool,
    pub(super) threads: Option<usize>,
    pub(super) weight_type: Option<WeightType>,
    pub(super) prediction: Option<Prediction>,
}

impl Engine {
    /// Begins to set up an engine for a model: a file, a diffusers folder, a hub name, or bytes.
    pub fn builder(model: impl Into<ModelSource>) -> EngineBuilder {
        EngineBuilder {
            model: model.into(),
            parts: Vec::new(),
            tokenizer: None,
            baked: None,
            materials: None,
            normals: None,
            depth: None,
            filter: None,
            pipeline: PipelineOptions::default(),
            placement: MachineOptions::default(),
            planned_request: None,
            budget: FrameBudget::default(),
            eager_load: false,
            mmap: true,
            threads: None,
            weight_type: None,
            prediction: None,
        }
    }
}

impl EngineBuilder {
    /// A VAE to use in place of the model's own.
    pub fn vae(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Vae, source.into())
    }

    /// A CLIP text encoder to use in place of the model's own.
    pub fn clip_l(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Clip, source.into())
    }

    /// A denoiser to use in place of the model's own.
    pub fn diffusion_model(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Denoiser, source.into())
    }

    /// The first of Wan 2.2's two denoisers. The model's own is the second.
    pub fn high_noise_diffusion_model(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::HighNoiseDenoiser, source.into())
    }

    /// The larger CLIP text encoder of SDXL and SD3.
    pub fn clip_g(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::ClipG, source.into())
    }

    /// The T5 text encoder of FLUX.1, SD3, Chroma and LTX-Video, or Wan's UMT5.
    pub fn t5xxl(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::T5, source.into())
    }

    /// The vocabulary of the T5 or Qwen: a `tokenizer.json`, a folder with one, or a SentencePiece model.
    /// Only a UMT5 whose file has none needs it, and by default takes `google/umt5-xxl`'s from the hub.
    pub fn tokenizer(self, source: impl Into<ModelSource>) -> Self {
        Self {
            tokenizer: Some(source.into()),
            ..self
        }
    }

    /// The Qwen3 text encoder of FLUX.2 Klein and Z-Image, or Qwen-Image's Qwen2.5-VL.
    pub fn llm(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Llm, source.into())
    }

    /// Qwen2.5-VL's image encoder, for editing, where it has a file of its own.
    pub fn llm_vision(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::LlmVision, source.into())
    }

    /// An ESRGAN or Real-ESRGAN upscaler, for [`Engine::upscale`], [`Request::upscale`] and a
    /// [second pass](Request::hires). An engine that only upscales has it as its model.
    pub fn upscale_model(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Upscaler, source.into())
    }

    /// The side of its tiles in pixels of the input, margins included, from 96 up. The default is 512, or
    /// less if memory is short.
    pub fn upscale_tile_size(mut self, side: u32) -> Self {
        self.pipeline.upscale_tile_size = Some(side);
        self
    }

    /// A ControlNet, for requests with a [control picture](crate::Request::control_image).
    pub fn control_net(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::ControlNet, source.into())
    }

    /// An IP-Adapter, for requests with a [picture as a prompt](crate::Request::ip_adapter_image).
    /// It needs its [image encoder](Self::clip_vision).
    pub fn ip_adapter(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::IpAdapter, source.into())
    }

    /// The CLIP image encoder that the IP-Adapter, or Wan 2.1 for pictures, was trained with.
    pub fn clip_vision(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::ClipVision, source.into())
    }

    /// A tiny autoencoder, which stands in for the VAE and makes
    /// [previews](crate::Request::previews). It is several times faster, and loses fine detail.
    pub fn taesd(self, source: impl Into<ModelSource>) -> Self {
        self.part(Part::Taesd, source.into())
    }

    /// Keeps the TAESD for previews, and the VAE for the finished pictures.
    pub fn taesd_preview_only(mut self, only: bool) -> Self {
        self.pipeline.taesd_preview_only = only;
        self
    }

    /// The folder whose files, and whose subfolders' files, a prompt may name as `<lora:name:0.8>`.
    pub fn lora_model_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.pipeline.loras = Some(AdapterFolder(folder.into()));
        self
    }

    /// The folder of textual inversions. A file's name, as a word in a prompt, stands for its
    /// learned tokens.
    pub fn embd_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.pipeline.inversions = Some(AdapterFolder(folder.into()));
        self
    }

    fn part(mut self, part: Part, source: ModelSource) -> Self {
        self.parts.retain(|(named, _)| *named != part);
        self.parts.push((part, source));
        self
    }

    /// Prompts that [`Engine::bake`] has encoded. The engine then needs no text encoder, and
    /// takes only those prompts.
    pub fn baked(self, source: impl Into<ModelSource>) -> Self {
        Self {
            baked: Some(source.into()),
            ..self
        }
    }

    /// A Marigold appearance model, for a [texture](Engine::texture)'s albedo, roughness and metallic
    /// in place of the built-in surface network. It shares the engine's threads and memory budget.
    pub fn materials_model(self, source: impl Into<ModelSource>) -> Self {
        Self {
            materials: Some(source.into()),
            ..self
        }
    }

    /// A Marigold normals model, for a texture's height, normals and occlusion in the same way.
    pub fn normals_model(self, source: impl Into<ModelSource>) -> Self {
        Self {
            normals: Some(source.into()),
            ..self
        }
    }

    /// A Marigold depth model, in place of a normals model.
    pub fn depth_model(self, source: impl Into<ModelSource>) -> Self {
        Self {
            depth: Some(source.into()),
            ..self
        }
    }

    /// Checks every prompt against a word list, and every generated picture, preview and frame with a
    /// classifier before it is handed over. What is blocked gives [`Error::Blocked`](crate::Error::Blocked).
    pub fn filter(self, filter: impl Into<Filter>) -> Self {
        Self {
            filter: Some(filter.into()),
            ..self
        }
    }

    /// Where modules run: one name from [`devices`](crate::devices), or pairs such as
    /// `vae=cpu,diffusion=cuda0&cuda1`. The planner places those that are left out.
    pub fn backend(mut self, placement: impl Into<String>) -> Self {
        self.placement.backend = placement.into();
        self
    }

    /// Where modules' weights are kept, in the same form: where they run, on `cpu`, or on `disk`.
    pub fn params_backend(mut self, placement: impl Into<String>) -> Self {
        self.placement.params_backend = placement.into();
        self
    }

    /// The memory budget in GiB: one number for every GPU, or pairs such as `cuda0=8,cpu=1.5`. A
    /// negative number is what to leave free. At least 512 MiB of each GPU is always left.
    pub fn max_vram(mut self, budget: impl Into<String>) -> Self {
        self.placement.max_vram = budget.into();
        self
    }

    /// Passes the weights that are kept on `cpu` or `disk` through the device layer by layer. With
    /// no [`params_backend`](Self::params_backend), that is all but the VAE's.
    pub fn stream_layers(mut self, streams: bool) -> Self {
        self.placement.stream_layers = streams;
        self
    }

    /// Has CFG run the prompt and the negative prompt in turn, and not as one batch. That halves
    /// the denoiser's activations, and can change rounding. By default it does so only when memory
    /// is short.
    pub fn sequential_cfg(mut self, sequential: bool) -> Self {
        self.placement.sequential_cfg = sequential;
        self
    }

    /// Brings in the weights that are to stay as the engine loads, and not when a request first
    /// needs them.
    pub fn eager_load(mut self, eager: bool) -> Self {
        self.eager_load = eager;
        self
    }

    /// With `false`, weights are copied into memory as they load and their files are let go, but
    /// for those on `disk`.
    pub fn mmap(mut self, mapped: bool) -> Self {
        self.mmap = mapped;
        self
    }

    /// The request that must fit before any weight is read, and that an eager load is for. Without
    /// one, the smallest must.
    pub fn planned_for(mut self, request: Request) -> Self {
        self.planned_request = Some(request);
        self
    }

    /// Has [loading](Self::spawn) keep to `budget` from its start. The engine's jobs have
    /// [their own](Engine::paced).
    pub fn paced(self, budget: FrameBudget) -> Self {
        Self { budget, ..self }
    }

    /// Runs on a renderer's own wgpu device.
    #[cfg(feature = "wgpu")]
    pub fn wgpu_host(mut self, host: crate::WgpuHost) -> Self {
        self.placement.wgpu_host = Some(host);
        self
    }

    /// Runs on a host's own CUDA context.
    #[cfg(feature = "cuda")]
    pub fn cuda_host(mut self, host: crate::CudaHost) -> Self {
        self.placement.cuda_host = Some(host);
        self
    }

    /// Runs on a host's own candle device, through candle's own ops.
    ///
    /// A CUDA device needs this crate's Cargo feature `candle-cuda`, and a Metal device `metal`.
    ///
    /// ```
    /// # #[cfg(feature = "demo")] {
    /// use rushlight::candle_core::Device;
    /// use rushlight::{Engine, ModelSource};
    ///
    /// let engine = Engine::builder(ModelSource::demo()).candle_device(Device::Cpu).build()?;
    /// assert_eq!(engine.device().name, "candle");
    /// # }
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    pub fn candle_device(mut self, device: candle_core::Device) -> Self {
        self.placement.candle_device = Some(device);
        self
    }

    /// With `false`, wgpu does without cooperative matrices even on a GPU that has them.
    pub fn cooperative_matrices(mut self, cooperative: bool) -> Self {
        self.placement.executor.cooperative_matrices = cooperative;
        self
    }

    /// Runs dense linear layers on a CUDA GPU through NVIDIA's cuBLASLt, if that is installed.
    pub fn cublas(mut self, cublas: bool) -> Self {
        self.placement.executor.cublas = cublas;
        self
    }

    /// How long one request may spend on timing a GPU's kernels for shapes that are new to it. The
    /// default is two seconds. It never changes a picture, and never happens within a frame budget.
    pub fn autotune(mut self, limit: Duration) -> Self {
        self.placement.executor.autotune = Some(limit);
        self
    }

    /// The folder for the GPUs' self-check verdicts and timings. The default is `RUSHLIGHT_CACHE`,
    /// or else `rushlight` in the user's cache folder.
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.placement.executor.cache_dir = Some(folder.into());
        self
    }

    /// The number of threads that compute, from 1 to 1,024. It does not change the picture. The
    /// default leaves a quarter of the cores to the host.
    pub fn threads(self, threads: usize) -> Self {
        Self {
            threads: Some(threads),
            ..self
        }
    }

    /// The precision of the weights. By default they stay as they are stored.
    pub fn weight_type(self, weight_type: WeightType) -> Self {
        Self {
            weight_type: Some(weight_type),
            ..self
        }
    }

    /// What the denoiser predicts, for a file that does not say or says wrongly.
    pub fn prediction(self, prediction: Prediction) -> Self {
        Self {
            prediction: Some(prediction),
            ..self
        }
    }

    /// Always runs the VAE in tiles. By default it is tiled only when memory is short.
    pub fn vae_tiling(mut self, tiling: Tiling) -> Self {
        self.pipeline.tiling = Some(tiling);
        self
    }

    /// Always decodes video in tiles of time. By default LTX-Video's is cut only when memory is short.
    /// Wan's VAE runs a few frames at a time by itself, and takes these only together with
    /// [spatial tiles](Self::vae_tiling).
    pub fn temporal_tiling(mut self, tiling: TemporalTiling) -> Self {
        self.pipeline.temporal_tiling = Some(tiling);
        self
    }

    /// Times each op on a GPU too, for [`Report::ops`](crate::Report::ops), which slows it. The CPU
    /// always does.
    pub fn profiled(mut self, profiled: bool) -> Self {
        self.placement.executor.profiled = profiled;
        self
    }
}
