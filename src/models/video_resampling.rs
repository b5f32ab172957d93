//! The ways in which the video VAEs trade frames and pixels for channels.

use crate::error::Result;
use crate::ops::{Dims, Ops};

/// A block of a video.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Stride {
    pub frames: usize,
    /// Both its height and its width.
    pub side: usize,
}

impl Stride {
    /// That of layers in a row.
    pub fn product(strides: impl Iterator<Item = Self> + Clone) -> Self {
        Self {
            frames: strides.clone().map(|stride| stride.frames).product(),
            side: strides.map(|stride| stride.side).product(),
        }
    }

    pub fn volume(self) -> usize {
        self.frames * self.side * self.side
    }

    /// Each block becomes one position, whose channels are ordered by channel, frame, y and x.
    pub fn space_to_depth<T: Ops>(self, x: &T) -> Result<T> {
        let [batch, frames, height, width, channels] = x.video_dims()?;
        let side = self.side;
        let frames = frames / self.frames;
        let height = height / side;
        let width = width / side;
        x.reshape(&[
            batch * frames,
            self.frames,
            height,
            side,
            width,
            side,
            channels,
        ])?
        .permute(&[0, 2, 4, 6, 1, 3, 5])?
        .reshape(&[batch, frames, height, width, channels * self.volume()])
    }

    /// The inverse of [`Stride::space_to_depth`].
    pub fn depth_to_space<T: Ops>(self, x: &T) -> Result<T> {
        let [batch, frames, height, width, channels] = x.video_dims()?;
        let side = self.side;
        let channels = channels / self.volume();
        x.reshape(&[
            batch * frames,
            height,
            width,
            channels,
            self.frames,
            side,
            side,
        ])?
        .permute(&[0, 4, 1, 5, 2, 6, 3])?
        .reshape(&[
            batch,
            frames * self.frames,
            height * side,
            width * side,
            channels,
        ])
    }
}

/// Each square of pixels becomes one position, whose channels are ordered by channel, x and y.
pub(super) fn patchify<T: Ops>(video: &T, side: usize) -> Result<T> {
    let [batch, frames, height, width, channels] = video.video_dims()?;
    let height = height / side;
    let width = width / side;
    video
        .reshape(&[batch * frames * height, side, width, side, channels])?
        .permute(&[0, 2, 4, 3, 1])?
        .reshape(&[batch, frames, height, width, channels * side * side])
}

/// The inverse of [`patchify`].
pub(super) fn unpatchify<T: Ops>(x: &T, side: usize) -> Result<T> {
    let [batch, frames, height, width, channels] = x.video_dims()?;
    let channels = channels / (side * side);
    x.reshape(&[batch * frames * height, width, channels, side, side])?
        .permute(&[0, 4, 1, 3, 2])?
        .reshape(&[batch, frames, height * side, width * side, channels])
}

/// Each channel `count` times in a row.
pub(super) fn repeat_channels<T: Ops>(x: &T, count: usize) -> Result<T> {
    let dims = x.dims();
    let column = x.reshape(&[dims.rows(), dims.width(), 1])?;
    T::concat(&vec![&column; count], 2)?.reshape(&dims.with_width(count * dims.width()))
}

/// Adds to each channel of `sum` the mean of the run of `x`'s channels that corresponds to it.
pub(super) fn add_channel_means<T: Ops>(sum: T, x: &T) -> Result<T> {
    let dims = sum.dims().to_vec();
    let count = x.dims().width() / dims.width();
    let runs = x.reshape(&[dims.rows(), dims.width(), count])?;
    (0..count).try_fold(sum, |sum, index| {
        let term = runs.narrow(2, index..index + 1)?.reshape(&dims)?;
        term.scale_add(1.0 / count as f32, Some(&sum))
    })
}

/// The frames from `first` on.
pub(super) fn skip_frames<T: Ops>(x: &T, first: usize) -> Result<T> {
    x.narrow(1, first..x.dims()[1])
}
