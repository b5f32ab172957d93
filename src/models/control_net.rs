//! ControlNet (Zhang et al. 2023).

use candle_core::Tensor;
use candle_nn::VarBuilder;

use super::control_union::{EmbeddedType, Union};
use super::eager::batch_tensor;
use super::unet::{UNetEncoder, UNetInputs};
use super::unet_config::UNetConfig;
use crate::error::{Error, Result};
use crate::ops::reference::{channels_first, channels_last};
use crate::ops::{Activation, Array, Conv, Epilogue, Linear, Ops};
use crate::weights::Params;

/// A copy of a [`UNet`](super::UNet)'s encoder that also sees an image, and gives residuals for the
/// UNet's skip connections.
#[derive(Debug)]
pub struct ControlNet {
    cond_embedding: ConditioningEmbedding,
    pub(super) encoder: UNetEncoder,
    /// One for each skip connection, and one for the mid block.
    zero_convs: Vec<Linear>,
    pub(super) union: Option<Union>,
}

/// What a ControlNet takes beside a UNet's inputs.
pub(super) struct ControlInputs<'a, T> {
    pub image: &'a T,
    /// From [`ControlNet::strength_row`].
    pub strength: &'a T,
    pub kind: Option<&'a EmbeddedType<T>>,
}

impl ControlNet {
    /// Loads the weights of diffusers' `ControlNetModel`. A union ControlNet runs only in an
    /// [`Engine`](crate::Engine).
    pub fn new(config: &UNetConfig, weights: &VarBuilder) -> Result<Self> {
        let params = Params::new(weights);
        let network = Self::load(config, &params)?;
        match network.union {
            Some(_) => Err(params.error("a union ControlNet runs only in an engine")),
            None => Ok(network),
        }
    }

    /// The residuals for [`UNet::forward_with_residuals`](super::UNet::forward_with_residuals),
    /// times `strength`: the down blocks', and last the mid block's.
    ///
    /// `image` is `[1 or batch, 3, height, width]` in [0, 1], eight times the size of the latent.
    /// The rest is as for [`UNet::forward_with`](super::UNet::forward_with).
    pub fn forward(
        &self,
        latent: &Tensor,
        timestep: f64,
        context: &Tensor,
        vector: Option<&Tensor>,
        image: &Tensor,
        strength: f32,
    ) -> Result<Vec<Tensor>> {
        let inputs = self
            .encoder
            .eager_inputs(latent, timestep, context, vector)?;
        // The hint is added as a residual, which would broadcast some wrong sizes without an error.
        let (batch, _, height, width) = latent.dims4()?;
        let needed = [batch, 3, 8 * height, 8 * width];
        let found = image.dims();
        if found != needed && found != [1, 3, 8 * height, 8 * width] {
            return Err(Error::Shape(format!(
                "the control image is {found:?}, where the latent needs {needed:?}"
            )));
        }
        let control = ControlInputs {
            image: &channels_last(image)?,
            strength: &batch_tensor(&self.strength_row(strength), latent)?,
            kind: None,
        };
        let residuals = self.residuals(&inputs, control, &[])?;
        residuals.iter().map(channels_first).collect()
    }

    pub(super) fn load(config: &UNetConfig, params: &Params) -> Result<Self> {
        let encoder = UNetEncoder::load(config, params)?;
        let cond_embedding = ConditioningEmbedding::load(&params.at("controlnet_cond_embedding"))?;
        let mut zero_convs = Vec::new();
        for (index, &channels) in encoder.skip_channels.iter().enumerate() {
            let conv = if index + 1 < encoder.skip_channels.len() {
                params.at("controlnet_down_blocks").at(index)
            } else {
                params.at("controlnet_mid_block")
            };
            zero_convs.push(Linear::load(&conv, channels, channels)?);
        }
        let union = || Union::load(params, encoder.skip_channels[0], config.time_embed_dim());
        Ok(Self {
            union: params.contains("task_embedding").then(union).transpose()?,
            cond_embedding,
            encoder,
            zero_convs,
        })
    }

    /// A strength as [`ControlNet::residuals`] takes it.
    pub(super) fn strength_row(&self, strength: f32) -> Array {
        let widest = self
            .zero_convs
            .iter()
            .map(Linear::outputs)
            .fold(1, usize::max);
        Array::filled(&[1, widest], strength)
    }

    /// Each residual, plus the UNet's own skip connection if `skips` has it.
    pub(super) fn residuals<T: Ops>(
        &self,
        inputs: &UNetInputs<T>,
        control: ControlInputs<T>,
        skips: &[T],
    ) -> Result<Vec<T>> {
        let mut hint = self.cond_embedding.forward(control.image)?;
        let mut type_features = None;
        if let (Some(union), Some(kind)) = (&self.union, control.kind) {
            hint = union.shift_hint(&hint, kind)?;
            type_features = Some(union.time_features(kind)?);
        }
        if hint.dims()[0] == 1 {
            hint = hint.repeat_batch(inputs.latent.dims()[0])?;
        }
        let temb = self.encoder.time_features(inputs, type_features.as_ref())?;
        let features = self.encoder.forward(inputs, &temb, Some(&hint))?;
        let mut residuals = Vec::new();
        for (index, (x, conv)) in features.iter().zip(&self.zero_convs).enumerate() {
            let strength = control.strength.narrow(1, 0..conv.outputs())?;
            let epilogue = Epilogue::none()
                .with_gate(&strength)
                .with_residual(skips.get(index));
            residuals.push(x.linear_with(conv, epilogue)?);
        }
        Ok(residuals)
    }
}

/// From pixels to the first level's features, at an eighth of the size.
#[derive(Debug)]
struct ConditioningEmbedding {
    /// `conv_in`, and then `blocks`.
    convs: Vec<Conv>,
    conv_out: Conv,
}

impl ConditioningEmbedding {
    fn load(params: &Params) -> Result<Self> {
        let conv = |params: Params, inputs| Conv::load(&params, inputs, params.dim("weight", 0)?);
        let mut convs = vec![conv(params.at("conv_in"), 3)?];
        for index in 0..6 {
            let block = conv(params.at("blocks").at(index), convs[index].outputs())?;
            convs.push(block.with_stride(1 + index % 2));
        }
        let conv_out = conv(params.at("conv_out"), convs[6].outputs())?;
        Ok(Self { convs, conv_out })
    }

    fn forward<T: Ops>(&self, image: &T) -> Result<T> {
        let mut x = image.clone();
        for conv in &self.convs {
            x = x.conv_with(conv, Epilogue::activation(Activation::Silu))?;
        }
        x.conv(&self.conv_out)
    }
}
