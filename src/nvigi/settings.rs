//! Translating creation parameters to an engine builder.

use strum::IntoEnumIterator;

use super::abi::{CommonCreationParameters, SDCreationParameters, VaeTiling};
use super::chain::{self, non_negative};
use super::error::{Result, invalid_parameter};
use super::model_card::ModelCard;
use super::repository;
use super::typed::Base;
use crate::{DeviceInfo, DeviceKind, EngineBuilder, Request, Tiling, WeightType};

/// A `vramBudgetMB` from here up means no budget.
const UNLIMITED_VRAM_MB: usize = 1 << 29;

/// What a host's creation parameters ask for.
pub struct CreationSettings {
    pub card: ModelCard,
    pub width: u32,
    pub height: u32,
    /// The host's `backend` string.
    pub backend: String,
    builder: EngineBuilder,
}

impl CreationSettings {
    pub unsafe fn read(kind: DeviceKind, chain: *const Base) -> Result<Self> {
        // SAFETY: the chain and its strings are the host's.
        unsafe {
            let common = common_parameters(chain)?;
            let sd = chain::find::<SDCreationParameters>(chain).unwrap_or_default();
            let width = non_negative("width", sd.width)?;
            let height = non_negative("height", sd.height)?;
            Request::new("").size(width, height).validate()?;

            let card = repository::find_card(kind, &common)?;
            let backend = chain::string("backend", sd.backend)?.unwrap_or_default();
            let max_vram = match chain::string("maxVRAM", sd.max_vram)? {
                Some(max_vram) => max_vram.to_owned(),
                None => max_vram_from_megabytes(kind, common.vram_budget_mb),
            };
            let threads = thread_count(sd.n_threads).max(thread_count(common.num_threads));

            let builder = card.builder()?;
            let params_backend = chain::string("paramsBackend", sd.params_backend)?;
            let mut builder = builder
                .threads(threads)
                .params_backend(params_backend.unwrap_or_default())
                .max_vram(filter_max_vram(kind, &max_vram, backend))
                .stream_layers(sd.stream_layers != 0)
                .eager_load(sd.eager_load != 0)
                .mmap(sd.enable_mmap != 0);
            if sd.flash_attention == 0 {
                // Every device has the fused kernels. What a host can gain without them is
                // precision.
                tracing::warn!("flashAttention is off, so all arithmetic is f32, which is slower");
                builder = builder.weight_type(WeightType::F32);
            }
            if sd.vae_tiling.enabled != 0 {
                builder = builder.vae_tiling(tiling(&sd.vae_tiling));
            }
            let pairs = chain::string("extraTilingArgs", sd.vae_tiling.extra_tiling_args)?;
            let temporal_tiling = pairs.unwrap_or_default().parse()?;
            if sd.vae_tiling.temporal_tiling != 0 {
                builder = builder.temporal_tiling(temporal_tiling);
            } else if pairs.is_some() {
                tracing::warn!("extraTilingArgs has no effect without temporalTiling");
            }
            Ok(Self {
                card,
                width,
                height,
                backend: backend.into(),
                builder,
            })
        }
    }

    /// The builder, with `default_device` for the modules that the host does not place.
    pub fn builder(&self, default_device: Option<&str>) -> EngineBuilder {
        let backend = format!("{},{}", default_device.unwrap_or_default(), self.backend);
        self.builder.clone().backend(backend)
    }
}

pub unsafe fn common_parameters(chain: *const Base) -> Result<CommonCreationParameters> {
    // SAFETY: the chain is the host's.
    let common = unsafe { chain::find(chain) };
    common.ok_or_else(|| invalid_parameter("no CommonCreationParameters is chained"))
}

/// Removes the `maxVRAM` entries for other plugins' GPUs, unless `backend` uses them. A host may
/// list budgets for every API, and pass the same string to whichever plugin it gets.
pub fn filter_max_vram(kind: DeviceKind, max_vram: &str, backend: &str) -> String {
    let backend = backend.to_lowercase();
    let unused_apis: Vec<String> = DeviceKind::iter()
        .filter(|&other| other != kind && other != DeviceKind::Cpu)
        .map(|other| other.to_string())
        .filter(|api| !backend.contains(api))
        .collect();

    let mut entries = Vec::new();
    for entry in max_vram.split(',') {
        if let Some((device, _)) = entry.split_once('=') {
            let device = device.trim().to_lowercase();
            if unused_apis.iter().any(|api| device.starts_with(api)) {
                continue;
            }
        }
        entries.push(entry);
    }
    entries.join(",")
}

/// `vramBudgetMB` in GiB, or an empty string for no budget.
fn max_vram_from_megabytes(kind: DeviceKind, megabytes: usize) -> String {
    if kind == DeviceKind::Cpu || megabytes >= UNLIMITED_VRAM_MB {
        return String::new();
    }
    (megabytes as f64 / 1024.0).to_string()
}

fn thread_count(requested: i32) -> usize {
    match requested {
        -1 => DeviceInfo::cpu().cores,
        _ => requested.max(1) as usize,
    }
}

fn tiling(host: &VaeTiling) -> Tiling {
    let width = host.tile_size_x.max(0) as u32;
    let height = host.tile_size_y.max(0) as u32;
    Tiling::default()
        .size(width, height)
        .relative_size(host.relative_size_x.max(0.0), host.relative_size_y.max(0.0))
        .overlap(host.target_overlap.clamp(0.0, 0.5))
}
