//! Tensors on the host, between networks.

use std::ops::Range;

use super::dims::{Dims, Size};
use crate::error::{Error, Result};

/// A row-major f32 tensor. Latents and images pass between the stages in these, and not in candle
/// tensors, whose large ops run on a global thread pool that an engine can neither size nor stop.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Array {
    pub dims: Vec<usize>,
    pub data: Vec<f32>,
}

impl Array {
    pub fn new(dims: &[usize], data: Vec<f32>) -> Self {
        debug_assert_eq!(dims.count(), data.len());
        Self {
            dims: dims.to_vec(),
            data,
        }
    }

    /// A shape without data, which only a dry run accepts.
    pub fn placeholder(dims: &[usize]) -> Self {
        Self {
            dims: dims.to_vec(),
            data: Vec::new(),
        }
    }

    /// Fails, where `vec!` would abort the process, if the memory cannot be had.
    pub fn zeros(dims: &[usize]) -> Result<Self> {
        let count = dims.count();
        let mut data = Vec::new();
        if data.try_reserve_exact(count).is_err() {
            let bytes = count as u64 * 4;
            return Err(Error::OutOfMemory { bytes });
        }
        data.resize(count, 0.0);
        Ok(Self::new(dims, data))
    }

    pub fn filled(dims: &[usize], value: f32) -> Self {
        Self::new(dims, vec![value; dims.count()])
    }

    /// The same array `count` times along its first axis.
    pub fn repeated(&self, count: usize) -> Self {
        Self::concat(vec![self; count], 0)
    }

    /// Joins one or more arrays that differ at most along `axis`. One placeholder makes the result
    /// a placeholder.
    pub fn concat<'a>(arrays: impl IntoIterator<Item = &'a Self>, axis: usize) -> Self {
        let arrays: Vec<&Self> = arrays.into_iter().collect();
        let mut dims = arrays[0].dims.clone();
        dims[axis] = arrays.iter().map(|array| array.dims[axis]).sum();
        if arrays
            .iter()
            .any(|array| array.data.len() < array.dims.count())
        {
            return Self::placeholder(&dims);
        }
        let mut data = Vec::with_capacity(dims.count());
        for outer in 0..dims[..axis].count() {
            for array in &arrays {
                let len = array.dims[axis..].count();
                data.extend_from_slice(&array.data[outer * len..][..len]);
            }
        }
        Self::new(&dims, data)
    }

    /// The length of a row.
    pub fn width(&self) -> usize {
        self.dims.width()
    }

    /// The size of an image or a latent.
    pub fn size(&self) -> Size {
        Size::of(&self.dims)
    }

    /// A batch of one, from channels-first data. That is the order in which noise is drawn.
    pub fn from_channels_first(data: &[f32], size: Size) -> Self {
        let channels = data.len() / size.positions();
        Self::new(&size.dims(1, channels), transpose(data, size.positions()))
    }

    /// Each item of the batch, channels first.
    pub fn to_channels_first(&self) -> Vec<Vec<f32>> {
        let items = self.data.chunks(self.dims[1..].count());
        items.map(|item| transpose(item, self.width())).collect()
    }

    pub fn map(mut self, f: impl Fn(f32) -> f32) -> Self {
        for value in &mut self.data {
            *value = f(*value);
        }
        self
    }

    /// A rectangle of each image or frame, which continues at the far side where it passes an edge.
    pub fn crop(&self, top: usize, left: usize, size: Size) -> Self {
        let whole = self.size();
        let channels = self.width();
        let row_len = whole.width * channels;
        let mut data = Vec::new();
        for image in self.data.chunks(whole.height * row_len) {
            for y in top..top + size.height {
                let row = &image[y % whole.height * row_len..][..row_len];
                let from_left = row.iter().cycle().skip(left * channels);
                data.extend(from_left.take(size.width * channels));
            }
        }
        Self::new(
            &size.with_frames(whole.frames).dims(self.dims[0], channels),
            data,
        )
    }

    /// Some frames of one video.
    pub fn frames(&self, range: Range<usize>) -> Self {
        let len = self.dims[2..].count();
        let mut dims = self.dims.clone();
        dims[1] = range.len();
        Self::new(
            &dims,
            self.data[range.start * len..range.end * len].to_vec(),
        )
    }

    /// One frame of a video, as an image.
    pub fn frame(&self, index: usize) -> Self {
        let mut frame = self.frames(index..index + 1);
        frame.dims.remove(1);
        frame
    }

    pub fn is_finite(&self) -> bool {
        self.data.iter().all(|value| value.is_finite())
    }

    /// Passes on an array without NaN or infinity, and otherwise blames `stage`.
    pub fn check_finite(self, stage: &'static str) -> Result<Self> {
        if self.is_finite() {
            Ok(self)
        } else {
            Err(Error::NotFinite { stage })
        }
    }
}

fn transpose(matrix: &[f32], columns: usize) -> Vec<f32> {
    let mut transposed = Vec::with_capacity(matrix.len());
    for column in 0..columns {
        transposed.extend(matrix[column..].iter().step_by(columns));
    }
    transposed
}
