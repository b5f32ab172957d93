//! Encoding and decoding video, a few frames at a time.
//!
//! A causal VAE runs one latent frame at a time from its feature cache, which is exact. Any other runs
//! on a whole tile of time. Spatial tiles each go through such a tile of time before they are blended.

use super::temporal_tiling::{CrossFade, TemporalTiling, Windows};
use super::tiled_vae::TiledVae;
use super::tiling::TileGrid;
use crate::error::{Error, Result};
use crate::ops::Array;

/// What the pixels of one frame take on the host, each.
const BYTES_PER_PIXEL: usize = 12;

/// How one video is cut up, until the plan changes.
struct Cuts {
    grid: TileGrid,
    windows: Windows,
}

/// A decoder for one video.
pub(super) struct VideoDecoder<'a> {
    vae: TiledVae<'a>,
    /// Without this, the planner chooses.
    temporal_tiling: Option<TemporalTiling>,
}

impl<'a> VideoDecoder<'a> {
    pub fn new(vae: TiledVae<'a>, temporal_tiling: Option<TemporalTiling>) -> Self {
        Self {
            vae,
            temporal_tiling,
        }
    }

    fn cuts(&self) -> Cuts {
        let grid = self.vae.grid();
        let frames = self.vae.latent_size.frames.unwrap_or(1);
        let default = Some(TemporalTiling::default());
        let tiling = match self.temporal_tiling {
            _ if self.is_streamed(&grid) => None,
            Some(tiling) => Some(tiling),
            None if self.vae.autoencoder.is_causal() => None,
            None if Windows::new(frames, default).starts.len() == 1 => None,
            None => default.filter(|_| self.vae.runtime.temporal_tiling()),
        };
        Cuts {
            windows: Windows::new(frames, tiling),
            grid,
        }
    }

    /// Whether its frames come straight from the feature cache, which needs no tiles of time.
    fn is_streamed(&self, grid: &TileGrid) -> bool {
        self.vae.autoencoder.is_causal() && grid.count() == 1
    }

    /// Whether tiles change its frames.
    pub fn is_tiled(&self) -> bool {
        let Cuts { grid, windows } = self.cuts();
        grid.count() * windows.starts.len() > 1
    }

    /// The number of times that it runs its graph.
    pub fn run_count(&self) -> usize {
        let Cuts { grid, windows } = self.cuts();
        let runs = if self.vae.autoencoder.is_causal() {
            windows.len
        } else {
            1
        };
        runs * grid.count() * windows.starts.len()
    }

    /// The RAM of the frames that are not finished yet.
    pub fn host_bytes(&self) -> usize {
        let Cuts { grid, windows } = self.cuts();
        let autoencoder = self.vae.autoencoder;
        let scale = autoencoder.scale_factor();
        let frame_pixels = grid.size().positions() * scale * scale;
        let mut pixels = windows.max_overlap() * autoencoder.frame_factor() * frame_pixels;
        if grid.count() > 1 {
            // The blend, and one tile in pieces and whole.
            let frames = 1 + (windows.len - 1) * autoencoder.frame_factor();
            pixels += frames * (frame_pixels + 2 * grid.tile_size(scale).positions());
        }
        BYTES_PER_PIXEL * pixels
    }

    /// In place of decoding, on a dry run.
    pub fn bind(&mut self) -> Result<()> {
        let Cuts { grid, windows } = self.cuts();
        let first_runs = grid.count() * windows.starts.len();
        let later_runs = self.run_count() - first_runs;
        let session = self.vae.session(&grid, Some(windows.len), None)?;
        session.declare_runs(0, first_runs as f64);
        if later_runs > 0 {
            session.declare_runs(1, later_runs as f64);
        }
        Ok(())
    }

