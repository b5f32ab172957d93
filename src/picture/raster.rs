//! Drawing and filtering images row by row, so that a job keeps to its frame budget and an image
//! that tiles still does.

use std::f32::consts::PI;
use std::ops::Index;

use image::{DynamicImage, GenericImageView, GrayImage, ImageBuffer, Luma, Pixel, Rgb, RgbImage};

use crate::error::Result;
use crate::ops::Circular;
use crate::progress::Monitor;

/// A width and a height.
pub(crate) type Dimensions = (u32, u32);

pub(crate) fn to_unit(byte: u8) -> f32 {
    f32::from(byte) / 255.0
}

/// Saturates.
pub(crate) fn to_byte(value: f32) -> u8 {
    (255.0 * value + 0.5) as u8
}

/// An image with `N` channels of f32.
#[derive(Clone)]
pub(crate) struct Field<const N: usize> {
    pub width: u32,
    pub height: u32,
    /// Row after row.
    pub data: Vec<[f32; N]>,
}

impl<const N: usize> Field<N> {
    pub fn dimensions(&self) -> Dimensions {
        (self.width, self.height)
    }

    pub fn longer_side(&self) -> f32 {
        self.width.max(self.height) as f32
    }
}

impl<const N: usize> Index<(u32, u32)> for Field<N> {
    type Output = [f32; N];

    fn index(&self, (x, y): (u32, u32)) -> &[f32; N] {
        &self.data[y as usize * self.width as usize + x as usize]
    }
}

/// The index that `position` reads on an axis of `len` pixels: the far side's, or the edge's.
pub(crate) fn wrap(position: i64, len: u32, is_circular: bool) -> u32 {
    let len = i64::from(len);
    let index = match position {
        _ if (0..len).contains(&position) => position,
        _ if is_circular => position.rem_euclid(len),
        _ => position.clamp(0, len - 1),
    };
    index as u32
}

/// A symmetric filter kernel.
#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    CatmullRom,
    Lanczos3,
    Triangle,
    /// With this standard deviation.
    Gaussian(f32),
}

impl Kernel {
    fn radius(self) -> f32 {
        match self {
            Self::CatmullRom => 2.0,
            Self::Lanczos3 => 3.0,
            Self::Triangle => 1.0,
            Self::Gaussian(sigma) => 3.0 * sigma,
        }
    }

    fn weight(self, distance: f32) -> f32 {
        let x = distance.abs();
        match self {
            Self::CatmullRom if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::CatmullRom => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
            Self::Lanczos3 if x == 0.0 => 1.0,
            Self::Lanczos3 => 3.0 * (PI * x).sin() * (PI * x / 3.0).sin() / (PI * x).powi(2),
            Self::Triangle => 1.0 - x,
            Self::Gaussian(sigma) => (-0.5 * (x / sigma).powi(2)).exp(),
        }
    }

    /// The source pixels of pixel `index`, when `from` become `to`, with weights that add up to 1.
    fn taps(self, index: u32, from: u32, to: u32, is_circular: bool) -> Vec<(u32, f32)> {
        let ratio = from as f32 / to as f32;
        let stretch = ratio.max(1.0);
        let center = (index as f32 + 0.5) * ratio - 0.5;
        let radius = self.radius() * stretch;
        let mut taps = Vec::new();
        for position in (center - radius).ceil() as i64..=(center + radius).floor() as i64 {
            let weight = self.weight((position as f32 - center) / stretch);
            if weight != 0.0 && (is_circular || (0..i64::from(from)).contains(&position)) {
                taps.push((wrap(position, from, is_circular), weight));
            }
        }
        let sum: f32 = taps.iter().map(|(_, weight)| weight).sum();
        for (_, weight) in &mut taps {
            *weight /= sum;
        }
        taps
    }
}

fn add_weighted<const N: usize>(sum: &mut [f32; N], weight: f32, values: &[f32; N]) {
    for (sum, value) in sum.iter_mut().zip(values) {
        *sum += weight * value;
    }
}

