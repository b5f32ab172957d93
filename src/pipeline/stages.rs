//! A model on a runtime, and the stages that every kind of request has.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::prompt_cache::PromptCache;
use super::prompts::Inversions;
use super::request::Encoded;
use super::screen::PictureFilter;
use super::temporal_tiling::TemporalTiling;
use super::tiled_vae::{Pixels, Source, TiledVae};
use super::tiling::Tiling;
use crate::error::Result;
use crate::filter::WordList;
use crate::models::{Autoencoder, Conditioning, Defaults, Model};
use crate::ops::{Array, Circular, Size};
use crate::picture::raster::Raster;
use crate::plan::Runtime;
use crate::progress::{Monitor, Stage};
use crate::text::Prompt;

/// About the copies of a latent that a sampler holds, in f32s.
const LATENT_COPIES: usize = 24;
/// The RAM of an image on its way to or from the VAE.
const BYTES_PER_PIXEL: usize = 16;

/// It lasts for one job.
pub(crate) struct Pipeline<'a> {
    pub model: &'a Model,
    /// The model's, with the engine's overrides.
    pub defaults: &'a Defaults,
    /// Whether the VAE decodes the results even where there is a TAESD.
    pub taesd_preview_only: bool,
    /// Without these three, the planner chooses.
    pub tiling: Option<&'a Tiling>,
    pub temporal_tiling: Option<TemporalTiling>,
    pub upscale_tile_size: Option<u32>,
    pub prompt_cache: &'a PromptCache,
    pub inversions: Inversions<'a>,
    pub words: &'a WordList,
    pub picture_filter: Option<PictureFilter<'a>>,
    pub runtime: &'a dyn Runtime,
    pub monitor: &'a Monitor,
    /// The time of each stage that has run.
    pub times: Vec<(Stage, Duration)>,
    /// The RAM that the request holds through all its stages.
    pub held_bytes: usize,
}

impl<'a> Pipeline<'a> {
    /// The one that decodes the results and, if it has an encoder, encodes the inputs.
    pub(super) fn autoencoder(&self) -> Result<&'a Autoencoder> {
        if self.taesd_preview_only {
            self.model.autoencoders.best()
        } else {
            self.model.autoencoders.fastest()
        }
    }

    pub(super) fn raster(&self, circular: Circular) -> Raster<'a> {
        Raster {
            circular,
            monitor: self.monitor,
        }
    }

    /// For images that do not tile, and for work in which that makes no difference.
    pub(super) fn plain_raster(&self) -> Raster<'a> {
        self.raster(Circular::default())
    }

    /// Runs `work` once. On a dry run, that stands for `count` times.
    pub(super) fn standing_for<T>(&mut self, count: usize, work: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.runtime.cost();
        let result = work(self);
        self.runtime.declare_repeats(start, count);
        result
    }

    pub(super) fn stage<T>(
        &mut self,
        stage: Stage,
        units: usize,
        work: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        self.monitor.check()?;
        self.monitor.begin(stage, units);
        let started = Instant::now();
        let result = work(self)?;
        let elapsed = started.elapsed();
        tracing::debug!("{stage} took {:.2} s", elapsed.as_secs_f64());
        match self.times.iter_mut().find(|(earlier, _)| *earlier == stage) {
            Some((_, time)) => *time += elapsed,
            None => self.times.push((stage, elapsed)),
        }
        Ok(result)
    }

    /// Starts the count of RAM, with the request's results and a sampler's latents.
    pub(super) fn hold(&mut self, result_bytes: usize, latent_size: Size, batch: u32) {
        let latent_len = latent_size.positions() * self.defaults.latent_channels;
        self.held_bytes =
            result_bytes + 4 * (LATENT_COPIES + 2 * (batch as usize - 1)) * latent_len;
        self.declare_pixels(0);
    }

    /// States the pixels that the next graphs' inputs and outputs take in RAM.
    pub(super) fn declare_pixels(&self, pixels: usize) {
        self.runtime
            .declare_host_bytes(self.held_bytes + BYTES_PER_PIXEL * pixels);
    }

    pub(super) fn encode_text(&mut self, prompts: &[Prompt]) -> Result<Vec<Arc<Conditioning>>> {
        let encoded = self.stage(Stage::EncodingText, prompts.len(), |this| {
            let mut encoded = Vec::new();
            for prompt in prompts {
                let encode = || this.model.encode_prompt(this.runtime, prompt);
                // A plan has room for the text encoders whether or not the prompt is cached.
                if this.runtime.is_dry_run() {
                    let start = this.runtime.cost();
                    encoded.push(Arc::new(encode()?));
                    let count = usize::from(!this.prompt_cache.contains(prompt));
                    this.runtime.declare_repeats(start, count);
                } else {
                    encoded.push(this.prompt_cache.get_or_encode(prompt, encode)?);
                }
                this.monitor.advance(1);
            }
            Ok(encoded)
        })?;
        for conditioning in &encoded {
            self.held_bytes += 4 * conditioning.context.data.len();
        }
        Ok(encoded)
    }

    /// `sample` takes a source's index, and its means and then log-variances, channels first. It
    /// gives the latent.
    pub(super) fn encode_images(
        &mut self,
        sources: &[Source],
        circular: Circular,
        sample: impl Fn(usize, &[f32]) -> Vec<f32>,
    ) -> Result<Encoded> {
        let mut encoded = Encoded::default();
        if sources.is_empty() {
            return Ok(encoded);
        }
        let scale = self.defaults.vae_scale_factor;
        let latent_size = |source: &Source| source.size.map_sides(|side| side / scale);
        let autoencoder = self.model.autoencoders.encoder(self.autoencoder()?)?;
        let encoder = |source| {
            self.vae(autoencoder, latent_size(source), circular)
                .for_encoding()
        };
        let encoders: Vec<TiledVae> = sources.iter().map(encoder).collect();
        let tiles = encoders.iter().map(TiledVae::tile_count).sum();
        encoded.is_tiled = tiles > sources.len();
        self.stage(Stage::EncodingImage, tiles, |this| {
            for (index, (mut encoder, source)) in encoders.into_iter().zip(sources).enumerate() {
                let size = latent_size(source);
                if let Pixels::Host(_) = source.pixels {
                    this.declare_pixels(2 * source.size.positions());
                } else {
                    this.declare_pixels(0);
                }
                encoded.latents.push(
                    match encoder.encode(source, &|| this.monitor.advance(1))? {
                        Some(moments) => Array::from_channels_first(
                            &sample(index, &moments.to_channels_first()[0]),
                            size,
                        ),
                        None => Array::placeholder(&size.dims(1, this.defaults.latent_channels)),
                    },
                );
            }
            Ok(encoded)
        })
    }

    /// A decoder for latents of one size.
    pub(super) fn vae(
        &self,
        autoencoder: &'a Autoencoder,
        latent_size: Size,
        circular: Circular,
    ) -> TiledVae<'a> {
        TiledVae::decoder(
            autoencoder,
            self.runtime,
            self.tiling,
            latent_size,
            circular,
        )
    }
}
