//! The placement strings, in stable-diffusion.cpp's syntax.

use std::collections::BTreeMap;

use strum::IntoEnumIterator;

use super::DeviceKind;
use crate::error::{Error, Result};
use crate::plan::Module;

const GIB: f64 = (1u64 << 30) as f64;

/// A device's kind and number.
pub(crate) type Name = (DeviceKind, usize);

pub(super) const CPU: Name = (DeviceKind::Cpu, 0);

fn device(setting: &'static str, text: &str) -> Result<Name> {
    let numbered = |kind: DeviceKind| match text.strip_prefix(&kind.to_string())? {
        "" => Some((kind, 0)),
        rest => Some((kind, rest.trim_start_matches('_').parse().ok()?))
            .filter(|&(kind, ordinal)| kind.name(ordinal) == text),
    };
    let problem =
        || format!("there is no device {text:?}: devices have names such as cpu, cuda0, vulkan0, d3d12_0 and metal0");
    DeviceKind::iter().find_map(numbered).ok_or_else(|| Error::setting(setting, problem()))
}

/// `key=value` pairs. A value alone, or under `*`, `all` or `default`, has no key.
fn pairs(setting: &'static str, text: &str) -> Result<Vec<(Option<String>, String)>> {
    let pair = |entry: &str| {
        let (key, value) = entry.split_once('=').map_or(("*", entry), |(key, value)| (key.trim(), value.trim()));
        if key.is_empty() || value.is_empty() || value.contains('=') {
            return Err(Error::setting(setting, format!("{entry:?} is not of the form name=value")));
        }
        Ok(((!["*", "all", "default"].contains(&key)).then(|| key.to_owned()), value.to_owned()))
    };
    text.to_lowercase().split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(pair).collect()
}

/// A value for each module that has one. Of two for one module, the later holds.
fn by_module<T: Clone>(
    setting: &'static str,
    text: &str,
    parse: impl Fn(&str) -> Result<Option<T>>,
) -> Result<[Option<T>; 4]> {
    let (mut own, mut rest) = (BTreeMap::new(), None);
    for (key, value) in pairs(setting, text)? {
        let value = if value == "auto" { None } else { parse(&value)? };
        let unknown = |key| {
            Error::setting(setting, format!("there is no module {key:?}: they are diffusion, te, vae and controlnet"))
        };
        match key {
            Some(key) => drop(own.insert(key.parse::<Module>().map_err(|_| unknown(&key))? as usize, value)),
            None => rest = value,
        }
    }
    Ok(std::array::from_fn(|module| own.get(&module).unwrap_or(&rest).clone()))
}

/// Where a module's weights are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Params {
    /// Where it runs.
    Device,
    Cpu,
    Disk,
}

/// What a user has fixed. The planner chooses the rest. Arrays go by [`Module`].
#[derive(Clone, Debug, Default)]
pub(crate) struct Wishes {
    pub backend: [Option<Vec<Name>>; 4],
    pub params: [Option<Params>; 4],
    pub streams: bool,
}

impl Wishes {
    pub fn parse(backend: &str, params: &str, streams: bool) -> Result<Self> {
        let devices = |setting, text: &str| {
            let names = text.split('&').map(|name| device(setting, name.trim())).collect::<Result<Vec<_>>>()?;
            match (1..names.len()).any(|i| names[..i].contains(&names[i])) {
                true => Err(Error::setting(setting, format!("{text:?} names a device twice"))),
                false => Ok(names),
            }
        };
        let mut backend = by_module("backend", backend, |text| devices("backend", text).map(Some))?;
        let homes = by_module("params_backend", params, |text| match text {
            "disk" => Ok(Some(Vec::new())),
            _ => devices("params_backend", text).map(Some),
        })?;
        let mut params = [None; 4];
        for (module, home) in Module::iter().zip(homes).filter_map(|(module, home)| Some((module, home?))) {
            params[module as usize] = Some(match &home[..] {
                [] => Params::Disk,
                [CPU] => Params::Cpu,
                _ if *backend[module as usize].get_or_insert_with(|| home.clone()) == home => Params::Device,
                _ => {
                    return Err(Error::setting(
                        "params_backend",
                        format!("the parameters of {module} can be where it runs, on cpu or on disk"),
                    ));
                }
            });
        }
        Ok(Self { backend, params, streams })
    }

