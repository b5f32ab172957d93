//! The transformer block that Wan and LTX-Video share: self-attention over all of a video's tokens,
//! cross-attention to the prompt, and an MLP. One timestep projection modulates every block, and
//! each adds a table of its own to it (Chen et al. 2023).

use super::blocks::{Mlp, MlpIn};
use super::dit::ModulationOut;
use super::step_cache::BlockOutputs;
use crate::error::Result;
use crate::ops::{Activation, AttentionConfig, Epilogue, Linear, Norm, Ops, RopeLayout};
use crate::weights::{Params, Weight};

#[derive(Clone, Debug)]
pub(super) struct VideoBlockConfig {
    /// The norm that is modulated. Its size is the hidden size.
    pub norm: Norm,
    pub qk_norm_eps: f32,
    /// What the file calls the MLP.
    pub mlp_name: &'static str,
}

/// What all of a transformer's blocks take beside the tokens.
pub(super) struct BlockInputs<'a, T> {
    /// `[batch, 6 · hidden size]`, or a row for each frame of each item.
    pub timestep_proj: &'a T,
    pub rope: &'a T,
    pub context: &'a T,
    pub context_mask: Option<&'a T>,
    /// Wan 2.1's tokens of the starting picture.
    pub image_context: Option<&'a T>,
    pub attention: AttentionConfig,
}

/// Keys and values. The norm spans all heads.
#[derive(Debug)]
struct KeyValue {
    to_k: Linear,
    to_v: Linear,
    norm_k: Norm,
}

impl KeyValue {
    fn load(config: &VideoBlockConfig, params: &Params, names: [&str; 3]) -> Result<Self> {
        let dim = config.norm.size;
        let [to_k, to_v, norm_k] = names.map(|name| params.at(name));
        Ok(Self {
            to_k: Linear::load(&to_k, dim, dim)?,
            to_v: Linear::load(&to_v, dim, dim)?,
            norm_k: Norm::rms(&norm_k, dim, config.qk_norm_eps)?,
        })
    }

    fn forward<T: Ops>(&self, x: &T) -> Result<(T, T)> {
        let key = x.linear(&self.to_k)?.norm(&self.norm_k)?;
        Ok((key, x.linear(&self.to_v)?))
    }
}

#[derive(Debug)]
struct Attention {
    to_q: Linear,
    norm_q: Norm,
    key_value: KeyValue,
    image_key_value: Option<KeyValue>,
    to_out: Linear,
}

impl Attention {
    fn load(config: &VideoBlockConfig, params: &Params) -> Result<Self> {
        let dim = config.norm.size;
        let image = || KeyValue::load(config, params, ["add_k_proj", "add_v_proj", "norm_added_k"]);
        let has_image = params.has_module("add_k_proj", &["weight"]);
        Ok(Self {
            to_q: Linear::load(&params.at("to_q"), dim, dim)?,
            norm_q: Norm::rms(&params.at("norm_q"), dim, config.qk_norm_eps)?,
            key_value: KeyValue::load(config, params, ["to_k", "to_v", "norm_k"])?,
            image_key_value: has_image.then(image).transpose()?,
            to_out: Linear::load(&params.at("to_out.0"), dim, dim)?,
        })
    }

    /// Self-attention, before the output projection.
    fn attend_to_self<T: Ops>(&self, x: &T, inputs: &BlockInputs<T>) -> Result<T> {
        let rope = |x: T| x.rope(inputs.rope, RopeLayout::Interleaved);
        let query = rope(x.linear(&self.to_q)?.norm(&self.norm_q)?)?;
        let (key, value) = self.key_value.forward(x)?;
        query.attention(&rope(key)?, &value, None, inputs.attention)
    }

    /// Cross-attention, likewise.
    fn attend_to_context<T: Ops>(&self, x: &T, inputs: &BlockInputs<T>) -> Result<T> {
        let query = x.linear(&self.to_q)?.norm(&self.norm_q)?;
        let (key, value) = self.key_value.forward(inputs.context)?;
        let text = query.attention(&key, &value, inputs.context_mask, inputs.attention)?;
        let (Some(layers), Some(image)) = (&self.image_key_value, inputs.image_context) else {
            return Ok(text);
        };
        let (key, value) = layers.forward(image)?;
        text.add_broadcast(&query.attention(&key, &value, None, inputs.attention)?)
    }
}

#[derive(Debug)]
pub(super) struct VideoBlock {
    scale_shift_table: Weight,
    norm: Norm,
    attn1: Attention,
    /// Before cross-attention. Only Wan has it.
    norm2: Option<Norm>,
    attn2: Attention,
    mlp: Mlp,
}

impl VideoBlock {
    /// The list `name`.
    pub fn load_all(config: &VideoBlockConfig, params: &Params, name: &str) -> Result<Vec<Self>> {
        let depth = params.count(name, &["attn1.to_q.weight", "attn2.to_q.weight"]);
        params.list(name, depth.max(1), |params, _| Self::load(config, params))
    }

