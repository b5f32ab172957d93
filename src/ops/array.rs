//! Values on the host, between networks.

use crate::error::{Error, Result};
use crate::weights::Weight;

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

    /// Some rows of a table, as `[1, rows, width]`. Tables stay on the host, since a request reads few rows of one.
    pub fn lookup(table: &Weight, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let data = rows.into_iter().map(|row| table.rows(row..row + 1)?.to_vec()).collect::<Result<Vec<_>>>()?;
        table.release();
        Ok(Self::new(&[1, data.len(), table.columns()], data.concat()))
    }

    pub fn filled(dims: &[usize], value: f32) -> Self {
        Self::new(dims, vec![value; dims.iter().product()])
    }

    pub fn reshaped(self, dims: &[usize]) -> Self {
        Self::new(dims, self.data)
    }

    /// The same array `count` times along its first axis.
    pub fn repeated(&self, count: usize) -> Self {
        Self::concat(vec![self; count], 0)
    }

    /// Pictures with each 2×2 patch as one position, ordered by channel, row and column. An odd side is padded with zeros.
    pub fn to_patches(&self) -> Self {
        let [batch, height, width, channels] = [0, 1, 2, 3].map(|axis| self.dims[axis]);
        let mut patches = Self::filled(&[batch, height.div_ceil(2), width.div_ceil(2), 4 * channels], 0.0);
        patch_places(&self.dims, [4, 1]).zip(&self.data).for_each(|(place, value)| patches.data[place] = *value);
        patches
    }

    /// The inverse of [`Array::to_patches`], for pictures of `size`. `channels_last` orders a patch by row, column and channel.
    pub fn unpatched(&self, [height, width]: [usize; 2], channels_last: bool) -> Self {
        let dims = [self.dims[0], height, width, self.width() / 4];
        let places = patch_places(&dims, if channels_last { [1, dims[3]] } else { [4, 1] });
        Self::new(&dims, places.map(|place| self.data[place]).collect())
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
    pub fn from_planes(planes: &[f32], [height, width]: [usize; 2]) -> Self {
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

    /// A rectangle of each picture, which wraps around at the edges. `corner` and `size` give the row first.
    pub fn crop(&self, corner: [usize; 2], size: [usize; 2]) -> Self {
        let [batch, height, width, channels] = [0, 1, 2, 3].map(|axis| self.dims[axis]);
        let mut data = Vec::new();
        for (picture, y) in (0..batch * size[0]).map(|line| (line / size[0], (corner[0] + line % size[0]) % height)) {
            let line = &self.data[(picture * height + y) * width * channels..][..width * channels];
            data.extend(line.iter().cycle().skip(corner[1] * channels).take(size[1] * channels));
        }
        Self::new(&[batch, size[0], size[1], channels], data)
    }

    pub fn is_finite(&self) -> bool {
        self.data.iter().all(|value| value.is_finite())
    }

    /// Passes on an array without NaN or infinity, and otherwise blames `stage`.
    pub fn finite(self, stage: &'static str) -> Result<Self> {
        if self.is_finite() { Ok(self) } else { Err(Error::NotFinite { stage }) }
    }
}

/// Where each value of pictures of these `dims` lies among their patches, given the strides of a channel and of a corner.
fn patch_places(dims: &[usize], [channel, corner]: [usize; 2]) -> impl Iterator<Item = usize> {
    let [batch, height, width, channels] = [0, 1, 2, 3].map(|axis| dims[axis]);
    (0..batch * height * width).flat_map(move |pixel| {
        let (picture, y, x) = (pixel / (height * width), pixel / width % height, pixel % width);
        let patch = (picture * height.div_ceil(2) + y / 2) * width.div_ceil(2) + x / 2;
        (0..channels).map(move |c| patch * 4 * channels + c * channel + (y % 2 * 2 + x % 2) * corner)
    })
}

fn transpose(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
