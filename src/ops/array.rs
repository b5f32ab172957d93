//! Values on the host, between networks.

use crate::error::{Error, Result};

/// A row-major f32 array. Latents and pictures pass between the stages in these.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Array {
    pub dims: Vec<usize>,
    pub data: Vec<f32>,
}

impl Array {
    pub fn new(dims: &[usize], data: Vec<f32>) -> Self {
        debug_assert_eq!(dims.iter().product::<usize>(), data.len());
        Self { dims: dims.to_vec(), data }
    }

    /// Fails, where `vec!` would abort the process, if the memory cannot be had.
    pub fn zeros(dims: &[usize]) -> Result<Self> {
        let count = dims.iter().product();
        let mut data = Vec::new();
        data.try_reserve_exact(count).map_err(|_| Error::OutOfMemory { bytes: count as u64 * 4 })?;
        data.resize(count, 0.0);
        Ok(Self::new(dims, data))
    }

    /// Token ids or positions as `[1, count]`. f32 holds every whole number up to 2²⁴.
    pub fn indices(ids: impl IntoIterator<Item = u32>) -> Self {
        let data: Vec<f32> = ids.into_iter().map(|id| id as f32).collect();
        Self::new(&[1, data.len()], data)
    }

    /// Joins one or more arrays that differ at most along `axis`.
    pub fn concat<'a>(arrays: impl IntoIterator<Item = &'a Self>, axis: usize) -> Self {
        let arrays: Vec<&Self> = arrays.into_iter().collect();
        let mut dims = arrays[0].dims.clone();
        dims[axis] = arrays.iter().map(|array| array.dims[axis]).sum();
        let runs: usize = dims[..axis].iter().product();
        let mut data = Vec::new();
        for (run, array) in (0..runs).flat_map(|run| arrays.iter().map(move |array| (run, array))) {
            let len = array.data.len() / runs;
            data.extend_from_slice(&array.data[run * len..][..len]);
        }
        Self::new(&dims, data)
    }

    /// The length of a row.
    pub fn width(&self) -> usize {
        self.dims.last().copied().unwrap_or(1)
    }

    /// Reads one picture from planes, the order in which noise is drawn, as `[1, height, width, channels]`.
    pub fn from_planes(planes: &[f32], height: usize, width: usize) -> Self {
        Self::new(&[1, height, width, planes.len() / (height * width)], transpose(planes, height * width))
    }

    /// Each picture of the batch as `[channels, height, width]`.
    pub fn to_planes(&self) -> Vec<Vec<f32>> {
        self.data.chunks(self.data.len() / self.dims[0]).map(|picture| transpose(picture, self.width())).collect()
    }

    pub fn map(mut self, f: impl Fn(f32) -> f32) -> Self {
        self.data.iter_mut().for_each(|value| *value = f(*value));
        self
    }

    /// A rectangle of a single picture. `corner` and `size` give the row first.
    pub fn crop(&self, corner: [usize; 2], size: [usize; 2]) -> Self {
        let channels = self.width();
        let lines = self.data.chunks(self.dims[2] * channels).skip(corner[0]).take(size[0]);
        let data = lines.flat_map(|line| &line[corner[1] * channels..][..size[1] * channels]).copied().collect();
        Self::new(&[1, size[0], size[1], channels], data)
    }

    pub fn is_finite(&self) -> bool {
        self.data.iter().all(|value| value.is_finite())
    }

    /// Passes on an array without NaN or infinity, and otherwise blames `stage`.
    pub fn finite(self, stage: &'static str) -> Result<Self> {
        if self.is_finite() { Ok(self) } else { Err(Error::NotFinite { stage }) }
    }
}

fn transpose(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
