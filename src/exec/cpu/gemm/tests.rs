//! Each macrokernel of this CPU on seeded odd shapes, against sums in f64.

use fastrand::Rng;

use super::*;
use crate::exec::cpu::matrix::MatrixMut;
use crate::exec::cpu::simd::{Simd, vectorized};

/// `a` is `[rows][depth]` and `b` is `[columns][depth]`.
struct Problem {
    depth: usize,
    a: Vec<f32>,
    b: Vec<f32>,
}

impl Problem {
    fn random(rng: &mut Rng, format: Format) -> Self {
        let depth = match format {
            Format::Int8 { .. } => BLOCK * rng.usize(1..12),
            _ => rng.usize(1..400),
        };
        let mut matrix = |most| {
            let mut values = Vec::new();
            for _ in 0..rng.usize(1..most) {
                let scale = 10f32.powi(rng.i32(-4..4));
                values.extend((0..depth).map(|_| scale * (rng.f32() - 0.4)));
            }
            values
        };
        Self {
            depth,
            a: matrix(70),
            b: matrix(70),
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
                    Format::Int8 { offset } => (&mut panel, int8_column(simd, column, offset)),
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

    fn multiply<S: Simd>(&self, simd: S, gemm: &dyn Gemm, update: Update) -> Vec<f32> {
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
        let mut expected = Vec::new();
        for a in self.a.chunks(self.depth) {
            for b in self.b.chunks(self.depth) {
                expected.push((dot(a, b), (dot(a, a) * dot(b, b)).sqrt()));
            }
        }
        expected
    }

    /// The tolerances are for a rounding of each operand, relative to the norms.
    #[track_caller]
    fn check<S: Simd>(&self, simd: S, gemm: &dyn Gemm, update: Update, context: &str) {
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
            assert!(is_close, "{context}: sum {index} is {found}, not {sum}");
        }
    }
}

fn int8_column<S: Simd>(simd: S, values: &[f32], offset: u8) -> Vec<f32> {
    let mut column = Vec::new();
    for block in values.as_chunks().0 {
        let mut words = [0.0; BLOCK_WORDS];
        let (scale, _) = quantize_block(simd, block, offset, &mut words);
        column.extend(words.into_iter().chain([scale]));
    }
    column
}

/// Defines a test that runs `$body` on each macrokernel of each instruction set.
macro_rules! for_every_gemm {
    (fn $test:ident($simd:ident, $gemm:ident, $context:ident) $body:block) => {
        #[test]
        fn $test() {
            struct Test;

            impl SetVisitor for Test {
                fn visit<S: Simd>(&mut self, name: &'static str, $simd: S, gemms: Gemms) {
                    let all = [Some(gemms.f32), gemms.int16, gemms.bf16, gemms.int8];
                    for $gemm in all.iter().flatten().map(Box::as_ref) {
                        let $context = &format!("{name} in {:?}", $gemm.layout().format);
                        println!("tested {}", $context);
                        $body
                    }
                }
            }
            visit_sets(&mut Test);
        }
    };
}

for_every_gemm! {
    fn odd_shapes_give_the_sums(simd, gemm, context) {
        for seed in 0..24 {
            let problem = Problem::random(&mut Rng::with_seed(seed), gemm.layout().format);
            let update = Update::for_block_at(seed as usize % 2);
            problem.check(simd, gemm, update, &format!("{context}, seed {seed}"));
        }
    }
}

for_every_gemm! {
    fn the_largest_sums_do_not_overflow(simd, gemm, context) {
        let depth = 1024;
        let mut lone = vec![0.0; depth];
        lone[77] = -3e9;
        let a = [vec![1.0; depth], vec![-1.0; depth], vec![0.0; depth], lone].concat();
        let b = a.clone();
        Problem { depth, a, b }.check(simd, gemm, Update::Overwrite, context);
    }
}

for_every_gemm! {
    fn nan_and_infinity_reach_their_row(simd, gemm, context) {
        let mut a = vec![0.5; 3 * 64];
        a[5] = f32::NAN;
        a[64 + 40] = f32::INFINITY;
        let problem = Problem { depth: 64, a, b: vec![0.25; 64] };
        let found = problem.multiply(simd, gemm, Update::Overwrite);
        let are_finite = Vec::from_iter(found.iter().map(|sum| sum.is_finite()));
        assert_eq!(are_finite, [false, false, true], "{context}");
    }
}

for_every_gemm! {
    fn a_row_s_sums_do_not_depend_on_its_place_in_a_strip(simd, gemm, context) {
        let mut problem = Problem::random(&mut Rng::with_seed(1), gemm.layout().format);
        problem.a = problem.a[..problem.depth].repeat(37);
        let found = problem.multiply(simd, gemm, Update::Overwrite);
        let first = &found[..found.len() / 37];
        assert!(found.chunks(first.len()).all(|row| row == first), "{context}");
    }
}
