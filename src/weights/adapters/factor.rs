//! The matrices that adapters are made of. A convolution's kernel is a matrix of its first axis by
//! all the others.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::weights::tensor_map::read_finite;
use crate::weights::weight::Weight;

/// No layer of any model has nearly this many values in one factor.
const MAX_FACTOR_LEN: usize = 1 << 28;

/// `up · down`.
pub(super) struct LowRank {
    pub rank: usize,
    /// `[rows, rank]`.
    pub up: Vec<f32>,
    /// `[rank, columns]`.
    pub down: Arc<[f32]>,
}

impl LowRank {
    /// With a Tucker `core` of `[rank, down's rank, height, width]`, `down` is a 1×1 convolution.
    pub fn read(label: &str, up: &Weight, core: Option<&Weight>, down: &Weight) -> Result<Self> {
        let mismatch = || {
            let problem = format!("{} and {} are not a pair", up.name(), down.name());
            Error::model(label, problem)
        };
        let rank = up.columns();
        let inner = core.unwrap_or(down);
        if up.count() == 0 || inner.count() == 0 || inner.dims().first() != Some(&rank) {
            return Err(mismatch());
        }
        let mut down_values = read_finite(label, down)?;
        if let Some(core) = core {
            let fits = core.dims().len() >= 2
                && core.dims().get(1) == down.dims().first()
                && down.count() > 0
                && (core.count() / core.dims()[1]).saturating_mul(down.columns()) <= MAX_FACTOR_LEN;
            if !fits {
                return Err(mismatch());
            }
            let taps = core.columns() / core.dims()[1];
            down_values = fold_core(
                &read_finite(label, core)?,
                taps,
                &down_values,
                down.columns(),
            );
        }
        Ok(Self {
            rank,
            up: read_finite(label, up)?,
            down: down_values.into(),
        })
    }
}

/// `[rank, inputs, taps]`, from a core of `[rank, inner, taps]` and a `down` of `[inner, inputs]`.
fn fold_core(core: &[f32], taps: usize, down: &[f32], inputs: usize) -> Vec<f32> {
    let inner = down.len() / inputs;
    let mut folded = vec![0.0; core.len() / inner * inputs];
    for (row, kernels) in folded
        .chunks_mut(inputs * taps)
        .zip(core.chunks(inner * taps))
    {
        for (kernel, down_row) in kernels.chunks(taps).zip(down.chunks(inputs)) {
            for (out, &factor) in row.chunks_mut(taps).zip(down_row) {
                add_scaled(out, factor, kernel);
            }
        }
    }
    folded
}

pub(super) fn add_scaled(sum: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

/// A matrix whose rows are computed when they are needed.
pub(super) enum Factor {
    Whole(Weight),
    LowRank(LowRank),
}

impl Factor {
    pub fn whole(label: &str, weight: Weight) -> Result<Self> {
        let is_float = weight
            .encoding()
            .is_ok_and(|encoding| !encoding.is_quantized());
        if !is_float || weight.dims().is_empty() || weight.count() == 0 || !weight.is_finite()? {
            let problem = format!(
                "the tensor {} is not a matrix of finite floats",
                weight.name()
            );
            return Err(Error::model(label, problem));
        }
        Ok(Self::Whole(weight))
    }

    pub fn rank(&self) -> Option<usize> {
        match self {
            Self::Whole(_) => None,
            Self::LowRank(factors) => Some(factors.rank),
        }
    }

    /// Its rows and its columns.
    pub fn shape(&self) -> (usize, usize) {
        match self {
            Self::Whole(weight) => (weight.dims()[0], weight.columns()),
            Self::LowRank(LowRank { rank, up, down }) => (up.len() / rank, down.len() / rank),
        }
    }

    pub fn row(&self, row: usize) -> Result<Vec<f32>> {
        match self {
            Self::Whole(weight) => weight.row(row),
            Self::LowRank(LowRank { rank, up, down }) => {
                let mut values = vec![0.0; down.len() / rank];
                let down_rows = down.chunks(values.len());
                for (&factor, down_row) in up[row * rank..].iter().zip(down_rows) {
                    add_scaled(&mut values, factor, down_row);
                }
                Ok(values)
            }
        }
    }
}