    /// The devices that it names, each once.
    pub fn named(&self) -> Vec<Name> {
        let all: Vec<Name> = self.backend.iter().flatten().flatten().copied().collect();
        (0..all.len()).filter(|&i| !all[..i].contains(&all[i])).map(|i| all[i]).collect()
    }

    pub fn fixes_anything(&self) -> bool {
        self.streams || self.backend.iter().any(Option::is_some) || self.params.iter().any(Option::is_some)
    }
}

/// Figures in bytes, for devices by name and under `None` for every other card.
#[derive(Clone, Debug, Default)]
pub(crate) struct Figures(pub Vec<(Option<Name>, i64)>);

impl Figures {
    pub fn parse(setting: &'static str, text: &str) -> Result<Self> {
        let figure = |(key, value): (Option<String>, String)| {
            let gibibytes = value.parse::<f64>().ok().filter(|figure| figure.abs() <= 1e6);
            let gibibytes = gibibytes.ok_or_else(|| {
                Error::setting(setting, format!("{value:?} is not a number of GiB, such as 8 or 1.5"))
            })?;
            Ok((
                key.map(|key| device(setting, &key)).transpose()?,
                (gibibytes.abs() * GIB).ceil().copysign(gibibytes) as i64,
            ))
        };
        let figures = pairs(setting, text)?.into_iter().map(figure).collect::<Result<Vec<_>>>()?;
        match figures.iter().filter(|figure| figure.0.is_none()).count() {
            0 | 1 => Ok(Self(figures)),
            _ => Err(Error::setting(
                setting,
                format!("{text:?} has two figures without a device; decimals take a point"),
            )),
        }
    }

    pub fn of(&self, name: Name) -> Option<i64> {
        let under = |key| self.0.iter().rfind(|figure| figure.0 == key).map(|figure| figure.1);
        under(Some(name)).or(under(None).filter(|_| name != CPU))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_beats_the_default_wherever_it_stands() -> Result<()> {
        let wishes =
            Wishes::parse(" VAE = CPU, all=vulkan1,dit=cuda0&CUDA1 ", "clip=disk,controlnet=vulkan1,unet=cpu", false)?;
        let (cuda, vulkan) = (DeviceKind::Cuda, (DeviceKind::Vulkan, 1));
        assert_eq!(wishes.backend, [vec![(cuda, 0), (cuda, 1)], vec![vulkan], vec![CPU], vec![vulkan]].map(Some));
        assert_eq!(wishes.params, [Some(Params::Cpu), Some(Params::Disk), None, Some(Params::Device)]);
        let figures = Figures::parse("max_vram", "-2,d3d12_0=0.5")?;
        assert_eq!(
            [vulkan, (DeviceKind::D3d12, 0), CPU].map(|name| figures.of(name)),
            [Some(-2 << 30), Some(1 << 29), None]
        );
        Ok(())
    }

    #[test]
    fn any_text_is_read_or_refused_by_its_setting() {
        let words = [
            "cpu",
            "cuda",
            "0",
            "99999999999999999999",
            "=",
            ",",
            "&",
            "*",
            "te",
            "disk",
            "-",
            ".",
            "nan",
            "é",
            " ",
            "_",
        ];
        let (mut rng, mut read) = (fastrand::Rng::with_seed(7), 0);
        for _ in 0..5000 {
            let text: String = (0..rng.usize(..6)).map(|_| words[rng.usize(..words.len())]).collect();
            for result in [
                Wishes::parse(&text, "", false).err(),
                Wishes::parse("", &text, true).err(),
                Figures::parse("max_vram", &text).err(),
            ] {
                assert!(matches!(result, None | Some(Error::Setting { .. })), "{text}");
                read += usize::from(result.is_none());
            }
        }
        assert!((2000..9000).contains(&read), "{read}");
    }
}
