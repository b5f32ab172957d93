//! Each op that computes, as data, with its shape rule and its cost.

use std::fmt;

use super::conv::Conv;
use super::dims::Dims;
use super::layers::{GroupNorm, Linear, Norm};
use crate::error::{Error, Result};
use crate::weights::Weight;

/// The GPU kernels have the same numbers, and 0 for none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activation {
    Silu = 1,
    /// The exact form, `x·Φ(x)`.
    Gelu = 2,
    /// CLIP's `x·sigmoid(1.702x)`.
    QuickGelu = 3,
    /// The approximation by a hyperbolic tangent.
    GeluTanh = 4,
    Tanh = 5,
    Relu = 6,
    /// With ESRGAN's slope of 0.2.
    LeakyRelu = 7,
    /// `min(x, 0)`. With a gate and a residual it makes a PReLU.
    NegativePart = 8,
}

/// The fused GEMM epilogue: a result `y` is stored as `residual + gate · activation(y)`.
///
/// `gate` and `residual` have rows as long as `y`'s, and may have fewer. Each of their rows is then
/// broadcast over equally many of `y`'s, so a `[batch, channels]` tensor applies to every pixel.
#[derive(Clone, Debug)]
pub(crate) struct Epilogue<T> {
    pub activation: Option<Activation>,
    pub gate: Option<T>,
    pub residual: Option<T>,
}

impl<T> Epilogue<T> {
    pub fn none() -> Self {
        Self {
            activation: None,
            gate: None,
            residual: None,
        }
    }

    pub fn activation(activation: Activation) -> Self {
        Self {
            activation: Some(activation),
            ..Self::none()
        }
    }

    pub fn with_gate(mut self, gate: T) -> Self {
        self.gate = Some(gate);
        self
    }

    pub fn with_residual(mut self, residual: impl Into<Option<T>>) -> Self {
        self.residual = residual.into();
        self
    }

    pub fn is_none(&self) -> bool {
        self.activation.is_none() && self.gate.is_none() && self.residual.is_none()
    }

