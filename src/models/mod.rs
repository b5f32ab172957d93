//! The networks, and the families that tie them together.
//!
//! An [`Engine`](crate::Engine) finds and runs these by itself. They are public for candle users: each
//! loads from a [`VarBuilder`](candle_nn::VarBuilder) over weights with diffusers' names, and runs as plain
//! candle operations on that builder's device, in candle's `[batch, channels, height, width]` layout.
//!
//! ```
//! # #[cfg(feature = "demo")] {
//! use rushlight::candle_core::{DType, Device, Tensor};
//! use rushlight::candle_nn::VarBuilder;
//! use rushlight::models::{Vae, VaeConfig};
//!
//! let config = VaeConfig::from_json(&std::fs::read_to_string("assets/demo/textures/vae/config.json")?)?;
//! let file = std::fs::read("assets/demo/textures/vae/diffusion_pytorch_model.safetensors")?;
//! let vae = Vae::new(&config, &VarBuilder::from_buffered_safetensors(file, DType::F32, &Device::Cpu)?)?;
//! let pixels = vae.decode(&Tensor::zeros((1, 4, 8, 8), DType::F32, &Device::Cpu)?)?;
//! assert_eq!(pixels.dims(), [1, 3, 64, 64]);
//! # }
//! # Ok::<(), anyhow::Error>(())
//! ```

mod blocks;
mod clip;
mod clip_encoder;
mod codec;
mod config;
mod control_net;
mod families;
mod flux;
mod joint;
mod mmdit;
mod model;
mod qwen3;
mod t5;
mod taesd;
#[cfg(test)]
mod tests;
mod unet;
mod unet_blocks;
mod unet_config;
mod vae;

pub use clip::{Clip, ClipConfig};
pub(crate) use codec::{Codec, Coder};
pub(crate) use families::{family, load, visit};
pub use model::Task;
pub(crate) use model::{Condition, Defaults, Denoiser, Guides, Model, Predictor, TextEncoder};
pub use unet::UNet;
pub use unet_config::UNetConfig;
pub use vae::{Vae, VaeConfig};