/// The axes along which a job's images tile, and that job's monitor.
#[derive(Clone, Copy)]
pub(crate) struct Raster<'a> {
    pub circular: Circular,
    pub monitor: &'a Monitor,
}

impl Raster<'_> {
    /// The same job's, for an image that does not tile.
    pub fn plain(self) -> Self {
        Self {
            circular: Circular::default(),
            ..self
        }
    }

    /// Call this before about a row's work. It waits for the job's next slice if need be, and fails
    /// once the job is cancelled.
    pub fn pace(self) -> Result<()> {
        self.monitor.pace()
    }

    pub fn for_each(self, (width, height): Dimensions, mut f: impl FnMut(u32, u32)) -> Result<()> {
        for y in 0..height {
            self.pace()?;
            for x in 0..width {
                f(x, y);
            }
        }
        Ok(())
    }

    pub fn field<const N: usize>(
        self,
        (width, height): Dimensions,
        pixel: impl Fn(u32, u32) -> [f32; N],
    ) -> Result<Field<N>> {
        let mut data = Vec::with_capacity(width as usize * height as usize);
        self.for_each((width, height), |x, y| data.push(pixel(x, y)))?;
        Ok(Field {
            width,
            height,
            data,
        })
    }

    pub fn image<P: Pixel>(
        self,
        (width, height): Dimensions,
        pixel: impl Fn(u32, u32) -> P,
    ) -> Result<ImageBuffer<P, Vec<P::Subpixel>>> {
        let mut image = ImageBuffer::new(width, height);
        self.for_each((width, height), |x, y| image[(x, y)] = pixel(x, y))?;
        Ok(image)
    }

    /// Resamples `source` from one size to another, and gives `sink` each pixel in turn. It holds
    /// one row, whatever the sizes.
    pub fn filter<const N: usize>(
        self,
        kernel: Kernel,
        from: Dimensions,
        source: impl Fn(u32, u32) -> [f32; N],
        to: Dimensions,
        mut sink: impl FnMut(u32, u32, [f32; N]),
    ) -> Result<()> {
        let column_taps = |x| kernel.taps(x, from.0, to.0, self.circular.x);
        let columns: Vec<_> = (0..to.0).map(column_taps).collect();
        let mut row = vec![[0.0; N]; from.0 as usize];
        for y in 0..to.1 {
            row.fill([0.0; N]);
            for (source_y, weight) in kernel.taps(y, from.1, to.1, self.circular.y) {
                self.pace()?;
                for (x, sum) in (0..).zip(&mut row) {
                    add_weighted(sum, weight, &source(x, source_y));
                }
            }
            for (x, taps) in (0..).zip(&columns) {
                let mut sum = [0.0; N];
                for &(source_x, weight) in taps {
                    add_weighted(&mut sum, weight, &row[source_x as usize]);
                }
                sink(x, y, sum);
            }
        }
        Ok(())
    }

    /// [`Raster::filter`] into a field.
    pub fn filtered<const N: usize>(
        self,
        kernel: Kernel,
        from: Dimensions,
        source: impl Fn(u32, u32) -> [f32; N],
        (width, height): Dimensions,
    ) -> Result<Field<N>> {
        let mut data = Vec::with_capacity(width as usize * height as usize);
        let sink = |_, _, values| data.push(values);
        self.filter(kernel, from, source, (width, height), sink)?;
        Ok(Field {
            width,
            height,
            data,
        })
    }

    pub fn resize<const N: usize>(self, field: &Field<N>, to: Dimensions) -> Result<Field<N>> {
        let source = |x, y| field[(x, y)];
        self.filtered(Kernel::CatmullRom, field.dimensions(), source, to)
    }

    /// A picture at another size, with channels from 0 to 1.
    pub fn colors(self, picture: &RgbImage, to: Dimensions) -> Result<Field<3>> {
        let source = |x, y| picture[(x, y)].0.map(to_unit);
        self.filtered(Kernel::CatmullRom, picture.dimensions(), source, to)
    }

    pub fn resize_picture(self, picture: &RgbImage, to: Dimensions) -> Result<RgbImage> {
        self.resample(Kernel::CatmullRom, picture, to)
    }

    /// The colours of an image, or of a view of one, at another size.
    pub fn resample<P: Pixel<Subpixel = u8>>(
        self,
        kernel: Kernel,
        image: &impl GenericImageView<Pixel = P>,
        to: Dimensions,
    ) -> Result<RgbImage> {
        let source = |x, y| image.get_pixel(x, y).to_rgb();
        if image.dimensions() == to {
            return self.image(to, source);
        }
        let mut resized = RgbImage::new(to.0, to.1);
        self.filter(
            kernel,
            image.dimensions(),
            |x, y| source(x, y).0.map(to_unit),
            to,
            |x, y, color| resized[(x, y)] = Rgb(color.map(to_byte)),
        )?;
        Ok(resized)
    }

    /// [`Raster::filter`] for one channel of bytes.
    pub fn filter_gray(
        self,
        kernel: Kernel,
        from: Dimensions,
        source: impl Fn(u32, u32) -> u8,
        to: Dimensions,
    ) -> Result<GrayImage> {
        let mut filtered = GrayImage::new(to.0, to.1);
        self.filter(
            kernel,
            from,
            |x, y| [to_unit(source(x, y))],
            to,
            |x, y, level| filtered[(x, y)] = Luma(level.map(to_byte)),
        )?;
        Ok(filtered)
    }
}

