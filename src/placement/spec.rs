//! The placement strings, in stable-diffusion.cpp's syntax.

use std::collections::BTreeMap;

use super::device_id::DeviceId;
use crate::error::{Error, Result};
use crate::plan::Module;

const GIB: f64 = (1u64 << 30) as f64;

/// `key=value`. A value alone, or under `*`, `all` or `default`, has no key.
struct Entry {
    key: Option<String>,
    value: String,
}

fn parse_entries(setting: &'static str, text: &str) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in text.to_lowercase().split(',').map(str::trim) {
        if entry.is_empty() {
            continue;
        }
        let (key, value) = entry.split_once('=').unwrap_or(("*", entry));
        let key = key.trim();
        let value = value.trim();
        if key.is_empty() || value.is_empty() || value.contains('=') {
            return Err(Error::setting(
                setting,
                format!("{entry:?} is not of the form name=value"),
            ));
        }
        let is_default = ["*", "all", "default"].contains(&key);
        entries.push(Entry {
            key: (!is_default).then(|| key.to_owned()),
            value: value.to_owned(),
        });
    }
    Ok(entries)
}

fn parse_module(setting: &'static str, name: &str) -> Result<Module> {
    Module::named(name).ok_or_else(|| {
        let known: Vec<String> = Module::all().map(|module| module.to_string()).collect();
        let problem = format!("there is no module {name:?}: they are {}", known.join(", "));
        Error::setting(setting, problem)
    })
}

/// A value for each module that has one. Of two for one module, the later holds.
fn parse_by_module<T: Clone>(
    setting: &'static str,
    text: &str,
    parse: impl Fn(&str) -> Result<T>,
) -> Result<BTreeMap<Module, T>> {
    let mut named = BTreeMap::new();
    let mut default = None;
    for Entry { key, value } in parse_entries(setting, text)? {
        let value = if value == "auto" {
            None
        } else {
            Some(parse(&value)?)
        };
        match key {
            Some(key) => drop(named.insert(parse_module(setting, &key)?, value)),
            None => default = value,
        }
    }
    let value_of = |module| Some((module, named.get(&module).unwrap_or(&default).clone()?));
    Ok(Module::all().filter_map(value_of).collect())
}

/// Names that are joined by `&`.
fn parse_devices(setting: &'static str, text: &str) -> Result<Vec<DeviceId>> {
    let mut ids = Vec::new();
    for name in text.split('&') {
        let id = DeviceId::parse(setting, name.trim())?;
        if ids.contains(&id) {
            return Err(Error::setting(
                setting,
                format!("{text:?} names a device twice"),
            ));
        }
        ids.push(id);
    }
    Ok(ids)
}

/// Where a module's weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ParamsBackend {
    /// Where it runs.
    Device,
    Cpu,
    Disk,
}

/// What a user has fixed. The planner chooses the rest.
#[derive(Clone, Debug, Default)]
pub(crate) struct PlacementSpec {
    pub backend: BTreeMap<Module, Vec<DeviceId>>,
    pub params: BTreeMap<Module, ParamsBackend>,
    pub stream_layers: bool,
    pub sequential_cfg: bool,
}

impl PlacementSpec {
    pub fn parse(backend: &str, params_backend: &str) -> Result<Self> {
        let mut spec = Self {
            backend: parse_by_module("backend", backend, |text| parse_devices("backend", text))?,
            ..Self::default()
        };
        let setting = "params_backend";
        let locations = parse_by_module(setting, params_backend, |text| match text {
            "disk" => Ok(Vec::new()),
            _ => parse_devices(setting, text),
        })?;
        for (module, devices) in locations {
            let params = match devices[..] {
                [] => ParamsBackend::Disk,
                [DeviceId::CPU] => ParamsBackend::Cpu,
                _ => ParamsBackend::Device,
            };
            if params == ParamsBackend::Device
                && *spec.backend.entry(module).or_insert(devices.clone()) != devices
            {
                let problem =
                    format!("the parameters of {module} can be where it runs, on cpu or on disk");
                return Err(Error::setting(setting, problem));
            }
            spec.params.insert(module, params);
        }
        Ok(spec)
    }

    /// The devices that it names, with repeats.
    pub(super) fn devices(&self) -> impl Iterator<Item = DeviceId> {
        self.backend.values().flatten().copied()
    }

    pub(super) fn leaves_a_device_open(&self) -> bool {
        Module::all()
            .any(|module| module.follows().is_none() && !self.backend.contains_key(&module))
    }

