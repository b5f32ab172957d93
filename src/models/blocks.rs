//! Blocks that several networks share.

use crate::error::Result;
use crate::ops::{Activation, Array, Conv, Finish, GroupNorm, Heads, Linear, Ops};
use crate::weights::Params;

/// The residual block of Ho et al. 2020, appendix B.
#[derive(Debug)]
pub(super) struct ResBlock {
    norm1: GroupNorm,
    conv1: Conv,
    norm2: GroupNorm,
    conv2: Conv,
    shortcut: Option<Linear>,
}

impl ResBlock {
    pub fn load(params: &Params, inputs: usize, outputs: usize, groups: usize, eps: f32) -> Result<Self> {
        Ok(Self {
            norm1: GroupNorm::load(&params.at("norm1"), inputs, groups, eps)?,
            conv1: Conv::load(&params.at("conv1"), inputs, outputs)?,
            norm2: GroupNorm::load(&params.at("norm2"), outputs, groups, eps)?,
            conv2: Conv::load(&params.at("conv2"), outputs, outputs)?,
            shortcut: (inputs != outputs)
                .then(|| Linear::load(&params.at("conv_shortcut"), inputs, outputs))
                .transpose()?,
        })
    }

    /// `shift` is `[batch, outputs]`, and carries the timestep.
    pub fn forward<T: Ops>(&self, x: &T, shift: Option<&T>) -> Result<T> {
        let h = x.group_norm_silu(&self.norm1)?;
        let h = shift.map_or_else(|| h.conv(&self.conv1), |shift| h.conv_add(&self.conv1, shift))?;
        // Taken here, so that a wide input can be dropped before the second half begins.
        let skip = self.shortcut.as_ref().map_or_else(|| Ok(x.clone()), |shortcut| x.linear(shortcut))?;
        h.group_norm_silu(&self.norm2)?.conv_add(&self.conv2, &skip)
    }
}

/// Multi-head attention with its four projections (Vaswani et al. 2017).
#[derive(Debug)]
pub(super) struct Attention {
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub out: Linear,
    pub heads: Heads,
}

impl Attention {
    /// Self-attention with biases. `names` are those of the query, key, value and output projections.
    pub fn load(params: &Params, names: [&str; 4], width: usize, heads: Heads) -> Result<Self> {
        let [query, key, value, out] = names.map(|name| Linear::load(&params.at(name), width, width));
        Ok(Self { query: query?, key: key?, value: value?, out: out?, heads })
    }

    /// `residual` plus what `x` finds in `context`.
    pub fn forward<T: Ops>(&self, x: &T, context: &T, residual: &T) -> Result<T> {
        let (keys, values) = (context.linear(&self.key)?, context.linear(&self.value)?);
        x.linear(&self.query)?.attend(&keys, &values, self.heads)?.linear_add(&self.out, residual)
    }
}

/// `[1, width]`: cosines and then sines of `value`, at frequencies from 1 down towards 1/10,000.
pub(super) fn sinusoids(value: f64, width: usize) -> Array {
    let half = width / 2;
    let angle = |i: usize| value * 10_000f64.powf(-(i as f64) / half as f64);
    let wave = |i: usize| if i < half { angle(i).cos() } else { angle(i - half).sin() };
    Array::new(&[1, width], (0..width).map(|i| wave(i) as f32).collect())
}

/// The operand of [`Ops::rope`]. A position has a coordinate for each axis, and `axes` says how many features each turns.
/// An axis with a period has its frequencies rounded to whole turns in that many positions, so that it has no edge.
pub(super) fn turns(positions: impl Iterator<Item = Vec<usize>>, axes: &[(usize, Option<usize>)], theta: f64) -> Array {
    let (mut data, size) = (Vec::new(), axes.iter().map(|axis| axis.0 / 2 * 2).sum());
    for position in positions {
        let along = |(&at, &(features, period)): (&usize, &(usize, Option<usize>))| {
            let unit = period.map(|period| std::f64::consts::TAU / period as f64);
            let rounded = move |frequency: f64| unit.map_or(frequency, |unit| (frequency / unit).round() * unit);
            (0..features / 2).map(move |pair| at as f64 * rounded(theta.powf(-2.0 * pair as f64 / features as f64)))
        };
        let angles = position.iter().zip(axes).flat_map(along);
        data.extend(angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32));
    }
    Array::new(&[data.len() / usize::max(size, 1), size], data)
}

/// Two layers with a SiLU between them, which turn a timestep or the like into features.
#[derive(Debug)]
pub(super) struct Embedder([Linear; 2]);

impl Embedder {
    pub fn load(params: &Params, width: usize, biased: bool) -> Result<Self> {
        let first = Linear::load_if(biased, &params.at("linear_1"), params.length("linear_1.weight", 1)?, width)?;
        Ok(Self([first, Linear::load_if(biased, &params.at("linear_2"), width, width)?]))
    }

    pub fn inputs(&self) -> usize {
        self.0[0].weight.dims()[1]
    }

    /// The embedding of `x`, added to `others`.
    pub fn forward<T: Ops>(&self, x: &T, others: Option<&T>) -> Result<T> {
        let h = x.linear_then(&self.0[0], Finish::activate(Activation::Silu))?;
        h.linear_then(&self.0[1], Finish { addend: others, ..Finish::none() })
    }
}

/// A gated feed-forward layer (Shazeer 2020).
#[derive(Debug)]
pub(super) struct GatedMlp {
    pub gate: Linear,
    pub value: Linear,
    pub contract: Linear,
    pub activation: Activation,
}

impl GatedMlp {
    /// One without biases. `names` are those of the gate, the value and the contraction.
    pub fn load(params: &Params, names: [&str; 3], width: usize, activation: Activation) -> Result<Self> {
        let [gate, value, contract] = names.map(|name| params.at(name));
        let wide = contract.length("weight", 1)?;
        Ok(Self {
            gate: Linear::load_unbiased(&gate, width, wide)?,
            value: Linear::load_unbiased(&value, width, wide)?,
            contract: Linear::load_unbiased(&contract, wide, width)?,
            activation,
        })
    }

    pub fn forward<T: Ops>(&self, x: &T, residual: &T) -> Result<T> {
        x.linear_then(&self.gate, Finish::activate(self.activation).times(&x.linear(&self.value)?))?
            .linear_add(&self.contract, residual)
    }
}
