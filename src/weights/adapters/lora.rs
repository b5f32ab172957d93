//! Reading the file of a LoRA, or of one of its kin. Every tensor is used, or the file is refused.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::change::{Change, Magnitudes, Update};
use super::factor::{Factor, LowRank};
use super::names::{Piece, Role, layer_of, split_tensor_name};
use super::peft::PeftConfig;
use super::textual_inversion::TextualInversion;
use crate::error::{Error, Result};
use crate::progress::Monitor;
use crate::weights::formats::WeightFile;
use crate::weights::mapping::SourceFiles;
use crate::weights::part::Part;
use crate::weights::tensor_map::{TensorMap, read_finite};
use crate::weights::weight::Weight;

/// The header entry in which diffusers keeps PEFT's settings.
const PEFT_HEADER_KEY: &str = "lora_adapter_metadata";

/// One adapter file. Its strength comes with each request.
pub(crate) struct Lora {
    pub label: String,
    /// By network, and by the name of the weight or bias with underscores for its dots.
    pub(super) changes: BTreeMap<(Part, String), Change>,
    /// The textual inversions that it bundles, by their trigger words.
    pub inversions: Vec<(String, Arc<TextualInversion>)>,
    pub files: SourceFiles,
}

impl Lora {
    /// `peft_config` is the text of the `adapter_config.json` beside the file, if there is one.
    pub(in crate::weights) fn new(
        label: &str,
        mut file: WeightFile,
        peft_config: Option<String>,
        monitor: &Monitor,
    ) -> Result<Self> {
        let peft = match file.header.remove(PEFT_HEADER_KEY).or(peft_config) {
            Some(text) => PeftConfig::parse(label, &text)?,
            None => PeftConfig::default(),
        };
        let mut lora = Self {
            label: label.into(),
            changes: BTreeMap::new(),
            inversions: TextualInversion::take_bundled(label, &mut file.tensors)?,
            files: file.files,
        };
        for (name, tensors) in group_by_module(label, file.tensors)? {
            monitor.pace()?;
            let (part, layer) = layer_of(&name);
            let module = Module {
                label,
                name: &name,
                tensors,
            };
            for (kind, change) in module.into_changes(&peft)? {
                let key = (part, format!("{layer}_{kind}"));
                if let Some(twin) = lora.changes.insert(key, change) {
                    let problem =
                        format!("{} is not alone in changing its layer", twin.tensor_name);
                    return Err(Error::model(label, problem));
                }
            }
        }
        let is_replacement = |change: &Change| matches!(change.update, Update::Replacement(_));
        if lora.changes.values().all(is_replacement) {
            return Err(Error::model(label, "this is not a LoRA"));
        }
        Ok(lora)
    }

    /// The networks that it changes, each perhaps several times.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        self.changes.keys().map(|&(part, _)| part)
    }
}

fn group_by_module(
    label: &str,
    tensors: TensorMap,
) -> Result<BTreeMap<String, BTreeMap<Role, Weight>>> {
    if tensors.contains_key("lora_controlnet") {
        let problem = "this Control LoRA is a ControlNet: name it with --control-net";
        return Err(Error::model(label, problem));
    }
    let mut modules: BTreeMap<String, BTreeMap<Role, Weight>> = BTreeMap::new();
    for (name, weight) in tensors {
        let Some((module, role)) = split_tensor_name(&name) else {
            return Err(unknown_tensor(label, &name));
        };
        if modules
            .entry(module)
            .or_default()
            .insert(role, weight)
            .is_some()
        {
            return Err(unknown_tensor(label, &name));
        }
    }
    Ok(modules)
}

fn unknown_tensor(label: &str, name: &str) -> Error {
    let problem = format!("this is not a LoRA that rushlight can apply: it has the tensor {name}");
    Error::model(label, problem)
}

/// The tensors for one layer. Each is removed as it is used.
struct Module<'a> {
    label: &'a str,
    name: &'a str,
    tensors: BTreeMap<Role, Weight>,
}