    pub(super) fn fixes_placement(&self) -> bool {
        self.stream_layers || !self.backend.is_empty() || !self.params.is_empty()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct MemoryAmount {
    /// `None` stands for every GPU that has no amount of its own.
    pub device: Option<DeviceId>,
    pub bytes: i64,
}

/// A list such as `cuda0=8,cpu=1.5`, in GiB.
#[derive(Clone, Debug, Default)]
pub(super) struct MemorySpec {
    pub amounts: Vec<MemoryAmount>,
}

impl MemorySpec {
    pub fn parse(setting: &'static str, text: &str) -> Result<Self> {
        let mut amounts = Vec::new();
        for Entry { key, value } in parse_entries(setting, text)? {
            let Some(gib) = value.parse::<f64>().ok().filter(|gib| gib.abs() <= 1e6) else {
                let problem = format!("{value:?} is not a number of GiB, such as 8 or 1.5");
                return Err(Error::setting(setting, problem));
            };
            amounts.push(MemoryAmount {
                device: key.map(|key| DeviceId::parse(setting, &key)).transpose()?,
                bytes: (gib.abs() * GIB).ceil().copysign(gib) as i64,
            });
        }
        if amounts
            .iter()
            .filter(|amount| amount.device.is_none())
            .count()
            > 1
        {
            let problem =
                format!("{text:?} has two numbers without a device; decimals take a point");
            return Err(Error::setting(setting, problem));
        }
        Ok(Self { amounts })
    }

    pub fn bytes_for(&self, id: DeviceId) -> Option<i64> {
        let last = |device| self.amounts.iter().rfind(|amount| amount.device == device);
        let default = last(None).filter(|_| id != DeviceId::CPU);
        Some(last(Some(id)).or(default)?.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::super::device_id::DeviceKind::{Candle, CandleCuda, Cuda, D3d12, Vulkan};
    use super::*;

    #[test]
    fn a_module_beats_the_default_wherever_it_stands() -> Result<()> {
        let spec = PlacementSpec::parse(
            " VAE = CPU, all=vulkan1,dit=cuda0&CUDA1 ",
            "clip=disk,controlnet=vulkan1,unet=cpu",
        )?;
        let backend = [
            (Module::DENOISER, vec![Cuda.id(0), Cuda.id(1)]),
            (Module::TEXT_ENCODER, vec![Vulkan.id(1)]),
            (Module::VAE, vec![DeviceId::CPU]),
            (Module::CONTROL_NET, vec![Vulkan.id(1)]),
            (Module::UPSCALER, vec![Vulkan.id(1)]),
        ];
        let params = [
            (Module::DENOISER, ParamsBackend::Cpu),
            (Module::TEXT_ENCODER, ParamsBackend::Disk),
            (Module::CONTROL_NET, ParamsBackend::Device),
        ];
        assert_eq!(spec.backend, backend.into());
        assert_eq!(spec.params, params.into());
        Ok(())
    }

    #[test]
    fn a_budget_without_a_device_is_for_every_gpu_and_not_for_the_cpu() -> Result<()> {
        let spec = MemorySpec::parse("max_vram", "-2,d3d12_0=0.5")?;
        assert_eq!(spec.bytes_for(Vulkan.id(1)), Some(-2 << 30));
        assert_eq!(spec.bytes_for(D3d12.id(0)), Some(1 << 29));
        assert_eq!(spec.bytes_for(DeviceId::CPU), None);
        Ok(())
    }

    #[test]
    fn candle_devices_have_names_of_their_own() -> Result<()> {
        let ids = parse_devices("backend", "candle & candle:cuda & candle:cuda1")?;
        assert_eq!(ids, [Candle.id(0), CandleCuda.id(0), CandleCuda.id(1)]);
        for name in ["candle1", "candle:", "candle:vulkan", "cuda01", "cudax"] {
            assert!(parse_devices("backend", name).is_err(), "{name}");
        }
        Ok(())
    }

    #[test]
    fn any_text_is_parsed_or_blamed_on_its_setting() {
        let huge = "9".repeat(20);
        let words = [
            "cpu", "cuda", "0", &huge, "=", ",", "&", "*", "te", "disk", "-", ".", "nan", "é", " ",
            "_",
        ];
        let mut rng = fastrand::Rng::with_seed(7);
        let mut parsed = 0;
        for _ in 0..5000 {
            let text: String = (0..rng.usize(..6))
                .map(|_| words[rng.usize(..words.len())])
                .collect();
            let errors = [
                PlacementSpec::parse(&text, "").err(),
                PlacementSpec::parse("", &text).err(),
                MemorySpec::parse("max_vram", &text).err(),
            ];
            for error in errors {
                assert!(
                    matches!(error, None | Some(Error::Setting { .. })),
                    "{text}"
                );
                parsed += usize::from(error.is_none());
            }
        }
        assert!((2000..9000).contains(&parsed), "{parsed}");
    }
}
