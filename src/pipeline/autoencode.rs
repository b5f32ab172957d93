//! Encoding and decoding pictures, whole or in tiles.

use super::Pipeline;
use super::tiling::{Grid, Tiling};
use crate::error::Result;
use crate::models::Vae;
use crate::ops::Array;
use crate::plan::{Device, Plan, Tracer};
use crate::progress::Monitor;

/// The encoder's tiles are larger than the decoder's by this much, as in the NVIGI plugin.
const ENCODER_TILE_FACTOR: f32 = 1.30539;

/// The VAE, for pictures of one size.
pub(super) struct Autoencoder<'a> {
    vae: &'a Vae,
    channels: usize,
    device: &'a dyn Device,
    monitor: &'a Monitor,
    encoding: Grid,
    decoding: Grid,
}

impl<'a> Autoencoder<'a> {
    /// Uses tiles if the engine was told to, or if the whole picture does not fit in memory.
    pub fn fit(pipeline: &Pipeline<'a>, size: [usize; 2], encodes: bool) -> Result<Self> {
        let Pipeline { model, defaults, device, monitor, .. } = *pipeline;
        let with = |encoding, decoding| Self {
            vae: model.vae(),
            channels: defaults.channels,
            device,
            monitor,
            encoding,
            decoding,
        };
        let tiled = |tiling: &Tiling| with(tiling.grid(size, ENCODER_TILE_FACTOR), tiling.grid(size, 1.0));
        if let Some(tiling) = pipeline.tiling {
            return Ok(tiled(tiling));
        }
        let whole = with(Grid::whole(size), Grid::whole(size));
        if device.fits(&whole.decoder_plan()?) && (!encodes || device.fits(&whole.encoder_plan()?)) {
            return Ok(whole);
        }
        tracing::warn!("the VAE runs in tiles, since the whole picture does not fit in memory");
        Ok(tiled(&Tiling::default()))
    }

    pub fn is_tiled(&self) -> bool {
        self.decoder_tiles() > 1
    }

    pub fn encoder_tiles(&self) -> usize {
        self.encoding.count()
    }

    pub fn decoder_tiles(&self) -> usize {
        self.decoding.count()
    }

    /// The means and log-variances of a picture's latent.
    pub fn encode(&self, pixels: &Array) -> Result<Array> {
        self.runner(self.encoder_plan()?, &self.encoding, "VAE encoder")?(pixels)
    }

    pub fn decoder(&self) -> Result<impl FnMut(&Array) -> Result<Array>> {
        self.runner(self.decoder_plan()?, &self.decoding, "VAE decoder")
    }

    fn runner(&self, plan: Plan, grid: &Grid, name: &'static str) -> Result<impl FnMut(&Array) -> Result<Array>> {
        let mut session = self.device.start(plan)?;
        Ok(move |input: &Array| {
            grid.apply(input, |tile| session.run_one(&[tile])?.finite(name).inspect(|_| self.monitor.advance(1)))
        })
    }

    fn encoder_plan(&self) -> Result<Plan> {
        let (tracer, [height, width]) = (Tracer::default(), self.encoding.tile_size(self.vae.scale()));
        let moments = self.vae.moments(&tracer.input(&[1, height, width, 3]))?;
        Ok(tracer.finish(&[&moments]))
    }

    fn decoder_plan(&self) -> Result<Plan> {
        let (tracer, [height, width]) = (Tracer::default(), self.decoding.tile_size(1));
        let pixels = self.vae.pixels(&tracer.input(&[1, height, width, self.channels]))?;
        Ok(tracer.finish(&[&pixels]))
    }
}
