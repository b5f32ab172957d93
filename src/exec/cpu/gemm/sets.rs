//! The instruction sets of this CPU, and which macrokernel each has for which work.

use super::dot::Fma;
use super::macrokernel::Gemm;
use crate::exec::cpu::simd::{self, Portable, Simd};

type Optional = Option<Box<dyn Gemm>>;

/// One instruction set's macrokernels. It has a narrow one only where that beats f32.
pub(in crate::exec::cpu) struct Gemms {
    pub f32: Box<dyn Gemm>,
    pub int16: Optional,
    pub bf16: Optional,
    pub int8: Optional,
    /// Whether they are on a matrix unit, beside which Winograd's transforms cost more than they
    /// save.
    pub has_matrix_unit: bool,
}

impl Gemms {
    pub fn new(simd: impl Simd) -> Self {
        Self {
            f32: Box::new(Fma(simd)),
            int16: None,
            bf16: None,
            int8: None,
            has_matrix_unit: false,
        }
    }

    pub fn all(&self) -> impl Iterator<Item = &dyn Gemm> {
        let narrow = [&self.int16, &self.bf16, &self.int8].into_iter().flatten();
        [&self.f32].into_iter().chain(narrow).map(Box::as_ref)
    }
}

fn boxed(gemm: Option<impl Gemm + 'static>) -> Optional {
    Some(Box::new(gemm?))
}

pub(in crate::exec::cpu) trait SetVisitor {
    fn visit<S: Simd>(&mut self, name: &'static str, simd: S, gemms: Gemms);

    /// Whether to look for AMX, which changes the process on Linux.
    #[cfg(target_arch = "x86_64")]
    fn wants_amx(&self) -> bool {
        true
    }
}

/// Visits those that this CPU has, the fastest first.
pub(in crate::exec::cpu) fn visit_sets(visitor: &mut impl SetVisitor) {
    #[cfg(target_arch = "x86_64")]
    visit_x86(visitor);
    #[cfg(target_arch = "aarch64")]
    visit_arm(visitor);
    let portable: Portable = Portable;
    visitor.visit("portable", portable, Gemms::new(portable));
    #[cfg(test)]
    visit_emulated(visitor);
}

#[cfg(target_arch = "x86_64")]
fn tile_gemms(tiles: impl super::amx::Tiles + 'static) -> Gemms {
    use super::amx::{INT8, TileGemm};

    let gemm = |format| boxed(Some(TileGemm { tiles, format }));
    Gemms {
        bf16: gemm(super::Format::Bf16),
        int8: gemm(INT8),
        has_matrix_unit: true,
        ..Gemms::new(tiles.simd())
    }
}

#[cfg(target_arch = "x86_64")]
fn visit_x86(visitor: &mut impl SetVisitor) {
    use super::x86::*;

    if let Some(simd) = simd::Avx512::detect() {
        let vnni = || Gemms {
            int16: boxed(Avx512VnniInt16::detect(simd)),
            int8: boxed(Avx512VnniInt8::detect(simd)),
            ..Gemms::new(simd)
        };
        if visitor.wants_amx()
            && let Some(amx) = super::amx::Amx::detect(simd)
        {
            let int16 = vnni().int16;
            visitor.visit(
                "amx",
                simd,
                Gemms {
                    int16,
                    ..tile_gemms(amx)
                },
            );
        }
        if let bf16 @ Some(_) = boxed(Avx512Bf16::detect(simd)) {
            visitor.visit("avx512-bf16", simd, Gemms { bf16, ..vnni() });
        }
        if vnni().int16.is_some() {
            visitor.visit("avx512-vnni", simd, vnni());
        }
        let gemms = Gemms {
            int16: boxed(Avx512Int16::detect(simd)),
            ..Gemms::new(simd)
        };
        visitor.visit("avx512", simd, gemms);
    }
    if let Some(simd) = simd::Avx2::detect() {
        if let int16 @ Some(_) = boxed(AvxVnniInt16::detect(simd)) {
            let gemms = Gemms {
                int16,
                int8: boxed(AvxVnniInt8::detect(simd)),
                ..Gemms::new(simd)
            };
            visitor.visit("avx-vnni", simd, gemms);
        }
        let gemms = Gemms {
            int16: boxed(Avx2Int16::detect(simd)),
            ..Gemms::new(simd)
        };
        visitor.visit("avx2", simd, gemms);
    }
}

#[cfg(target_arch = "aarch64")]
fn visit_arm(visitor: &mut impl SetVisitor) {
    use super::arm::*;

    let simd = simd::Neon;
    let with_int8 = |int8| Gemms {
        int8,
        ..Gemms::new(simd)
    };
    let matrix_int8 = || boxed(MatrixInt8::detect(simd));
    let dot_int8 = || boxed(DotInt8::detect(simd));
    if let bf16 @ Some(_) = boxed(MatrixBf16::detect(simd)) {
        let int8 = matrix_int8().or_else(dot_int8);
        visitor.visit(
            "neon-bf16",
            simd,
            Gemms {
                bf16,
                ..with_int8(int8)
            },
        );
    }
    for (name, int8) in [("neon-i8mm", matrix_int8()), ("neon-dot", dot_int8())] {
        if int8.is_some() {
            visitor.visit(name, simd, with_int8(int8));
        }
    }
    visitor.visit("neon", simd, Gemms::new(simd));
}

#[cfg(test)]
fn visit_emulated(visitor: &mut impl SetVisitor) {
    use super::emulated::*;

    let simd: Wide = Portable;
    let gemms = Gemms {
        int16: boxed(Some(VnniInt16)),
        int8: boxed(Some(VnniInt8)),
        ..Gemms::new(simd)
    };
    visitor.visit("emulated avx512-vnni", simd, gemms);
    #[cfg(target_arch = "x86_64")]
    visitor.visit("emulated amx", simd, tile_gemms(EmulatedTiles));
}
