//! The fused operations that networks are written in.
//!
//! A network is a function over [`Ops`]. Given candle tensors it computes at once, through
//! [`reference`]; given traced values it records a plan. Pictures are `[batch, height, width,
//! channels]`, and a *row* is one position's features, so a convolution's output is already a
//! transformer's input.

mod array;
mod layers;
mod op;
pub(crate) mod reference;

use std::ops::Range;

pub(crate) use array::Array;
pub(crate) use layers::{Conv, GroupNorm, Linear, Norm};
pub(crate) use op::{Activation, Finish, Heads, Modulation, Op, Pairing};

use crate::error::Result;

/// A tensor that operations can be applied to.
pub(crate) trait Ops: Clone {
    fn dims(&self) -> &[usize];

    fn apply(op: Op<&Self>) -> Result<Self>;

    fn linear(&self, layer: &Linear) -> Result<Self> {
        self.linear_then(layer, Finish::none())
    }

    fn linear_then(&self, layer: &Linear, finish: Finish<&Self>) -> Result<Self> {
        Self::apply(Op::Linear { x: self, layer: layer.clone(), finish })
    }

    fn linear_add(&self, layer: &Linear, addend: &Self) -> Result<Self> {
        self.linear_then(layer, Finish::none().plus(addend))
    }

    fn conv(&self, layer: &Conv) -> Result<Self> {
        self.conv_then(layer, Finish::none())
    }

    fn conv_then(&self, layer: &Conv, finish: Finish<&Self>) -> Result<Self> {
        Self::apply(Op::Conv { x: self, layer: layer.clone(), finish })
    }

    fn conv_add(&self, layer: &Conv, addend: &Self) -> Result<Self> {
        self.conv_then(layer, Finish::none().plus(addend))
    }

    /// `self` holds the queries.
    fn attend(&self, keys: &Self, values: &Self, heads: Heads) -> Result<Self> {
        Self::apply(Op::Attention { queries: self, keys, values, bias: None, heads })
    }

    fn group_norm(&self, layer: &GroupNorm) -> Result<Self> {
        Self::apply(Op::GroupNorm { x: self, layer: layer.clone(), activation: None })
    }

    fn group_norm_silu(&self, layer: &GroupNorm) -> Result<Self> {
        Self::apply(Op::GroupNorm { x: self, layer: layer.clone(), activation: Some(Activation::Silu) })
    }

    fn norm(&self, layer: &Norm) -> Result<Self> {
        Self::apply(Op::Norm { x: self, layer: layer.clone(), modulation: None })
    }

    fn norm_modulated(&self, layer: &Norm, scale: &Self, shift: &Self) -> Result<Self> {
        Self::apply(Op::Norm { x: self, layer: layer.clone(), modulation: Some(Modulation { scale, shift }) })
    }

    fn rope(&self, turns: &Self, pairing: Pairing) -> Result<Self> {
        Self::apply(Op::Rope { x: self, turns, pairing })
    }

    fn activate(&self, activation: Activation) -> Result<Self> {
        Self::apply(Op::Elementwise { x: self, finish: Finish::activate(activation) })
    }

    /// Some positions of `[batch, positions, width]`.
    fn positions(&self, range: Range<usize>) -> Result<Self> {
        Self::apply(Op::Narrow { x: self, range })
    }

    fn add(&self, addend: &Self) -> Result<Self> {
        Self::apply(Op::Elementwise { x: self, finish: Finish::none().plus(addend) })
    }

    fn concat(&self, second: &Self, axis: usize) -> Result<Self> {
        Self::apply(Op::Concat { first: self, second, axis })
    }
}
