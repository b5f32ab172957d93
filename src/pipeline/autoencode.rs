//! Encoding and decoding pictures, whole or in tiles, on the host or on its textures.

use super::Pipeline;
use super::tiling::{Grid, Tiling};
use crate::error::{Error, Result};
use crate::models::Coder;
use crate::ops::Array;
use crate::plan::{Device, Io, Module, Patch, Plan, Session, Surface, Tracer};

/// The encoder's tiles are larger than the decoder's by this much, as in the NVIGI plugin.
const ENCODER_TILE_FACTOR: f32 = 1.30539;

/// A picture to encode, which is not made until it is needed.
pub(super) struct Source<'a> {
    /// Height and width, in pixels.
    pub size: [usize; 2],
    pub pixels: Pixels<'a>,
}

pub(super) enum Pixels<'a> {
    /// Gives `[1, height, width, 3]` in [−1, 1].
    Host(Box<dyn Fn() -> Result<Array> + 'a>),
    Surface(&'a Surface),
}

/// One half of an autoencoder, for pictures of one size.
pub(super) struct Autoencoder<'a> {
    coder: &'a Coder,
    device: &'a dyn Device,
    tiling: Option<&'a Tiling>,
    encodes: bool,
    /// The latent's.
    size: [usize; 2],
    wraps: [bool; 2],
    /// With the tile that the device chose for it.
    running: Option<(Option<u32>, Box<dyn Session + 'a>)>,
}

impl<'a> Autoencoder<'a> {
    pub fn decoder(pipeline: &Pipeline<'a>, coder: &'a Coder, size: [usize; 2], wraps: [bool; 2]) -> Self {
        Self { coder, device: pipeline.device, tiling: pipeline.tiling, encodes: false, size, wraps, running: None }
    }

    pub fn encoder(pipeline: &Pipeline<'a>, source: &Source, wraps: [bool; 2]) -> Self {
        Self {
            encodes: true,
            ..Self::decoder(pipeline, pipeline.coder, source.size.map(|side| side / pipeline.defaults.scale), wraps)
        }
    }

    fn grid(&self, tile: Option<u32>) -> Grid {
        let factor = if self.encodes { ENCODER_TILE_FACTOR } else { 1.0 };
        let tiling = tile.map(|side| Tiling::default().size(side, side)).or(self.tiling.cloned());
        tiling.map_or_else(|| Grid::whole(self.size), |tiling| tiling.grid(self.size, factor).wrapping(self.wraps))
    }

    /// An axis that is cut into tiles wraps through them, and not within each.
    pub fn plan(&self, tile: Option<u32>) -> Result<Plan> {
        let (grid, coder) = (self.grid(tile), self.coder);
        let (tracer, [height, width]) = (
            Tracer::new(Module::Vae).overflowing(coder.overflows_f16).wrapping(grid.uncut(self.wraps)),
            grid.tile_size(coder.scale()),
        );
        let output = match self.encodes {
            true => coder.encoder(&tracer.input(&[1, height, width, 3]))?,
            false => coder.decoder(&tracer.input(&coder.raw_dims(grid.tile_size(1))))?,
        };
        Ok(tracer.finish(&[&output]))
    }

    pub fn tiles(&self) -> usize {
        self.grid(self.device.tile()).count()
    }

    /// Runs `work` on one picture, and again if the device has changed its mind about the tiles.
    fn attempt<T>(&mut self, work: impl Fn(&Grid, &mut dyn Session) -> Result<T>) -> Result<T> {
        loop {
            let tile = self.device.tile();
            let kept = self.running.take().filter(|running| running.0 == tile).map(|running| running.1);
            let (session, grid) = (kept.map_or_else(|| self.device.start(self.plan(tile)?), Ok)?, self.grid(tile));
            match work(&grid, &mut *self.running.insert((tile, session)).1) {
                Err(Error::Interrupted) => {}
                other => return other,
            }
        }
    }

    /// The latent's means and log-variances. `advance` is called after each tile.
    pub fn encode(&mut self, source: &Source, advance: &dyn Fn()) -> Result<Array> {
        let (coder, black, scale) = (self.coder, self.coder.black(), self.coder.scale());
        let moments = |session: &mut dyn Session, io: Io| {
            coder.moments(session.step(io)?.swap_remove(0))?.finite("VAE encoder").inspect(|_| advance())
        };
        match &source.pixels {
            Pixels::Host(pixels) => {
                let pixels = pixels()?.map(|value| if black == 0.0 { (value + 1.0) / 2.0 } else { value });
                self.attempt(|grid, session| {
                    grid.blend(|tile| moments(session, Io { inputs: &[&grid.cut(&pixels, tile)], ..Io::default() }))
                })
            }
            Pixels::Surface(surface) => self.attempt(|grid, session| {
                grid.blend(|tile| {
                    moments(session, Io { from: Some(&patch(grid, tile, scale, surface, black)), ..Io::default() })
                })
            }),
        }
    }

    /// Pixels in about [−1, 1].
    pub fn decode(&mut self, latent: &Array, advance: &dyn Fn()) -> Result<Array> {
        let (coder, black) = (self.coder, self.coder.black());
        let pixels = self.attempt(|grid, session| {
            grid.blend(|tile| {
                session.run_one(&[&coder.raw(&grid.cut(latent, tile))])?.finite("VAE decoder").inspect(|_| advance())
            })
        })?;
        Ok(pixels.map(|value| if black == 0.0 { 2.0 * value - 1.0 } else { value }))
    }

    /// [`Autoencoder::decode`], onto a surface of the picture's size.
    pub fn draw(&mut self, latent: &Array, surface: &Surface, advance: &dyn Fn()) -> Result<()> {
        let coder = self.coder;
        self.attempt(|grid, session| {
            (0..grid.count()).try_for_each(|tile| {
                let to = patch(grid, tile, coder.scale(), surface, coder.black());
                session
                    .step(Io { inputs: &[&coder.raw(&grid.cut(latent, tile))], from: None, to: Some(&to) })
                    .map(|_| advance())
            })
        })
    }
}

fn patch<'a>(grid: &Grid, tile: usize, scale: usize, surface: &'a Surface, black: f32) -> Patch<'a> {
    let (whole, corner) = (grid.size().map(|side| side * scale), grid.corner(tile).map(|at| at * scale));
    Patch {
        surface,
        whole,
        corner,
        black,
        weights: grid.weights(tile, scale),
        ends: [tile == 0, tile + 1 == grid.count()],
    }
}
