//! The exports that make this library an NVIGI core. It serves only its built-in plugins.

use std::fs::File;
use std::path::Path;
use std::sync::Mutex;

use super::abi::{
    CStrPtr, HWI_COMMON_ID, IHWICommon, PluginAndSystemInformation, PluginId, Preferences,
    ResultCode, SDK_MAGIC,
};
use super::error::{AbiError, Result, invalid_parameter, invalid_state};
use super::guard::guard;
use super::log::{self, HostSink, Sink};
use super::plugins::{PLUGINS, Plugin};
use super::scheduling::{self, HWI_COMMON};
use super::sync::lock;
use super::system::SystemInformation;
use super::typed::{Base, Typed, Uid};
use super::{chain, plugin_api, registry};

struct Core {
    /// One entry for each load that has not been matched by an unload.
    loaded: Vec<LoadedInterface>,
    _information: Option<SystemInformation>,
}

#[derive(PartialEq, Eq)]
struct LoadedInterface {
    plugin: Uid,
    address: usize,
}

impl LoadedInterface {
    fn new(plugin: PluginId, interface: *const Base) -> Self {
        Self {
            plugin: plugin.uid,
            address: interface.addr(),
        }
    }
}

static CORE: Mutex<Option<Core>> = Mutex::new(None);

fn is_initialized() -> bool {
    lock(&CORE).is_some()
}

fn with_core<T>(body: impl FnOnce(&mut Core) -> T) -> Result<T> {
    match lock(&CORE).as_mut() {
        Some(core) => Ok(body(core)),
        None => Err(invalid_state("nvigiInit has not been called")),
    }
}

#[unsafe(export_name = "nvigiInit")]
unsafe extern "C" fn init(
    chain: *const Base,
    out: *mut *const PluginAndSystemInformation,
    sdk_version: u64,
) -> ResultCode {
    let code = guard("nvigiInit", || {
        if is_initialized() {
            return Err(invalid_state("it has already been called"));
        }
        // SAFETY: the chain is the host's.
        let Some(preferences) = (unsafe { chain::find::<Preferences>(chain) }) else {
            return Err(invalid_parameter("there are no preferences"));
        };
        // The errors below must reach the host, before there is a log file.
        log::set_sink(host_sink(&preferences, None));
        if sdk_version & SDK_MAGIC != SDK_MAGIC {
            return Err(invalid_parameter(format!(
                "{sdk_version:#x} is not an SDK version"
            )));
        }
        let log_folder = preferences.utf8_path_to_logs_and_data;
        // SAFETY: the string is the host's.
        if let Some(folder) = unsafe { chain::string("utf8PathToLogsAndData", log_folder) }? {
            let file = open_log_file(folder)?;
            log::set_sink(host_sink(&preferences, Some(file)));
        }
        tracing::info!("rushlight {} is the NVIGI core", env!("CARGO_PKG_VERSION"));

        let mut information = None;
        // SAFETY: it is null or writable.
        if let Some(out) = unsafe { out.as_mut() } {
            *out = &*information.insert(SystemInformation::gather()).abi;
        }
        *lock(&CORE) = Some(Core {
            loaded: Vec::new(),
            _information: information,
        });
        Ok(ResultCode::Ok)
    });
    if !is_initialized() {
        log::clear_sink();
    }
    code
}

fn host_sink(preferences: &Preferences, file: Option<File>) -> Sink {
    Sink::Host(HostSink {
        level: preferences.log_level,
        console: preferences.show_console != 0,
        file,
        callback: preferences.log_message_callback,
    })
}

fn open_log_file(folder: &str) -> Result<File> {
    let now = time::UtcDateTime::now();
    let date = now.date();
    let (hour, minute, second) = now.as_hms();
    let name = format!("nvigi_log_{date}_{hour:02}-{minute:02}-{second:02}.txt");
    let path = Path::new(folder).join(name);
    let file = File::options().append(true).create(true).open(path);
    file.map_err(|error| {
        invalid_parameter(format!(
            "utf8PathToLogsAndData: cannot write in the folder {folder}: {error}"
        ))
    })
}

