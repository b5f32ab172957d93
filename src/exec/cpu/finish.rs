//! What happens to a row of results while it is still in cache: bias, activation, gate and addend.

use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};

use super::memory::{Block, View};
use super::simd::{Simd, Vector, vectorised};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::{Activation, Finish};
use crate::weights::Weight;

/// An operand each of whose rows serves a run of the result's.
#[derive(Clone, Copy)]
pub(super) struct Spread<'a> {
    view: View<'a>,
    run: usize,
}

impl<'a> Spread<'a> {
    pub fn new(view: View<'a>, result_rows: usize) -> Self {
        Self { view, run: result_rows / view.rows() }
    }

    #[inline(always)]
    pub fn row(&self, result_row: usize) -> &'a [f32] {
        self.view.row(if self.run == 1 { result_row } else { result_row / self.run })
    }
}

pub(super) struct Finisher<'a> {
    bias: Vec<f32>,
    activation: Option<Activation>,
    gate: Option<Spread<'a>>,
    addend: Option<Spread<'a>>,
}

impl<'a> Finisher<'a> {
    pub fn new(bias: Option<&Weight>, finish: &Finish<View<'a>>, out: &Block) -> Result<Self> {
        let spread = |view| Spread::new(view, out.rows());
        Ok(Self {
            bias: bias.map_or_else(|| Ok(vec![0.0; out.columns()]), Weight::to_vec)?,
            activation: finish.activation,
            gate: finish.gate.map(spread),
            addend: finish.addend.map(spread),
        })
    }

    /// Finishes in place the part of the result's `row` that starts at `column`.
    #[inline(always)]
    pub fn row<S: Simd>(&self, s: S, row: usize, column: usize, values: &mut [f32]) {
        let bias = &self.bias[column..][..values.len()];
        let gate = self.gate.map(|gate| &gate.row(row)[column..][..values.len()]);
        let addend = self.addend.map(|addend| &addend.row(row)[column..][..values.len()]);
        for i in (0..values.len()).step_by(S::LANES) {
            let mut y = activate(s, self.activation, s.load(&values[i..]) + s.load(&bias[i..]));
            if let Some(gate) = gate {
                y = y * s.load(&gate[i..]);
            }
            if let Some(addend) = addend {
                y = y + s.load(&addend[i..]);
            }
            s.store(&mut values[i..], y);
        }
    }

    /// Finishes in place a block whose corner is at `row` and `column` of the result.
    pub fn block<S: Simd>(&self, s: S, row: usize, column: usize, mut block: Block) {
        vectorised!(s, {
            for i in 0..block.rows() {
                self.row(s, row + i, column, block.row(i));
            }
        });
    }

    /// Starts fetching what [`Finisher::row`] will read for `len` values.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, s: S, row: usize, column: usize, len: usize) {
        for operand in self.gate.iter().chain(&self.addend).filter(|operand| operand.run == 1) {
            for line in operand.row(row)[column..][..len].chunks(16) {
                s.prefetch(line.as_ptr());
            }
        }
    }
}

#[inline(always)]
pub(super) fn activate<S: Simd>(s: S, activation: Option<Activation>, x: S::V) -> S::V {
    match activation {
        None => x,
        Some(Activation::Silu) => times_sigmoid(s, x, x),
        Some(Activation::QuickGelu) => times_sigmoid(s, x, x * s.splat(1.702)),
        Some(Activation::Relu) => s.splat(0.0).max(x),
        // ½(1 + tanh u) is sigmoid 2u.
        Some(Activation::GeluTanh) => {
            times_sigmoid(s, x, x * (x * x).mul_add(s.splat(0.071_354_816), s.splat(1.595_769)))
        }
        Some(Activation::Gelu) => {
            // x·Φ(x) = max(x, 0) − |x|·Φ(−|x|), with the tail from Abramowitz and Stegun 7.1.26 (within 1.5e-7).
            let (zero, one) = (s.splat(0.0), s.splat(1.0));
            let size = x.max(zero - x);
            let t = one / size.mul_add(s.splat(0.327_591_1 * FRAC_1_SQRT_2), one);
            let mut series = zero;
            for coefficient in [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
                series = series.mul_add(t, s.splat(0.5 * coefficient));
            }
            zero.max(x) - size * t * series * s.exp2(x * x * s.splat(-0.5 * LOG2_E))
        }
    }
}

/// `x · sigmoid(of)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(s: S, x: S::V, of: S::V) -> S::V {
    x / (s.splat(1.0) + s.exp2(s.splat(-60.0).max(of) * s.splat(-LOG2_E)))
}

pub(super) fn elementwise<S: Simd>(
    s: S,
    workers: &mut Workers,
    x: View,
    finish: &Finish<View>,
    out: Block,
) -> Result<()> {
    let finisher = Finisher::new(None, finish, &out)?;
    workers.run_rows(out, |rows, mut part| {
        rows.clone().enumerate().for_each(|(i, row)| part.row(i).copy_from_slice(x.row(row)));
        finisher.block(s, rows.start, 0, part);
    })
}
