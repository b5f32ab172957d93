//! Choosing the first placement that fits, and describing it.

use strum::IntoEnumIterator;

use super::choice::Choice;
use super::machine::Machine;
use super::measure::{Measure, Measurer};
use super::spec::{Params, Wishes};
use super::tiers::candidates;
use crate::error::{Error, Result};
use crate::exec::Stay;
use crate::plan::{Module, Workload};

/// Where a request runs, and the memory that it is promised to stay within. See [`Engine::fit`](crate::Engine::fit).
///
/// If nothing fits, it describes the placement that comes closest.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Fit {
    /// Whether every device's peak is within its budget.
    pub fits: bool,
    /// Which of the planner's eight tiers it is from: 1 keeps everything on one card, and 8 uses the CPU.
    pub tier: u8,
    /// Each module on each of its devices.
    pub modules: Vec<ModuleFit>,
    /// The CPU, and each card that is used.
    pub devices: Vec<DeviceFit>,
    /// The side of the VAE's tiles in latent cells, if the planner had to tile it.
    pub vae_tile_size: Option<u32>,
    /// The command-line words that ask for exactly this placement.
    pub args: Vec<String>,
    /// If the user's own placement does not fit and another does, that one's words.
    pub alternative: Option<Vec<String>>,
}

/// One module's share of one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModuleFit {
    /// `diffusion`, `te`, `vae` or `controlnet`.
    pub module: String,
    /// Where it runs.
    pub device: String,
    /// Where its weights are kept: a device, or `disk`.
    pub params: String,
    /// Whether they pass through the device layer by layer.
    pub streamed: bool,
    /// The most of them that the device holds at once.
    pub weight_bytes: u64,
    /// Its values and scratch. A ControlNet that runs with its UNet shares the UNet's.
    pub work_bytes: u64,
}

/// One device's total.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceFit {
    /// The device.
    pub name: String,
    /// The most that is in use at once. For the CPU that is all of the engine's RAM, with mapped weights and with any
    /// card's memory that is RAM.
    pub peak_bytes: u64,
    /// The most that may be.
    pub budget_bytes: u64,
}

impl Fit {
    /// An [`Error::DoesNotFit`] with the shortfall, unless it fits.
    pub fn check(&self) -> Result<()> {
        let short = |device: &DeviceFit| {
            let [peak, budget, lack] =
                [device.peak_bytes, device.budget_bytes, device.peak_bytes.checked_sub(device.budget_bytes + 1)? + 1]
                    .map(|bytes| bytes.div_ceil(1 << 20));
            Some(format!(
                "{peak} MiB of memory on {}, which is {lack} MiB more than its budget of {budget} MiB",
                device.name
            ))
        };
        let needs = self.devices.iter().filter_map(short).collect::<Vec<_>>().join(", and ");
        let needs = if needs.is_empty() { "a larger buffer than the card allows".into() } else { needs };
        match &self.alternative {
            _ if self.fits => Ok(()),
            Some(args) => Err(Error::DoesNotFit(format!(
                "the placement does not fit: it needs {needs}. This one does: {}",
                args.join(" ")
            ))),
            None => Err(Error::DoesNotFit(format!(
                "the request does not fit: at the least it needs {needs}. Try a smaller picture, a quantized model or a larger --max-vram"
            ))),
        }
    }
}

pub(super) struct Decision {
    pub choice: Choice,
    pub measure: Measure,
    pub fit: Fit,
}

/// The first candidate that fits, or else the one that lacks least.
fn search(measurer: &mut Measurer, wishes: &Wishes, budgets: &[u64]) -> Option<(u64, Choice, Measure)> {
    let (mut closest, mut tried) = (None::<(u64, Choice, Measure)>, Vec::new());
    for choice in candidates(measurer.machine, wishes, measurer.workload, budgets) {
        let plain = Choice { tier: 0, ..choice.clone() };
        let Some(measure) = (!tried.contains(&plain)).then(|| measurer.of(&choice)).flatten() else { continue };
        tried.push(plain);
        let lack = measure.peaks.iter().zip(budgets).map(|(peak, budget)| peak.saturating_sub(*budget)).sum();
        if closest.as_ref().is_none_or(|closest| lack < closest.0) {
            closest = Some((lack, choice, measure));
        }
        if lack == 0 {
            break;
        }
    }
    closest
}

