//! Either video VAE, with the settings and the statistics of its files.

use serde::Deserialize;

use super::feature_cache::FeatureCache;
use super::latent_scaling::{ChannelScaling, standardized, wan_statistics};
use super::ltx_vae::LtxVae;
use super::wan_vae::WanVae;
use crate::error::Result;
use crate::ops::Ops;
use crate::weights::{Component, Schema};

const SCHEMA: Schema = Schema {
    fixed: &[
        ("decoder_causal", "false"),
        ("encoder_causal", "true"),
        ("patch_size_t", "1"),
        ("resnet_norm_eps", "1e-6"),
    ],
    ignored: "attn_scales base_dim block_out_channels clip_output decoder_base_dim \
              decoder_block_out_channels decoder_inject_noise decoder_layers_per_block \
              decoder_spatio_temporal_scaling dim_mult down_block_types downsample_type dropout \
              in_channels input_channels is_residual latent_channels layers_per_block \
              num_res_blocks out_channels patch_size scale_factor_spatial scale_factor_temporal \
              spatial_compression_ratio spatio_temporal_scaling temperal_downsample \
              temporal_compression_ratio timestep_conditioning upsample_factor z_dim",
    ..Schema::EMPTY
};

#[derive(Default, Deserialize)]
struct Config {
    latents_mean: Option<Vec<f32>>,
    latents_std: Option<Vec<f32>>,
    scaling_factor: Option<f32>,
    upsample_residual: Option<Vec<bool>>,
}

#[derive(Clone, Copy, PartialEq, strum::Display)]
pub(super) enum VideoVaeKind {
    #[strum(to_string = "Wan or Qwen-Image")]
    Wan,
    #[strum(to_string = "LTX-Video")]
    Ltx,
}

impl VideoVaeKind {
    /// `None` for a picture VAE.
    pub fn of(weights: &Component) -> Option<Self> {
        if weights.params().contains("decoder.norm_out.gamma") {
            Some(Self::Wan)
        } else {
            weights.has("decoder.conv_in.conv").then_some(Self::Ltx)
        }
    }
}

pub(super) enum VideoVae {
    Wan(Box<WanVae>),
    Ltx(Box<LtxVae>),
}

impl VideoVae {
    pub fn load(weights: &Component, kind: VideoVaeKind) -> Result<(Self, Vec<ChannelScaling>)> {
        let config: Config = SCHEMA.read_config(weights)?.unwrap_or_default();
        let params = weights.params();
        let (vae, statistics) = match kind {
            VideoVaeKind::Wan => {
                let vae = WanVae::load(&params)?;
                let stated = config.latents_mean.zip(config.latents_std).map(Into::into);
                let statistics = stated.unwrap_or_else(|| wan_statistics(vae.latent_channels()));
                (Self::Wan(Box::new(vae)), statistics)
            }
            VideoVaeKind::Ltx => {
                weights.skip("per_channel_statistics");
                weights.skip("decoder.timestep_scale_multiplier");
                weights.skip_where(|name| name.contains(".per_channel_scale"));
                let has_residual = config.upsample_residual.map(|each| each.contains(&true));
                let vae = LtxVae::load(&params, has_residual)?;
                let read = |name| params.get(name, &[vae.latent_channels()])?.to_vec();
                let statistics = [read("latents_mean")?, read("latents_std")?];
                (Self::Ltx(Box::new(vae)), statistics)
            }
        };
        let scale = config.scaling_factor.unwrap_or(1.0);
        let scalings = standardized(weights, statistics, scale, vae.latent_channels())?;
        Ok((vae, scalings))
    }

    fn latent_channels(&self) -> usize {
        match self {
            Self::Wan(vae) => vae.latent_channels(),
            Self::Ltx(vae) => vae.latent_channels(),
        }
    }

    pub fn scale_factor(&self) -> usize {
        match self {
            Self::Wan(vae) => vae.scale_factor(),
            Self::Ltx(vae) => vae.scale_factor(),
        }
    }

    pub fn frame_factor(&self) -> usize {
        match self {
            Self::Wan(vae) => vae.frame_factor(),
            Self::Ltx(vae) => vae.frame_factor(),
        }
    }

    /// Wan's takes one chunk, and LTX-Video's a whole video.
    pub fn run_encoder<T: Ops>(&self, pixels: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        match self {
            Self::Wan(vae) => vae.run_encoder(pixels, cache),
            Self::Ltx(vae) => vae.run_encoder(pixels),
        }
    }

    /// Likewise.
    pub fn run_decoder<T: Ops>(&self, latent: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        match self {
            Self::Wan(vae) => vae.run_decoder(latent, cache),
            Self::Ltx(vae) => vae.run_decoder(latent),
        }
    }
}
