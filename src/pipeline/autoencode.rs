//! Encoding and decoding pictures, whole or in tiles.

use super::Pipeline;
use super::tiling::{Grid, Tiling};
use crate::error::Result;
use crate::models::Coder;
use crate::ops::Array;
use crate::plan::{Device, Plan, Tracer};

/// The encoder's tiles are larger than the decoder's by this much, as in the NVIGI plugin.
const ENCODER_TILE_FACTOR: f32 = 1.30539;

/// One half of an autoencoder, planned for pictures of one size.
pub(super) struct Autoencoder<'a> {
    coder: &'a Coder,
    device: &'a dyn Device,
    encodes: bool,
    grid: Grid,
    plan: Plan,
}

impl<'a> Autoencoder<'a> {
    /// From pixels to the latent's means and log-variances. `size` is the latent's.
    pub fn encoder(pipeline: &Pipeline<'a>, coder: &'a Coder, size: [usize; 2]) -> Result<Self> {
        Self::fit(pipeline, coder, size, true)
    }

    pub fn decoder(pipeline: &Pipeline<'a>, coder: &'a Coder, size: [usize; 2]) -> Result<Self> {
        Self::fit(pipeline, coder, size, false)
    }

    /// Uses tiles if the engine was told to, or if the whole picture does not fit in memory.
    fn fit(pipeline: &Pipeline<'a>, coder: &'a Coder, size: [usize; 2], encodes: bool) -> Result<Self> {
        let planned = |grid: Grid| {
            let (tracer, [height, width]) = (Tracer::new(coder.overflows_f16), grid.tile_size(coder.scale()));
            let output = match encodes {
                true => coder.encoder(&tracer.input(&[1, height, width, 3]))?,
                false => coder.decoder(&tracer.input(&coder.raw_dims(grid.tile_size(1))))?,
            };
            Ok(Self { coder, device: pipeline.device, encodes, grid, plan: tracer.finish(&[&output]) })
        };
        let tiled = |tiling: &Tiling| planned(tiling.grid(size, if encodes { ENCODER_TILE_FACTOR } else { 1.0 }));
        if let Some(tiling) = pipeline.tiling {
            return tiled(tiling);
        }
        let whole = planned(Grid::whole(size))?;
        if pipeline.device.fits(&whole.plan) {
            return Ok(whole);
        }
        tracing::warn!("the VAE runs in tiles, since the whole picture does not fit in memory");
        tiled(&Tiling::default())
    }

    pub fn tiles(&self) -> usize {
        self.grid.count()
    }

    /// Takes its memory, and gives the function that runs it. `advance` is called after each tile.
    pub fn start<'b>(self, advance: &'b dyn Fn()) -> Result<impl FnMut(&Array) -> Result<Array> + use<'a, 'b>> {
        let Self { coder, device, encodes, grid, plan } = self;
        let mut session = device.start(plan)?;
        Ok(move |input: &Array| {
            grid.apply(input, |tile| {
                let run = |input: &Array| session.run_one(&[input]).inspect(|_| advance());
                if encodes {
                    coder.encode(tile, run)?.finite("VAE encoder")
                } else {
                    coder.decode(tile, run)?.finite("VAE decoder")
                }
            })
        })
    }
}
