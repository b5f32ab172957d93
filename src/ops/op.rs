//! Each operation as data, with its shape rule and its cost.

use std::ops::Range;

use super::layers::{Conv, GroupNorm, Linear, Norm};
use crate::error::{Error, Result};
use crate::weights::Weight;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Silu,
    /// The exact form, `x·Φ(x)`.
    Gelu,
    /// CLIP's `x·sigmoid(1.702x)`.
    QuickGelu,
    /// The approximation by a hyperbolic tangent.
    GeluTanh,
    Relu,
}

impl Activation {
    /// What the cards' kernels call it.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub fn number(activation: Option<Self>) -> usize {
        activation.map_or(0, |activation| 1 + activation as usize)
    }
}

/// What is done to a result `y` before it is stored: `addend + gate · activation(y)`.
///
/// `gate` and `addend` have rows as long as `y`'s, and may have fewer. Each of theirs then serves
/// an equal run of `y`'s, so a `[batch, channels]` tensor applies to every pixel of its picture.
#[derive(Clone, Debug)]
pub(crate) struct Finish<T> {
    pub activation: Option<Activation>,
    pub gate: Option<T>,
    pub addend: Option<T>,
}

impl<T> Finish<T> {
    pub fn none() -> Self {
        Self { activation: None, gate: None, addend: None }
    }

    pub fn activate(activation: Activation) -> Self {
        Self { activation: Some(activation), ..Self::none() }
    }

    pub fn times(self, gate: T) -> Self {
        Self { gate: Some(gate), ..self }
    }

    pub fn plus(self, addend: T) -> Self {
        Self { addend: Some(addend), ..self }
    }

    fn map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> U) -> Finish<U> {
        let gate = self.gate.as_ref().map(&mut f);
        Finish { activation: self.activation, gate, addend: self.addend.as_ref().map(f) }
    }
}

/// How attention divides its rows, and which keys a query sees.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    /// Of the queries. Keys and values may have fewer, each serving an equal run of these.
    pub count: usize,
    /// Query `i` sees keys `0..=i` only.
    pub causal: bool,
    /// Scores are divided by the root of a head's size.
    pub scaled: bool,
}

/// Which of a head's features a rotary embedding turns together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pairing {
    Neighbours,
    /// Feature `i` of the first half with feature `i` of the second.
    Halves,
}

/// `y · (1 + scale) + shift`. Both are spread over `y`'s rows as a [`Finish`]'s operands are.
#[derive(Clone, Debug)]
pub(crate) struct Modulation<T> {
    pub scale: T,
    pub shift: T,
}

impl Heads {
    pub fn new(count: usize) -> Self {
        Self { count, causal: false, scaled: true }
    }

    /// What the scores of heads of this size are multiplied by.
    pub fn scale(&self, size: usize) -> f32 {
        if self.scaled { (size as f32).sqrt().recip() } else { 1.0 }
    }

    pub fn causal(self) -> Self {
        Self { causal: true, ..self }
    }
}

/// An operation and its operands, which are tensors, traced values or slices of memory.
#[derive(Clone, Debug)]
pub(crate) enum Op<T> {
    Linear {
        x: T,
        layer: Linear,
        finish: Finish<T>,
    },
    Conv {
        x: T,
        layer: Conv,
        finish: Finish<T>,
    },
    /// Dot-product attention. Operands are `[batch, positions.., heads · size]`, and a bias on the
    /// scores is `[heads, queries, keys]`.
    Attention {
        queries: T,
        keys: T,
        values: T,
        bias: Option<T>,
        heads: Heads,
    },
    GroupNorm {
        x: T,
        layer: GroupNorm,
        activation: Option<Activation>,
    },
    Norm {
        x: T,
        layer: Norm,
        modulation: Option<Modulation<T>>,
    },
    /// A rotary embedding (Su et al. 2021) of each head of `[batch, positions, heads · size]`. `turns` is
    /// `[positions, size]`: each pair's cosine, and then each pair's sine.
    Rope {
        x: T,
        turns: T,
        pairing: Pairing,
    },
    Elementwise {
        x: T,
        finish: Finish<T>,
    },
    Concat {
        first: T,
        second: T,
        axis: usize,
    },
    /// A run of the second axis.
    Narrow {
        x: T,
        range: Range<usize>,
    },
}

