//! `out = residual + gate · activation(x + bias)`: the epilogue of a GEMM or convolution, and the
//! elementwise op.
//!
//! `bias` has one value for each column. `gate` and `residual` have the result's columns, and each
//! of their rows may be broadcast over several of the result's. The epilogue is applied in place,
//! while the results are still in cache. Activations are built on [`Simd::exp2`].
//!
//! Any sizes. Reference: `ops::reference`.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::matrix::MatrixMut;
use super::memory::{CACHE_LINE_FLOATS, Matrix};
use super::simd::{Simd, Vector, vectorized};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Activation, Epilogue};
use crate::weights::Weight;

/// An operand whose rows are each broadcast over `repeats` consecutive rows of the result.
#[derive(Clone, Copy)]
pub(super) struct BroadcastRows<'a> {
    view: Matrix<'a>,
    repeats: usize,
}

impl<'a> BroadcastRows<'a> {
    pub fn new(view: Matrix<'a>, result_rows: usize) -> Self {
        Self {
            view,
            repeats: result_rows / view.rows(),
        }
    }

    #[inline(always)]
    pub fn row(&self, result_row: usize) -> &'a [f32] {
        // The common case needs no division.
        let row = if self.repeats == 1 {
            result_row
        } else {
            result_row / self.repeats
        };
        self.view.row(row)
    }

    /// Skips an operand that is broadcast, whose rows are reused and so stay in cache.
    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, row: usize, column: usize, len: usize) {
        if self.repeats == 1 {
            for cache_line in self.row(row)[column..][..len].chunks(CACHE_LINE_FLOATS) {
                simd.prefetch(cache_line.as_ptr());
            }
        }
    }
}

pub(super) struct FusedEpilogue<'a> {
    bias: Vec<f32>,
    activation: Option<Activation>,
    gate: Option<BroadcastRows<'a>>,
    residual: Option<BroadcastRows<'a>>,
}

impl<'a> FusedEpilogue<'a> {
    pub fn new(
        bias: Option<&Weight>,
        epilogue: &Epilogue<Matrix<'a>>,
        out: &MatrixMut,
    ) -> Result<Self> {
        let broadcast = |view| BroadcastRows::new(view, out.rows());
        let bias = match bias {
            Some(bias) => bias.to_vec()?,
            None => vec![0.0; out.columns()],
        };
        Ok(Self {
            bias,
            activation: epilogue.activation,
            gate: epilogue.gate.map(broadcast),
            residual: epilogue.residual.map(broadcast),
        })
    }

    /// Applies it in place to the part of the result's `row` that starts at `column`.
    #[inline(always)]
    pub fn apply_to_row<S: Simd>(&self, simd: S, row: usize, column: usize, values: &mut [f32]) {
        let bias = &self.bias[column..][..values.len()];
        let gate = self
            .gate
            .map(|gate| &gate.row(row)[column..][..values.len()]);
        let residual = self
            .residual
            .map(|residual| &residual.row(row)[column..][..values.len()]);
        for i in (0..values.len()).step_by(S::LANES) {
            let biased = simd.load(&values[i..]) + simd.load(&bias[i..]);
            let mut y = activate(simd, self.activation, biased);
            if let Some(gate) = gate {
                y = y * simd.load(&gate[i..]);
            }
            if let Some(residual) = residual {
                y = y + simd.load(&residual[i..]);
            }
            simd.store(&mut values[i..], y);
        }
    }

    /// Applies it in place to a block whose corner is at `row` and `column` of the result.
    pub fn apply<S: Simd>(&self, simd: S, row: usize, column: usize, mut block: MatrixMut) {
        vectorized!(simd, {
            for i in 0..block.rows() {
                self.apply_to_row(simd, row + i, column, block.row(i));
            }
        });
    }

    /// Prefetches what [`FusedEpilogue::apply_to_row`] will read for `len` values.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, simd: S, row: usize, column: usize, len: usize) {
        if let Some(gate) = &self.gate {
            gate.prefetch(simd, row, column, len);
        }
        if let Some(residual) = &self.residual {
            residual.prefetch(simd, row, column, len);
        }
    }
}

#[inline(always)]
pub(super) fn activate<S: Simd>(
    simd: S,
    activation: Option<Activation>,
    x: S::Vector,
) -> S::Vector {
    match activation {
        None => x,
        Some(Activation::Silu) => times_sigmoid(simd, x, x),
        Some(Activation::QuickGelu) => times_sigmoid(simd, x, x * simd.splat(1.702)),
        Some(Activation::Tanh) => times_sigmoid(simd, simd.splat(2.0), x + x) - simd.splat(1.0),
        Some(Activation::Relu) => simd.splat(0.0).max(x),
        Some(Activation::LeakyRelu) => x.max(x * simd.splat(0.2)),
        Some(Activation::NegativePart) => x - simd.splat(0.0).max(x),
        Some(Activation::GeluTanh) => gelu_tanh(simd, x),
        Some(Activation::Gelu) => gelu_erf(simd, x),
    }
}

/// `x · sigmoid(logit)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, x: S::Vector, logit: S::Vector) -> S::Vector {
    let clamped = simd.splat(-60.0).max(logit);
    x / (simd.splat(1.0) + simd.exp2(clamped * simd.splat(-LOG2_E)))
}

/// `x · ½(1 + tanh u)`, which is `x · sigmoid(2u)`, for `u = √(2/π) · (x + 0.044715 x³)`.
#[inline(always)]
fn gelu_tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let logit = x * (x * x).mul_add(simd.splat(0.071_354_816), simd.splat(1.595_769));
    times_sigmoid(simd, x, logit)
}

/// `x·Φ(x) = max(x, 0) − |x|·Φ(−|x|)`, with the tail from Abramowitz and Stegun 7.1.26 (within
/// 1.5e-7).
#[inline(always)]
fn gelu_erf<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const COEFFICIENTS: [f32; 5] = [
        1.061_405_4,
        -1.453_152_1,
        1.421_413_8,
        -0.284_496_72,
        0.254_829_6,
    ];
    let zero = simd.splat(0.0);
    let one = simd.splat(1.0);
    let abs = x.max(zero - x);
    let t = one / abs.mul_add(simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one);
    let mut polynomial = zero;
    for coefficient in COEFFICIENTS {
        polynomial = polynomial.mul_add(t, simd.splat(0.5 * coefficient));
    }
    let gaussian = simd.exp2(x * x * simd.splat(-0.5 * LOG2_E));
    zero.max(x) - abs * t * polynomial * gaussian
}

pub(super) fn elementwise<S: Simd>(
    simd: S,
    workers: &mut Workers,
    x: Matrix,
    epilogue: &Epilogue<Matrix>,
    out: MatrixMut,
) -> Result<()> {
    let epilogue = FusedEpilogue::new(None, epilogue, &out)?;
    workers.run_rows(out, |rows, mut out| {
        for (index, row) in rows.clone().enumerate() {
            out.row(index).copy_from_slice(x.row(row));
        }
        epilogue.apply(simd, rows.start, 0, out);
    })
}
