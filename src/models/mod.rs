//! The networks, and the families that tie them together.
//!
//! An [`Engine`](crate::Engine) finds and runs these by itself. They are public for candle users.
//! Each loads from a [`VarBuilder`](candle_nn::VarBuilder) over weights with the names of diffusers
//! or transformers, and runs as plain candle ops on that builder's device and in its dtype. Images
//! and latents are `[batch, channels, height, width]`, and video has its frames before its height.
//! [`sampling`](crate::sampling) samples them.
//!
//! | Family | Denoiser | Text encoders |
//! |---|---|---|
//! | Stable Diffusion 1 and 2, SDXL, Marigold | [`UNet`], [`ControlNet`] | [`Clip`] |
//! | Stable Diffusion 3 and 3.5 | [`Mmdit`] | [`Clip`], [`T5Encoder`] |
//! | FLUX.1 | [`Flux`] | [`Clip`], [`T5Encoder`] |
//! | FLUX.2 Klein | [`Flux2`] | [`Qwen3Encoder`] |
//! | Chroma | [`Chroma`] | [`T5Encoder`] |
//! | Z-Image | [`ZImage`] | Not public |
//! | Qwen-Image | [`QwenImage`] | Not public |
//! | Wan 2.1 and 2.2 | [`Wan`] | [`T5Encoder`] |
//! | LTX-Video | [`Ltx`] | [`T5Encoder`] |
//!
//! Wan and Qwen-Image have a [`WanVae`], and LTX-Video an [`LtxVae`]. Every other family has a
//! [`Vae`], which a [`Taesd`] can stand in for. An [`Upscaler`] enlarges any picture.
//!
//! ```
//! # #[cfg(feature = "demo")] {
//! use rushlight::candle_core::{DType, Device, Tensor};
//! use rushlight::candle_nn::VarBuilder;
//! use rushlight::models::{Vae, VaeConfig};
//!
//! let json = std::fs::read_to_string("assets/demo/textures/vae/config.json")?;
//! let file = std::fs::read("assets/demo/textures/vae/diffusion_pytorch_model.safetensors")?;
//! let weights = VarBuilder::from_buffered_safetensors(file, DType::F32, &Device::Cpu)?;
//! let vae = Vae::new(&VaeConfig::from_json(&json)?, &weights)?;
//! let pixels = vae.decode(&Tensor::zeros((1, 4, 8, 8), DType::F32, &Device::Cpu)?)?;
//! assert_eq!(pixels.dims(), [1, 3, 64, 64]);
//! # }
//! # Ok::<(), anyhow::Error>(())
//! ```

mod autoencoder;
mod blocks;
mod chroma;
mod classifier;
mod clip;
mod clip_encoder;
mod conditioning;
mod config;
mod control_net;
mod control_union;
mod controlled_unet;
mod defaults;
mod denoiser;
mod dit;
mod eager;
mod embeddings;
mod families;
mod feature_cache;
mod flux;
mod flux2;
mod ip_adapter;
mod latent_scaling;
mod ltx;
mod ltx_vae;
mod mmdit;
mod model;
mod qwen;
mod qwen_encoder;
mod qwen_image;
mod qwen_vision;
mod step_cache;
mod surface;
mod t5;
mod taesd;
#[cfg(test)]
mod tests;
mod unet;
mod unet_blocks;
mod unet_config;
mod upscaler;
mod vae;
mod video_blocks;
mod video_resampling;
mod video_vae;
mod vit;
mod wan;
mod wan_vae;
mod workload;
mod z_image;

pub use chroma::Chroma;
pub use clip::{Clip, ClipConfig};
pub use control_net::ControlNet;
pub use control_union::ControlType;
pub use defaults::Task;
pub use flux::Flux;
pub use flux2::Flux2;
pub use ltx::Ltx;
pub use ltx_vae::LtxVae;
pub use mmdit::Mmdit;
pub use qwen::Qwen3Encoder;
pub use qwen_image::QwenImage;
pub use t5::T5Encoder;
pub use taesd::Taesd;
pub use unet::UNet;
pub use unet_config::UNetConfig;
pub use upscaler::Upscaler;
pub use vae::{Vae, VaeConfig};
pub use wan::Wan;
pub use wan_vae::WanVae;
pub use workload::Workload;
pub use z_image::ZImage;

pub(crate) use autoencoder::{Autoencoder, Direction};
pub(crate) use classifier::{Classifier, Scores};
pub(crate) use conditioning::{Branch, Conditioning, Control, DenoiserInputs, ImagePrompt};
pub(crate) use defaults::{Concat, Defaults, StartFrame, VideoDefaults};
pub(crate) use denoiser::Denoiser;
pub(crate) use families::{family_name, load, load_each_network};
pub(crate) use model::Model;
pub(crate) use qwen_vision::TOKEN_PIXELS;
pub(crate) use step_cache::Reuse;
pub(crate) use surface::{SurfaceNetwork, SurfaceOutput};
pub(crate) use upscaler::UpscalerGraphs;
pub(crate) use workload::SyntheticStep;
