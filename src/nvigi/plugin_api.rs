//! Each plugin's interfaces, and the functions of `InferenceInterface`.

use std::sync::LazyLock;

use super::abi::{IPolledInferenceInterface, InferenceInstance, InferenceInterface, ResultCode};
use super::guard::guard;
use super::instance::Instance;
use super::model::LoadedModel;
use super::plugins::{PLUGIN_COUNT, PLUGINS, Plugin};
use super::repository::ModelList;
use super::typed::{Base, Typed};
use super::{chain, extensions, instance_api, registry, settings};

struct Interfaces {
    inference: InferenceInterface,
    polled: IPolledInferenceInterface,
}

impl Interfaces {
    /// The ABI's functions are not told their plugin, so each index in [`PLUGINS`] has its own.
    fn new<const PLUGIN: usize>() -> Self {
        let mut inference = InferenceInterface {
            create_instance: Some(create_instance::<PLUGIN>),
            destroy_instance: Some(destroy_instance),
            get_caps_and_requirements: Some(get_caps_and_requirements::<PLUGIN>),
            ..Default::default()
        };
        inference.base.next = extensions::INTERFACE.as_base();
        Self {
            inference,
            polled: instance_api::polled_interface(),
        }
    }
}

pub fn interfaces(plugin: &Plugin) -> [&'static Base; 2] {
    static INTERFACES: LazyLock<[Interfaces; PLUGIN_COUNT]> = LazyLock::new(|| {
        [
            Interfaces::new::<0>(),
            Interfaces::new::<1>(),
            Interfaces::new::<2>(),
            Interfaces::new::<3>(),
        ]
    });
    let interfaces = &INTERFACES[plugin.index];
    [&interfaces.inference.base, &interfaces.polled.base]
}

unsafe extern "C" fn create_instance<const PLUGIN: usize>(
    chain: *const Base,
    out: *mut *const InferenceInstance,
) -> ResultCode {
    guard("createInstance", || {
        // SAFETY: it is null or writable.
        let out = unsafe { chain::out_parameter(out) }?;
        *out = std::ptr::null();
        let plugin = &PLUGINS[PLUGIN];
        registry::ensure_started(plugin)?;
        // SAFETY: the chain is the host's.
        let model = unsafe { LoadedModel::load(plugin, chain) }?;
        let instance = Instance::new(instance_api::instance_functions(), plugin, model);
        registry::add_instance(&instance)?;
        *out = &instance.abi;
        Ok(ResultCode::Ok)
    })
}

extern "C" fn destroy_instance(address: *const InferenceInstance) -> ResultCode {
    guard("destroyInstance", || {
        if !address.is_null() {
            let instance = registry::find_instance(address)?;
            instance.evaluator.shut_down()?;
            registry::remove_instance(&instance)?;
        }
        Ok(ResultCode::Ok)
    })
}

unsafe extern "C" fn get_caps_and_requirements<const PLUGIN: usize>(
    out: *mut *const Base,
    chain: *const Base,
) -> ResultCode {
    guard("getCapsAndRequirements", || {
        // SAFETY: it is null or writable.
        let out = unsafe { chain::out_parameter(out) }?;
        *out = std::ptr::null();
        let plugin = &PLUGINS[PLUGIN];
        // SAFETY: the chain is the host's.
        let list = unsafe { ModelList::query(plugin.kind, &settings::common_parameters(chain)?) }?;
        *out = registry::store_model_list(plugin, list)?;
        Ok(ResultCode::Ok)
    })
}
