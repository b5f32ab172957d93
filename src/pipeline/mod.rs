//! The stages of a request: encode the text and any images, denoise, decode.
//!
//! The fit planner runs this same code on a [dry run](crate::plan::DryRun), where it binds every
//! graph and skips the work on pixels and latents.

mod canvas;
mod compatibility;
mod denoise;
mod estimate;
mod generate;
mod hires;
mod inpaint;
mod inputs;
mod limits;
mod mask;
mod material_request;
mod pixels;
mod prepare;
mod prompt_cache;
mod prompts;
mod region;
mod request;
mod request_mask;
mod request_options;
mod request_parameters;
mod request_pictures;
mod request_seeds;
mod request_video;
mod sample;
mod screen;
mod settings;
mod stages;
mod step_cache;
mod surface;
mod temporal_tiling;
#[cfg(test)]
mod tests;
mod texture;
mod texture_request;
mod tiled_vae;
mod tiled_video;
mod tiling;
mod upscale;
mod upscale_tiles;
mod validate;
mod variation;
mod video;
mod video_settings;

pub use generate::DEFAULTS_LOG_TARGET;
pub use hires::{Hires, HiresUpscaler};
pub use material_request::MaterialRequest;
pub use request::{Mode, Request};
pub use request_mask::Margins;
pub use request_video::HighNoise;
pub use settings::Settings;
pub use step_cache::StepCache;
pub use temporal_tiling::TemporalTiling;
pub use texture_request::TextureRequest;
pub use tiling::Tiling;
pub use upscale::UpscaleRequest;
pub use video_settings::{StepSettings, VideoSettings};

pub(crate) use estimate::Maps;
pub(crate) use limits::{MAX_STEPS, in_range};
pub(crate) use prompt_cache::PromptCache;
pub(crate) use prompts::{Inversions, PromptSchedule};
pub(crate) use request_parameters::{EngineRecord, Recorder};
pub(crate) use screen::PictureFilter;
pub(crate) use stages::Pipeline;
pub(crate) use texture::TexturePlan;
pub(crate) use upscale::MIN_TILE_SIZE as MIN_UPSCALE_TILE_SIZE;
