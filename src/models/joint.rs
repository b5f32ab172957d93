//! The parts of the multimodal diffusion transformer (Esser et al. 2024) that SD3 and FLUX share.

use crate::error::Result;
use crate::ops::{Activation, Finish, Heads, Linear, Norm, Ops, Pairing};
use crate::weights::Params;

const EPS: f32 = 1e-6;

/// What all of a transformer's blocks have in common.
#[derive(Clone, Copy)]
pub(super) struct Style {
    pub width: usize,
    pub head_size: usize,
    /// The width inside an MLP.
    pub wide: usize,
    pub biased: bool,
    /// MLPs are SwiGLU, not GELU.
    pub gated: bool,
    /// Queries and keys are normalised.
    pub normed: bool,
}

impl Style {
    pub fn heads(&self) -> Heads {
        Heads::new(self.width / self.head_size)
    }

    pub fn linear(&self, params: &Params, inputs: usize, outputs: usize) -> Result<Linear> {
        Linear::load_if(self.biased, params, inputs, outputs)
    }

    /// A layer that gives `count` modulating vectors.
    pub fn modulator(&self, params: &Params, count: usize) -> Result<Modulator> {
        Ok(Modulator(self.linear(params, self.width, count * self.width)?.split(count)?))
    }

    /// The modulator of a last layer, which gives a shift and a scale.
    pub fn last_modulator(&self, params: &Params) -> Result<Modulator> {
        let half = |name| self.linear(&params.at(name), self.width, self.width);
        Ok(Modulator(vec![half("shift")?, half("scale")?]))
    }
}

/// Makes vectors from the timestep, in threes of shift, scale and gate (Peebles and Xie 2023).
pub(super) struct Modulator(Vec<Linear>);

impl Modulator {
    pub fn forward<T: Ops>(&self, vector: &T) -> Result<Vec<T>> {
        self.0.iter().map(|layer| vector.linear(layer)).collect()
    }
}

/// `x` normalised, then scaled by `by[1]` and shifted by `by[0]`.
pub(super) fn modulate<T: Ops>(x: &T, by: &[T]) -> Result<T> {
    x.norm_modulated(&Norm::plain(x.dims()[x.dims().len() - 1], EPS), &by[1], &by[0])
}

/// `residual + by[2] · layer(x)`.
pub(super) fn gated<T: Ops>(x: &T, layer: &Linear, by: &[T], residual: &T) -> Result<T> {
    x.linear_then(layer, Finish::none().times(&by[2]).plus(residual))
}

/// The projections to queries, keys and values.
pub(super) struct Qkv([(Linear, Option<Norm>); 3]);

impl Qkv {
    pub fn picture(style: &Style, params: &Params) -> Result<Self> {
        Self::load(style, params, [("to_q", Some("norm_q")), ("to_k", Some("norm_k")), ("to_v", None)])
    }

    pub fn text(style: &Style, params: &Params) -> Result<Self> {
        Self::load(
            style,
            params,
            [("add_q_proj", Some("norm_added_q")), ("add_k_proj", Some("norm_added_k")), ("add_v_proj", None)],
        )
    }

    fn load(style: &Style, params: &Params, names: [(&str, Option<&str>); 3]) -> Result<Self> {
        let [q, k, v] = names.map(|(layer, norm)| -> Result<_> {
            let norm = norm.filter(|_| style.normed).map(|name| Norm::rms(&params.at(name), style.head_size, EPS));
            Ok((style.linear(&params.at(layer), style.width, style.width)?, norm.transpose()?))
        });
        Ok(Self([q?, k?, v?]))
    }

    pub fn forward<T: Ops>(&self, x: &T) -> Result<[T; 3]> {
        let [q, k, v] =
            self.0.each_ref().map(|(layer, norm)| norm.iter().try_fold(x.linear(layer)?, |y, norm| y.norm(norm)));
        Ok([q?, k?, v?])
    }
}

pub(super) fn attend<T: Ops>([q, k, v]: [T; 3], turns: Option<&T>, heads: Heads) -> Result<T> {
    let [q, k] = [q, k].map(|x| turns.iter().try_fold(x, |x, turns| x.rope(turns, Pairing::Neighbours)));
    q?.attend(&k?, &v, heads)
}

/// Attention over the text's and the picture's tokens together. Gives each its own share of the result.
pub(super) fn attend_jointly<T: Ops>(text: [T; 3], picture: [T; 3], turns: Option<&T>, heads: Heads) -> Result<[T; 2]> {
    let ([q, k, v], split) = ([0, 1, 2].map(|i| text[i].concat(&picture[i], 1)), text[0].dims()[1]);
    let all = attend([q?, k?, v?], turns, heads)?;
    Ok([all.positions(0..split)?, all.positions(split..all.dims()[1])?])
}

/// The first half of an MLP: one layer, or a gate and a value.
pub(super) struct Expansion(Vec<Linear>);

impl Expansion {
    pub fn load(style: &Style, params: &Params) -> Result<Self> {
        let count = 1 + usize::from(style.gated);
        Ok(Self(style.linear(params, style.width, count * style.wide)?.split(count)?))
    }

    pub fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        match self.0.get(1) {
            Some(value) => x.linear_then(&self.0[0], Finish::activate(Activation::Silu).times(&x.linear(value)?)),
            None => x.linear_then(&self.0[0], Finish::activate(Activation::GeluTanh)),
        }
    }
}

/// What follows attention in one stream of a block.
pub(super) struct Tail {
    out: Linear,
    expand: Expansion,
    contract: Linear,
}

impl Tail {
    pub fn picture(style: &Style, block: &Params) -> Result<Self> {
        Self::load(style, &block.at("attn.to_out.0"), &block.at("ff.net"))
    }

    pub fn text(style: &Style, block: &Params) -> Result<Self> {
        Self::load(style, &block.at("attn.to_add_out"), &block.at("ff_context.net"))
    }

    fn load(style: &Style, out: &Params, mlp: &Params) -> Result<Self> {
        Ok(Self {
            out: style.linear(out, style.width, style.width)?,
            expand: Expansion::load(style, &mlp.at("0.proj"))?,
            contract: style.linear(&mlp.at(2), style.wide, style.width)?,
        })
    }

    /// `by` has the attention's three modulating vectors, and then the MLP's.
    pub fn forward<T: Ops>(&self, x: &T, attended: &T, by: &[T]) -> Result<T> {
        let x = gated(attended, &self.out, by, x)?;
        gated(&self.expand.forward(&modulate(&x, &by[3..])?)?, &self.contract, &by[3..], &x)
    }
}
