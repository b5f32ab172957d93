//! Blocks that several networks share.

use crate::error::Result;
use crate::ops::{Activation, AttentionConfig, Conv, Epilogue, GroupNorm, Linear, Ops};
use crate::weights::Params;

/// For the networks whose layers have a bias or not, as their config says.
pub(super) fn load_linear(
    params: &Params,
    inputs: usize,
    outputs: usize,
    bias: bool,
) -> Result<Linear> {
    if bias {
        Linear::load(params, inputs, outputs)
    } else {
        Linear::load_no_bias(params, inputs, outputs)
    }
}

#[derive(Clone, Copy)]
pub(super) struct GroupNormConfig {
    pub groups: usize,
    pub eps: f32,
}

impl GroupNormConfig {
    pub fn load(self, params: &Params, channels: usize) -> Result<GroupNorm> {
        GroupNorm::load(params, channels, self.groups, self.eps)
    }
}

/// The residual block of Ho et al. 2020, appendix B.
#[derive(Debug)]
pub(super) struct ResnetBlock {
    norm1: GroupNorm,
    conv1: Conv,
    norm2: GroupNorm,
    conv2: Conv,
    conv_shortcut: Option<Linear>,
}

impl ResnetBlock {
    pub fn load(
        params: &Params,
        inputs: usize,
        outputs: usize,
        norm: GroupNormConfig,
    ) -> Result<Self> {
        let shortcut = || Linear::load(&params.at("conv_shortcut"), inputs, outputs);
        Ok(Self {
            norm1: norm.load(&params.at("norm1"), inputs)?,
            conv1: Conv::load(&params.at("conv1"), inputs, outputs)?,
            norm2: norm.load(&params.at("norm2"), outputs)?,
            conv2: Conv::load(&params.at("conv2"), outputs, outputs)?,
            conv_shortcut: (inputs != outputs).then(shortcut).transpose()?,
        })
    }

    /// `temb` is the projected timestep embedding, `[batch, outputs]`.
    pub fn forward<T: Ops>(&self, x: &T, temb: Option<&T>) -> Result<T> {
        let h = x.group_norm_silu(&self.norm1)?;
        let h = h.conv_with(&self.conv1, Epilogue::none().with_residual(temb))?;
        // Taken here, so that a wide input can be freed before the second half begins.
        let skip = match &self.conv_shortcut {
            Some(conv_shortcut) => x.linear(conv_shortcut)?,
            None => x.clone(),
        };
        h.group_norm_silu(&self.norm2)?.conv_add(&self.conv2, &skip)
    }
}

/// Multi-head attention with its four projections (Vaswani et al. 2017).
#[derive(Debug)]
pub(super) struct Attention {
    pub to_q: Linear,
    pub to_k: Linear,
    pub to_v: Linear,
    pub to_out: Linear,
    pub config: AttentionConfig,
}

impl Attention {
    /// `residual` plus the attention of `x` to `context`.
    pub fn forward<T: Ops>(&self, x: &T, context: &T, mask: Option<&T>, residual: &T) -> Result<T> {
        let q = x.linear(&self.to_q)?;
        let k = context.linear(&self.to_k)?;
        let v = context.linear(&self.to_v)?;
        q.attention(&k, &v, mask, self.config)?
            .linear_add(&self.to_out, residual)
    }
}

/// The first half of an MLP: `activation(gate_proj(x))`, times `up_proj(x)` if it is a gated unit
/// such as GEGLU or SwiGLU (Shazeer 2020).
#[derive(Debug)]
pub(super) struct MlpIn {
    pub gate_proj: Linear,
    pub up_proj: Option<Linear>,
    pub activation: Activation,
}

impl MlpIn {
    pub fn forward<T: Ops>(&self, x: &T) -> Result<T> {
        let epilogue = Epilogue::activation(self.activation);
        match &self.up_proj {
            Some(up_proj) => {
                x.linear_with(&self.gate_proj, epilogue.with_gate(&x.linear(up_proj)?))
            }
            None => x.linear_with(&self.gate_proj, epilogue),
        }
    }
}

#[derive(Debug)]
pub(super) struct Mlp {
    pub mlp_in: MlpIn,
    pub down_proj: Linear,
}

impl Mlp {
    /// A gated one without biases.
    pub fn load_gated(
        gate_proj: &Params,
        up_proj: &Params,
        down_proj: &Params,
        dim: usize,
        activation: Activation,
    ) -> Result<Self> {
        let hidden_dim = down_proj.dim("weight", 1)?;
        Ok(Self {
            mlp_in: MlpIn {
                gate_proj: Linear::load_no_bias(gate_proj, dim, hidden_dim)?,
                up_proj: Some(Linear::load_no_bias(up_proj, dim, hidden_dim)?),
                activation,
            },
            down_proj: Linear::load_no_bias(down_proj, hidden_dim, dim)?,
        })
    }

    /// `residual + mlp(x)`.
    pub fn forward<T: Ops>(&self, x: &T, residual: &T) -> Result<T> {
        self.mlp_in
            .forward(x)?
            .linear_add(&self.down_proj, residual)
    }
}
