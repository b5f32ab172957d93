//! The functions that NVIDIA's interfaces have no place for: ticking, the memory budget, and the planner.

use std::time::Duration;

use super::abi::{Base, Code, InferenceInstance, PluginId, RushlightFit, Text};
use super::plugins::{PLUGINS, instance_at};
use super::{chain, creation, guard, invalid, lock};
use crate::{Mode, Request};

#[unsafe(export_name = "rushlightTick")]
extern "C" fn tick(instance: *const InferenceInstance, microseconds: u32) -> Code {
    guard("rushlightTick", || {
        lock(&instance_at(instance)?.budget).tick(Duration::from_micros(microseconds.into()));
        Ok(Code::Ok)
    })
}

#[unsafe(export_name = "rushlightSetMaxVRAM")]
unsafe extern "C" fn set_max_vram(instance: *const InferenceInstance, budget: Text) -> Code {
    guard("rushlightSetMaxVRAM", || {
        // SAFETY: the text is the host's.
        let (instance, budget) = (instance_at(instance)?, unsafe { chain::text("the budget", budget) }?);
        instance.engine.set_max_vram(&creation::budget(
            instance.plugin.kind,
            budget.unwrap_or_default(),
            &instance.backend,
        ))?;
        Ok(Code::Ok)
    })
}

/// Copies as much as fits, and ends it with a zero byte.
fn put(text: &str, to: &mut [u8]) {
    to.fill(0);
    to.iter_mut().rev().skip(1).rev().zip(text.bytes()).for_each(|(to, byte)| *to = byte);
}

#[unsafe(export_name = "rushlightFit")]
unsafe extern "C" fn fit(id: PluginId, parameters: *const Base, query: *mut RushlightFit) -> Code {
    // SAFETY: the pointers are the host's.
    guard("rushlightFit", || unsafe {
        chain::cast::<RushlightFit>(query.cast()).ok_or_else(|| invalid("the query is null, or not a RushlightFit"))?;
        let (query, plugin) = (
            &mut *query,
            PLUGINS.iter().find(|plugin| plugin.id.id == id.id).ok_or_else(|| invalid("there is no such plugin"))?,
        );
        let modes = [Mode::TextToPicture, Mode::PictureToPicture, Mode::Controlled];
        let mode = *modes
            .get(query.mode as usize)
            .ok_or_else(|| invalid(format!("RushlightMode has no value {}", query.mode)))?;
        let (settings, devices) =
            (creation::Settings::read(plugin, parameters)?, chain::text("devices", query.devices)?);
        let request = Request::like(mode, settings.size.0, settings.size.1).guidance(query.cfg_scale);
        let fit = match devices {
            Some(devices) => settings.placed(None).fit_on(devices, request),
            None => settings.placed(Some(&plugin.device()?.name)).fit(request),
        };
        let fit = fit.wait()?;
        let after = |flag: &str| fit.args.iter().skip_while(|word| *word != flag).nth(1).map_or("", String::as_str);
        put(after("--backend"), query.backend.0.as_flattened_mut());
        put(after("--params-backend"), query.params_backend.0.as_flattened_mut());
        (query.fits, query.stream_layers) = (fit.fits.into(), fit.modules.iter().any(|module| module.streamed).into());
        (query.vae_tile_size, query.num_devices) =
            (fit.vae_tile_size.unwrap_or(0), fit.devices.len().min(query.devices_used.len()) as u32);
        for (to, device) in query.devices_used.iter_mut().zip(&fit.devices) {
            put(&device.name, &mut to.name);
            (to.peak_bytes, to.budget_bytes) = (device.peak_bytes, device.budget_bytes);
        }
        Ok(fit.check().map(|()| Code::Ok)?)
    })
}
