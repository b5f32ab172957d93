//! How each channel of a denoiser's latent relates to its VAE's.

use super::vae::VaeConfig;
use crate::error::Result;
use crate::weights::{Component, Marks};

/// The standard deviation of the latents of a model that was trained with EDM.
const EDM_SCALING_FACTOR: f32 = 0.5;

/// The mean and the deviation of each channel of Wan 2.1's VAE, which its own file lacks.
const WAN_2_1: [[f32; 16]; 2] = [
    [
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715,
        0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
    ],
    [
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652,
        1.5579, 1.6382, 1.1253, 2.8251, 1.916,
    ],
];

const WAN_2_2: [[f32; 48]; 2] = [
    [
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542,
        0.2813, 0.0891, 0.157, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665,
        -0.2108, -0.2158, 0.2502, -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799,
        -0.123, -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.052, 0.3748, 0.0152, 0.1957,
        0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ],
    [
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894,
        1.0901, 0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146,
        0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709,
        0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06, 0.3943, 0.5537,
        0.5444, 0.4089, 0.7468, 0.7744,
    ],
];

/// One channel of the denoiser's latent is `(z − shift) · scale`.
#[derive(Clone, Copy)]
pub(super) struct ChannelScaling {
    pub shift: f32,
    pub scale: f32,
}

/// The scalings that give each channel the mean 0 and the deviation `scale`.
pub(super) fn standardized(
    weights: &Component,
    [mean, std]: [Vec<f32>; 2],
    scale: f32,
    channels: usize,
) -> Result<Vec<ChannelScaling>> {
    if mean.len() != channels || std.len() != channels {
        let problem = "the latents' mean and deviation (edm_mean and edm_std, or latents_mean and \
                       latents_std) do not have one value for each channel";
        return Err(weights.error(problem));
    }
    let standardize = |(mean, std): (f32, f32)| ChannelScaling {
        shift: mean,
        scale: scale / std,
    };
    Ok(mean.into_iter().zip(std).map(standardize).collect())
}

/// Those of a picture VAE whose latents are standardised, as Playground v2.5's are. A single file
/// holds the statistics as marks.
pub(super) fn stated_scalings(
    weights: &Component,
    config: &VaeConfig,
    marks: &Marks,
    scale: f32,
) -> Result<Option<Vec<ChannelScaling>>> {
    let (mean, std, scale) = match (marks.values("edm_mean"), marks.values("edm_std")) {
        (None, None) => (
            config.latents_mean.clone(),
            config.latents_std.clone(),
            scale,
        ),
        (mean, std) => (mean, std, EDM_SCALING_FACTOR),
    };
    if mean.is_none() && std.is_none() {
        return Ok(None);
    }
    let statistics = [mean, std].map(Option::unwrap_or_default);
    standardized(weights, statistics, scale, config.latent_channels).map(Some)
}

/// The means and the deviations of Wan's VAE of this many channels.
pub(super) fn wan_statistics(channels: usize) -> [Vec<f32>; 2] {
    if channels <= WAN_2_1[0].len() {
        WAN_2_1.map(Vec::from)
    } else {
        WAN_2_2.map(Vec::from)
    }
}