    /// Gives `emit` each frame once and in order, in about [−1, 1]. `advance` follows each run.
    pub fn decode(
        &mut self,
        latent: &Array,
        advance: &dyn Fn(),
        emit: &mut dyn FnMut(Array) -> Result<()>,
    ) -> Result<()> {
        let mut emitted = 0;
        loop {
            // After the plan has changed it starts over, up to where it was.
            let mut index = 0;
            let result = self.decode_windows(latent, advance, &mut |frame| {
                index += 1;
                if index <= emitted {
                    return Ok(());
                }
                emitted = index;
                emit(frame)
            });
            if !matches!(result, Err(Error::Restart)) {
                return result;
            }
        }
    }

    fn decode_windows(
        &mut self,
        latent: &Array,
        advance: &dyn Fn(),
        emit: &mut dyn FnMut(Array) -> Result<()>,
    ) -> Result<()> {
        let Cuts { grid, windows } = self.cuts();
        let autoencoder = self.vae.autoencoder;
        let factor = autoencoder.frame_factor();
        let chunk_len = if autoencoder.is_causal() {
            1
        } else {
            windows.len
        };
        let session = self.vae.session(&grid, Some(windows.len), None)?;
        let mut fade = CrossFade::default();
        for (number, &start) in windows.starts.iter().enumerate() {
            let mut decode_chunk = |tile: usize, first: usize| {
                let chunk = latent.frames(start + first..start + first + chunk_len);
                let chunk = autoencoder.unscale_latent(grid.crop(&chunk, tile));
                let pixels = session.call(usize::from(first > 0), &[&chunk])?;
                advance();
                pixels.check_finite("VAE decoder")
            };
            fade.start_window();
            let mut index = start * factor;
            let mut take = |pixels: Array| -> Result<()> {
                for frame in 0..pixels.dims[1] {
                    let is_context = number > 0 && index == start * factor;
                    let next_start = windows.starts.get(number + 1);
                    let is_shared = next_start.is_some_and(|next| index > next * factor);
                    index += 1;
                    if !is_context && let Some(frame) = fade.add(pixels.frame(frame), is_shared) {
                        emit(frame)?;
                    }
                }
                Ok(())
            };
            let firsts = (0..windows.len).step_by(chunk_len);
            if grid.count() == 1 {
                firsts
                    .into_iter()
                    .try_for_each(|first| take(decode_chunk(0, first)?))?;
                continue;
            }
            take(grid.blend(|tile| {
                let chunks = firsts.clone().map(|first| decode_chunk(tile, first));
                Ok(Array::concat(&chunks.collect::<Result<Vec<_>>>()?, 1))
            })?)?;
        }
        Ok(())
    }
}

impl TiledVae<'_> {
    /// With a causal VAE, the latent of a video that is grey but for its `first` and `last` frames.
    /// `advance` follows each latent frame of each tile.
    pub fn encode_ends(
        &mut self,
        first: Option<&Array>,
        last: Option<&Array>,
        advance: &dyn Fn(),
    ) -> Result<Array> {
        let autoencoder = self.autoencoder;
        let latent_frames = self.latent_size.frames.unwrap_or(1);
        let factor = autoencoder.frame_factor();
        self.run(None, |grid, session| {
            grid.blend(|tile| {
                let size = grid.tile_size(autoencoder.scale_factor());
                let mut latents = Vec::new();
                for index in 0..latent_frames {
                    let frames = if index == 0 { 1 } else { factor };
                    let mut pixels = Array::zeros(&size.with_frames(frames).dims(1, 3))?;
                    let given = match index {
                        0 => first,
                        _ => last.filter(|_| index + 1 == latent_frames),
                    };
                    if let Some(picture) = given {
                        let start = 3 * size.positions() * (frames - 1);
                        pixels.data[start..].copy_from_slice(&grid.crop(picture, tile).data);
                    }
                    let means = session.call(usize::from(index > 0), &[&pixels])?;
                    latents.push(
                        autoencoder
                            .scale_latent(means)
                            .check_finite("VAE encoder")?,
                    );
                    advance();
                }
                Ok(Array::concat(&latents, 1))
            })
        })
    }
}
