//! Between pixels and the denoiser's latents: a VAE or a TAESD, and the scaling around it.

use std::sync::Arc;

use super::config::Config;
use super::taesd::{self, LATENT_MAGNITUDE, Taesd};
use super::vae::{Vae, VaeConfig};
use crate::error::{Error, Result};
use crate::ops::{Array, Circular, Ops, Size};
use crate::plan::{DType, Graph, GraphCache, Module, Tracer};
use crate::weights::{Checkpoint, Component, Marks, Part};

/// The log-variance at which a sample is the mean.
const MIN_LOG_VARIANCE: f32 = -30.0;
const MAX_LOG_VARIANCE: f32 = 20.0;

/// It also identifies SDXL's VAE, whose activations overflow f16.
pub(super) const SDXL_SCALING_FACTOR: f32 = 0.13025;

/// The standard deviation of the latents of a model that was trained with EDM.
const EDM_SCALING_FACTOR: f32 = 0.5;

/// How a family's latents relate to its VAE's.
#[derive(Clone, Copy)]
pub(super) enum LatentFormat {
    /// `(z − shift) · scale`, unless the VAE's config has other numbers.
    Scaled { shift: f32, scale: f32 },
    /// In 2×2 patches, standardised by statistics that the VAE holds.
    Patchified,
}

impl LatentFormat {
    fn patch_size(self) -> usize {
        match self {
            Self::Scaled { .. } => 1,
            Self::Patchified => 2,
        }
    }
}

pub(crate) struct Autoencoders {
    pub vae: Option<Autoencoder>,
    pub taesd: Option<Autoencoder>,
}

impl Autoencoders {
    /// `channels` are those of the VAE's own latent.
    pub(super) fn load(
        checkpoint: &Checkpoint,
        channels: usize,
        format: LatentFormat,
    ) -> Result<Self> {
        let vae = |weights| Autoencoder::load_vae(weights, &checkpoint.marks, channels, format);
        let taesd = |weights| Autoencoder::load_taesd(weights, channels, format);
        Ok(Self {
            vae: checkpoint.parts.get(&Part::Vae).map(vae).transpose()?,
            taesd: checkpoint.parts.get(&Part::Taesd).map(taesd).transpose()?,
        })
    }

    /// The VAE, or else the TAESD.
    pub fn best(&self) -> Result<&Autoencoder> {
        let best = self.vae.as_ref().or(self.taesd.as_ref());
        best.ok_or_else(|| Error::setting("vae", "the model has none"))
    }

    /// The TAESD, or else the VAE.
    pub fn fastest(&self) -> Result<&Autoencoder> {
        self.taesd.as_ref().map_or_else(|| self.best(), Ok)
    }