    fn map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> U) -> Epilogue<U> {
        Epilogue {
            activation: self.activation,
            gate: self.gate.as_ref().map(&mut f),
            residual: self.residual.as_ref().map(f),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttentionConfig {
    /// The queries' heads. Keys and values may have fewer, as in grouped-query attention.
    pub heads: usize,
    /// Query `i` sees keys `0..=i` only.
    pub causal: bool,
    /// Scores are divided by the square root of the head dimension. T5's are not.
    pub scaled: bool,
}

impl AttentionConfig {
    pub fn new(heads: usize) -> Self {
        Self {
            heads,
            causal: false,
            scaled: true,
        }
    }

    pub fn causal(mut self) -> Self {
        self.causal = true;
        self
    }

    /// What the scores are multiplied by.
    pub fn scale(&self, head_dim: usize) -> f32 {
        if self.scaled {
            (head_dim as f32).sqrt().recip()
        } else {
            1.0
        }
    }
}

/// Which two of a head's features RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RopeLayout {
    /// Neighbours, as in GPT-J and FLUX.
    Interleaved,
    /// Feature `i` of each half, as in GPT-NeoX and Qwen.
    HalfSplit,
}

/// adaLN: `y · (1 + scale) + shift`. Both are broadcast as an [`Epilogue`]'s operands are.
#[derive(Clone, Debug)]
pub(crate) struct Modulation<T> {
    pub scale: T,
    pub shift: T,
}

/// An op and its operands, which are tensors, shapes, a graph's values or views of memory.
#[derive(Clone, Debug)]
pub(crate) enum Op<T> {
    Linear {
        x: T,
        layer: Linear,
        epilogue: Epilogue<T>,
    },
    Conv {
        x: T,
        layer: Conv,
        epilogue: Epilogue<T>,
    },
    /// Scaled dot-product attention over `[batch, positions.., heads · head_dim]`.
    ///
    /// `mask` is added to the scores. It is `[batch, heads, queries, keys]`, and each of its first
    /// three axes may be 1. It may hold −∞, if it leaves each query a key.
    Attention {
        query: T,
        key: T,
        value: T,
        mask: Option<T>,
        config: AttentionConfig,
    },
    GroupNorm {
        x: T,
        layer: GroupNorm,
        activation: Option<Activation>,
    },
    /// The activation follows the modulation.
    Norm {
        x: T,
        layer: Norm,
        modulation: Option<Modulation<T>>,
        activation: Option<Activation>,
    },
    /// RoPE, the rotary position embedding (Su et al. 2021), of each head of
    /// `[batch, positions, heads · head_dim]`. `table` is `[positions, head_dim]`: each pair's
    /// cosine, and then each pair's sine.
    Rope { x: T, table: T, layout: RopeLayout },
    /// An epilogue by itself.
    Elementwise { x: T, epilogue: Epilogue<T> },
}

impl<T> Op<T> {
    /// The same op on other operands. `f` sees them in the order of [`Op::operands`].
    pub fn map<'a, U>(&'a self, mut f: impl FnMut(&'a T) -> U) -> Op<U> {
        match self {
            Self::Linear { x, layer, epilogue } => Op::Linear {
                x: f(x),
                layer: layer.clone(),
                epilogue: epilogue.map(f),
            },
            Self::Conv { x, layer, epilogue } => Op::Conv {
                x: f(x),
                layer: layer.clone(),
                epilogue: epilogue.map(f),
            },
            Self::Attention {
                query,
                key,
                value,
                mask,
                config,
            } => Op::Attention {
                query: f(query),
                key: f(key),
                value: f(value),
                mask: mask.as_ref().map(f),
                config: *config,
            },
            Self::GroupNorm {
                x,
                layer,
                activation,
            } => Op::GroupNorm {
                x: f(x),
                layer: layer.clone(),
                activation: *activation,
            },
            Self::Norm {
                x,
                layer,
                modulation,
                activation,
            } => Op::Norm {
                x: f(x),
                layer: layer.clone(),
                modulation: modulation.as_ref().map(|modulation| Modulation {
                    scale: f(&modulation.scale),
                    shift: f(&modulation.shift),
                }),
                activation: *activation,
            },
            Self::Rope { x, table, layout } => Op::Rope {
                x: f(x),
                table: f(table),
                layout: *layout,
            },
            Self::Elementwise { x, epilogue } => Op::Elementwise {
                x: f(x),
                epilogue: epilogue.map(f),
            },
        }
    }

    /// The operands, the main one first.
    pub fn operands(&self) -> Vec<&T> {
        let mut operands = Vec::new();
        self.map(|operand| operands.push(operand));
        operands
    }

    /// How many of the first operands go into a GEMM, and so must be in the compute dtype.
    pub fn gemm_operand_count(&self) -> usize {
        match self {
            Self::Linear { .. } | Self::Conv { .. } => 1,
            Self::Attention { .. } => 3,
            _ => 0,
        }
    }

    pub fn epilogue(&self) -> Option<&Epilogue<T>> {
        match self {
            Self::Linear { epilogue, .. }
            | Self::Conv { epilogue, .. }
            | Self::Elementwise { epilogue, .. } => Some(epilogue),
            _ => None,
        }
    }

    /// The weight of a linear layer or a convolution.
    pub fn matrix(&self) -> Option<&Weight> {
        match self {
            Self::Linear { layer, .. } => Some(&layer.weight),
            Self::Conv { layer, .. } => Some(&layer.weight),
            _ => None,
        }
    }

    pub fn norm_weight(&self) -> Option<&Weight> {
        match self {
            Self::GroupNorm { layer, .. } => Some(&layer.weight),
            Self::Norm { layer, .. } => layer.weight.as_ref(),
            _ => None,
        }
    }

    pub fn bias(&self) -> Option<&Weight> {
        match self {
            Self::Linear { layer, .. } => layer.bias.as_ref(),
            Self::Conv { layer, .. } => layer.bias.as_ref(),
            Self::GroupNorm { layer, .. } => Some(&layer.bias),
            Self::Norm { layer, .. } => layer.bias.as_ref(),
            _ => None,
        }
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        let weights = [self.matrix(), self.norm_weight(), self.bias()];
        weights.into_iter().flatten()
    }
}

/// Whether each row of `operand` can be broadcast over equally many rows of `out`.
fn broadcasts(operand: &[usize], out: &[usize]) -> bool {
    operand.width() == out.width() && out.rows().is_multiple_of(operand.rows())
}

fn attention_is_valid(
    query: &[usize],
    key: &[usize],
    mask: Option<&[usize]>,
    heads: usize,
) -> bool {
    if heads == 0 || !query.width().is_multiple_of(heads) || key[0] != query[0] {
        return false;
    }
    let batch = query[0];
    let head_dim = query.width() / heads;
    let heads_fit =
        key.width().is_multiple_of(head_dim) && query.width().is_multiple_of(key.width());
    let mask_fits = match mask {
        None => true,
        Some(&[mask_batch, mask_heads, mask_queries, mask_keys]) => {
            [1, batch].contains(&mask_batch)
                && [1, heads].contains(&mask_heads)
                && [1, query.rows() / batch].contains(&mask_queries)
                && mask_keys == key.rows() / batch
        }
        Some(_) => false,
    };
    heads_fit && mask_fits
}

impl Op<&[usize]> {
    /// The result's shape. Kernels rely on every condition that is checked here.
    pub fn output_dims(&self) -> Result<Vec<usize>> {
        let is_matrix = |dims: &[usize]| dims.len() >= 2 && dims.count() > 0;
        if self.operands().iter().all(|dims| is_matrix(dims))
            && let Some(out) = self.checked_dims()
            && is_matrix(&out)
            && self.epilogue_fits(&out)
        {
            return Ok(out);
        }
        Err(Error::Shape(self.to_string()))
    }

    fn epilogue_fits(&self, out: &[usize]) -> bool {
        let Some(epilogue) = self.epilogue() else {
            return true;
        };
        let mut operands = epilogue.gate.iter().chain(&epilogue.residual);
        operands.all(|operand| broadcasts(operand, out))
    }

    fn checked_dims(&self) -> Option<Vec<usize>> {
        let valid = match self {
            Self::Linear { x, layer, .. } => {
                return (layer.inputs() == x.width()).then(|| x.with_width(layer.outputs()));
            }
            Self::Conv { x, layer, .. } => return layer.output_dims(x),
            Self::Attention {
                query,
                key,
                value,
                mask,
                config,
            } => key == value && attention_is_valid(query, key, *mask, config.heads),
            Self::GroupNorm { x, layer, .. } => {
                layer.weight.dims() == [x.width()] && x.width().is_multiple_of(layer.groups)
            }
            Self::Norm {
                x,
                layer,
                modulation,
                ..
            } => match modulation {
                None => x.width().is_multiple_of(layer.size),
                Some(Modulation { scale, shift }) => {
                    layer.size == x.width() && broadcasts(scale, x) && broadcasts(shift, x)
                }
            },
            Self::Rope { x, table, .. } => {
                x.len() == 3
                    && table.rows() == x[1]
                    && table.width().is_multiple_of(2)
                    && x.width().is_multiple_of(table.width())
            }
            Self::Elementwise { .. } => true,
        };
        valid.then(|| self.operands()[0].to_vec())
    }

    /// The FLOPs of its GEMMs by the textbook method, for a result of shape `out`.
    pub fn flops(&self, out: &[usize]) -> f64 {
        let terms = match self {
            Self::Linear { x, .. } => x.width(),
            Self::Conv { x, layer, .. } => layer.taps() * x.width(),
            Self::Attention { key, .. } => 2 * key.rows() / key[0],
            _ => 0,
        };
        2.0 * terms as f64 * out.count() as f64
    }
}

/// The op and its shapes, for errors and profiles.
impl fmt::Display for Op<&[usize]> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Linear { x, layer, .. } => write!(f, "linear {x:?} by {:?}", layer.weight.dims()),
            Self::Conv { x, layer, .. } => {
                let kind = if layer.x.upsample {
                    "conv-up"
                } else if layer.x.stride > 1 {
                    "conv-down"
                } else {
                    "conv"
                };
                write!(f, "{kind} {x:?} by {:?}", layer.weight.dims())
            }
            Self::Attention {
                query, key, config, ..
            } => write!(f, "attention {query:?} on {key:?}, {} heads", config.heads),
            Self::GroupNorm { x, layer, .. } => {
                write!(f, "group-norm {x:?}, {} groups", layer.groups)
            }
            Self::Norm { x, .. } => write!(f, "norm {x:?}"),
            Self::Rope { x, table, .. } => write!(f, "rope {x:?} by {table:?}"),
            Self::Elementwise { .. } => write!(f, "elementwise {:?}", self.operands()),
        }
    }
}
