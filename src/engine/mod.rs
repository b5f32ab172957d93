//! The public face: an engine, how it is built, its jobs and their results.

mod adapters;
mod batch;
mod builder;
mod core;
mod doctor;
mod handle;
mod info;
mod job;
mod load;
mod loaded;
mod maps;
mod open;
mod output;
mod runner;
mod stored_options;
mod texture;
mod texture_cost;
mod video;
mod weight_type;
mod worker;

pub use builder::EngineBuilder;
pub use doctor::{DeviceCheck, Doctor, Timing};
pub use handle::Engine;
pub use info::{ModelInfo, PartInfo};
pub use job::Job;
pub use maps::MaterialMaps;
pub use output::{Output, Report, Upscaled};
pub use video::Video;
pub use weight_type::WeightType;
