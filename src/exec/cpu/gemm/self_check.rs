//! Comparing a macrokernel with sums in f64. Some instruction sets have only ever been emulated, so
//! one is used only after this.

use fastrand::Rng;

use super::convert::{INT16_NORM, convert_panel, convert_row, quantize_block};
use super::layout::{BLOCK, Format, Layout};
use super::macrokernel::{Gemm, Lhs, Update};
use super::sets::Gemms;
use crate::exec::cpu::matrix::MatrixMut;
use crate::exec::cpu::simd::{Simd, vectorized};

/// Gives the first wrong sum. The shape is past every tile's sides, and a multiple of none.
pub(in crate::exec::cpu) fn self_check<S: Simd>(simd: S, gemms: &Gemms) -> Result<(), String> {
    let problem = Problem::random(&mut Rng::with_seed(0), 37, 35, BLOCK + 32);
    gemms
        .all()
        .try_for_each(|gemm| problem.check(simd, gemm, Update::Accumulate))
}

/// `a` is `[rows][depth]` and `b` is `[columns][depth]`.
pub(super) struct Problem {
    pub depth: usize,
    pub a: Vec<f32>,
    pub b: Vec<f32>,
}

impl Problem {
    pub fn random(rng: &mut Rng, rows: usize, columns: usize, depth: usize) -> Self {
        let mut matrix = |count| {
            let mut values = Vec::new();
            for _ in 0..count {
                let scale = 10f32.powi(rng.i32(-4..4));
                values.extend((0..depth).map(|_| scale * (rng.f32() - 0.4)));
            }
            values
        };
        Self {
            depth,
            a: matrix(rows),
            b: matrix(columns),
        }
    }

    fn panels<S: Simd>(&self, simd: S, layout: Layout) -> Vec<f32> {
        let depth = self.depth;
        let mut panels = Vec::new();
        for columns in self.b.chunks(S::NR * depth) {
            let mut values = vec![0.0; S::NR * depth];
            let mut panel = vec![0.0; S::NR * layout.column_len(depth)];
            for (lane, column) in columns.chunks(depth).enumerate() {
                let (to, column) = match layout.format {
                    Format::Int8 { .. } => (&mut panel, int8_column(simd, layout, column)),
                    _ => (&mut values, column.to_vec()),
                };
                for (k, word) in column.into_iter().enumerate() {
                    to[k * S::NR + lane] = word;
                }
            }
            if !matches!(layout.format, Format::Int8 { .. }) {
                panel.fill(f32::NAN);
                convert_panel(simd, layout, &values, &mut panel);
            }
            panels.extend(panel);
        }
        panels
    }

    pub fn multiply<S: Simd>(&self, simd: S, gemm: &dyn Gemm, update: Update) -> Vec<f32> {
        let layout = gemm.layout();
        let row_len = layout.row_len(self.depth);
        let rows = self.a.len() / self.depth;
        let columns = self.b.len() / self.depth;
        let mut a = vec![f32::NAN; rows * row_len];
        for (values, row) in self.a.chunks(self.depth).zip(a.chunks_mut(row_len)) {
            vectorized!(simd, convert_row(simd, layout, values, row));
        }
        let first = if update == Update::Overwrite {
            f32::NAN
        } else {
            0.0
        };
        let mut c = vec![first; rows * columns];
        let panels = self.panels(simd, layout);
        for _ in 0..2 {
            let c = MatrixMut::new(&mut c, columns);
            gemm.multiply(Lhs::row_major(&a, row_len), &panels, self.depth, c, update);
        }
        c
    }

    /// Each sum, and the product of its row's and its column's norms.
    fn expected(&self) -> Vec<(f64, f64)> {
        let dot = |a: &[f32], b: &[f32]| -> f64 {
            a.iter()
                .zip(b)
                .map(|(&a, &b)| f64::from(a) * f64::from(b))
                .sum()
        };
        let with_norm = |values| (values, dot(values, values).sqrt());
        let columns = Vec::from_iter(self.b.chunks(self.depth).map(with_norm));
        let mut expected = Vec::new();
        for (a, a_norm) in self.a.chunks(self.depth).map(with_norm) {
            for (b, b_norm) in &columns {
                expected.push((dot(a, b), a_norm * b_norm));
            }
        }
        expected
    }

    /// The tolerances are for a rounding of each operand, relative to the norms.
    pub fn check<S: Simd>(&self, simd: S, gemm: &dyn Gemm, update: Update) -> Result<(), String> {
        let tolerance = match gemm.layout().format {
            Format::F32 => 1e-5,
            Format::Int16 => (self.depth as f64).sqrt() / f64::from(INT16_NORM),
            Format::Bf16 | Format::Int8 { .. } => 1.0 / 127.0,
        };
        let times = if update == Update::Overwrite {
            1.0
        } else {
            2.0
        };
        let found = self.multiply(simd, gemm, update);
        for (index, (found, (sum, norms))) in found.into_iter().zip(self.expected()).enumerate() {
            let found = f64::from(found) / times;
            let is_close = (found - sum).abs() <= tolerance * norms;
            if !is_close {
                return Err(format!("sum {index} is {found}, not {sum}"));
            }
        }
        Ok(())
    }
}

fn int8_column<S: Simd>(simd: S, layout: Layout, values: &[f32]) -> Vec<f32> {
    let mut column = Vec::new();
    for block in values.chunks(BLOCK) {
        let mut words = vec![0.0; layout.words(block.len())];
        let (scale, _) = quantize_block(simd, block, layout.offset(), &mut words);
        column.extend(words.into_iter().chain([scale]));
    }
    column
}
