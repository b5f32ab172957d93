//! Applying a request's LoRAs to the weights that a network asks for. No stored weight is changed.
//!
//! A plain LoRA on a matrix becomes a [`LoraDelta`], whose strength is bound with each request.
//! Any other change is merged into a copy of the weight, at the request's strength. A model is then
//! loaded twice: the first time only reserves the copies, so that their memory can be planned.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use candle_core::quantized::GgmlDType;

use super::change::Change;
use super::factor::add_scaled;
use super::lora::Lora;
use super::names::spellings;
use crate::error::{Error, Result};
use crate::progress::{Monitor, lock};
use crate::weights::encoding::Encoding;
use crate::weights::names::Slice;
use crate::weights::part::Part;
use crate::weights::weight::{LoraDelta, Weight};

/// The strengths of one LoRA's two halves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LoraStrength {
    pub text: f32,
    pub denoiser: f32,
    /// Whether it is for Wan 2.2's high-noise denoiser, and not for the other.
    pub is_high_noise: bool,
}

impl LoraStrength {
    pub fn both(strength: f32) -> Self {
        Self {
            text: strength,
            denoiser: strength,
            is_high_noise: false,
        }
    }

    /// The strengths of a request's LoRAs, by [`LoraDelta::adapter`].
    pub fn by_adapter(strengths: &[Self]) -> Vec<f32> {
        let halves = strengths.iter().flat_map(|lora| [lora.denoiser, lora.text]);
        std::iter::once(1.0).chain(halves).collect()
    }
}

/// A change that is to be merged into a weight.
struct Merge<'a> {
    change: &'a Change,
    first_row: usize,
    strength: f32,
}

pub(crate) struct LoraSet {
    pub loras: Vec<Lora>,
    strengths: Vec<f32>,
    /// Whether each LoRA is for the high-noise denoiser.
    is_high_noise: Vec<bool>,
    /// That of the model's UNet in its original naming.
    blocks_per_level: usize,
    monitor: Arc<Monitor>,
    is_merging: AtomicBool,
    has_merges: AtomicBool,
    reserved_bytes: AtomicUsize,
    /// The modules that the networks leave out on purpose, as adapters spell them.
    skipped: Mutex<BTreeSet<(Part, String)>>,
}

impl LoraSet {
    pub(in crate::weights) fn new(
        loras: Vec<Lora>,
        strengths: &[LoraStrength],
        blocks_per_level: usize,
        monitor: &Arc<Monitor>,
    ) -> Self {
        Self {
            loras,
            strengths: LoraStrength::by_adapter(strengths),
            is_high_noise: strengths.iter().map(|lora| lora.is_high_noise).collect(),
            blocks_per_level,
            monitor: monitor.clone(),
            is_merging: AtomicBool::new(false),
            has_merges: AtomicBool::new(false),
            reserved_bytes: AtomicUsize::new(0),
            skipped: Mutex::default(),
        }
    }

    /// Whether the weights depend on the strengths.
    pub fn has_merges(&self) -> bool {
        self.has_merges.load(Ordering::Relaxed)
    }

    /// The RAM of the merged copies.
    pub fn merged_bytes(&self) -> u64 {
        self.reserved_bytes.load(Ordering::Relaxed) as u64
    }

    /// From now on the copies are computed, on the current rayon pool.
    pub fn start_merging(&self) {
        self.is_merging.store(true, Ordering::Relaxed);
    }

    /// Each LoRA's change to the tensor `name`, with the LoRA's index.
    fn changes(&self, part: Part, name: &str) -> Vec<(usize, &Change, Slice)> {
        let is_high_noise = part == Part::HighNoiseDenoiser;
        let part = if is_high_noise { Part::Denoiser } else { part };
        let keys: Vec<_> = spellings(name, self.blocks_per_level)
            .into_iter()
            .map(|(spelling, slice)| ((part, spelling), slice))
            .collect();
        let mut changes = Vec::new();
        for (index, lora) in self.loras.iter().enumerate() {
            if part == Part::Denoiser && self.is_high_noise[index] != is_high_noise {
                continue;
            }
            let find = |(key, slice): &(_, Slice)| Some((index, lora.changes.get(key)?, *slice));
            changes.extend(keys.iter().find_map(find));
        }
        changes
    }

    /// The most columns that any LoRA gives the tensor `name`, if one changes it.
    pub(in crate::weights) fn columns(&self, part: Part, name: &str) -> Option<usize> {
        let changes = self.changes(part, name).into_iter();
        changes.map(|(_, change, _)| change.update.shape().1).max()
    }

