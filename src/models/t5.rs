//! The encoder of T5 version 1.1 (Raffel et al. 2020).

use super::blocks::GatedMlp;
use crate::error::Result;
use crate::ops::{Activation, Array, Heads, Linear, Norm, Op, Ops};
use crate::plan::{Device, Module, Tracer};
use crate::text::{Chunk, Prompt, Tokenizer, apply_weights, t5_chunks};
use crate::weights::{Component, Params, Weight};

const EPS: f32 = 1e-6;
const BUCKETS: usize = 32;

pub(super) struct T5 {
    tokenizer: Tokenizer,
    tokens: Weight,
    /// `[buckets, heads]`. The first layer holds it, and all use it.
    position_bias: Weight,
    layers: Vec<Layer>,
    final_norm: Norm,
    pub width: usize,
}

impl T5 {
    pub fn load(weights: &Component) -> Result<Self> {
        let (params, bias) = (weights.params(), "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight");
        let (width, heads) = (weights.length("shared.weight", 1)?, weights.length(bias, 1)?);
        let count = weights.count(|index| format!("encoder.block.{index}"));
        ["decoder", "lm_head", "shared"].into_iter().for_each(|module| weights.skip(module));
        Ok(Self {
            tokens: params.get("shared.weight", &[weights.length("shared.weight", 0)?, width])?,
            position_bias: params.get(bias, &[BUCKETS, heads])?,
            layers: params.list("encoder.block", count, |block, _| Layer::load(block, width, heads))?,
            final_norm: Norm::rms(&params.at("encoder.final_layer_norm"), width, EPS)?,
            tokenizer: Tokenizer::t5(&weights.label, weights.vocabulary.as_deref())?,
            width,
        })
    }

    /// The prompt in chunks of `len` tokens, whose padding is not masked.
    pub fn encode(&self, device: &dyn Device, prompt: &Prompt, len: usize) -> Result<Array> {
        let tracer = Tracer::new(Module::Text).overflowing(true);
        let (embedded, bias) = (tracer.input(&[1, len, self.width]), tracer.constant(self.bias(len)?));
        let hidden =
            self.layers.iter().try_fold(embedded, |x, layer| layer.forward(&x, &bias))?.norm(&self.final_norm)?;
        let mut session = device.start(tracer.finish(&[&hidden]))?;
        let encode = |chunk: Chunk| {
            let embedded = Array::lookup(&self.tokens, chunk.ids.iter().map(|&id| id as usize))?;
            Ok(apply_weights(session.run_one(&[&embedded])?, &chunk.weights))
        };
        Ok(Array::concat(
            &t5_chunks(&self.tokenizer, prompt, len)?.into_iter().map(encode).collect::<Result<Vec<_>>>()?,
            1,
        ))
    }

    /// `[heads, queries, keys]`. Distances under 8 have a bucket each, and from there each is √2 times as wide as the last.
    fn bias(&self, len: usize) -> Result<Array> {
        let (table, heads) = (self.position_bias.to_vec()?, self.position_bias.columns());
        let value = |i: usize| {
            let (head, query, key) = (i / (len * len), i / len % len, i % len);
            let distance = query.abs_diff(key);
            let bucket =
                if distance < 8 { distance } else { (8 + (distance * distance / 64).ilog2() as usize).min(15) };
            table[(bucket + if key > query { BUCKETS / 2 } else { 0 }) * heads + head]
        };
        Ok(Array::new(&[heads, len, len], (0..heads * len * len).map(value).collect()))
    }
}

struct Layer {
    norms: [Norm; 2],
    projections: [Linear; 3],
    out: Linear,
    heads: Heads,
    mlp: GatedMlp,
}

impl Layer {
    fn load(params: &Params, width: usize, heads: usize) -> Result<Self> {
        let (attention, mlp) = (params.at("layer.0.SelfAttention"), params.at("layer.1.DenseReluDense"));
        let inner = attention.length("o.weight", 1)?;
        let [q, k, v] = ["q", "k", "v"].map(|name| Linear::load_unbiased(&attention.at(name), width, inner));
        let norm = |name| Norm::rms(&params.at(name), width, EPS);
        Ok(Self {
            norms: [norm("layer.0.layer_norm")?, norm("layer.1.layer_norm")?],
            projections: [q?, k?, v?],
            out: Linear::load_unbiased(&attention.at("o"), inner, width)?,
            heads: Heads { scaled: false, ..Heads::new(heads) },
            mlp: GatedMlp::load(&mlp, ["wi_0", "wi_1", "wo"], width, Activation::GeluTanh)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T, bias: &T) -> Result<T> {
        let h = x.norm(&self.norms[0])?;
        let [queries, keys, values] = self.projections.each_ref().map(|layer| h.linear(layer));
        let attended = T::apply(Op::Attention {
            queries: &queries?,
            keys: &keys?,
            values: &values?,
            bias: Some(bias),
            heads: self.heads,
        })?;
        let x = attended.linear_add(&self.out, x)?;
        self.mlp.forward(&x.norm(&self.norms[1])?, &x)
    }
}
