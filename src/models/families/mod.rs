//! The families of models. Each ties networks, a noise model and defaults together, in one file and
//! one row of the table.

mod chroma;
mod flux1;
mod klein;
mod ltx;
mod marigold;
mod qwen_image;
mod scheduler_config;
mod sd1;
mod sd2;
mod sd3;
mod sdxl;
mod table;
mod unet_family;
mod unet_noise;
mod variant;
mod wan;
mod z_image;

pub(crate) use table::{family_name, load, load_each_network};
