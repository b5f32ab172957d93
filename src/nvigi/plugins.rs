//! The four plugins, their interfaces, and what each has handed out.

use std::ffi::CStr;
use std::sync::{Arc, LazyLock, Mutex};

use super::abi::{self, Base, Code, IPolledInferenceInterface, InferenceInstance, InferenceInterface, PluginId};
use super::cards::Listing;
use super::chain::Typed;
use super::instance::{self, Instance};
use super::{Failure, Outcome, creation, guard, invalid, lock, out_of_order};
use crate::{DeviceInfo, DeviceKind, Error};

pub struct Plugin {
    pub id: PluginId,
    pub name: &'static CStr,
    pub kind: DeviceKind,
    pub vendor: u32,
    inference: InferenceInterface,
    polled: IPolledInferenceInterface,
    /// `None` unless it has been started.
    held: Mutex<Option<Held>>,
}

#[derive(Default)]
struct Held {
    instances: Vec<Arc<Instance>>,
    listing: Option<Listing>,
}

pub static PLUGINS: LazyLock<[Plugin; 4]> = LazyLock::new(|| {
    [
        Plugin::new::<0>(abi::CPU_ID, c"nvigi.plugin.sd.ggml.cpu", DeviceKind::Cpu, abi::NO_VENDOR),
        Plugin::new::<1>(abi::CUDA_ID, c"nvigi.plugin.sd.ggml.cuda", DeviceKind::Cuda, abi::NVIDIA),
        Plugin::new::<2>(abi::VULKAN_ID, c"nvigi.plugin.sd.ggml.vulkan", DeviceKind::Vulkan, abi::ANY_VENDOR),
        Plugin::new::<3>(abi::D3D12_ID, c"nvigi.plugin.sd.ggml.d3d12", DeviceKind::D3d12, abi::ANY_VENDOR),
    ]
});

impl Plugin {
    /// Its functions are told nothing of their plugin, so each place in [`PLUGINS`] has its own.
    fn new<const PLACE: usize>(id: PluginId, name: &'static CStr, kind: DeviceKind, vendor: u32) -> Self {
        let inference = InferenceInterface {
            create_instance: Some(create_instance::<PLACE>),
            destroy_instance: Some(destroy_instance),
            get_caps_and_requirements: Some(get_caps_and_requirements::<PLACE>),
            ..Default::default()
        };
        Self { id, name, kind, vendor, inference, polled: instance::polled_interface(), held: Mutex::default() }
    }

    pub fn interfaces(&self) -> Vec<&Base> {
        vec![&self.inference.base, &self.polled.base]
    }

    /// Its best device, or the status that says why it has none.
    pub fn device(&self) -> Outcome<DeviceInfo> {
        let devices = self.kind.devices().into_iter();
        devices.min_by_key(Result::is_err).unwrap_or_else(|| Err(Error::Device("none found".into()))).map_err(|why| {
            let old = matches!(why, Error::OldDriver(_));
            Failure(if old { Code::DriverOutOfDate } else { Code::NoSupportedHardwareFound }, why.to_string())
        })
    }

    pub fn start(&self) -> Outcome {
        if lock(&self.held).is_none() {
            self.device()?;
            *lock(&self.held) = Some(Held::default());
        }
        Ok(())
    }

    /// Destroys what the host has left, so that no thread remains.
    pub fn stop(&self) -> Outcome {
        let left = lock(&self.held).as_ref().map(|held| held.instances.clone()).unwrap_or_default();
        for instance in left {
            tracing::warn!("an instance was left when its plugin was unloaded, and is destroyed");
            instance.evaluation.shut_down()?;
        }
        let held = lock(&self.held).take();
        drop(held);
        Ok(())
    }

    fn with_held<T>(&self, change: impl FnOnce(&mut Held) -> T) -> Outcome<T> {
        lock(&self.held).as_mut().map(change).ok_or_else(|| out_of_order("the plugin is not loaded"))
    }
}

/// The instance at an address, which is never followed, since a host may have destroyed it.
pub fn instance_at(address: *const InferenceInstance) -> Outcome<Arc<Instance>> {
    let among = |held: &mut Held| held.instances.iter().find(|known| std::ptr::eq(&known.abi, address)).cloned();
    let found = PLUGINS.iter().find_map(|plugin| plugin.with_held(among).ok()?);
    found.ok_or_else(|| invalid("the instance is null, or has been destroyed"))
}

unsafe extern "C" fn create_instance<const PLACE: usize>(
    chain: *const Base,
    out: *mut *const InferenceInstance,
) -> Code {
    guard("createInstance", || {
        // SAFETY: it is null or writable.
        let out = unsafe { out.as_mut() }.ok_or_else(|| invalid("the out pointer is null"))?;
        *out = std::ptr::null();
        let plugin = &PLUGINS[PLACE];
        plugin.with_held(|_| ())?;
        // SAFETY: the chain is the host's.
        let instance = unsafe { creation::create(plugin, chain) }?;
        plugin.with_held(|held| held.instances.push(instance.clone()))?;
        *out = &instance.abi;
        Ok(Code::Ok)
    })
}

extern "C" fn destroy_instance(address: *const InferenceInstance) -> Code {
    guard("destroyInstance", || {
        if !address.is_null() {
            let instance = instance_at(address)?;
            instance.evaluation.shut_down()?;
            instance.plugin.with_held(|held| held.instances.retain(|known| !Arc::ptr_eq(known, &instance)))?;
        }
        Ok(Code::Ok)
    })
}

unsafe extern "C" fn get_caps_and_requirements<const PLACE: usize>(out: *mut *const Base, chain: *const Base) -> Code {
    guard("getCapsAndRequirements", || {
        // SAFETY: it is null or writable.
        let out = unsafe { out.as_mut() }.ok_or_else(|| invalid("the out pointer is null"))?;
        *out = std::ptr::null();
        let plugin = &PLUGINS[PLACE];
        // SAFETY: the chain is the host's.
        let listing = unsafe { Listing::query(plugin.kind, &creation::common(chain)?) }?;
        *out = plugin.with_held(|held| held.listing.insert(listing).abi.as_base())?;
        Ok(Code::Ok)
    })
}
