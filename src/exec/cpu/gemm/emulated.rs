//! The narrow instructions in plain Rust, as their manuals give them, so that any machine tests
//! every layout.

use std::array::from_fn;

use super::dot::Dot;
use super::layout::Format;
use crate::exec::cpu::simd::{ArrayVector, Portable};

/// With AVX-512's tile shapes.
pub(super) type Wide = Portable<16, 12>;

/// Adds the dot product of two words to a sum. Integers wrap.
fn add_product(format: Format, sum: f32, a: f32, b: f32) -> f32 {
    let halves = |word: f32| [word.to_bits() << 16, word.to_bits() & 0xFFFF_0000];
    let pairs = halves(a).into_iter().zip(halves(b));
    let product: i32 = match format {
        Format::F32 => return sum + a * b,
        Format::Bf16 => {
            return pairs.fold(sum, |sum, (a, b)| {
                sum + f32::from_bits(a) * f32::from_bits(b)
            });
        }
        Format::Int16 => pairs
            .map(|(a, b)| (a as i32 >> 16) * (b as i32 >> 16))
            .sum(),
        Format::Int8 { offset } => {
            let of_b = |byte: u8| {
                if offset == 0 {
                    i32::from(byte as i8)
                } else {
                    byte.into()
                }
            };
            let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            pairs.map(|(a, b)| i32::from(a as i8) * of_b(b)).sum()
        }
    };
    f32::from_bits(sum.to_bits().wrapping_add_signed(product))
}

macro_rules! dot {
    ($name:ident: $format:expr, $mr:literal) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name;

        impl Dot for $name {
            type Simd = Wide;
            const FORMAT: Format = $format;
            const MR: usize = $mr;

            fn simd(self) -> Wide {
                Portable
            }

            fn with_target_features<R>(self, f: impl FnOnce() -> R) -> R {
                f()
            }

            #[inline(never)]
            fn dot(
                self,
                sums: ArrayVector<16>,
                a: ArrayVector<16>,
                b: ArrayVector<16>,
            ) -> ArrayVector<16> {
                ArrayVector(from_fn(|i| add_product($format, sums.0[i], a.0[i], b.0[i])))
            }
        }
    };
}

dot!(VnniInt16: Format::Int16, 3);
dot!(VnniInt8: Format::Int8 { offset: 128 }, 3);

#[cfg(target_arch = "x86_64")]
pub(super) use amx::EmulatedTiles;

#[cfg(target_arch = "x86_64")]
mod amx {
    use std::cell::RefCell;

    use super::{Format, Portable, Wide, add_product};
    use crate::exec::cpu::gemm::amx::{Sums, TILE_ROWS, TileConfig, Tiles};

    thread_local! {
        static STATE: RefCell<Option<(TileConfig, Sums)>> = const { RefCell::new(None) };
    }

    #[derive(Clone, Copy)]
    pub struct EmulatedTiles;

    /// Calls `visit(tile, row, column)` for each of the sums, with its place among all 32×32.
    fn each_sum(config: &TileConfig, mut visit: impl FnMut(usize, usize, usize)) {
        for tile in 0..4 {
            for row in 0..usize::from(config.rows[tile]) {
                for column in 0..usize::from(config.row_bytes[tile]) / 4 {
                    visit(tile, tile / 2 * TILE_ROWS + row, tile % 2 * 16 + column);
                }
            }
        }
    }

    impl Tiles for EmulatedTiles {
        type Simd = Wide;

        fn simd(self) -> Wide {
            Portable
        }

        /// The processor faults on a product whose shapes do not agree.
        fn configure(self, config: &TileConfig) {
            for (tile, a, b) in [(0, 4, 6), (1, 4, 7), (2, 5, 6), (3, 5, 7)] {
                assert!((1..=16).contains(&config.rows[a]) && config.row_bytes[a] <= 64);
                assert_eq!(config.rows[tile], config.rows[a]);
                assert_eq!(config.row_bytes[tile], config.row_bytes[b]);
                assert_eq!(config.row_bytes[a], 4 * u16::from(config.rows[b]));
            }
            STATE.set(Some((*config, Sums([[0.0; 32]; 32]))));
        }

        fn release(self) {
            STATE.set(None);
        }

        unsafe fn multiply(self, format: Format, a: [*const f32; 2], stride: usize, b: *const f32) {
            STATE.with_borrow_mut(|state| {
                let (config, Sums(sums)) = state.as_mut().unwrap();
                each_sum(config, |tile, row, column| {
                    for word in 0..usize::from(config.rows[6]) {
                        // SAFETY: the caller promises the configured rows and words.
                        let (a, b) = unsafe {
                            let a = a[tile / 2].byte_add(row % TILE_ROWS * stride);
                            (*a.add(word), *b.add(32 * word + column))
                        };
                        sums[row][column] = add_product(format, sums[row][column], a, b);
                    }
                });
            });
        }

        unsafe fn take_sums(self, to: &mut Sums) {
            STATE.with_borrow_mut(|state| {
                let (config, Sums(sums)) = state.as_mut().unwrap();
                each_sum(config, |_, row, column| {
                    to.0[row][column] = std::mem::take(&mut sums[row][column]);
                });
            });
        }
    }
}