impl<T> Op<T> {
    /// The same operation on other operands.
    pub fn map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> U) -> Op<U> {
        match self {
            Self::Linear { x, layer, finish } => Op::Linear { x: f(x), layer: layer.clone(), finish: finish.map(f) },
            Self::Conv { x, layer, finish } => Op::Conv { x: f(x), layer: layer.clone(), finish: finish.map(f) },
            Self::Attention { queries, keys, values, bias, heads } => Op::Attention {
                queries: f(queries),
                keys: f(keys),
                values: f(values),
                bias: bias.as_ref().map(f),
                heads: *heads,
            },
            Self::GroupNorm { x, layer, activation } => {
                Op::GroupNorm { x: f(x), layer: layer.clone(), activation: *activation }
            }
            Self::Norm { x, layer, modulation } => Op::Norm {
                x: f(x),
                layer: layer.clone(),
                modulation: modulation.as_ref().map(|by| Modulation { scale: f(&by.scale), shift: f(&by.shift) }),
            },
            Self::Rope { x, turns, pairing } => Op::Rope { x: f(x), turns: f(turns), pairing: *pairing },
            Self::Elementwise { x, finish } => Op::Elementwise { x: f(x), finish: finish.map(f) },
            Self::Concat { first, second, axis } => Op::Concat { first: f(first), second: f(second), axis: *axis },
            Self::Narrow { x, range } => Op::Narrow { x: f(x), range: range.clone() },
        }
    }

    /// The weight that it multiplies by.
    pub fn matrix(&self) -> Option<&Weight> {
        match self {
            Self::Linear { layer: Linear { weight, .. }, .. } | Self::Conv { layer: Conv { weight, .. }, .. } => {
                Some(weight)
            }
            _ => None,
        }
    }

    /// A norm's weight, and any bias.
    pub fn vectors(&self) -> [Option<&Weight>; 2] {
        match self {
            Self::Linear { layer: Linear { bias, .. }, .. } | Self::Conv { layer: Conv { bias, .. }, .. } => {
                [None, bias.as_ref()]
            }
            Self::GroupNorm { layer, .. } => [Some(&layer.weight), Some(&layer.bias)],
            Self::Norm { layer, .. } => [layer.weight.as_ref(), layer.bias.as_ref()],
            _ => [None, None],
        }
    }

    pub fn weights(&self) -> Vec<&Weight> {
        self.matrix().into_iter().chain(self.vectors().into_iter().flatten()).collect()
    }

    /// The operands, the main one first.
    pub fn operands(&self) -> Vec<&T> {
        let mut operands = Vec::new();
        self.map(|operand| operands.push(operand));
        operands
    }
}

fn width(dims: &[usize]) -> usize {
    dims.last().copied().unwrap_or(1)
}

fn rows(dims: &[usize]) -> usize {
    dims.iter().rev().skip(1).product()
}

fn with_width(dims: &[usize], width: usize) -> Vec<usize> {
    [&dims[..dims.len() - 1], &[width]].concat()
}

impl Op<&[usize]> {
    /// The result's shape. Kernels rely on every condition that is checked here.
    pub fn shape(&self) -> Result<Vec<usize>> {
        let filled = |dims: &[usize]| dims.len() >= 2 && !dims.contains(&0);
        let shape = self.operands().iter().all(|dims| filled(dims)).then(|| self.checked_shape()).flatten();
        shape.filter(|dims| filled(dims)).ok_or_else(|| Error::Shape(self.to_string()))
    }

