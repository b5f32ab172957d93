//! Intel's AMX, in bf16 and int8. Stable Rust has no intrinsics for it.
//!
//! Its tile registers hold 16 rows of 64 bytes, and a panel is already in the order that it wants.
//! Four of them hold 32×32 sums, two hold `A` and two `B`.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::layout::{BLOCK, Format, Layout};
use super::macrokernel::{Gemm, Lhs, Update};
use crate::exec::cpu::matrix::MatrixMut;
use crate::exec::cpu::simd::{Avx512, Simd, Vector, vectorized};

pub(super) const TILE_ROWS: usize = 16;
const SIDE: usize = 2 * TILE_ROWS;
pub(super) const INT8: Format = Format::Int8 { offset: 0 };

#[repr(align(64))]
pub(super) struct Sums(pub [[f32; SIDE]; SIDE]);

/// The operand of `ldtilecfg`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct TileConfig {
    palette: u8,
    reserved: [u8; 15],
    pub row_bytes: [u16; 16],
    pub rows: [u8; 16],
}

impl TileConfig {
    /// For an upper and a lower tile of `A`, with these heights and `words`.
    fn new(heights: [usize; 2], words: usize) -> Self {
        let [upper, lower] = heights.map(|height| height as u8);
        let depth = words as u8;
        let mut config = Self {
            palette: 1,
            ..Self::default()
        };
        config.rows[..8].copy_from_slice(&[upper, upper, lower, lower, upper, lower, depth, depth]);
        config.row_bytes[..8].fill(64);
        config.row_bytes[4..6].fill(4 * words as u16);
        config
    }
}

/// The instructions, which the tests also emulate.
pub(super) trait Tiles: Copy + Send + Sync {
    /// Its `NR` is 32.
    type Simd: Simd;

    fn simd(self) -> Self::Simd;

    fn configure(self, config: &TileConfig);

    fn release(self);

    /// Adds the products of both tiles of `A` with both of `B`.
    ///
    /// # Safety
    /// The configured rows and words must be readable. `a_stride` is in bytes.
    unsafe fn multiply(self, format: Format, a: [*const f32; 2], a_stride: usize, b: *const f32);

    /// Stores the sums, and zeroes them.
    ///
    /// # Safety
    /// The tiles must be configured.
    unsafe fn take_sums(self, sums: &mut Sums);
}

#[derive(Clone, Copy)]
pub(super) struct Amx(Avx512);

impl Amx {
    /// On Linux this asks for the process's leave to use the tile registers.
    pub fn detect(simd: Avx512) -> Option<Self> {
        const BF16_TILE_AND_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        const TILE_STATE: u64 = 0b11 << 17;
        // SAFETY: a processor with AVX-512 has the instruction.
        let saved_state = unsafe { std::arch::x86_64::_xgetbv(0) };
        let is_present = __cpuid_count(7, 0).edx & BF16_TILE_AND_INT8 == BF16_TILE_AND_INT8
            && saved_state & TILE_STATE == TILE_STATE;
        (is_present && is_permitted()).then_some(Self(simd))
    }
}

#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
    const XFEATURE_XTILEDATA: usize = 18;
    // SAFETY: the call takes no pointer. It only makes signal frames larger.
    unsafe {
        libc::syscall(
            libc::SYS_arch_prctl,
            ARCH_REQ_XCOMP_PERM,
            XFEATURE_XTILEDATA,
        ) == 0
    }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    cfg!(windows)
}

/// The compiler never uses the tile registers, so they keep their values between these.
impl Tiles for Amx {
    type Simd = Avx512;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn configure(self, config: &TileConfig) {
        // SAFETY: `self` proves the instruction, and the configuration is valid.
        unsafe { asm!("ldtilecfg [{}]", in(reg) config, options(nostack)) }
    }

    #[inline(always)]
    fn release(self) {
        // SAFETY: `self` proves the instruction.
        unsafe { asm!("tilerelease", options(nostack)) }
    }