    pub(in crate::weights) fn skip(&self, part: Part, module: &str) {
        let spellings = spellings(module, self.blocks_per_level).into_iter();
        lock(&self.skipped).extend(spellings.map(|(name, _)| (part, format!("{name}_"))));
    }

    /// The weight `name` of the network `part`, with every change to it.
    pub(in crate::weights) fn apply(
        &self,
        part: Part,
        name: &str,
        weight: Weight,
    ) -> Result<Weight> {
        let mut deltas = Vec::new();
        let mut merges = Vec::new();
        for (index, change, slice) in self.changes(part, name) {
            self.monitor.pace()?;
            let (total_rows, columns) = change.update.shape();
            let rows = slice.rows(total_rows, weight.dims()[0]);
            let Some(rows) = rows.filter(|_| columns == weight.columns()) else {
                let problem = format!(
                    "this LoRA is for another kind of model: {} does not fit {:?}",
                    change.tensor_name,
                    weight.dims()
                );
                return Err(Error::model(&self.loras[index].label, problem));
            };
            lock(&change.targets).insert(rows.start, weight.clone());
            let adapter =
                LoraDelta::FIXED_STRENGTH + 1 + 2 * index + usize::from(part.encodes_text());
            match change.as_delta(adapter, rows.clone()) {
                Some(delta) if weight.dims().len() > 1 => deltas.push(delta),
                _ => merges.push(Merge {
                    change,
                    first_row: rows.start,
                    strength: self.strengths[adapter],
                }),
            }
        }
        self.has_merges
            .fetch_or(!merges.is_empty(), Ordering::Relaxed);
        merges.retain(|merge| merge.strength != 0.0);
        let weight = if merges.is_empty() {
            weight
        } else {
            self.merge(&weight, &merges)?
        };
        Ok(deltas.into_iter().fold(weight, Weight::with_delta))
    }

    fn merge(&self, weight: &Weight, merges: &[Merge]) -> Result<Weight> {
        // Four bits would round a change away, and bf16 much of it.
        let encoding = match weight.encoding()? {
            _ if weight.dims().len() < 2 => Encoding::F32,
            Encoding::F32 | Encoding::F64 => Encoding::F32,
            stored if stored.is_quantized() => Encoding::Blocks(GgmlDType::Q8_0),
            _ => Encoding::F16,
        };
        if !self.is_merging.load(Ordering::Relaxed) {
            let bytes = encoding.byte_len(weight.count());
            self.reserved_bytes.fetch_add(bytes, Ordering::Relaxed);
            return Ok(weight.placeholder(encoding)?.with_scales(Vec::new()));
        }
        let monitor = &self.monitor;
        let gains = merges
            .iter()
            .map(|merge| merge.change.column_gains(monitor));
        let gains: Vec<_> = gains.collect::<Result<_>>()?;
        let merged = weight.map_rows(encoding, monitor, |row, base| {
            let mut values = base.to_vec();
            for (merge, gains) in merges.iter().zip(&gains) {
                let row = merge.first_row + row;
                let difference = merge.change.difference(row, base, gains, merge.strength)?;
                add_scaled(&mut values, 1.0, &difference);
            }
            Ok(values)
        })?;
        weight.release();
        monitor.advance(merged.byte_len());
        Ok(merged)
    }

    /// Call this after loading the model. It fails unless every change was applied, apart from
    /// those to modules and text encoders that the model runs without.
    pub fn check_applied(&self, has_part: impl Fn(Part) -> bool) -> Result<()> {
        if self.is_high_noise.contains(&true) && !has_part(Part::HighNoiseDenoiser) {
            return Err(Error::setting(
                "lora",
                "the model has no high-noise denoiser to apply it to",
            ));
        }
        let skipped = lock(&self.skipped);
        let is_needless = |(part, name): &(Part, String)| {
            let is_in = |(of, module): &(Part, String)| of == part && name.starts_with(module);
            (part.encodes_text() && !has_part(*part)) || skipped.iter().any(is_in)
        };
        for lora in &self.loras {
            let total = lora.changes.len();
            let (applied, left): (Vec<_>, Vec<_>) = lora
                .changes
                .iter()
                .partition(|(_, change)| !lock(&change.targets).is_empty());
            let problem = match left.iter().find(|(key, _)| !is_needless(key)) {
                _ if applied.is_empty() => format!("none of its {total} modules matches"),
                Some((_, change)) => format!(
                    "only {} of its {total} modules match, and {} does not",
                    applied.len(),
                    change.tensor_name
                ),
                None => continue,
            };
            let problem = format!("this LoRA is for another kind of model: {problem}");
            return Err(Error::model(&lora.label, problem));
        }
        Ok(())
    }
}