#[unsafe(export_name = "nvigiShutdown")]
extern "C" fn shutdown() -> ResultCode {
    let code = guard("nvigiShutdown", || {
        let still_loaded = with_core(|core| core.loaded.len())?;
        scheduling::reset_mode();
        for plugin in &PLUGINS {
            registry::stop(plugin)?;
        }
        *lock(&CORE) = None;
        if still_loaded > 0 {
            return Err(invalid_state(format!(
                "{still_loaded} interfaces were still loaded"
            )));
        }
        Ok(ResultCode::Ok)
    });
    if !is_initialized() {
        log::clear_sink();
    }
    code
}

#[unsafe(export_name = "nvigiLoadInterface")]
unsafe extern "C" fn load_interface(
    id: PluginId,
    type_id: *const Uid,
    _version: u32,
    out: *mut *const Base,
    _plugin_path: CStrPtr,
) -> ResultCode {
    guard("nvigiLoadInterface", || {
        if out.is_null() || type_id.is_null() {
            return Err(invalid_parameter("a pointer is null"));
        }
        // SAFETY: it is not null, so it is valid.
        let type_id = unsafe { *type_id };
        // SAFETY: it is not null, so it is writable.
        let out = unsafe { &mut *out };
        *out = std::ptr::null();
        // Fails before `nvigiInit`.
        with_core(|_| ())?;

        let interface = start_interface(id, type_id)?;
        with_core(|core| core.loaded.push(LoadedInterface::new(id, interface)))?;
        *out = interface;
        Ok(ResultCode::Ok)
    })
}

/// Finds an interface, and starts its plugin.
fn start_interface(id: PluginId, type_id: Uid) -> Result<*const Base> {
    if id.uid == HWI_COMMON_ID.uid {
        if type_id != IHWICommon::UID {
            return Err(not_found("interface"));
        }
        return Ok(HWI_COMMON.as_base());
    }
    let plugin = Plugin::find(id).ok_or_else(|| not_found("plugin"))?;
    let interface = plugin_api::interfaces(plugin)
        .into_iter()
        .find(|interface| interface.type_id == type_id)
        .ok_or_else(|| not_found("interface"))?;
    registry::start(plugin)?;
    Ok(interface)
}

fn not_found(what: &str) -> AbiError {
    AbiError::new(
        ResultCode::MissingInterface,
        format!("rushlight's core has no such {what}"),
    )
}

#[unsafe(export_name = "nvigiUnloadInterface")]
extern "C" fn unload_interface(id: PluginId, interface: *const Base) -> ResultCode {
    guard("nvigiUnloadInterface", || {
        if interface.is_null() {
            return Err(AbiError::new(
                ResultCode::MissingInterface,
                "the interface is null",
            ));
        }
        let Some(remaining) = remove_loaded(&LoadedInterface::new(id, interface)) else {
            if id.uid == HWI_COMMON_ID.uid && interface == HWI_COMMON.as_base() {
                return Err(invalid_parameter("IHWICommon is not loaded"));
            }
            return Err(invalid_parameter("the plugin has no such interface loaded"));
        };
        if remaining == 0
            && let Some(plugin) = Plugin::find(id)
        {
            registry::stop(plugin)?;
        }
        Ok(ResultCode::Ok)
    })
}

/// Undoes one load, and returns how many its plugin has left. `None` if there was no such load.
fn remove_loaded(interface: &LoadedInterface) -> Option<usize> {
    let mut core = lock(&CORE);
    let loaded = &mut core.as_mut()?.loaded;
    let index = loaded.iter().position(|other| other == interface)?;
    loaded.swap_remove(index);
    let same_plugin = loaded
        .iter()
        .filter(|other| other.plugin == interface.plugin);
    Some(same_plugin.count())
}
