//! Cutting a video's latent into overlapping runs of frames, and fading between their pixels.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;

use super::limits::in_range;
use crate::error::{Error, Result};
use crate::ops::Array;

/// How a video is decoded in tiles of time, which bounds the memory whatever its length and changes
/// its frames slightly.
///
/// The default is tiles of 4 latent frames, of which 1 overlaps. It parses from stable-diffusion.cpp's
/// `temporal_tile_frames=4,temporal_tile_overlap=1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct TemporalTiling {
    frames: u32,
    overlap: u32,
}

impl Default for TemporalTiling {
    fn default() -> Self {
        Self {
            frames: 4,
            overlap: 1,
        }
    }
}

impl TemporalTiling {
    /// The latent frames in a tile, from 1 to 1,024. It also sees the one before them.
    pub fn frames(self, frames: u32) -> Self {
        Self { frames, ..self }
    }

    /// How many of them it shares with the last tile. That is fewer than all.
    pub fn overlap(self, overlap: u32) -> Self {
        Self { overlap, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let check = || {
            in_range("temporal_tile_frames", self.frames, 1..=1024)?;
            in_range("temporal_tile_overlap", self.overlap, 0..=self.frames - 1)
        };
        check()
            .map(drop)
            .map_err(|error| Error::setting("extra_tiling_args", error))
    }
}

/// As it parses.
impl fmt::Display for TemporalTiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { frames, overlap } = self;
        write!(
            f,
            "temporal_tile_frames={frames},temporal_tile_overlap={overlap}"
        )
    }
}

impl FromStr for TemporalTiling {
    type Err = Error;

    fn from_str(pairs: &str) -> Result<Self> {
        let error = |problem: String| Error::setting("extra_tiling_args", problem);
        let mut frames = None;
        let mut overlap = None;
        for pair in pairs.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let slot = match key.trim() {
                "temporal_tile_frames" => &mut frames,
                "temporal_tile_overlap" => &mut overlap,
                key => {
                    return Err(error(format!(
                        "there is no key {key:?}, only temporal_tile_frames and temporal_tile_overlap"
                    )));
                }
            };
            let invalid = |_| {
                error(format!(
                    "{} takes a whole number, not {value:?}",
                    key.trim()
                ))
            };
            *slot = Some(value.trim().parse().map_err(invalid)?);
        }
        let default = Self::default();
        let frames: u32 = frames.unwrap_or(default.frames);
        let overlap = overlap.unwrap_or(default.overlap.min(frames.saturating_sub(1)));
        let tiling = Self { frames, overlap };
        tiling.validate().map(|()| tiling)
    }
}

/// A video's tiles of time, in latent frames. They are all one length, so one graph serves them all.
///
/// A video VAE decodes a tile's first latent frame as a single frame. In a later tile that one is only
/// context.
pub(super) struct Windows {
    pub len: usize,
    pub starts: Vec<usize>,
}

impl Windows {
    pub fn new(latent_frames: usize, tiling: Option<TemporalTiling>) -> Self {
        let Some(TemporalTiling { frames, overlap }) = tiling else {
            return Self {
                len: latent_frames,
                starts: vec![0],
            };
        };
        let len = latent_frames.min(frames as usize + 1);
        let last_start = latent_frames - len;
        let earlier = (0..last_start).step_by((frames - overlap) as usize);
        Self {
            len,
            starts: earlier.chain([last_start]).collect(),
        }
    }

    /// The most latent frames that two neighbours share.
    pub fn max_overlap(&self) -> usize {
        let overlaps = self
            .starts
            .array_windows()
            .map(|[start, next]| start + self.len - 1 - next);
        overlaps.fold(0, usize::max)
    }
}

/// Joins the frames of [`Windows`], as they come.
#[derive(Default)]
pub(super) struct CrossFade {
    /// The last window's frames that this one also has, and their number at first.
    earlier: VecDeque<Array>,
    fade_len: usize,
    /// This window's frames that the next one also has.
    held: VecDeque<Array>,
}

impl CrossFade {
    pub fn start_window(&mut self) {
        self.earlier = std::mem::take(&mut self.held);
        self.fade_len = self.earlier.len();
    }

    /// Takes the window's next frame, and gives it back finished unless the next window has it too.
    pub fn add(&mut self, mut frame: Array, is_shared: bool) -> Option<Array> {
        if let Some(earlier) = self.earlier.pop_front() {
            let weight = (self.earlier.len() + 1) as f32 / (self.fade_len + 1) as f32;
            for (value, earlier) in frame.data.iter_mut().zip(earlier.data) {
                *value += weight * (earlier - *value);
            }
        }
        if is_shared {
            self.held.push_back(frame);
            return None;
        }
        Some(frame)
    }
}
