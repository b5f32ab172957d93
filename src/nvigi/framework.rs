//! Loading other plugins' interfaces, while this library is a plugin under NVIDIA's core.

use std::sync::Mutex;

use super::abi::{IFramework, PluginId};
use super::chain;
use super::cleanup::Cleanup;
use super::sync::lock;
use super::typed::Typed;

static FRAMEWORK: Mutex<Option<IFramework>> = Mutex::new(None);

pub fn set(framework: IFramework) {
    *lock(&FRAMEWORK) = Some(framework);
}

pub fn clear() {
    *lock(&FRAMEWORK) = None;
}

/// Another plugin's interface, which is released on drop.
pub struct Interface<T> {
    pub functions: T,
    _release: Cleanup,
}

/// `None` if this library is its own core, or if NVIDIA's has no such interface.
pub fn load<T: Typed>(plugin: PluginId) -> Option<Interface<T>> {
    let framework = (*lock(&FRAMEWORK))?;
    let get_interface = framework.get_interface?;
    let type_id = T::UID;
    // SAFETY: the function is the core's, and returns null or a typed struct.
    let functions =
        unsafe { chain::cast::<T>(get_interface(plugin, &type_id, 1, std::ptr::null())) }?;
    let release_interface = framework.release_interface;
    let release = Cleanup::new(move || {
        if let Some(release_interface) = release_interface {
            // SAFETY: the function is the core's.
            unsafe { release_interface(plugin, &type_id) };
        }
    });
    Some(Interface {
        functions,
        _release: release,
    })
}
