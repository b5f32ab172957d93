//! The stages of a request: encode the text and any images, denoise, decode.
//!
//! The fit planner runs this same code on a [dry run](crate::plan::DryRun), where it binds every
//! graph and skips the work on pixels and latents.

mod compatibility;
mod denoise;
mod estimate;
mod generate;
mod hires;
mod inputs;
mod limits;
mod mask;
mod material_request;
mod pixels;
mod prepare;
mod prompt_cache;
mod prompts;
mod request;
mod request_pictures;
mod settings;
mod stages;
mod step_cache;
#[cfg(test)]
mod tests;
mod texture;
mod tiled_vae;
mod tiling;
mod validate;

pub use generate::DEFAULTS_LOG_TARGET;
pub use hires::Hires;
pub use material_request::MaterialRequest;
pub use request::{Mode, Request};
pub use settings::Settings;
pub use step_cache::StepCache;
pub use texture::TextureRequest;
pub use tiling::Tiling;

pub(crate) use estimate::Maps;
pub(crate) use limits::{MAX_STEPS, in_range};
pub(crate) use prompt_cache::PromptCache;
pub(crate) use prompts::{Inversions, PromptSchedule};
pub(crate) use stages::Pipeline;
