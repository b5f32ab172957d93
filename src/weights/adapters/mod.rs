//! Files that adjust a model: LoRAs and their kin, Control LoRAs, and textual inversions.

mod change;
mod control_lora;
mod factor;
mod folder;
mod lora;
mod lora_set;
mod names;
mod peft;
mod textual_inversion;

pub(crate) use control_lora::ControlLora;
pub(crate) use folder::{AdapterFiles, AdapterFolder};
pub(crate) use lora::Lora;
pub(crate) use lora_set::{LoraSet, LoraStrength};
pub(crate) use textual_inversion::TextualInversion;
