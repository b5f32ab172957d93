//! Between pixels and the denoiser's latents: a VAE or a TAESD, and the scaling around it.

use super::config::Config;
use super::taesd::Taesd;
use super::{Vae, VaeConfig};
use crate::error::{Error, Result};
use crate::ops::{Array, Ops};
use crate::weights::{Checkpoint, Part};

/// A log-variance at which a draw is the mean.
const CERTAIN: f32 = -30.0;

/// How a family's latents relate to its VAE's.
#[derive(Clone, Copy)]
pub(super) enum Space {
    /// `(z − shift) · scale`, unless the VAE's config has other numbers.
    Scaled { channels: usize, shift: f32, scale: f32 },
    /// In 2×2 patches, standardised by statistics that the VAE holds.
    Patched { channels: usize },
}

pub(crate) struct Codec {
    pub vae: Option<Coder>,
    /// A fast approximation of the VAE.
    pub taesd: Option<Coder>,
}

/// One autoencoder. Its networks work on *raw* latents, and the methods here go to and from the denoiser's.
pub(crate) struct Coder {
    network: Network,
    pub overflows_f16: bool,
    patched: bool,
    /// For each of the denoiser's channels.
    shifts: Vec<f32>,
    scales: Vec<f32>,
}

enum Network {
    Vae(Box<Vae>),
    Taesd(Box<Taesd>),
}

impl Codec {
    pub(super) fn load(checkpoint: &Checkpoint, space: Space) -> Result<Self> {
        let (Space::Scaled { channels, .. } | Space::Patched { channels }) = space;
        let patched = matches!(space, Space::Patched { .. });
        let vae = checkpoint.parts.get(&Part::Vae).map(|weights| {
            let config = VaeConfig::of(weights)?;
            weights.expect("number of latent channels", config.latent_channels, channels)?;
            let vae = Vae::load(&config, &weights.params())?;
            let (shifts, scales) = match (space, &vae.statistics) {
                (Space::Scaled { shift, scale, .. }, _) => (
                    vec![config.shift_factor.unwrap_or(shift); channels],
                    vec![config.scaling_factor.unwrap_or(scale); channels],
                ),
                (Space::Patched { .. }, Some([means, variances])) => (
                    means.to_vec()?,
                    variances.to_vec()?.iter().map(|variance| (variance + 1e-4).sqrt().recip()).collect(),
                ),
                (Space::Patched { .. }, None) => return Err(weights.error("the tensor bn.running_mean is missing")),
            };
            Ok(Coder { network: Network::Vae(Box::new(vae)), overflows_f16: false, patched, shifts, scales })
        });
        let taesd = checkpoint.parts.get(&Part::Taesd).map(|weights| {
            let taesd = Taesd::load(weights)?;
            weights.expect("number of latent channels", taesd.channels(), channels)?;
            let count = if patched { 4 * channels } else { channels };
            Ok::<_, Error>(Coder {
                network: Network::Taesd(Box::new(taesd)),
                overflows_f16: false,
                patched,
                shifts: vec![0.0; count],
                scales: vec![1.0; count],
            })
        });
        Ok(Self { vae: vae.transpose()?, taesd: taesd.transpose()? })
    }

    /// The one to make pictures with: the TAESD if there is one, unless the VAE is `preferred`.
    pub fn coder(&self, vae_preferred: bool) -> Result<&Coder> {
        let [first, second] = if vae_preferred { [&self.vae, &self.taesd] } else { [&self.taesd, &self.vae] };
        first.as_ref().or(second.as_ref()).ok_or_else(|| Error::setting("vae", "the model has none"))
    }

    /// Pixels to a latent cell along each side, and the latent's channels.
    pub(super) fn geometry(&self) -> Result<(usize, usize)> {
        self.coder(true).map(|coder| (coder.scale(), coder.scales.len()))
    }
}

impl Coder {
    /// Pixels to one of the denoiser's cells, along each side.
    pub fn scale(&self) -> usize {
        let raw = match &self.network {
            Network::Vae(vae) => vae.scale(),
            Network::Taesd(_) => 8,
        };
        raw << usize::from(self.patched)
    }

    /// The shape of the raw latent for so many of the denoiser's cells.
    pub fn raw_dims(&self, [height, width]: [usize; 2]) -> [usize; 4] {
        let side = 1 << usize::from(self.patched);
        [1, height * side, width * side, self.scales.len() / (side * side)]
    }

    pub fn encoder<T: Ops>(&self, pixels: &T) -> Result<T> {
        match &self.network {
            Network::Vae(vae) => vae.moments(pixels),
            Network::Taesd(taesd) => taesd.encode(pixels),
        }
    }

    pub fn decoder<T: Ops>(&self, raw: &T) -> Result<T> {
        match &self.network {
            Network::Vae(vae) => vae.pixels(raw),
            Network::Taesd(taesd) => taesd.decode(raw),
        }
    }

    /// Its networks' value for black. White is 1.
    pub fn black(&self) -> f32 {
        if matches!(self.network, Network::Vae(_)) { -1.0 } else { 0.0 }
    }

    /// From what [`Coder::encoder`] gives, the means of the denoiser's latent and then its log-variances.
    pub fn moments(&self, raw: Array) -> Result<Array> {
        let (raw, channels) = (if self.patched { raw.to_patches() } else { raw }, self.scales.len());
        let mut moments = Array::zeros(&[1, raw.dims[1], raw.dims[2], 2 * channels])?;
        for (to, from) in moments.data.chunks_mut(2 * channels).zip(raw.data.chunks(raw.width())) {
            for (c, (shift, scale)) in self.shifts.iter().zip(&self.scales).enumerate() {
                // A patched model takes the mean itself, and a TAESD gives nothing else.
                let spread =
                    from.get(channels + c).filter(|_| !self.patched).map_or(CERTAIN, |log| log.clamp(CERTAIN, 20.0));
                (to[c], to[channels + c]) = ((from[c] - shift) * scale, spread + 2.0 * scale.abs().ln());
            }
        }
        Ok(moments)
    }

    /// From the denoiser's latent, what [`Coder::decoder`] takes.
    pub fn raw(&self, latent: &Array) -> Array {
        let (mut raw, [_, height, width, _]) = (latent.clone(), self.raw_dims([latent.dims[1], latent.dims[2]]));
        let channels = self.shifts.iter().zip(&self.scales).cycle();
        raw.data.iter_mut().zip(channels).for_each(|(z, (shift, scale))| *z = *z / scale + shift);
        let raw = if self.patched { raw.unpatched([height, width], false) } else { raw };
        match self.network {
            Network::Vae(_) => raw,
            Network::Taesd(_) => raw.map(|z| 3.0 * (z / 3.0).tanh()),
        }
    }
}
