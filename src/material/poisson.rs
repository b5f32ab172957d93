//! The height whose slopes are closest to given ones (Frankot and Chellappa 1988).
//!
//! It solves Poisson's equation in the basis in which the Laplacian is diagonal: Hartley's along an
//! axis that tiles, and the cosine transform's along one with free edges.

use std::f32::consts::PI;
use std::sync::Arc;

use rustfft::num_complex::Complex32;
use rustfft::{Fft, FftPlanner};

use crate::error::Result;
use crate::picture::raster::{Field, Raster};

/// The transform along one axis.
struct Transform {
    len: usize,
    is_circular: bool,
    fft: Arc<dyn Fft<f32>>,
    /// The cosine transform's phase for each frequency.
    twiddles: Vec<Complex32>,
}

impl Transform {
    fn new(len: u32, is_circular: bool) -> Self {
        let len = len as usize;
        let period = if is_circular { len } else { 2 * len };
        let twiddle = |k| Complex32::cis(-PI * k as f32 / period as f32);
        Self {
            len,
            is_circular,
            fft: FftPlanner::new().plan_fft_forward(period),
            twiddles: (0..len).map(twiddle).collect(),
        }
    }

    /// The Laplacian's, for frequency `k`.
    fn eigenvalue(&self, k: u32) -> f32 {
        let frequency = (k as usize).min(self.fft.len() - k as usize);
        -4.0 * (PI * frequency as f32 / self.fft.len() as f32)
            .sin()
            .powi(2)
    }

    /// Transforms every `stride`-th of `values`.
    fn apply(&self, values: &mut [[f32; 1]], stride: usize, is_inverse: bool) {
        let mut line = vec![Complex32::ZERO; self.fft.len()];
        for (k, item) in line[..self.len].iter_mut().enumerate() {
            *item = values[k * stride][0].into();
            if is_inverse && !self.is_circular {
                *item *= self.twiddles[k] * if k == 0 { 1.0 } else { 2.0 };
            }
        }
        self.fft.process(&mut line);
        let scale = if is_inverse { self.len as f32 } else { 1.0 };
        for (k, item) in line[..self.len].iter().enumerate() {
            let value = match (self.is_circular, is_inverse) {
                (true, _) => item.re - item.im,
                (false, false) => (item * self.twiddles[k]).re,
                (false, true) => item.re,
            };
            values[k * stride] = [value / scale];
        }
    }
}

/// The slope between the pixels `index - 1` and `index`. There is none across a free edge.
fn slope_before(index: u32, len: u32, is_circular: bool, slope: impl Fn(u32) -> f32) -> f32 {
    if !is_circular && index.is_multiple_of(len) {
        return 0.0;
    }
    (slope((index + len - 1) % len) + slope(index % len)) / 2.0
}

/// `slopes` are the rise for each pixel to the right, and for each pixel down. The heights are in
/// pixels, and their mean is 0.
pub(super) fn integrate(raster: Raster, slopes: &Field<2>) -> Result<Field<1>> {
    let (width, height) = slopes.dimensions();
    let circular = raster.circular;
    let mut field = raster.field((width, height), |x, y| {
        let along_x = |x| slope_before(x, width, circular.x, |x| slopes[(x, y)][0]);
        let along_y = |y| slope_before(y, height, circular.y, |y| slopes[(x, y)][1]);
        [along_x(x + 1) - along_x(x) + along_y(y + 1) - along_y(y)]
    })?;

    let rows = Transform::new(width, circular.x);
    let columns = Transform::new(height, circular.y);
    let transform = |field: &mut Field<1>, is_inverse| -> Result<()> {
        for row in field.data.chunks_mut(rows.len) {
            raster.pace()?;
            rows.apply(row, 1, is_inverse);
        }
        for x in 0..rows.len {
            raster.pace()?;
            columns.apply(&mut field.data[x..], rows.len, is_inverse);
        }
        Ok(())
    };
    transform(&mut field, false)?;
    let mut field = raster.field((width, height), |x, y| match (x, y) {
        (0, 0) => [0.0],
        _ => [field[(x, y)][0] / (rows.eigenvalue(x) + columns.eigenvalue(y))],
    })?;
    transform(&mut field, true)?;
    Ok(field)
}

#[cfg(test)]
mod tests {
    use std::f32::consts::TAU;

    use super::*;

    #[test]
    fn analytic_slopes_give_their_surface_at_any_size_and_with_any_edges() -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..40 {
            let size = (rng.u32(40..90), rng.u32(40..90));
            let raster = Raster::unpaced(rng.bool(), rng.bool());
            // Along a free axis the wave need not close.
            let frequency = |len: u32, is_circular| {
                let periods = if is_circular { 1.0 } else { 0.7 };
                TAU * periods / len as f32
            };
            let along_x = frequency(size.0, raster.circular.x);
            let along_y = frequency(size.1, raster.circular.y);
            let offset = TAU * rng.f32();
            let phase = |x, y| along_x * x as f32 + along_y * y as f32 + offset;
            let slopes = raster.field(size, |x, y| {
                [along_x, along_y].map(|frequency| frequency * phase(x, y).cos())
            })?;
            let heights = integrate(raster, &slopes)?;
            let base = heights[(0, 0)][0] - phase(0, 0).sin();
            // The trapezoid rule loses 0.2% of a wave of 40 pixels, at both points.
            raster.for_each(size, |x, y| {
                let error = heights[(x, y)][0] - base - phase(x, y).sin();
                assert!(error.abs() < 0.005, "{error} in {size:?}");
            })?;
        }
        Ok(())
    }
}