    #[inline(always)]
    unsafe fn multiply(self, format: Format, a: [*const f32; 2], a_stride: usize, b: *const f32) {
        macro_rules! multiply {
            ($instruction:literal) => {
                // SAFETY: `self` proves the instructions, and the caller promises the operands.
                unsafe {
                    asm!(
                        "tileloadd tmm4, [{upper} + {a_stride}]",
                        "tileloadd tmm6, [{b} + {b_stride}]",
                        concat!($instruction, " tmm0, tmm4, tmm6"),
                        "tileloadd tmm7, [{b} + {b_stride} + 64]",
                        concat!($instruction, " tmm1, tmm4, tmm7"),
                        "tileloadd tmm5, [{lower} + {a_stride}]",
                        concat!($instruction, " tmm2, tmm5, tmm6"),
                        concat!($instruction, " tmm3, tmm5, tmm7"),
                        upper = in(reg) a[0],
                        lower = in(reg) a[1],
                        a_stride = in(reg) a_stride,
                        b = in(reg) b,
                        b_stride = in(reg) 4 * SIDE,
                        options(nostack),
                    )
                }
            };
        }
        match format {
            Format::Bf16 => multiply!("tdpbf16ps"),
            _ => multiply!("tdpbssd"),
        }
    }

    #[inline(always)]
    unsafe fn take_sums(self, sums: &mut Sums) {
        let first = sums.0.as_mut_ptr();
        // SAFETY: `self` proves the instructions, and each tile is a quarter of the sums.
        unsafe {
            asm!(
                "tilestored [{upper} + {stride}], tmm0",
                "tilestored [{upper} + {stride} + 64], tmm1",
                "tilestored [{lower} + {stride}], tmm2",
                "tilestored [{lower} + {stride} + 64], tmm3",
                "tilezero tmm0",
                "tilezero tmm1",
                "tilezero tmm2",
                "tilezero tmm3",
                upper = in(reg) first,
                lower = in(reg) first.add(TILE_ROWS),
                stride = in(reg) 4 * SIDE,
                options(nostack),
            );
        }
    }
}

/// The macrokernel, for [`Format::Bf16`] or [`INT8`].
#[derive(Clone, Copy)]
pub(super) struct TileGemm<T> {
    pub tiles: T,
    pub format: Format,
}

impl<T: Tiles> Gemm for TileGemm<T> {
    fn layout(&self) -> Layout {
        Layout {
            format: self.format,
            step_words: 16,
        }
    }

    fn mr(&self) -> usize {
        SIDE
    }

    fn multiply(&self, a: Lhs, panels: &[f32], depth: usize, mut c: MatrixMut, update: Update) {
        let simd = self.tiles.simd();
        let layout = self.layout();
        let panel_len = SIDE * layout.column_len(depth);
        a.assert_holds(layout, c.rows(), depth);
        assert!(panels.len() >= c.columns().div_ceil(SIDE) * panel_len);
        let mut sums = Sums([[0.0; SIDE]; SIDE]);
        vectorized!(simd, {
            for first_row in (0..c.rows()).step_by(SIDE) {
                let strip = Strip::new(a.skip_rows(first_row), SIDE.min(c.rows() - first_row));
                // That also zeroes the sums.
                if first_row == 0 || strip.height < SIDE {
                    let config = TileConfig::new(strip.heights, layout.step_words);
                    self.tiles.configure(&config);
                }
                for (panel, column) in panels.chunks(panel_len).zip((0..c.columns()).step_by(SIDE))
                {
                    // SAFETY: the assertions cover the strip and the panel.
                    unsafe { self.microkernel(&strip, panel, depth, &mut sums) };
                    let columns = column..c.columns().min(column + SIDE);
                    for (row, sums) in (first_row..).zip(&sums.0[..strip.height]) {
                        store_row(simd, sums, &mut c.row(row)[columns.clone()], update);
                    }
                }
            }
        });
        self.tiles.release();
    }

