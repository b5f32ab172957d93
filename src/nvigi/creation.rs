//! From creation parameters to a warm engine.

use std::sync::Arc;

use image::RgbImage;
use strum::IntoEnumIterator;

use super::abi::{Base, CommonCreationParameters, SDCreationParameters, VaeTiling};
use super::cards::Card;
use super::instance::Instance;
use super::plugins::Plugin;
use super::{Outcome, chain, invalid, lending};
use crate::{DeviceInfo, DeviceKind, Engine, EngineBuilder, MaterialRequest, Mode, Request, Task, Tiling};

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

/// A budget without its figures for the cards of other plugins, which a host may list for whichever it gets.
pub fn budget(kind: DeviceKind, figures: &str, backend: &str) -> String {
    let is_for_another = |figure: &&str| {
        let name = figure.split_once('=').map(|(name, _)| name.trim().to_lowercase());
        let others = DeviceKind::iter()
            .filter(|&other| other != kind && other != DeviceKind::Cpu)
            .map(|other| other.to_string());
        name.is_some_and(|name| {
            others.into_iter().any(|other| name.starts_with(&other) && !backend.to_lowercase().contains(&other))
        })
    };
    figures.split(',').filter(|figure| !is_for_another(figure)).collect::<Vec<_>>().join(",")
}

/// What the creation parameters say.
pub struct Settings {
    pub card: Card,
    builder: EngineBuilder,
    pub size: (u32, u32),
    pub backend: String,
}

impl Settings {
    pub unsafe fn read(plugin: &Plugin, chain: *const Base) -> Outcome<Self> {
        // SAFETY: the chain is the host's.
        unsafe {
            let (common, sd) = (common(chain)?, chain::find::<SDCreationParameters>(chain).unwrap_or_default());
            let size = (count("width", sd.width)?, count("height", sd.height)?);
            Request::new("").size(size.0, size.1).validate()?;
            let (card, backend) =
                (Card::named(plugin.kind, &common)?, chain::text("backend", sd.backend)?.unwrap_or_default());
            let threads = |asked: i32| if asked == -1 { DeviceInfo::cpu().cores } else { asked.max(1) as usize };
            let megabytes =
                Some(common.vram_budget_mb).filter(|&megabytes| megabytes < 1 << 29 && plugin.kind != DeviceKind::Cpu);
            let derived = megabytes.map(|megabytes| (megabytes as f64 / 1024.0).to_string()).unwrap_or_default();
            let figures =
                chain::text("maxVRAM", sd.max_vram)?.filter(|figures| !figures.is_empty()).unwrap_or(&derived);
            let mut builder = (card.builder()?.threads(threads(sd.n_threads).max(threads(common.num_threads))))
                .params_backend(chain::text("paramsBackend", sd.params_backend)?.unwrap_or_default())
                .max_vram(budget(plugin.kind, figures, backend))
                .stream_layers(sd.stream_layers != 0)
                .eager_load(sd.eager_load != 0)
                .mmap(sd.enable_mmap != 0);
            if sd.vae_tiling.enabled != 0 {
                builder = builder.vae_tiling(tiling(sd.vae_tiling));
            }
            Ok(Self { card, builder, size, backend: backend.into() })
        }
    }

    /// The builder, with `device` for the modules that the host does not place.
    pub fn placed(&self, device: Option<&str>) -> EngineBuilder {
        self.builder.clone().backend(format!("{},{}", device.unwrap_or_default(), self.backend))
    }
}

pub unsafe fn create(plugin: &'static Plugin, chain: *const Base) -> Outcome<Arc<Instance>> {
    // SAFETY: the chain is the host's.
    let settings = unsafe { Settings::read(plugin, chain) }?;
    let (card, size) = (&settings.card, settings.size);
    if card.is_marigold() {
        blank_materials(size).validate()?;
    }
    // SAFETY: as above.
    let (builder, loan) = unsafe { lending::borrow(plugin, chain, settings.placed(None)) }?;
    let builder = if loan.has_device { builder } else { settings.placed(Some(&plugin.device()?.name)) };
    let engine = builder.planned_for(Request::like(Mode::TextToPicture, size.0, size.1).guidance(1.0)).build()?;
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
    Ok(Instance::new(plugin, engine, settings, loan))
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
