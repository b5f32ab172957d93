//! This library as NVIGI's core, which serves only the plugins that are built in.

use std::fs::File;
use std::path::Path;
use std::sync::Mutex;

use super::abi::{
    Base, Code, HWI_COMMON_ID, IHWICommon, PluginAndSystemInformation, PluginId, Preferences, SDK_MAGIC, Text, Uid,
};
use super::chain::{self, Typed};
use super::log::{self, Sink};
use super::plugins::{PLUGINS, Plugin};
use super::system::Information;
use super::{Failure, Outcome, guard, invalid, lock, out_of_order, scheduling};

struct Core {
    /// Each load that has not been undone: the plugin, and the interface's type.
    loads: Vec<(&'static Plugin, Uid)>,
    /// The same for `IHWICommon`.
    common_loads: usize,
    _information: Option<Information>,
}

static CORE: Mutex<Option<Core>> = Mutex::new(None);

fn with_core<T>(change: impl FnOnce(&mut Core) -> T) -> Outcome<T> {
    lock(&CORE).as_mut().map(change).ok_or_else(|| out_of_order("nvigiInit has not been called"))
}

fn log_file(folder: &str) -> Outcome<File> {
    let now = time::UtcDateTime::now();
    let name = format!("nvigi_log_{}_{:02}-{:02}-{:02}.txt", now.date(), now.hour(), now.minute(), now.second());
    let opened = File::options().append(true).create(true).open(Path::new(folder).join(name));
    opened.map_err(|error| invalid(format!("utf8PathToLogsAndData: cannot write in the folder {folder}: {error}")))
}

#[unsafe(export_name = "nvigiInit")]
unsafe extern "C" fn init(chain: *const Base, out: *mut *const PluginAndSystemInformation, sdk_version: u64) -> Code {
    if lock(&CORE).is_some() {
        return guard("nvigiInit", || Err(out_of_order("it has already been called")));
    }
    // SAFETY: the pointers are the host's.
    let code = guard("nvigiInit", || unsafe {
        let preferences: Preferences = chain::find(chain).ok_or_else(|| invalid("there are no preferences"))?;
        let Preferences { log_level: level, show_console, log_message_callback: callback, .. } = preferences;
        let sink = |file| Some(Sink::Host { level, console: show_console != 0, file, callback });
        log::send_to(sink(None));
        if sdk_version & SDK_MAGIC != SDK_MAGIC {
            return Err(invalid(format!("{sdk_version:#x} is not an SDK version")));
        }
        let folder = chain::text("utf8PathToLogsAndData", preferences.utf8_path_to_logs_and_data)?;
        log::send_to(sink(folder.map(log_file).transpose()?));
        tracing::info!("rushlight {} is the NVIGI core", env!("CARGO_PKG_VERSION"));
        let information = (!out.is_null()).then(Information::gather);
        information.iter().for_each(|information| *out = information.abi.as_base().cast());
        *lock(&CORE) = Some(Core { loads: Vec::new(), common_loads: 0, _information: information });
        Ok(Code::Ok)
    });
    if code != Code::Ok {
        log::send_to(None);
    }
    code
}

#[unsafe(export_name = "nvigiShutdown")]
extern "C" fn shut_down() -> Code {
    let code = guard("nvigiShutdown", || {
        let left = with_core(|core| core.loads.len() + core.common_loads)?;
        scheduling::reset();
        PLUGINS.iter().try_for_each(Plugin::stop)?;
        *lock(&CORE) = None;
        if left == 0 { Ok(Code::Ok) } else { Err(out_of_order(format!("{left} interfaces were still loaded"))) }
    });
    if lock(&CORE).is_none() {
        log::send_to(None);
    }
    code
}

#[unsafe(export_name = "nvigiLoadInterface")]
unsafe extern "C" fn load_interface(id: PluginId, kind: *const Uid, _: u32, out: *mut *const Base, _: Text) -> Code {
    guard("nvigiLoadInterface", || {
        // SAFETY: each is null or valid.
        let (out, kind) = unsafe { out.as_mut().zip(kind.as_ref()) }.ok_or_else(|| invalid("a pointer is null"))?;
        *out = std::ptr::null();
        with_core(|_| ())?;
        let missing = |what| Failure(Code::MissingInterface, format!("rushlight's core has no such {what}"));
        if id.id == HWI_COMMON_ID.id {
            *out = Some(scheduling::COMMON.as_base())
                .filter(|_| *kind == IHWICommon::UID)
                .ok_or_else(|| missing("interface"))?;
            return with_core(|core| core.common_loads += 1).map(|()| Code::Ok);
        }
        let plugin = PLUGINS.iter().find(|plugin| plugin.id.id == id.id).ok_or_else(|| missing("plugin"))?;
        let interface = plugin.interfaces().into_iter().find(|interface| interface.kind == *kind);
        let interface = interface.ok_or_else(|| missing("interface"))?;
        plugin.start()?;
        with_core(|core| core.loads.push((plugin, *kind)))?;
        *out = interface;
        Ok(Code::Ok)
    })
}

#[unsafe(export_name = "nvigiUnloadInterface")]
extern "C" fn unload_interface(id: PluginId, address: *const Base) -> Code {
    guard("nvigiUnloadInterface", || {
        if address.is_null() {
            return Err(Failure(Code::MissingInterface, "the interface is null".into()));
        }
        if id.id == HWI_COMMON_ID.id && address == scheduling::COMMON.as_base() {
            let fewer = with_core(|core| core.common_loads.checked_sub(1).map(|loads| core.common_loads = loads));
            return fewer.ok().flatten().map(|()| Code::Ok).ok_or_else(|| invalid("IHWICommon is not loaded"));
        }
        let unload = |core: &mut Core| {
            let place = core.loads.iter().position(|(plugin, kind)| {
                let is_it = |interface: &&Base| interface.kind == *kind && std::ptr::eq(*interface, address);
                plugin.id.id == id.id && plugin.interfaces().iter().any(is_it)
            });
            let (plugin, _) = core.loads.swap_remove(place?);
            Some(core.loads.iter().all(|load| load.0.id.id != id.id).then_some(plugin))
        };
        let idle =
            with_core(unload).ok().flatten().ok_or_else(|| invalid("the plugin has no such interface loaded"))?;
        idle.into_iter().try_for_each(Plugin::stop)?;
        Ok(Code::Ok)
    })
}
