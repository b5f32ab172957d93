//! Between pixels and the denoiser's latents: a VAE or a TAESD, and the scaling around it.

use std::sync::Arc;

use super::config::Config;
use super::feature_cache::FeatureCache;
use super::latent_scaling::{ChannelScaling, stated_scalings};
use super::taesd::{self, LATENT_MAGNITUDE, Taesd};
use super::vae::{Vae, VaeConfig};
use super::video_vae::{VideoVae, VideoVaeKind};
use crate::error::{Error, Result};
use crate::ops::{Array, Circular, Ops, Size};
use crate::plan::{DType, Graph, GraphCache, Module, Traced, Tracer};
use crate::weights::{Checkpoint, Component, Marks, Part};

/// The log-variance at which a sample is the mean.
const MIN_LOG_VARIANCE: f32 = -30.0;
const MAX_LOG_VARIANCE: f32 = 20.0;

/// It also identifies SDXL's VAE, whose activations overflow f16.
pub(super) const SDXL_SCALING_FACTOR: f32 = 0.13025;

/// How a family's latents relate to its VAE's.
#[derive(Clone, Copy)]
pub(super) enum LatentFormat {
    /// `(z − shift) · scale`, unless the VAE's config has other numbers.
    Scaled { shift: f32, scale: f32 },
    /// In 2×2 patches, standardised by statistics that the VAE holds.
    Patchified,
    /// Standardised, from a video VAE of this kind.
    Video(VideoVaeKind),
}

impl LatentFormat {
    fn patch_size(self) -> usize {
        match self {
            Self::Scaled { .. } | Self::Video(_) => 1,
            Self::Patchified => 2,
        }
    }
}