    fn load(config: &VideoBlockConfig, params: &Params) -> Result<Self> {
        let dim = config.norm.size;
        let mlp = params.at(config.mlp_name).at("net");
        let mlp_dim = mlp.dim("2.weight", 1)?;
        let norm2 = || Norm::layer(&params.at("norm2"), dim, config.norm.eps);
        let has_norm2 = params.has_module("norm2", &["weight"]);
        Ok(Self {
            scale_shift_table: load_table(params, 6, dim)?,
            norm: config.norm.clone(),
            attn1: Attention::load(config, &params.at("attn1"))?,
            norm2: has_norm2.then(norm2).transpose()?,
            attn2: Attention::load(config, &params.at("attn2"))?,
            mlp: Mlp {
                mlp_in: MlpIn {
                    gate_proj: Linear::load(&mlp.at("0.proj"), dim, mlp_dim)?,
                    up_proj: None,
                    activation: Activation::GeluTanh,
                },
                down_proj: Linear::load(&mlp.at("2"), mlp_dim, dim)?,
            },
        })
    }

    pub fn forward_all<T: Ops>(
        blocks: &[Self],
        input: T,
        inputs: &BlockInputs<T>,
    ) -> Result<BlockOutputs<T>> {
        let first = blocks[0].forward(&input, inputs)?;
        let mut last = first.clone();
        for block in &blocks[1..] {
            last = block.forward(&last, inputs)?;
        }
        Ok(BlockOutputs { input, first, last })
    }

    fn forward<T: Ops>(&self, x: &T, inputs: &BlockInputs<T>) -> Result<T> {
        let vectors = add_table(inputs.timestep_proj, &self.scale_shift_table)?;
        let modulation = ModulationOut::split(&vectors, self.norm.size)?;

        let h = modulation[0].norm_with(x, &self.norm)?;
        let h = self.attn1.attend_to_self(&h, inputs)?;
        let x = modulation[0].add_gated(x, &self.attn1.to_out, &h)?;

        let h = match &self.norm2 {
            Some(norm2) => x.norm(norm2)?,
            None => x.clone(),
        };
        let h = self.attn2.attend_to_context(&h, inputs)?;
        let x = h.linear_add(&self.attn2.to_out, &x)?;

        let h = modulation[1].norm_with(&x, &self.norm)?;
        modulation[1].add_gated(&x, &self.mlp.down_proj, &self.mlp.mlp_in.forward(&h)?)
    }
}

/// A module's `scale_shift_table`, as one row.
pub(super) fn load_table(params: &Params, vectors: usize, dim: usize) -> Result<Weight> {
    let table = params.get("scale_shift_table", &[1, vectors, dim])?;
    Ok(table.reshaped(&[1, vectors * dim]))
}

pub(super) fn add_table<T: Ops>(vectors: &T, table: &Weight) -> Result<T> {
    let table = vectors.parameter(table)?;
    Ok(vectors.add_broadcast(&table)?.keep_f32())
}

/// The last adaLN and projection.
#[derive(Debug)]
pub(super) struct Head {
    scale_shift_table: Weight,
    pub proj_out: Linear,
}

impl Head {
    pub fn load(params: &Params, dim: usize) -> Result<Self> {
        let outputs = params.dim("proj_out.weight", 0)?;
        Ok(Self {
            scale_shift_table: load_table(params, 2, dim)?,
            proj_out: Linear::load(&params.at("proj_out"), dim, outputs)?,
        })
    }

    /// `temb` is the embedded timestep, before its projection.
    pub fn forward<T: Ops>(&self, x: &T, temb: &T) -> Result<T> {
        let dim = self.proj_out.inputs();
        let vectors = add_table(&T::concat(&[temb, temb], 1)?, &self.scale_shift_table)?;
        let shift = vectors.narrow(1, 0..dim)?;
        let scale = vectors.narrow(1, dim..2 * dim)?;
        let x = x.norm_modulated(&Norm::layer_no_affine(dim, 1e-6), &scale, &shift)?;
        Ok(x.linear(&self.proj_out)?.keep_f32())
    }
}

/// The prompt's projection to the hidden size.
#[derive(Debug)]
pub(super) struct TextProjection {
    linear_1: Linear,
    linear_2: Linear,
}

impl TextProjection {
    pub fn load(params: &Params, dim: usize) -> Result<Self> {
        let inputs = params.dim("linear_1.weight", 1)?;
        Ok(Self {
            linear_1: Linear::load(&params.at("linear_1"), inputs, dim)?,
            linear_2: Linear::load(&params.at("linear_2"), dim, dim)?,
        })
    }

    pub fn inputs(&self) -> usize {
        self.linear_1.inputs()
    }

    pub fn forward<T: Ops>(&self, context: &T) -> Result<T> {
        let epilogue = Epilogue::activation(Activation::GeluTanh);
        let h = context.linear_with(&self.linear_1, epilogue)?;
        h.linear(&self.linear_2)
    }
}
