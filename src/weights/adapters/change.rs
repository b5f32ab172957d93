//! What an adapter does to one weight or bias.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;

use super::factor::{Factor, add_scaled};
use crate::error::Result;
use crate::progress::{Monitor, lock};
use crate::weights::weight::{LoraDelta, Weight};

/// The rows of a weight that one thread sums at a time.
const ROWS_PER_TASK: usize = 8;

pub(super) enum Update {
    /// A LoRA (Hu et al. 2021), or a plain difference.
    Sum(Factor),
    /// LoHa (Yeh et al. 2023): the elementwise product of two factors.
    Hadamard(Factor, Factor),
    /// LoKr, from the same paper: their Kronecker product.
    Kronecker(Factor, Factor),
    /// New values, at any strength but zero.
    Replacement(Factor),
}

impl Update {
    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Sum(factor) | Self::Replacement(factor) => factor.rank(),
            Self::Hadamard(first, second) | Self::Kronecker(first, second) => {
                second.rank().or(first.rank())
            }
        }
    }

    /// Its rows and its columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Sum(factor) | Self::Replacement(factor) | Self::Hadamard(factor, _) => {
                factor.shape()
            }
            Self::Kronecker(outer, inner) => (
                outer.shape().0.saturating_mul(inner.shape().0),
                outer.shape().1.saturating_mul(inner.shape().1),
            ),
        }
    }

    fn row(&self, row: usize) -> Result<Vec<f32>> {
        match self {
            Self::Sum(factor) | Self::Replacement(factor) => factor.row(row),
            Self::Hadamard(first, second) => {
                let pairs = first.row(row)?.into_iter().zip(second.row(row)?);
                Ok(pairs.map(|(first, second)| first * second).collect())
            }
            Self::Kronecker(outer, inner) => {
                let (inner_rows, _) = inner.shape();
                let inner_row = inner.row(row % inner_rows)?;
                let mut values = Vec::with_capacity(self.shape().1);
                for factor in outer.row(row / inner_rows)? {
                    values.extend(inner_row.iter().map(|value| factor * value));
                }
                Ok(values)
            }
        }
    }
}

/// DoRA (Liu et al. 2024): the lengths that the updated weight is rescaled to.
pub(super) enum Magnitudes {
    PerOutput(Vec<f32>),
    PerInput(Vec<f32>),
}

pub(super) struct Change {
    /// One of its tensors, for error messages.
    pub tensor_name: String,
    pub update: Update,
    /// What the update is multiplied by, such as `alpha / rank`.
    pub scale: f32,
    pub magnitudes: Option<Magnitudes>,
    /// The weights that it applies to, by their first row in it. A fused layer has several.
    pub targets: Mutex<BTreeMap<usize, Weight>>,
}

impl Change {
    pub fn new(tensor_name: &str, update: Update, scale: f32) -> Self {
        Self {
            tensor_name: tensor_name.into(),
            update,
            scale,
            magnitudes: None,
            targets: Mutex::default(),
        }
    }

    /// Its `rows` as a delta that needs no merging, if it is a plain LoRA.
    pub fn as_delta(&self, adapter: usize, rows: Range<usize>) -> Option<LoraDelta> {
        let (Update::Sum(Factor::LowRank(factors)), None) = (&self.update, &self.magnitudes) else {
            return None;
        };
        let up = &factors.up[rows.start * factors.rank..rows.end * factors.rank];
        Some(LoraDelta {
            adapter,
            rank: factors.rank,
            up: up.iter().map(|value| value * self.scale).collect(),
            down: factors.down.clone(),
        })
    }

    /// What each column is multiplied by, in a DoRA with a magnitude for each input. That takes all
    /// its targets. Runs on the current rayon pool.
    pub fn column_gains(&self, monitor: &Monitor) -> Result<Vec<f32>> {
        let Some(Magnitudes::PerInput(magnitudes)) = &self.magnitudes else {
            return Ok(Vec::new());
        };
        let taps = self.update.shape().1 / magnitudes.len();
        let mut squares = vec![0.0; magnitudes.len()];
        let targets = lock(&self.targets).clone();
        for (first_row, weight) in targets {
            let rows = weight.dims()[0];
            let mut all_sums = vec![Vec::new(); rows.div_ceil(ROWS_PER_TASK)];
            let tasks = (0..rows).step_by(ROWS_PER_TASK).zip(&mut all_sums);
            monitor.par_for_each(tasks, |(start, sums)| {
                sums.resize(magnitudes.len(), 0.0);
                for row in start..rows.min(start + ROWS_PER_TASK) {
                    let updated = self.updated_row(first_row + row, &weight.row(row)?)?;
                    for (sum, kernel) in sums.iter_mut().zip(updated.chunks(taps)) {
                        *sum += sum_of_squares(kernel);
                    }
                }
                Ok(())
            })?;
            // Summed in order, so that the number of threads changes nothing.
            for sums in all_sums {
                add_scaled(&mut squares, 1.0, &sums);
            }
        }
        let gains = magnitudes
            .iter()
            .zip(squares)
            .map(|(&to, squares)| gain(to, squares));
        Ok(gains
            .flat_map(|gain| std::iter::repeat_n(gain, taps))
            .collect())
    }

    /// What its `row` adds at `strength` to the model's own values, `base`.
    pub fn difference(
        &self,
        row: usize,
        base: &[f32],
        column_gains: &[f32],
        strength: f32,
    ) -> Result<Vec<f32>> {
        let mut values = self.updated_row(row, base)?;
        if let Some(Magnitudes::PerOutput(magnitudes)) = &self.magnitudes {
            let gain = gain(magnitudes[row], sum_of_squares(&values));
            for value in &mut values {
                *value *= gain;
            }
        }
        for (value, gain) in values.iter_mut().zip(column_gains) {
            *value *= gain;
        }
        let strength = match self.update {
            Update::Replacement(_) => 1.0,
            _ => strength,
        };
        for (value, base) in values.iter_mut().zip(base) {
            *value = strength * (*value - base);
        }
        Ok(values)
    }

    fn updated_row(&self, row: usize, base: &[f32]) -> Result<Vec<f32>> {
        let mut values = self.update.row(row)?;
        if !matches!(self.update, Update::Replacement(_)) {
            for (value, base) in values.iter_mut().zip(base) {
                *value = base + self.scale * *value;
            }
        }
        Ok(values)
    }
}

fn sum_of_squares(values: &[f32]) -> f32 {
    values.iter().map(|value| value * value).sum()
}

fn gain(magnitude: f32, sum_of_squares: f32) -> f32 {
    magnitude / (sum_of_squares.sqrt() + f32::EPSILON)
}
