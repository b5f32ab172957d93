//! Blocks that several networks share.

use crate::error::Result;
use crate::ops::{Array, Conv, GroupNorm, Heads, Linear, Ops};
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