#[derive(Default)]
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

    /// The TAESD, or else a video VAE, for which one frame is little work beside a step.
    pub fn previewer(&self) -> Option<&Autoencoder> {
        let is_video = |vae: &&Autoencoder| matches!(vae.network, Network::Video(_));
        self.taesd.as_ref().or(self.vae.as_ref().filter(is_video))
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
    Video(Box<VideoVae>),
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
        match (VideoVaeKind::of(weights), format) {
            (Some(kind), LatentFormat::Video(needed)) if kind == needed => {
                return Self::load_video_vae(weights, kind, channels);
            }
            (_, LatentFormat::Video(needed)) => {
                return Err(weights.error(format!("this VAE is not that of {needed}")));
            }
            (Some(kind), _) => return Err(weights.error(format!("this VAE is only for {kind}"))),
            (None, _) => {}
        }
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
                stated_scalings(weights, &config, marks, scaling.scale)?
                    .unwrap_or(vec![scaling; channels])
            }
            (_, Some(bn)) => {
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
            (_, None) => {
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

    fn load_video_vae(weights: &Component, kind: VideoVaeKind, channels: usize) -> Result<Self> {
        let (vae, scalings) = VideoVae::load(weights, kind)?;
        weights.check_size("number of latent channels", scalings.len(), channels)?;
        Ok(Self {
            network: Network::Video(Box::new(vae)),
            overflows_f16: false,
            patch_size: 1,
            scalings,
            graphs: GraphCache::default(),
        })
    }

    fn load_taesd(weights: &Component, channels: usize, format: LatentFormat) -> Result<Self> {
        if let LatentFormat::Video(kind) = format {
            return Err(weights.error(format!("a TAESD cannot decode the latents of {kind}")));
        }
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
            Network::Video(vae) => vae.scale_factor(),
        }
    }

    /// The side of the squares of its own latent that are one of the denoiser's latent pixels.
    pub fn patch_size(&self) -> usize {
        self.patch_size
    }

    /// A video's frames to each of its latent's frames after the first.
    pub fn frame_factor(&self) -> usize {
        match &self.network {
            Network::Video(vae) => vae.frame_factor(),
            _ => 1,
        }
    }

    /// Whether it runs a video one latent frame at a time. Its graph for a video then has one entry
    /// point for the first and one for each other, and holds its feature cache as state.
    pub fn is_causal(&self) -> bool {
        matches!(&self.network, Network::Video(vae) if matches!(**vae, VideoVae::Wan(_)))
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
            Network::Vae(_) | Network::Video(_) => -1.0,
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
        let is_streamed = latent_size.frames.is_some() && self.is_causal();
        let latent_size = if is_streamed {
            latent_size.with_frames(1)
        } else {
            latent_size
        };
        let key = GraphKey {
            direction,
            latent_size,
            circular,
        };
        self.graphs.get_or_trace(key, |_| {
            let tracer = Tracer::new(Module::VAE);
            tracer.set_min_dtype(self.min_dtype(direction));
            tracer.set_circular(circular);
            let input = |frames: Option<usize>| match direction {
                Direction::Encode => {
                    let size = latent_size.map_sides(|side| side * self.scale_factor());
                    tracer.input(&size.with_frames(frames).dims(1, 3))
                }
                Direction::Decode => tracer.input(&latent_size.dims(1, self.latent_channels())),
            };
            let mut cache = FeatureCache::first();
            let frames = latent_size
                .frames
                .map(|frames| 1 + (frames - 1) * self.frame_factor());
            let mut output = self.run(direction, &input(frames), &mut cache)?;
            if is_streamed {
                let entries = cache.into_entries();
                let states = Vec::from_iter(entries.iter().map(|entry| tracer.state(entry.dims())));
                let update = |entries: &[Traced]| {
                    let mut pairs = states.iter().zip(entries);
                    pairs.try_for_each(|(state, next)| tracer.update(state, next))
                };
                update(&entries)?;
                tracer.end_entry_point(&[&output]);
                let mut cache = FeatureCache::after(states.clone());
                output = self.run(direction, &input(Some(self.frame_factor())), &mut cache)?;
                update(&cache.into_entries())?;
            }
            tracer.end_entry_point(&[&output]);
            tracer.finish()
        })
    }

    fn run<T: Ops>(&self, direction: Direction, x: &T, cache: &mut FeatureCache<T>) -> Result<T> {
        let output = match (&self.network, direction) {
            // To a video VAE, a picture is one frame.
            (Network::Video(_), _) if x.dims().len() == 4 => {
                let frame = x.reshape(&[&[1], x.dims()].concat())?;
                let output = self.run(direction, &frame, cache)?;
                return Ok(output.reshape(&output.dims()[1..])?.keep_f32());
            }
            (Network::Video(vae), Direction::Encode) => vae.run_encoder(x, cache)?,
            (Network::Video(vae), Direction::Decode) => vae.run_decoder(x, cache)?,
            (Network::Vae(vae), Direction::Encode) => vae
                .run_encoder(x)?
                .keep_f32()
                .pixel_unshuffle(self.patch_size)?,
            (Network::Taesd(taesd), Direction::Encode) => taesd
                .run_encoder(x)?
                .keep_f32()
                .pixel_unshuffle(self.patch_size)?,
            (Network::Vae(vae), Direction::Decode) => {
                vae.run_decoder(&x.pixel_shuffle(self.patch_size)?)?
            }
            (Network::Taesd(taesd), Direction::Decode) => {
                taesd.run_decoder(&x.pixel_shuffle(self.patch_size)?)?
            }
        };
        Ok(output.keep_f32())
    }

    /// From the encoder's output, the means of the denoiser's latent and then its log-variances.
    pub fn scale_moments(&self, output: &Array) -> Result<Array> {
        let channels = self.latent_channels();
        // A patchified model takes the mean itself, and a TAESD and a video VAE give nothing else.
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

    /// From a video VAE's output, the denoiser's latent.
    pub fn scale_latent(&self, mut means: Array) -> Array {
        for (z, scaling) in means.data.iter_mut().zip(self.scalings.iter().cycle()) {
            *z = (*z - scaling.shift) * scaling.scale;
        }
        means
    }

    /// From the denoiser's latent, the decoder's input.
    pub fn unscale_latent(&self, mut latent: Array) -> Array {
        for (z, scaling) in latent.data.iter_mut().zip(self.scalings.iter().cycle()) {
            *z = *z / scaling.scale + scaling.shift;
        }
        match self.network {
            Network::Vae(_) | Network::Video(_) => latent,
            Network::Taesd(_) => latent.map(|z| LATENT_MAGNITUDE * (z / LATENT_MAGNITUDE).tanh()),
        }
    }
}
