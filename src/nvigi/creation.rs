//! From creation parameters to a warm engine.

use std::sync::Arc;

use image::RgbImage;

use super::abi::{Base, CommonCreationParameters, CudaParameters, SDCreationParameters, VaeTiling};
use super::cards::Card;
use super::instance::Instance;
use super::plugins::Plugin;
use super::{Outcome, chain, invalid};
use crate::{DeviceInfo, DeviceKind, Engine, EngineBuilder, MaterialRequest, Request, Task, Tiling};

pub unsafe fn common(chain: *const Base) -> Outcome<CommonCreationParameters> {
    // SAFETY: the chain is the host's.
    unsafe { chain::find(chain) }.ok_or_else(|| invalid("no CommonCreationParameters is chained"))
}

/// A number that may not be negative. The library checks its other limits.
pub fn count(name: &str, value: i32) -> Outcome<u32> {
    value.try_into().map_err(|_| invalid(format!("{name} cannot be {value}")))
}

fn tiling(VaeTiling { tile_size, target_overlap, relative_size, .. }: VaeTiling) -> Tiling {
    let (size, relative) = (tile_size.map(|side| side.max(0) as u32), relative_size.map(|side| side.max(0.0)));
    Tiling::default()
        .size(size[0], size[1])
        .relative_size(relative[0], relative[1])
        .overlap(target_overlap.clamp(0.0, 0.5))
}

/// An engine's settings, and the size of its pictures.
pub unsafe fn settings(plugin: &Plugin, chain: *const Base) -> Outcome<(Card, EngineBuilder, (u32, u32))> {
    // SAFETY: the chain is the host's.
    unsafe {
        let (common, sd) = (common(chain)?, chain::find::<SDCreationParameters>(chain).unwrap_or_default());
        let size = (count("width", sd.width)?, count("height", sd.height)?);
        Request::new("").size(size.0, size.1).validate()?;
        let card = Card::named(plugin.kind, &common)?;
        let threads = |asked: i32| if asked == -1 { DeviceInfo::cpu().cores } else { asked.max(1) as usize };
        let device = match chain::find::<CudaParameters>(chain) {
            Some(cuda) if plugin.kind == DeviceKind::Cuda => format!("cuda{}", cuda.device),
            _ => plugin.device()?.name,
        };
        let mut builder =
            card.builder()?.threads(threads(sd.n_threads).max(threads(common.num_threads))).backend(device);
        if sd.vae_tiling.enabled != 0 {
            builder = builder.vae_tiling(tiling(sd.vae_tiling));
        }
        Ok((card, builder, size))
    }
}

pub unsafe fn create(plugin: &'static Plugin, chain: *const Base) -> Outcome<Arc<Instance>> {
    // SAFETY: the chain is the host's.
    let (card, builder, size) = unsafe { settings(plugin, chain) }?;
    if card.is_marigold() {
        blank_materials(size).validate()?;
    }
    let engine = builder.build()?;
    let model = engine.model();
    if card.is_marigold() != (model.task == Task::Materials) {
        return Err(invalid(format!("the model is {}, which the card's mode is wrong for", model.family)));
    }
    if card.edits() != (model.task == Task::Editing) {
        tracing::warn!("the card's reference_image_editing is wrong for {}, and the model decides", model.family);
    }
    if let Err(why) = warm_up(&engine, size) {
        tracing::warn!("the warm-up failed: {why}");
    }
    Ok(Instance::new(plugin, engine, card, size))
}

fn blank_materials((width, height): (u32, u32)) -> MaterialRequest {
    MaterialRequest::new(RgbImage::new(1, 1)).processing_size(width, height).steps(1)
}

/// One step at the instance's size, which brings in the weights and compiles the kernels.
fn warm_up(engine: &Engine, size: (u32, u32)) -> crate::Result<()> {
    match engine.model().task {
        Task::Materials => engine.materials(&blank_materials(size)).map(drop),
        _ => engine.generate(&Request::new("").size(size.0, size.1).steps(1).guidance(1.0)).map(drop),
    }
}