    fn run_at_peak(&self, steps: usize) -> usize {
        let words = self.layout().step_words;
        let operands = Sums([[0.0; SIDE]; SIDE]);
        let start = operands.0.as_ptr().cast();
        self.tiles
            .configure(&TileConfig::new([TILE_ROWS; 2], words));
        for _ in 0..steps {
            // SAFETY: the operands have more rows and words than any tile.
            unsafe {
                self.tiles
                    .multiply(self.format, [start; 2], 4 * SIDE, start)
            };
        }
        self.tiles.release();
        steps * SIDE * SIDE * words
    }
}

/// Up to 32 rows of `A`. With 16 or fewer, the lower tile repeats the first row.
struct Strip<'a> {
    a: Lhs<'a>,
    height: usize,
    heights: [usize; 2],
    lower_start: usize,
}

impl<'a> Strip<'a> {
    #[inline(always)]
    fn new(a: Lhs<'a>, height: usize) -> Self {
        let has_lower = height > TILE_ROWS;
        Self {
            a,
            height,
            heights: [
                height.min(TILE_ROWS),
                height.saturating_sub(TILE_ROWS).max(1),
            ],
            lower_start: usize::from(has_lower) * TILE_ROWS * a.row_stride,
        }
    }
}

impl<T: Tiles> TileGemm<T> {
    /// # Safety
    /// The tiles must be configured for the strip, which like the panel must have `depth`.
    #[inline(always)]
    unsafe fn microkernel(&self, strip: &Strip, panel: &[f32], depth: usize, sums: &mut Sums) {
        let layout = self.layout();
        if self.format == Format::Bf16 {
            // SAFETY: the caller promises it.
            unsafe {
                for word in (0..layout.words(depth)).step_by(layout.step_words) {
                    self.step(strip, word, &panel[word * SIDE..]);
                }
                return self.tiles.take_sums(sums);
            }
        }
        let simd = self.tiles.simd();
        let mut integers = Sums([[0.0; SIDE]; SIDE]);
        sums.0 = [[0.0; SIDE]; SIDE];
        for start in (0..depth).step_by(BLOCK) {
            let word = layout.row_len(start);
            let words = layout.words(BLOCK.min(depth - start));
            let block = &panel[layout.column_len(start) * SIDE..];
            // SAFETY: the caller promises it.
            unsafe {
                for step in (0..words).step_by(layout.step_words) {
                    self.step(strip, word + step, &block[step * SIDE..]);
                }
                self.tiles.take_sums(&mut integers);
            }
            let column_scales = &block[words * SIDE..][..SIDE];
            for row in 0..strip.height {
                let row_scale = strip.a.data[row * strip.a.row_stride + word + words];
                for lane in [0, T::Simd::LANES] {
                    let products = simd.load(&integers.0[row][lane..]).int_to_float();
                    let scaled = products * simd.load(&column_scales[lane..]);
                    let to = &mut sums.0[row][lane..];
                    simd.store(to, scaled.mul_add(simd.splat(row_scale), simd.load(to)));
                }
            }
        }
    }

    /// # Safety
    /// As for [`Self::microkernel`], and a step must be left at `word` and at `b`.
    #[inline(always)]
    unsafe fn step(&self, strip: &Strip, word: usize, b: &[f32]) {
        let upper = strip.a.data[word..].as_ptr();
        let a = [upper, upper.wrapping_add(strip.lower_start)];
        // SAFETY: the caller promises it.
        unsafe {
            self.tiles
                .multiply(self.format, a, 4 * strip.a.row_stride, b.as_ptr());
        }
    }
}

#[inline(always)]
fn store_row<S: Simd>(simd: S, sums: &[f32; SIDE], to: &mut [f32], update: Update) {
    for (to, sums) in to.chunks_mut(S::LANES).zip(sums.chunks_exact(S::LANES)) {
        let mut result = simd.load(sums);
        if update == Update::Accumulate {
            result = result + simd.load(to);
        }
        simd.store(to, result);
    }
}
