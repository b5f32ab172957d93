//! Shapes.

/// A shape seen as a matrix: its last axis by all the others.
pub(crate) trait Dims {
    fn count(&self) -> usize;

    /// The length of a row.
    fn width(&self) -> usize;

    fn rows(&self) -> usize;

    /// The same shape with rows of another length.
    fn with_width(&self, width: usize) -> Vec<usize>;
}

impl Dims for [usize] {
    fn count(&self) -> usize {
        self.iter().product()
    }

    fn width(&self) -> usize {
        self.last().copied().unwrap_or(1)
    }

    fn rows(&self) -> usize {
        self.iter().rev().skip(1).product()
    }

    fn with_width(&self, width: usize) -> Vec<usize> {
        let mut dims = self.to_vec();
        dims.pop();
        dims.push(width);
        dims
    }
}

/// The size of an image, a video or a latent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Size {
    /// `None` for an image. One frame of video still has a time axis.
    pub frames: Option<usize>,
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub fn image(height: usize, width: usize) -> Self {
        Self {
            frames: None,
            height,
            width,
        }
    }

    /// The size of a channels-last tensor of four or five axes.
    pub fn of(dims: &[usize]) -> Self {
        Self {
            frames: (dims.len() == 5).then(|| dims[1]),
            height: dims[dims.len() - 3],
            width: dims[dims.len() - 2],
        }
    }

    /// The number of pixels or latent cells.
    pub fn positions(self) -> usize {
        self.frames.unwrap_or(1) * self.height * self.width
    }

    pub fn longest_side(self) -> usize {
        self.height.max(self.width)
    }

    /// The same frames, with `resize` applied to the height and the width.
    pub fn map_sides(self, resize: impl Fn(usize) -> usize) -> Self {
        Self {
            frames: self.frames,
            height: resize(self.height),
            width: resize(self.width),
        }
    }

    pub fn with_frames(self, frames: impl Into<Option<usize>>) -> Self {
        Self {
            frames: frames.into(),
            ..self
        }
    }

    /// The shape of a channels-last tensor of this size.
    pub fn dims(self, batch: usize, channels: usize) -> Vec<usize> {
        let mut dims = vec![batch];
        dims.extend(self.frames);
        dims.extend([self.height, self.width, channels]);
        dims
    }
}