    fn checked_shape(&self) -> Option<Vec<usize>> {
        let spreads = |dims: &[usize], out: &[usize]| width(dims) == width(out) && rows(out).is_multiple_of(rows(dims));
        let finished = |out: Vec<usize>, finish: &Finish<&[usize]>| {
            finish.gate.iter().chain(&finish.addend).all(|dims| spreads(dims, &out)).then_some(out)
        };
        match *self {
            Self::Linear { x, ref layer, ref finish } => match *layer.weight.dims() {
                [outputs, inputs] if inputs == width(x) => finished(with_width(x, outputs), finish),
                _ => None,
            },
            Self::Conv { x, ref layer, ref finish } => match (x, layer.weight.dims()) {
                (&[batch, height, width, channels], &[outputs, inputs, 3, 3]) if channels == inputs => {
                    finished(vec![batch, layer.output_length(height), layer.output_length(width), outputs], finish)
                }
                _ => None,
            },
            Self::Attention { queries, keys, values, bias, heads } => {
                let size =
                    width(queries).checked_div(heads.count).filter(|size| size * heads.count == width(queries))?;
                let grouped = width(keys).is_multiple_of(size) && width(queries).is_multiple_of(width(keys));
                let scores = [heads.count, rows(queries) / queries[0], rows(keys) / keys[0]];
                (keys == values && keys[0] == queries[0] && grouped && bias.is_none_or(|bias| bias == scores))
                    .then(|| queries.to_vec())
            }
            Self::GroupNorm { x, ref layer, .. } => {
                (layer.weight.dims() == [width(x)] && width(x).is_multiple_of(layer.groups)).then(|| x.to_vec())
            }
            Self::Norm { x, ref layer, ref modulation } => {
                let whole =
                    |by: &Modulation<&[usize]>| layer.width == width(x) && spreads(by.scale, x) && spreads(by.shift, x);
                (width(x).is_multiple_of(layer.width) && modulation.as_ref().is_none_or(whole)).then(|| x.to_vec())
            }
            Self::Rope { x, turns, .. } => {
                let pairs = width(turns).is_multiple_of(2) && width(x).is_multiple_of(width(turns));
                (x.len() == 3 && rows(turns) == x[1] && pairs).then(|| x.to_vec())
            }
            Self::Narrow { x, ref range } => (range.end <= x[1]).then(|| [&[x[0], range.len()], &x[2..]].concat()),
            Self::Elementwise { x, ref finish } => finished(x.to_vec(), finish),
            Self::Concat { first, second, axis } => {
                let mut out = first.to_vec();
                *out.get_mut(axis)? = *second.get(axis)?;
                (out == second).then(|| {
                    out[axis] += first[axis];
                    out
                })
            }
        }
    }

    /// Multiplications and additions by the textbook method, for a result of shape `out`. Only products count.
    pub fn flops(&self, out: &[usize]) -> f64 {
        let terms = match self {
            Self::Linear { x, .. } => width(x),
            Self::Conv { x, .. } => 9 * width(x),
            Self::Attention { keys, .. } => 2 * rows(keys) / keys[0],
            _ => 0,
        };
        2.0 * terms as f64 * out.iter().product::<usize>() as f64
    }
}

/// The operation and its sizes, for errors and profiles.
impl std::fmt::Display for Op<&[usize]> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Linear { x, layer, .. } => write!(f, "linear {x:?} by {:?}", layer.weight.dims()),
            Self::Conv { x, layer, .. } => {
                let kind =
                    if layer.upsample { "conv-up" } else { ["conv", "conv-down"][usize::from(layer.stride > 1)] };
                write!(f, "{kind} {x:?} by {:?}", &layer.weight.dims()[..2])
            }
            Self::Attention { queries, keys, heads, .. } => {
                write!(f, "attention {queries:?} on {keys:?}, {} heads", heads.count)
            }
            Self::GroupNorm { x, layer, .. } => write!(f, "group-norm {x:?}, {} groups", layer.groups),
            Self::Norm { x, .. } => write!(f, "norm {x:?}"),
            Self::Rope { x, turns, .. } => write!(f, "rope {x:?} by {turns:?}"),
            Self::Narrow { x, range } => write!(f, "narrow {x:?} to {range:?}"),
            Self::Elementwise { .. } => write!(f, "elementwise {:?}", self.operands()),
            Self::Concat { first, second, .. } => write!(f, "concat {first:?} and {second:?}"),
        }
    }
}
