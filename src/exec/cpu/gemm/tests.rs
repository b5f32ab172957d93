//! Each macrokernel of this CPU on seeded odd shapes, against sums in f64.

use fastrand::Rng;

use super::self_check::Problem;
use super::*;
use crate::exec::cpu::matrix::MatrixMut;
use crate::exec::cpu::simd::{Portable, Simd};

fn odd_problem(seed: u64, format: Format) -> Problem {
    let rng = &mut Rng::with_seed(seed);
    let depth = match format {
        Format::Int8 { .. } => 32 * rng.usize(1..14),
        _ => rng.usize(1..400),
    };
    let rows = rng.usize(1..70);
    let columns = rng.usize(1..70);
    Problem::random(rng, rows, columns, depth)
}

/// Defines a test that runs `$body` on each macrokernel of each instruction set.
macro_rules! for_every_gemm {
    (fn $test:ident($simd:ident, $gemm:ident, $context:ident) $body:block) => {
        #[test]
        fn $test() {
            struct Test;

            impl SetVisitor for Test {
                fn visit<S: Simd>(&mut self, name: &'static str, $simd: S, gemms: Gemms) {
                    for $gemm in gemms.all() {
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
            let problem = odd_problem(seed, gemm.layout().format);
            let update = Update::for_block_at(seed as usize % 2);
            assert_eq!(problem.check(simd, gemm, update), Ok(()), "{context}, seed {seed}");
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
        let verdict = Problem { depth, a, b }.check(simd, gemm, Update::Overwrite);
        assert_eq!(verdict, Ok(()), "{context}");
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
        let mut problem = odd_problem(1, gemm.layout().format);
        problem.a = problem.a[..problem.depth].repeat(37);
        let found = problem.multiply(simd, gemm, Update::Overwrite);
        let first = &found[..found.len() / 37];
        assert!(found.chunks(first.len()).all(|row| row == first), "{context}");
    }
}

#[test]
fn the_self_check_finds_a_macrokernel_that_drops_the_last_words() {
    struct Short;

    impl Gemm for Short {
        fn layout(&self) -> Layout {
            Fma(SIMD).layout()
        }

        fn mr(&self) -> usize {
            1
        }

        fn multiply(&self, a: Lhs, panels: &[f32], depth: usize, c: MatrixMut, update: Update) {
            Fma(SIMD).multiply(a, panels, depth - 1, c, update);
        }

        fn run_at_peak(&self, _: usize) -> usize {
            0
        }
    }
    const SIMD: Portable = Portable;
    let mut gemms = Gemms::new(SIMD);
    assert_eq!(self_check(SIMD, &gemms), Ok(()));
    gemms.bf16 = Some(Box::new(Short));
    assert!(self_check(SIMD, &gemms).is_err());
}

/// What the other kernels use of an instruction set.
#[test]
fn every_instruction_set_transposes_casts_and_exponentiates() {
    struct Test;

    impl SetVisitor for Test {
        fn visit<S: Simd>(&mut self, name: &'static str, simd: S, _: Gemms) {
            let from = Vec::from_iter((0..8 * 11).map(|index| index as f32));
            let mut to = [0.0; 8 * 9];
            // SAFETY: both have eight rows of at least eight.
            unsafe { simd.transpose_8x8(from.as_ptr(), 11, to.as_mut_ptr(), 9) };
            for (row, column) in (0..64).map(|index| (index / 8, index % 8)) {
                assert_eq!(to[9 * column + row], from[11 * row + column], "{name}");
            }

            let values = [0.0, -1.5, 65504.0, 0.5f32.powi(24), -3.0, 0.25, 7.0, -20.5];
            let halves = values.map(|value| half::f16::from_f32(value).to_le_bytes());
            assert_eq!(
                simd.f16_to_f32(halves.as_flattened().try_into().unwrap()),
                values,
                "{name}"
            );

            for x in (-300..300).map(|step| step as f32 * 0.317) {
                let exact = simd.to_array(simd.exp2(simd.splat(x)))[0];
                let rough = simd.to_array(simd.rough_exp2(simd.splat(x), 1.0))[S::LANES - 1];
                assert!((exact / x.exp2() - 1.0).abs() < 5e-7, "{name} at {x}");
                assert!((rough / x.exp2() - 1.0).abs() < 1e-4, "{name} at {x}");
            }
        }
    }
    visit_sets(&mut Test);
}
