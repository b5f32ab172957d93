//! Qwen3 (Yang et al. 2025) as FLUX.2 Klein's text encoder: three of its layers' outputs, side by side.

use super::blocks::{GatedMlp, turns};
use crate::error::Result;
use crate::ops::{Activation, Array, Heads, Linear, Norm, Ops, Pairing};
use crate::plan::{Device, Module, Tracer};
use crate::text::{Prompt, Tokenizer, apply_weights, chat};
use crate::weights::{Component, Params, Weight};

const EPS: f32 = 1e-6;
const THETA: f64 = 1e6;
/// The outputs of layers 9, 18 and 27 are used, so the rest are never loaded.
const TAP_EVERY: usize = 9;
const TAPS: usize = 3;
/// Prompts are padded to this many tokens, and the denoiser sees the padding.
const LEAST_TOKENS: usize = 512;

pub(super) struct Qwen3 {
    tokenizer: Tokenizer,
    tokens: Weight,
    layers: Vec<Layer>,
    head_size: usize,
}

impl Qwen3 {
    pub fn load(weights: &Component) -> Result<Self> {
        let (params, table) = (weights.params(), "model.embed_tokens.weight");
        let (width, head_size) =
            (weights.length(table, 1)?, weights.length("model.layers.0.self_attn.q_norm.weight", 0)?);
        let later = (TAP_EVERY * TAPS..weights.count(|index| format!("model.layers.{index}")))
            .map(|index| format!("model.layers.{index}"));
        later.chain(["model.norm".into(), "lm_head".into()]).for_each(|module| weights.skip(&module));
        Ok(Self {
            tokens: params.get(table, &[weights.length(table, 0)?, width])?,
            layers: params.list("model.layers", TAP_EVERY * TAPS, |layer, _| Layer::load(layer, width, head_size))?,
            tokenizer: Tokenizer::qwen(&weights.label, weights.vocabulary.as_deref())?,
            head_size,
        })
    }

    /// The width of its output.
    pub fn width(&self) -> usize {
        TAPS * self.tokens.columns()
    }

    pub fn encode(&self, device: &dyn Device, prompt: &Prompt) -> Result<Array> {
        let (tracer, (chunk, real)) =
            (Tracer::new(Module::Text).overflowing(true), chat(&self.tokenizer, prompt, LEAST_TOKENS)?);
        let turns =
            |count| tracer.constant(turns((0..count).map(|position| vec![position]), &[(self.head_size, None)], THETA));
        let turns = [turns(chunk.ids.len()), turns(real)];
        let mut x = tracer.constant(Array::lookup(&self.tokens, chunk.ids.iter().map(|&id| id as usize))?);
        let mut taps = Vec::new();
        for layers in self.layers.chunks(TAP_EVERY) {
            x = layers.iter().try_fold(x, |x, layer| layer.forward(&x, &turns))?;
            taps.push(x.clone());
        }
        let joined = taps[1..].iter().try_fold(taps[0].clone(), |joined, tap| joined.concat(tap, 2))?;
        Ok(apply_weights(device.evaluate(tracer.finish(&[&joined]))?, &chunk.weights))
    }
}

struct Layer {
    norms: [Norm; 2],
    query: (Linear, Norm),
    key: (Linear, Norm),
    value: Linear,
    out: Linear,
    heads: Heads,
    mlp: GatedMlp,
}

impl Layer {
    fn load(params: &Params, width: usize, head_size: usize) -> Result<Self> {
        let attention = params.at("self_attn");
        let (queries, keys) = (attention.length("o_proj.weight", 1)?, attention.length("k_proj.weight", 0)?);
        let project = |name, outputs| Linear::load_unbiased(&attention.at(name), width, outputs);
        let norm = |name, width| Norm::rms(&params.at(name), width, EPS);
        Ok(Self {
            norms: [norm("input_layernorm", width)?, norm("post_attention_layernorm", width)?],
            query: (project("q_proj", queries)?, norm("self_attn.q_norm", head_size)?),
            key: (project("k_proj", keys)?, norm("self_attn.k_norm", head_size)?),
            value: project("v_proj", keys)?,
            out: Linear::load_unbiased(&attention.at("o_proj"), queries, width)?,
            heads: Heads::new(queries / head_size).causal(),
            mlp: GatedMlp::load(&params.at("mlp"), ["gate_proj", "up_proj", "down_proj"], width, Activation::Silu)?,
        })
    }

    /// The turns are for all positions, and for those before the padding. Padding is masked by having no keys.
    fn forward<T: Ops>(&self, x: &T, [all, real]: &[T; 2]) -> Result<T> {
        let h = x.norm(&self.norms[0])?;
        let unpadded = h.positions(0..real.dims()[0])?;
        let queries = h.linear(&self.query.0)?.norm(&self.query.1)?.rope(all, Pairing::Halves)?;
        let keys = unpadded.linear(&self.key.0)?.norm(&self.key.1)?.rope(real, Pairing::Halves)?;
        let x = queries.attend(&keys, &unpadded.linear(&self.value)?, self.heads)?.linear_add(&self.out, x)?;
        self.mlp.forward(&x.norm(&self.norms[1])?, &x)
    }
}
