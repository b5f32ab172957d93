//! Which plugins are running, and what each has handed out to the host.

use std::sync::{Arc, Mutex};

use super::abi::InferenceInstance;
use super::error::{Result, invalid_parameter, invalid_state};
use super::instance::Instance;
use super::plugins::{PLUGIN_COUNT, Plugin};
use super::repository::ModelList;
use super::sync::lock;
use super::typed::{Base, Typed};

#[derive(Default)]
struct PluginState {
    instances: Vec<Arc<Instance>>,
    /// The answer to the last `getCapsAndRequirements`.
    model_list: Option<ModelList>,
}

/// Indexed by [`Plugin::index`]. A plugin has a state from [`start`] to [`stop`].
static STATES: [Mutex<Option<PluginState>>; PLUGIN_COUNT] =
    [const { Mutex::new(None) }; PLUGIN_COUNT];

fn with_state<T>(plugin: &Plugin, body: impl FnOnce(&mut PluginState) -> T) -> Result<T> {
    match lock(&STATES[plugin.index]).as_mut() {
        Some(state) => Ok(body(state)),
        None => Err(invalid_state("the plugin is not loaded")),
    }
}

/// Fails if the plugin has no usable device. Starting it again does nothing.
pub fn start(plugin: &Plugin) -> Result<()> {
    let state = &STATES[plugin.index];
    if lock(state).is_none() {
        plugin.best_device()?;
        *lock(state) = Some(PluginState::default());
    }
    Ok(())
}

/// Destroys the instances that the host has left, so that no thread remains.
pub fn stop(plugin: &Plugin) -> Result<()> {
    let instances = with_state(plugin, |state| state.instances.clone());
    for instance in instances.unwrap_or_default() {
        tracing::warn!("an instance was left when its plugin was unloaded, and is destroyed");
        instance.evaluator.shut_down()?;
    }
    // Dropping an engine calls the host's callbacks, so it happens outside the lock.
    let state = lock(&STATES[plugin.index]).take();
    drop(state);
    Ok(())
}

pub fn ensure_started(plugin: &Plugin) -> Result<()> {
    with_state(plugin, |_| ())
}

pub fn add_instance(instance: &Arc<Instance>) -> Result<()> {
    with_state(instance.plugin, |state| {
        state.instances.push(instance.clone())
    })
}

pub fn remove_instance(instance: &Arc<Instance>) -> Result<()> {
    with_state(instance.plugin, |state| {
        state
            .instances
            .retain(|other| !Arc::ptr_eq(other, instance));
    })
}

/// Looks an address up without dereferencing it, since the host may have destroyed the instance.
pub fn find_instance(address: *const InferenceInstance) -> Result<Arc<Instance>> {
    for state in &STATES {
        let state = lock(state);
        let Some(state) = state.as_ref() else {
            continue;
        };
        for instance in &state.instances {
            if std::ptr::eq(&instance.abi, address) {
                return Ok(instance.clone());
            }
        }
    }
    Err(invalid_parameter(
        "the instance is null, or has been destroyed",
    ))
}

/// Keeps `list` until the plugin's next one, and returns its address for the host.
pub fn store_model_list(plugin: &Plugin, list: ModelList) -> Result<*const Base> {
    with_state(plugin, |state| state.model_list.insert(list).abi.as_base())
}
