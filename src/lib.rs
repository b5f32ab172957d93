//! A fast diffusion engine for games and apps.
//!
//! An [`Engine`] holds a model. Give it a [`Request`], and either wait for the [`Output`] or take a
//! [`Job`] that runs in the background.
//!
//! ```
//! # #[cfg(feature = "demo")] {
//! use rushlight::{Engine, ModelSource, Request};
//!
//! // A path, or "owner/name" on the hub, names any other model.
//! let engine = Engine::builder(ModelSource::demo()).build()?;
//! let request = Request::new("mossy cobblestone").steps(4).seed(7);
//! let output = engine.generate(&request)?; // blocks
//! assert_eq!(output.image().width(), 256);
//!
//! let mut job = engine.spawn(request); // returns at once; dropping the job cancels it
//! let done = loop {
//!     if let Some(done) = job.poll() {
//!         break done?;
//!     }
//!     # std::thread::sleep(std::time::Duration::from_millis(5));
//!     // Draw a frame.
//! };
//! assert_eq!(done.image(), output.image());
//! # }
//! # Ok::<(), rushlight::Error>(())
//! ```

mod destination;
mod engine;
mod error;
mod exec;
mod filter;
#[cfg(fuzzing)]
mod fuzz;
#[cfg(test)]
mod golden;
mod material;
pub mod models;
#[cfg(feature = "nvigi")]
#[allow(unsafe_code, reason = "the C ABI")]
mod nvigi;
mod ops;
mod options;
mod pace;
mod parameters;
pub mod picture;
mod pipeline;
mod placement;
mod plan;
mod progress;
pub mod sampling;
mod text;
mod text_file;
mod video;
mod weights;

pub use engine::{
    DeviceCheck, Doctor, Engine, EngineBuilder, Job, MaterialMaps, ModelInfo, Output, PartInfo,
    Report, Timing, Upscaled, Video, WeightType,
};
pub use error::{Error, Result};
#[cfg(feature = "cuda")]
pub use exec::cuda::CudaHost;
#[cfg(feature = "wgpu")]
pub use exec::wgpu::WgpuHost;
pub use exec::{Created, KernelCheck, OpTime, StepCost};
pub use filter::{Blocked, Filter};
pub use material::{
    Compression, MapFormat, MapTexture, Material, MaterialInfo, MaterialTextures, Preset,
    TextureFormat,
};
pub use models::{ControlType, Task, Workload};
pub use pace::{FrameBudget, Scheduling};
pub use parameters::{Parameters, PictureRole};
pub use pipeline::{
    DEFAULTS_LOG_TARGET, HighNoise, Hires, HiresUpscaler, Margins, MaterialRequest, Mode, Request,
    Settings, StepCache, StepSettings, TemporalTiling, TextureRequest, Tiling, UpscaleRequest,
    VideoSettings,
};
pub use placement::{DeviceFit, DeviceInfo, DeviceKind, Fit, ModuleFit, devices};
pub use progress::{Progress, Stage};
pub use sampling::{Prediction, Rng, Sampler, Scheduler};
pub use text_file::read_text;
pub use video::{Frame, VideoFormat, VideoWriter};
pub use weights::ModelSource;
#[cfg(feature = "wgpu")]
pub use wgpu;
pub use {candle_core, candle_nn, image};
