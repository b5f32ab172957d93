//! One frame of a video.

use image::RgbImage;

/// One frame, with what a player or a file needs to know of the whole video.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Frame {
    /// Its pixels.
    pub image: RgbImage,
    /// Its place in the video, from 0.
    pub index: u32,
    /// The number of frames in the video.
    pub count: u32,
    /// The frames to a second.
    pub fps: u32,
    /// The video's settings, as [`Output::parameters`](crate::Output::parameters) gives a picture's.
    pub parameters: String,
}

impl Frame {
    /// Whether no frame follows it.
    pub fn is_last(&self) -> bool {
        self.index + 1 == self.count
    }

    /// When it starts and when it ends, rounded to ticks of which a second has `ticks`.
    pub(super) fn span(&self, ticks: u32) -> [u32; 2] {
        [self.index, self.index + 1].map(|index| (index * ticks + self.fps / 2) / self.fps)
    }
}
