//! Encoding and decoding images, whole or in tiles, on the host or on its textures.

use std::sync::Arc;

use super::tiling::{TileGrid, Tiling};
use crate::error::{Error, Result};
use crate::models::{Autoencoder, Direction};
use crate::ops::{Array, Circular, Size};
use crate::plan::{Graph, Io, Runtime, Session, Surface, SurfaceTile};

/// The encoder's tiles are larger than the decoder's by this much, as in the NVIGI plugin.
const ENCODER_TILE_FACTOR: f32 = 1.30539;

/// An image to encode, which is not made until it is needed.
pub(super) struct Source<'a> {
    pub size: Size,
    pub pixels: Pixels<'a>,
}

pub(super) enum Pixels<'a> {
    /// Gives `[1, height, width, 3]` in [−1, 1].
    Host(Box<dyn Fn() -> Result<Array> + 'a>),
    Surface(&'a Surface),
}

impl<'a> Source<'a> {
    pub fn on_host(size: Size, pixels: impl Fn() -> Result<Array> + 'a) -> Self {
        Self {
            size,
            pixels: Pixels::Host(Box::new(pixels)),
        }
    }
}

/// One half of an autoencoder, for images or videos of one size.
pub(super) struct TiledVae<'a> {
    pub autoencoder: &'a Autoencoder,
    pub runtime: &'a dyn Runtime,
    /// Without this, the planner chooses.
    tiling: Option<&'a Tiling>,
    direction: Direction,
    pub latent_size: Size,
    circular: Circular,
    bound: Option<(Arc<Graph>, Box<dyn Session + 'a>)>,
}

impl<'a> TiledVae<'a> {
    pub fn decoder(
        autoencoder: &'a Autoencoder,
        runtime: &'a dyn Runtime,
        tiling: Option<&'a Tiling>,
        latent_size: Size,
        circular: Circular,
    ) -> Self {
        Self {
            autoencoder,
            runtime,
            tiling,
            direction: Direction::Decode,
            latent_size,
            circular,
            bound: None,
        }
    }

    pub fn for_encoding(mut self) -> Self {
        self.direction = Direction::Encode;
        self
    }

    pub fn grid(&self) -> TileGrid {
        let planned = || {
            let side = self
                .runtime
                .vae_tile_size(self.latent_size.longest_side())?;
            Some(Tiling::default().size(side, side))
        };
        let Some(tiling) = self.tiling.cloned().or_else(planned) else {
            return TileGrid::whole(self.latent_size);
        };
        let factor = match self.direction {
            Direction::Encode => ENCODER_TILE_FACTOR,
            Direction::Decode => 1.0,
        };
        tiling
            .grid(self.latent_size, factor)
            .wrapping(self.circular)
    }

    pub fn tile_count(&self) -> usize {
        self.grid().count()
    }

    /// Binds the graph for one of `grid`'s tiles, unless that is bound already. A video's has
    /// `frames` latent frames. `surface` is the texture that it reads or writes.
    pub fn session(
        &mut self,
        grid: &TileGrid,
        frames: Option<usize>,
        surface: Option<&Surface>,
    ) -> Result<&mut dyn Session> {
        // An axis that is cut into tiles wraps around through them, and not within each.
        let circular = grid.uncut(self.circular);
        let graph = self.autoencoder.graph(
            self.direction,
            grid.tile_size(1).with_frames(frames),
            circular,
        )?;
        let session = match self
            .bound
            .take()
            .filter(|(bound, _)| Arc::ptr_eq(bound, &graph))
        {
            Some((_, session)) => session,
            None => self.runtime.bind(&graph, Vec::new())?,
        };
        if let Some(surface) = surface {
            let tile_size = grid.tile_size(self.autoencoder.scale_factor());
            let bytes = surface.buffer_bytes(tile_size, self.direction == Direction::Decode);
            self.runtime.declare_surface(&graph, bytes);
        }
        let (_, session) = self.bound.insert((graph, session));
        Ok(&mut **session)
    }

    /// In place of decoding, on a dry run.
    pub fn bind(&mut self, target: Option<&Surface>) -> Result<()> {
        let grid = self.grid();
        let frames = self.latent_size.frames;
        let later_runs = match frames {
            Some(frames) if self.autoencoder.is_causal() => frames - 1,
            _ => 0,
        };
        let session = self.session(&grid, frames, target)?;
        session.declare_runs(0, grid.count() as f64);
        if later_runs > 0 {
            session.declare_runs(1, (later_runs * grid.count()) as f64);
        }
        Ok(())
    }

    /// Runs `work` on one image, and again from its first tile if the plan changes meanwhile.
    pub fn run<T>(
        &mut self,
        surface: Option<&Surface>,
        work: impl Fn(&TileGrid, &mut dyn Session) -> Result<T>,
    ) -> Result<T> {
        loop {
            let grid = self.grid();
            match work(
                &grid,
                self.session(&grid, self.latent_size.frames, surface)?,
            ) {
                Err(Error::Restart) => {}
                result => return result,
            }
        }
    }

    /// The latent's means and log-variances, or `None` on a dry run. `advance` follows each tile.
    pub fn encode(&mut self, source: &Source, advance: &dyn Fn()) -> Result<Option<Array>> {
        let autoencoder = self.autoencoder;
        let surface = match source.pixels {
            Pixels::Surface(surface) => Some(surface),
            Pixels::Host(_) => None,
        };
        if self.runtime.is_dry_run() {
            return self.bind(surface).map(|()| None);
        }
        let encode_tile = |session: &mut dyn Session, io: Io| {
            let moments = autoencoder.scale_moments(&session.run(0, io)?[0])?;
            advance();
            moments.check_finite("VAE encoder")
        };
        let moments = match &source.pixels {
            Pixels::Host(pixels) => {
                let mut pixels = pixels()?;
                if autoencoder.black() == 0.0 {
                    pixels = pixels.map(|value| (value + 1.0) / 2.0);
                }
                self.run(None, |grid, session| {
                    grid.blend(|tile| {
                        let inputs = &[&grid.crop(&pixels, tile)];
                        encode_tile(
                            session,
                            Io {
                                inputs,
                                ..Io::default()
                            },
                        )
                    })
                })
            }
            Pixels::Surface(texture) => self.run(surface, |grid, session| {
                grid.blend(|tile| {
                    let source = Some(&surface_tile(autoencoder, texture, grid, tile));
                    encode_tile(
                        session,
                        Io {
                            source,
                            ..Io::default()
                        },
                    )
                })
            }),
        };
        moments.map(Some)
    }

    /// Pixels in about [−1, 1].
    pub fn decode(&mut self, latent: &Array, advance: &dyn Fn()) -> Result<Array> {
        let autoencoder = self.autoencoder;
        let pixels = self.run(None, |grid, session| {
            grid.blend(|tile| {
                let latent = autoencoder.unscale_latent(grid.crop(latent, tile));
                let pixels = session.call(0, &[&latent])?;
                advance();
                pixels.check_finite("VAE decoder")
            })
        })?;
        if autoencoder.black() == 0.0 {
            return Ok(pixels.map(|value| 2.0 * value - 1.0));
        }
        Ok(pixels)
    }

    /// [`TiledVae::decode`], into a texture of the image's size.
    pub fn decode_into(
        &mut self,
        latent: &Array,
        target: &Surface,
        advance: &dyn Fn(),
    ) -> Result<()> {
        let autoencoder = self.autoencoder;
        self.run(Some(target), |grid, session| {
            for tile in 0..grid.count() {
                let io = Io {
                    inputs: &[&autoencoder.unscale_latent(grid.crop(latent, tile))],
                    source: None,
                    target: Some(&surface_tile(autoencoder, target, grid, tile)),
                };
                session.run(0, io)?;
                advance();
            }
            Ok(())
        })
    }
}

fn surface_tile<'a>(
    autoencoder: &Autoencoder,
    surface: &'a Surface,
    grid: &TileGrid,
    index: usize,
) -> SurfaceTile<'a> {
    let scale = autoencoder.scale_factor();
    let tile = grid.tile(index, scale);
    SurfaceTile {
        surface,
        image_size: grid.size().map_sides(|side| side * scale),
        top: tile.top,
        left: tile.left,
        black: autoencoder.black(),
        row_weights: tile.row_weights,
        column_weights: tile.column_weights,
        is_first: index == 0,
        is_last: index + 1 == grid.count(),
    }
}