impl Module<'_> {
    /// The changes to the layer's `"weight"`, `"bias"` and `"modulation"`.
    fn into_changes(mut self, peft: &PeftConfig) -> Result<Vec<(&'static str, Change)>> {
        let mut changes = Vec::new();
        let alpha = self
            .take_values(Role::Alpha)?
            .and_then(|values| values.first().copied());
        let first_name = self
            .tensors
            .values()
            .next()
            .map(|weight| weight.name().to_owned());
        if let (Some(update), Some(tensor_name)) = (self.take_factored_update()?, first_name) {
            let scale = match (alpha, update.rank()) {
                (Some(alpha), Some(rank)) => alpha / rank as f32,
                (Some(_), None) => 1.0,
                (None, rank) => peft.scale(self.name, rank).unwrap_or(1.0),
            };
            if let Some(bias) = self.take_change(Role::UpBias, Update::Sum)? {
                changes.push(("bias", Change { scale, ..bias }));
            }
            let change = Change {
                magnitudes: self.take_magnitudes(update.shape())?,
                ..Change::new(&tensor_name, update, scale)
            };
            changes.push(("weight", change));
        }
        for (kind, difference, replacement) in [
            ("weight", Role::WeightDifference, Role::NewWeight),
            ("bias", Role::BiasDifference, Role::NewBias),
        ] {
            let difference = self.take_change(difference, Update::Sum)?;
            let replacement = self.take_change(replacement, Update::Replacement)?;
            changes.extend(
                difference
                    .into_iter()
                    .chain(replacement)
                    .map(|change| (kind, change)),
            );
        }
        let modulation = self.take_change(Role::ModulationDifference, Update::Sum)?;
        changes.extend(modulation.map(|change| ("modulation", change)));
        match self.tensors.values().next() {
            Some(leftover) => Err(self.error(leftover, "lacks the tensors that go with it")),
            None => Ok(changes),
        }
    }

    fn error(&self, weight: &Weight, problem: &str) -> Error {
        Error::model(
            self.label,
            format!("the tensor {} {problem}", weight.name()),
        )
    }

    fn take_values(&mut self, role: Role) -> Result<Option<Vec<f32>>> {
        let weight = self.tensors.remove(&role);
        weight
            .map(|weight| read_finite(self.label, &weight))
            .transpose()
    }

    fn take_change(&mut self, role: Role, update: fn(Factor) -> Update) -> Result<Option<Change>> {
        let Some(weight) = self.tensors.remove(&role) else {
            return Ok(None);
        };
        let factor = Factor::whole(self.label, weight.clone())?;
        Ok(Some(Change::new(weight.name(), update(factor), 1.0)))
    }

    fn take_factored_update(&mut self) -> Result<Option<Update>> {
        if let Some((up, down)) = self.take_pair(Role::Up, Role::Down) {
            let core = self.tensors.remove(&Role::Mid);
            let factors = LowRank::read(self.label, &up, core.as_ref(), &down)?;
            return Ok(Some(Update::Sum(Factor::LowRank(factors))));
        }
        if let Some((first, second)) = self.take_factors(Role::Hadamard)? {
            if first.shape() != second.shape() {
                let problem = format!("the two factors of {} differ in shape", self.name);
                return Err(Error::model(self.label, problem));
            }
            return Ok(Some(Update::Hadamard(first, second)));
        }
        let factors = self.take_factors(Role::Kronecker)?;
        Ok(factors.map(|(outer, inner)| Update::Kronecker(outer, inner)))
    }

    /// Both tensors, or neither.
    fn take_pair(&mut self, first: Role, second: Role) -> Option<(Weight, Weight)> {
        self.tensors.get(&second)?;
        self.tensors
            .remove(&first)
            .zip(self.tensors.remove(&second))
    }

    fn take_factors(&mut self, role: fn(u8, Piece) -> Role) -> Result<Option<(Factor, Factor)>> {
        let first = self.take_factor(|piece| role(1, piece))?;
        let second = self.take_factor(|piece| role(2, piece))?;
        if first.is_some() != second.is_some() {
            let problem = format!("{} has only one of its two factors", self.name);
            return Err(Error::model(self.label, problem));
        }
        Ok(first.zip(second))
    }

    fn take_factor(&mut self, role: impl Fn(Piece) -> Role) -> Result<Option<Factor>> {
        if let Some(whole) = self.tensors.remove(&role(Piece::Whole)) {
            return Factor::whole(self.label, whole).map(Some);
        }
        let Some((mut up, down)) = self.take_pair(role(Piece::Up), role(Piece::Down)) else {
            return Ok(None);
        };
        let core = self.tensors.remove(&role(Piece::TuckerCore));
        // Beside a Tucker core, LyCORIS stores both matrices with the rank first.
        if core.is_some() && up.dims().len() == 2 && up.count() > 0 {
            up = up.transposed()?;
        }
        let factors = LowRank::read(self.label, &up, core.as_ref(), &down)?;
        Ok(Some(Factor::LowRank(factors)))
    }

    fn take_magnitudes(&mut self, (rows, columns): (usize, usize)) -> Result<Option<Magnitudes>> {
        let per_output = self.tensors.remove(&Role::Magnitude);
        let is_per_output = per_output.is_some();
        let Some(weight) = per_output.or_else(|| self.tensors.remove(&Role::DoraScale)) else {
            return Ok(None);
        };
        let values = read_finite(self.label, &weight)?;
        let count = values.len();
        if count == rows && (is_per_output || weight.dims().first() == Some(&rows)) {
            Ok(Some(Magnitudes::PerOutput(values)))
        } else if !is_per_output && count > 0 && columns.is_multiple_of(count) {
            Ok(Some(Magnitudes::PerInput(values)))
        } else {
            Err(self.error(&weight, "has the wrong length for its layer"))
        }
    }
}
