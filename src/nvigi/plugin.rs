//! This library as one plugin under NVIDIA's core.

use std::ffi::{CStr, c_void};
use std::sync::LazyLock;

use super::abi::{Base, CORE_ID, Code, Counted, IFramework, ILog, InterfaceInfo, PLUGIN_API, PluginInfo, Text, Vector};
use super::chain::{self, Typed};
use super::log::{self, Sink};
use super::plugins::{PLUGINS, Plugin};
use super::scheduling::FRAMEWORK;
use super::system::version;
use super::{guard, invalid, lock, out_of_order};

/// The plugin that this file's name says it is, or else the CPU's.
fn own() -> &'static Plugin {
    let path = process_path::get_dylib_path().unwrap_or_default();
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    PLUGINS.iter().find(|plugin| name.contains(&format!(".{}.", plugin.kind))).unwrap_or(&PLUGINS[0])
}

#[unsafe(export_name = "nvigiPluginGetFunction")]
unsafe extern "C" fn get_function(name: Text) -> *const c_void {
    // SAFETY: the name is the core's.
    match unsafe { chain::text("the name", name) } {
        Ok(Some("nvigiPluginGetInfo")) => get_info as _,
        Ok(Some("nvigiPluginRegister")) => register as _,
        Ok(Some("nvigiPluginDeregister")) => deregister as _,
        _ => std::ptr::null(),
    }
}

unsafe extern "C" fn get_info(_: *const Base, out: *mut *const PluginInfo) -> Code {
    static INTERFACES: LazyLock<Vec<InterfaceInfo>> = LazyLock::new(|| {
        let describe = |base: &Base| InterfaceInfo { uid: base.kind, version: base.version, ..Default::default() };
        own().interfaces().into_iter().map(describe).collect()
    });
    static INFO: LazyLock<PluginInfo> = LazyLock::new(|| {
        let counted = |text: &'static CStr| Counted(text.as_ptr(), text.count_bytes());
        PluginInfo {
            id: own().id,
            plugin_version: version(env!("CARGO_PKG_VERSION")),
            plugin_api: PLUGIN_API,
            required_vendor: own().vendor,
            description: counted(c"Stable Diffusion and its successors, run by rushlight"),
            author: counted(c"The rushlight project"),
            build: counted(c"rushlight"),
            interfaces: Vector(INTERFACES.as_ptr(), INTERFACES.len(), INTERFACES.len()),
            ..Default::default()
        }
    });
    guard("nvigiPluginGetInfo", || {
        // SAFETY: it is null or writable.
        *unsafe { out.as_mut() }.ok_or_else(|| invalid("the out pointer is null"))? = &*INFO;
        Ok(Code::Ok)
    })
}

unsafe extern "C" fn register(framework: *const Base) -> Code {
    // SAFETY: the framework is the core's, and so are its functions.
    guard("nvigiPluginRegister", || unsafe {
        let framework = chain::cast::<IFramework>(framework).unwrap_or_default();
        let (get, add) = framework.get_interface.zip(framework.add_interface).ok_or_else(|| invalid("no framework"))?;
        let log = chain::cast::<ILog>(get(CORE_ID, &ILog::UID, 1, std::ptr::null()));
        log::send_to(log.and_then(|log| log.logva).map(Sink::Core));
        *lock(&FRAMEWORK) = Some(framework);
        let plugin = own();
        plugin.start()?;
        let added = plugin.interfaces().into_iter().all(|interface| add(plugin.id, interface, 0) != 0);
        if added { Ok(Code::Ok) } else { Err(out_of_order("the core refused an interface")) }
    })
}

extern "C" fn deregister() -> Code {
    let code = guard("nvigiPluginDeregister", || own().stop().map(|()| Code::Ok));
    *lock(&FRAMEWORK) = None;
    log::send_to(None);
    code
}