/// `base` is the RAM that the engine takes before it runs anything.
pub(super) fn decide(machine: &Machine, workload: &Workload, base: u64, budgets: &[u64]) -> Result<Decision> {
    let mut measurer = Measurer::new(machine, workload, base);
    let found = search(&mut measurer, &machine.wishes, budgets);
    let fits = found.as_ref().is_some_and(|found| found.0 == 0);
    let other = (!fits && machine.wishes.fixes_anything())
        .then(|| search(&mut measurer, &Wishes::default(), budgets))
        .flatten();
    let alternative = other
        .filter(|other| other.0 == 0)
        .map(|(_, choice, measure)| describe(machine, workload, &choice, &measure, budgets).args);
    let Some((_, choice, measure)) = found else {
        return Fit { alternative, ..Fit::default() }.check().and(Err(Error::Interrupted));
    };
    Ok(Decision {
        fit: Fit { fits, alternative, ..describe(machine, workload, &choice, &measure, budgets) },
        choice,
        measure,
    })
}

fn describe(machine: &Machine, workload: &Workload, choice: &Choice, measure: &Measure, budgets: &[u64]) -> Fit {
    let name = |device: usize| machine.slots[device].info.name.clone();
    let runs = |module: Module| {
        choice.devices[module as usize].iter().map(|&device| name(device)).collect::<Vec<_>>().join("&")
    };
    let kept = |module: Module, own: String| match choice.params[module as usize] {
        Params::Device => own,
        Params::Cpu => "cpu".into(),
        Params::Disk => "disk".into(),
    };
    let row = |(&(module, device), &[weight_bytes, work_bytes]): (&(Module, usize), &[u64; 2])| {
        let storage = choice.storage((module, device));
        let streamed = (if device == 0 { storage.pages } else { storage.card }) == Stay::Streamed;
        ModuleFit {
            module: module.to_string(),
            device: name(device),
            params: kept(module, name(device)),
            streamed,
            weight_bytes,
            work_bytes,
        }
    };
    let list = |value: &dyn Fn(Module) -> String| {
        let present = Module::iter().filter(|&module| measure.rows.keys().any(|home| home.0 == module));
        present.map(|module| format!("{module}={}", value(module))).collect::<Vec<_>>().join(",")
    };
    let tile = workload.variants[choice.variant].tile;
    let mut args =
        vec!["--backend".into(), list(&runs), "--params-backend".into(), list(&|module| kept(module, runs(module)))];
    args.extend(choice.streams.then(|| "--stream-layers".into()));
    args.extend(
        tile.into_iter().flat_map(|side| ["--vae-tiling".into(), "--vae-tile-size".into(), format!("{side}x{side}")]),
    );
    let used = (0..budgets.len()).filter(|&device| measure.peaks[device] > 0);
    Fit {
        // Wishes can turn an early tier's candidate into a later one's.
        tier: match measure.rows.keys() {
            homes if homes.clone().any(|home| home.1 == 0) => 8,
            _ if choice.streams => 7,
            _ if choice.devices.iter().any(|devices| devices.len() > 1) => 6,
            _ if choice.params.iter().any(|&params| params != Params::Device) => 4 + u8::from(tile.is_some()),
            _ => choice.tier.min(3),
        },
        modules: measure.rows.iter().map(row).collect(),
        devices: used
            .map(|device| DeviceFit {
                name: name(device),
                peak_bytes: measure.peaks[device],
                budget_bytes: budgets[device],
            })
            .collect(),
        vae_tile_size: tile,
        args,
        ..Fit::default()
    }
}
