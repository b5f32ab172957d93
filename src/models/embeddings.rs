//! Embeddings of timesteps and positions.

use std::f64::consts::TAU;

use super::blocks::load_linear;
use crate::error::Result;
use crate::ops::{Activation, Array, Epilogue, Linear, Ops, Size};
use crate::weights::Params;

/// The sinusoidal embedding, `[1, dim]`: the cosines and then the sines of `t`, at frequencies from
/// 1 down towards 1/10,000.
pub(super) fn timestep_embedding(t: f64, dim: usize) -> Array {
    let half = dim / 2;
    let angle = |i: usize| t * 10_000f64.powf(-(i as f64) / half as f64);
    let cosines = (0..half).map(|i| angle(i).cos() as f32);
    let sines = (0..dim - half).map(|i| angle(i).sin() as f32);
    Array::new(&[1, dim], cosines.chain(sines).collect())
}

/// A latent consistency model's embedding of its guidance, `[1, dim]`: the sines and then the
/// cosines, at frequencies from 1 down to 1/10,000.
pub(super) fn lcm_guidance_embedding(guidance: f32, dim: usize) -> Array {
    let half = dim / 2;
    // It was trained on the weight of the difference between the two predictions.
    let weight = 1000.0 * f64::from(guidance - 1.0);
    let angle = |i: usize| weight * 10_000f64.powf(-(i as f64) / (half.max(2) - 1) as f64);
    let sines = (0..half).map(|i| angle(i).sin() as f32);
    let cosines = (0..half).map(|i| angle(i).cos() as f32);
    let mut values: Vec<f32> = sines.chain(cosines).collect();
    values.resize(dim, 0.0);
    Array::new(&[1, dim], values)
}

/// Turns a timestep embedding, or a pooled prompt, into features.
#[derive(Debug)]
pub(super) struct MlpEmbedder {
    in_layer: Linear,
    out_layer: Linear,
}

impl MlpEmbedder {
    pub fn load(params: &Params, hidden_dim: usize, bias: bool) -> Result<Self> {
        let in_dim = params.dim("linear_1.weight", 1)?;
        Ok(Self {
            in_layer: load_linear(&params.at("linear_1"), in_dim, hidden_dim, bias)?,
            out_layer: load_linear(&params.at("linear_2"), hidden_dim, hidden_dim, bias)?,
        })
    }

    pub fn in_dim(&self) -> usize {
        self.in_layer.inputs()
    }

    /// The [`timestep_embedding`] of 0, on the device of `like`.
    pub fn zero_timestep<T: Ops>(&self, like: &T) -> Result<T> {
        let half = self.in_dim() / 2;
        like.filled(&[1, half], 1.0)?.pad(1, 0, half)
    }

    /// The embedding of `x`, plus `addend`.
    pub fn forward<T: Ops>(&self, x: &T, addend: Option<&T>) -> Result<T> {
        let h = x.linear_with(&self.in_layer, Epilogue::activation(Activation::Silu))?;
        let y = h.linear_with(&self.out_layer, Epilogue::none().with_residual(addend))?;
        Ok(y.keep_f32())
    }
}

/// One coordinate of a RoPE position.
#[derive(Clone, Copy)]
pub(super) struct RopeAxis {
    /// The features of a head that it rotates.
    pub dim: usize,
    /// Rounds its frequencies to whole cycles in this many positions, so that it has no edge.
    pub period: Option<usize>,
}

impl RopeAxis {
    fn frequency(self, pair: usize, theta: f64) -> f64 {
        let frequency = theta.powf(-2.0 * pair as f64 / self.dim as f64);
        let Some(period) = self.period else {
            return frequency;
        };
        let fundamental = TAU / period as f64;
        (frequency / fundamental).round() * fundamental
    }
}

/// The frame, the row and the column of each position, in row-major order.
pub(super) fn grid_positions(grid: Size) -> Vec<[isize; 3]> {
    let position = |index: usize| {
        let row = index / grid.width;
        [row / grid.height, row % grid.height, index % grid.width].map(|at| at as isize)
    };
    (0..grid.positions()).map(position).collect()
}

/// The table of [`Ops::rope`] for positions `ids`. An axis past the `N`th is at 0.
pub(super) fn rope_table<const N: usize>(
    ids: &[[isize; N]],
    axes: &[RopeAxis],
    theta: f64,
) -> Array {
    let pairs: usize = axes.iter().map(|axis| axis.dim / 2).sum();
    let mut table = Array::filled(&[ids.len(), 2 * pairs], 0.0);
    let mut column = 0;
    for (index, axis) in axes.iter().enumerate() {
        let coordinates = || ids.iter().map(|id| id.get(index).copied().unwrap_or(0));
        let start = coordinates().min().unwrap_or(0);
        let end = coordinates().max().unwrap_or(0) + 1;
        for pair in 0..axis.dim / 2 {
            // An image has many positions, and few values of each coordinate.
            let frequency = axis.frequency(pair, theta);
            let rotations: Vec<_> = (start..end)
                .map(|at| (at as f64 * frequency).sin_cos())
                .collect();
            for (row, at) in table.data.chunks_mut(2 * pairs).zip(coordinates()) {
                let (sin, cos) = rotations[at.abs_diff(start)];
                row[column] = cos as f32;
                row[pairs + column] = sin as f32;
            }
            column += 1;
        }
    }
    table
}
