//! The fused ops that networks are written in.
//!
//! A network is a function over [`Ops`]. Given candle tensors it computes at once, through
//! [`reference`]; given traced tensors it records a graph. Images are channels-last,
//! `[batch, height, width, channels]`, and video is `[batch, frames, height, width, channels]`. A
//! *row* is one position's features, so a convolution's output is already a transformer's input.

mod array;
mod conv;
mod dims;
mod layers;
mod movement;
mod op;
pub(crate) mod reference;
mod tensor;

pub(crate) use array::Array;
pub(crate) use conv::{Circular, Conv, ConvAxis};
pub(crate) use dims::{Dims, Size};
pub(crate) use layers::{GroupNorm, Linear, Norm, NormKind};
pub(crate) use movement::Movement;
pub(crate) use op::{Activation, AttentionConfig, Epilogue, Modulation, Op, RopeLayout};
pub(crate) use tensor::Ops;
