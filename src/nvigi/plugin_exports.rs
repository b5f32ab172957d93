//! The exports that make this library one plugin under NVIDIA's core.

use std::ffi::c_void;
use std::sync::LazyLock;

use super::abi::{
    AbiString, CORE_ID, CStrPtr, IFramework, ILog, InterfaceInfo, InterfaceVector, PLUGIN_API,
    PluginInfo, ResultCode,
};
use super::error::{invalid_parameter, invalid_state};
use super::guard::guard;
use super::log::{self, Sink};
use super::plugins::{PLUGINS, Plugin};
use super::typed::{Base, Typed};
use super::{chain, framework, plugin_api, registry, system};

/// The plugin that the library's file name says it is, or else the CPU's.
fn this_plugin() -> &'static Plugin {
    let path = process_path::get_dylib_path().unwrap_or_default();
    let file_name = path.file_name().unwrap_or_default();
    let file_name = file_name.to_string_lossy().to_lowercase();
    PLUGINS
        .iter()
        .find(|plugin| file_name.contains(&format!(".{}.", plugin.kind)))
        .unwrap_or(&PLUGINS[0])
}

#[unsafe(export_name = "nvigiPluginGetFunction")]
unsafe extern "C" fn get_function(name: CStrPtr) -> *const c_void {
    // SAFETY: the name is the core's.
    match unsafe { chain::string("the name", name) } {
        Ok(Some("nvigiPluginGetInfo")) => get_info as *const c_void,
        Ok(Some("nvigiPluginRegister")) => register as *const c_void,
        Ok(Some("nvigiPluginDeregister")) => deregister as *const c_void,
        _ => std::ptr::null(),
    }
}

static INTERFACE_INFOS: LazyLock<Vec<InterfaceInfo>> = LazyLock::new(|| {
    plugin_api::interfaces(this_plugin())
        .into_iter()
        .map(|interface| InterfaceInfo {
            uid: interface.type_id,
            version: interface.version,
            ..Default::default()
        })
        .collect()
});

static PLUGIN_INFO: LazyLock<PluginInfo> = LazyLock::new(|| {
    let plugin = this_plugin();
    PluginInfo {
        id: plugin.id,
        plugin_version: system::library_version(),
        plugin_api: PLUGIN_API,
        required_vendor: plugin.vendor,
        description: AbiString::new(c"Stable Diffusion and its successors, run by rushlight"),
        author: AbiString::new(c"The rushlight project"),
        build: AbiString::new(c"rushlight"),
        interfaces: InterfaceVector::new(&INTERFACE_INFOS),
        ..Default::default()
    }
});

unsafe extern "C" fn get_info(_framework: *const Base, out: *mut *const PluginInfo) -> ResultCode {
    guard("nvigiPluginGetInfo", || {
        // SAFETY: it is null or writable.
        let out = unsafe { chain::out_parameter(out) }?;
        *out = &*PLUGIN_INFO;
        Ok(ResultCode::Ok)
    })
}

unsafe extern "C" fn register(core: *const Base) -> ResultCode {
    guard("nvigiPluginRegister", || {
        // SAFETY: the struct is the core's.
        let core = unsafe { chain::cast::<IFramework>(core) }.unwrap_or_default();
        let Some((get_interface, add_interface)) = core.get_interface.zip(core.add_interface)
        else {
            return Err(invalid_parameter("no framework"));
        };
        // SAFETY: the function is the core's, and returns null or a typed struct.
        let core_log =
            unsafe { chain::cast::<ILog>(get_interface(CORE_ID, &ILog::UID, 1, std::ptr::null())) };
        match core_log.and_then(|core_log| core_log.logva) {
            Some(logva) => log::set_sink(Sink::Core(logva)),
            None => log::clear_sink(),
        }
        framework::set(core);

        let plugin = this_plugin();
        registry::start(plugin)?;
        for interface in plugin_api::interfaces(plugin) {
            // SAFETY: the function is the core's, and the interface is static.
            let added = unsafe { add_interface(plugin.id, interface, 0) };
            if added == 0 {
                return Err(invalid_state("the core refused an interface"));
            }
        }
        Ok(ResultCode::Ok)
    })
}

extern "C" fn deregister() -> ResultCode {
    let code = guard("nvigiPluginDeregister", || {
        registry::stop(this_plugin())?;
        Ok(ResultCode::Ok)
    });
    framework::clear();
    log::clear_sink();
    code
}