    /// `preferred`, unless that has only a decoder.
    pub fn encoder<'a>(&'a self, preferred: &'a Autoencoder) -> Result<&'a Autoencoder> {
        match &preferred.network {
            Network::Taesd(taesd) if !taesd.has_encoder() => self.best(),
            _ => Ok(preferred),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Encode,
    Decode,
}

enum Network {
    Vae(Box<Vae>),
    Taesd(Box<Taesd>),
}

/// One channel of the denoiser's latent is `(z − shift) · scale`.
#[derive(Clone, Copy)]
struct ChannelScaling {
    shift: f32,
    scale: f32,
}

/// The scalings of latents that are standardised in each channel, as Playground v2.5's are. A
/// single file holds the statistics as marks.
fn standardized_scalings(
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
    let pairs = mean
        .unwrap_or_default()
        .into_iter()
        .zip(std.unwrap_or_default());
    let standardize = |(mean, std): (f32, f32)| ChannelScaling {
        shift: mean,
        scale: scale / std,
    };
    let scalings: Vec<_> = pairs.map(standardize).collect();
    if scalings.len() != config.latent_channels {
        let problem = "the latents' mean and deviation (edm_mean and edm_std, or latents_mean and \
                       latents_std) do not have one value for each channel";
        return Err(weights.error(problem));
    }
    Ok(Some(scalings))
}

#[derive(PartialEq)]
struct GraphKey {
    direction: Direction,
    latent_size: Size,
    circular: Circular,
}

/// Its graphs work on unscaled latents, and its other methods go to and from the denoiser's.
pub(crate) struct Autoencoder {
    network: Network,
    overflows_f16: bool,
    patch_size: usize,
    scalings: Vec<ChannelScaling>,
    graphs: GraphCache<GraphKey>,
}

impl Autoencoder {
    fn load_vae(
        weights: &Component,
        marks: &Marks,
        channels: usize,
        format: LatentFormat,
    ) -> Result<Self> {
        let config = VaeConfig::of(weights)?;
        weights.check_size(
            "number of latent channels",
            config.latent_channels,
            channels,
        )?;
        let vae = Vae::load(&config, &weights.params())?;
        let mut is_sdxl = false;
        let scalings = match (format, &vae.bn) {
            (LatentFormat::Scaled { shift, scale }, _) => {
                let scaling = ChannelScaling {
                    shift: config.shift_factor.unwrap_or(shift),
                    scale: config.scaling_factor.unwrap_or(scale),
                };
                is_sdxl = [scale, scaling.scale].contains(&SDXL_SCALING_FACTOR);
                standardized_scalings(weights, &config, marks, scaling.scale)?
                    .unwrap_or(vec![scaling; channels])
            }
            (LatentFormat::Patchified, Some(bn)) => {
                let statistics = bn
                    .running_mean
                    .to_vec()?
                    .into_iter()
                    .zip(bn.running_var.to_vec()?);
                let standardize = |(mean, variance): (f32, f32)| ChannelScaling {
                    shift: mean,
                    scale: (variance + 1e-4).sqrt().recip(),
                };
                statistics.map(standardize).collect()
            }
            (LatentFormat::Patchified, None) => {
                return Err(weights.error("the tensor bn.running_mean is missing"));
            }
        };
        Ok(Self {
            network: Network::Vae(Box::new(vae)),
            overflows_f16: is_sdxl && config.force_upcast,
            patch_size: format.patch_size(),
            scalings,
            graphs: GraphCache::default(),
        })
    }

    fn load_taesd(weights: &Component, channels: usize, format: LatentFormat) -> Result<Self> {
        taesd::SCHEMA.check_config(weights)?;
        let taesd = Taesd::load(&weights.params())?;
        weights.check_size(
            "number of latent channels",
            taesd.latent_channels(),
            channels,
        )?;
        let identity = ChannelScaling {
            shift: 0.0,
            scale: 1.0,
        };
        Ok(Self {
            network: Network::Taesd(Box::new(taesd)),
            overflows_f16: false,
            patch_size: format.patch_size(),
            scalings: vec![identity; channels * format.patch_size().pow(2)],
            graphs: GraphCache::default(),
        })
    }

    /// Pixels to one of the denoiser's latent pixels, along each side.
    pub fn scale_factor(&self) -> usize {
        match &self.network {
            Network::Vae(vae) => vae.scale_factor() * self.patch_size,
            Network::Taesd(_) => 8 * self.patch_size,
        }
    }

    /// Those of the denoiser's latent.
    pub fn latent_channels(&self) -> usize {
        self.scalings.len()
    }

    /// What the first channel of its own latent is multiplied by.
    pub(super) fn latent_scale(&self) -> f32 {
        self.scalings[0].scale
    }

    /// Its graphs' value for black. White is 1.
    pub fn black(&self) -> f32 {
        match self.network {
            Network::Vae(_) => -1.0,
            Network::Taesd(_) => 0.0,
        }
    }

    /// SDXL's encoder amplifies rounding errors: in bf16 a photograph comes back at as little as
    /// 30 dB, while its decoder in bf16 gives 47 dB.
    fn min_dtype(&self, direction: Direction) -> DType {
        match direction {
            _ if !self.overflows_f16 => DType::F16,
            Direction::Encode => DType::F32,
            Direction::Decode => DType::Bf16,
        }
    }

    pub fn graph(
        &self,
        direction: Direction,
        latent_size: Size,
        circular: Circular,
    ) -> Result<Arc<Graph>> {
        let key = GraphKey {
            direction,
            latent_size,
            circular,
        };
        self.graphs.get_or_trace(key, |_| {
            let tracer = Tracer::new(Module::VAE);
            tracer.set_min_dtype(self.min_dtype(direction));
            tracer.set_circular(circular);
            let output = match direction {
                Direction::Encode => {
                    let image_size = latent_size.map_sides(|side| side * self.scale_factor());
                    self.run_encoder(&tracer.input(&image_size.dims(1, 3)))?
                }
                Direction::Decode => {
                    self.run_decoder(&tracer.input(&latent_size.dims(1, self.latent_channels())))?
                }
            };
            tracer.end_entry_point(&[&output]);
            tracer.finish()
        })
    }

    fn run_encoder<T: Ops>(&self, pixels: &T) -> Result<T> {
        let output = match &self.network {
            Network::Vae(vae) => vae.run_encoder(pixels)?,
            Network::Taesd(taesd) => taesd.run_encoder(pixels)?,
        };
        output.keep_f32().pixel_unshuffle(self.patch_size)
    }

    fn run_decoder<T: Ops>(&self, latent: &T) -> Result<T> {
        let latent = latent.pixel_shuffle(self.patch_size)?;
        let pixels = match &self.network {
            Network::Vae(vae) => vae.run_decoder(&latent)?,
            Network::Taesd(taesd) => taesd.run_decoder(&latent)?,
        };
        Ok(pixels.keep_f32())
    }

    /// From the encoder's output, the means of the denoiser's latent and then its log-variances.
    pub fn scale_moments(&self, output: &Array) -> Result<Array> {
        let channels = self.latent_channels();
        // A patchified model takes the mean itself, and a TAESD gives nothing else.
        let is_sampled = self.patch_size == 1 && output.width() > channels;
        let mut moments = Array::zeros(&output.size().dims(1, 2 * channels))?;
        let pixels = moments.data.chunks_mut(2 * channels);
        for (to, from) in pixels.zip(output.data.chunks(output.width())) {
            for (c, ChannelScaling { shift, scale }) in self.scalings.iter().enumerate() {
                let log_variance = if is_sampled {
                    from[channels + c].clamp(MIN_LOG_VARIANCE, MAX_LOG_VARIANCE)
                } else {
                    MIN_LOG_VARIANCE
                };
                to[c] = (from[c] - shift) * scale;
                to[channels + c] = log_variance + 2.0 * scale.abs().ln();
            }
        }
        Ok(moments)
    }

    /// From the denoiser's latent, the decoder's input.
    pub fn unscale_latent(&self, mut latent: Array) -> Array {
        for (z, scaling) in latent.data.iter_mut().zip(self.scalings.iter().cycle()) {
            *z = *z / scaling.scale + scaling.shift;
        }
        match self.network {
            Network::Vae(_) => latent,
            Network::Taesd(_) => latent.map(|z| LATENT_MAGNITUDE * (z / LATENT_MAGNITUDE).tanh()),
        }
    }
}