/// The middle of an image that has the aspect ratio of `size`, at that size.
pub(crate) fn resize_crop(
    raster: Raster,
    image: &DynamicImage,
    size: Dimensions,
) -> Result<RgbImage> {
    let aspect = size.0 as f32 / size.1 as f32;
    let width = ((image.height() as f32 * aspect).round() as u32).clamp(1, image.width());
    let height = ((image.width() as f32 / aspect).round() as u32).clamp(1, image.height());
    let left = (image.width() - width) / 2;
    let top = (image.height() - height) / 2;
    let middle = image.view(left, top, width, height);
    raster.resample(Kernel::CatmullRom, &*middle, size)
}

/// `size`, scaled down if need be so that its longer side is at most `limit`.
pub(crate) fn limited((width, height): Dimensions, limit: u32) -> Dimensions {
    let longer = width.max(height).max(limit);
    let scale = |side: u32| (u64::from(side) * u64::from(limit) / u64::from(longer)).max(1) as u32;
    (scale(width), scale(height))
}

#[cfg(test)]
impl Raster<'static> {
    pub(crate) fn unpaced(x: bool, y: bool) -> Self {
        Self {
            circular: Circular { x, y },
            monitor: Box::leak(Box::default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use image::imageops::{FilterType, resize};

    use super::*;

    #[test]
    fn resizing_between_any_sizes_agrees_with_the_image_crate() -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let [width, height, to_width, to_height] = [(); 4].map(|()| rng.u32(1..40));
            // Away from black and white, which the cubic overshoots.
            let picture = RgbImage::from_fn(width, height, |_, _| Rgb([rng.u8(64..192); 3]));
            let (kernel, filter) = [
                (Kernel::CatmullRom, FilterType::CatmullRom),
                (Kernel::Lanczos3, FilterType::Lanczos3),
                (Kernel::Triangle, FilterType::Triangle),
            ][rng.usize(..3)];
            let expected = resize(&picture, to_width, to_height, filter);
            let raster = Raster::unpaced(false, false);
            let actual = raster.resample(kernel, &picture, (to_width, to_height))?;
            for (actual, expected) in actual.iter().zip(expected.iter()) {
                assert!(actual.abs_diff(*expected) <= 1);
            }
        }
        Ok(())
    }
}
