//! The exports that rushlight adds to NVIGI: ticking, status, the memory budget, and the planner.

use std::sync::LazyLock;
use std::time::Duration;

use super::abi::{
    CStrPtr, CharArray, DeviceFit, IRushlight, InferenceInstance, PluginId, ResultCode,
    RushlightFit, RushlightStatus,
};
use super::chain;
use super::error::{Result, invalid_parameter};
use super::guard::guard;
use super::plugins::Plugin;
use super::registry::find_instance;
use super::settings::{CreationSettings, filter_max_vram};
use super::sync::lock;
use super::typed::Base;
use super::{status, video};
use crate::{Fit, Mode, Request};

/// Indexed by `RushlightMode`.
const MODES: [Mode; 3] = [
    Mode::TextToPicture,
    Mode::PictureToPicture,
    Mode::Controlled,
];

/// The exports again, for a host that reaches the library only through another core.
pub static INTERFACE: LazyLock<IRushlight> = LazyLock::new(|| IRushlight {
    tick: Some(tick),
    get_status: Some(get_status),
    get_last_error: Some(get_last_error),
    set_max_vram: Some(set_max_vram),
    fit: Some(fit),
    ..Default::default()
});

#[unsafe(export_name = "rushlightGetStatus")]
unsafe extern "C" fn get_status(
    instance: *const InferenceInstance,
    out: *mut RushlightStatus,
) -> ResultCode {
    // SAFETY: the struct is the host's.
    guard("rushlightGetStatus", || unsafe {
        let instance = find_instance(instance)?;
        if chain::cast::<RushlightStatus>(out.cast()).is_none() {
            return Err(invalid_parameter(
                "the status is null, or not a RushlightStatus",
            ));
        }
        *out = RushlightStatus {
            base: (*out).base,
            ..instance.evaluator.status.get()
        };
        Ok(ResultCode::Ok)
    })
}

#[unsafe(export_name = "rushlightGetLastError")]
extern "C" fn get_last_error() -> CStrPtr {
    status::last_error()
}

#[unsafe(export_name = "rushlightTick")]
extern "C" fn tick(instance: *const InferenceInstance, microseconds: u32) -> ResultCode {
    guard("rushlightTick", || {
        let instance = find_instance(instance)?;
        let slice = Duration::from_micros(microseconds.into());
        lock(&instance.model.active_budget).tick(slice);
        Ok(ResultCode::Ok)
    })
}

#[unsafe(export_name = "rushlightSetMaxVRAM")]
unsafe extern "C" fn set_max_vram(
    instance: *const InferenceInstance,
    max_vram: CStrPtr,
) -> ResultCode {
    guard("rushlightSetMaxVRAM", || {
        let instance = find_instance(instance)?;
        // SAFETY: the string is the host's.
        let max_vram = unsafe { chain::string("the budget", max_vram) }?.unwrap_or_default();
        let max_vram = filter_max_vram(instance.plugin.kind, max_vram, &instance.model.backend);
        instance.model.engine.set_max_vram(&max_vram)?;
        Ok(ResultCode::Ok)
    })
}

#[unsafe(export_name = "rushlightFit")]
unsafe extern "C" fn fit(
    id: PluginId,
    parameters: *const Base,
    query: *mut RushlightFit,
) -> ResultCode {
    // SAFETY: the pointers are the host's.
    guard("rushlightFit", || unsafe {
        if chain::cast::<RushlightFit>(query.cast()).is_none() {
            return Err(invalid_parameter(
                "the query is null, or not a RushlightFit",
            ));
        }
        let query = &mut *query;
        let fit = run_planner(id, parameters, query)?;
        write_fit(&fit, query);
        fit.check()?;
        Ok(ResultCode::Ok)
    })
}

unsafe fn run_planner(id: PluginId, parameters: *const Base, query: &RushlightFit) -> Result<Fit> {
    let Some(plugin) = Plugin::find(id) else {
        return Err(invalid_parameter("there is no such plugin"));
    };
    let Some(&mode) = MODES.get(query.mode as usize) else {
        return Err(invalid_parameter(format!(
            "RushlightMode has no value {}",
            query.mode
        )));
    };
    // SAFETY: the chain is the host's.
    let settings = unsafe { CreationSettings::read(plugin.kind, parameters) }?;
    // SAFETY: the string is the host's.
    let devices = unsafe { chain::string("devices", query.devices) }?;
    let request = Request::like(mode, settings.width, settings.height).guidance(query.cfg_scale);
    // SAFETY: the chain is the host's, with all that it points to.
    let request = match unsafe { chain::find(parameters) } {
        // SAFETY: as above.
        Some(parameters) => unsafe { video::apply(&parameters, request) }?,
        None => request.frames(1),
    };
    let job = match devices {
        Some(devices) => settings.builder(None).fit_on(devices, request),
        None => {
            let device = plugin.best_device()?;
            settings.builder(Some(&device.name)).fit(request)
        }
    };
    Ok(job.wait()?)
}

fn write_fit(fit: &Fit, out: &mut RushlightFit) {
    out.fits = fit.fits.into();
    out.stream_layers = fit.modules.iter().any(|module| module.streamed).into();
    out.temporal_tiling = fit.temporal_tiling.into();
    out.vae_tile_size = fit.vae_tile_size.unwrap_or(0);
    out.backend = CharArray::truncated(flag_value(&fit.args, "--backend"));
    out.params_backend = CharArray::truncated(flag_value(&fit.args, "--params-backend"));
    out.num_devices = fit.devices.len().min(out.devices_used.len()) as u32;
    for (entry, device) in out.devices_used.iter_mut().zip(&fit.devices) {
        *entry = DeviceFit {
            name: CharArray::truncated(&device.name),
            peak_bytes: device.peak_bytes,
            budget_bytes: device.budget_bytes,
        };
    }
}

/// The argument after `flag`, or an empty string.
fn flag_value<'a>(args: &'a [String], flag: &str) -> &'a str {
    let mut from_flag = args.iter().skip_while(|arg| *arg != flag);
    from_flag.nth(1).map_or("", String::as_str)
}
