//! Which macrokernel an op gets: the fastest that is precise enough for its network.

use super::gemm::{Gemm, Gemms};
use crate::plan::{DType, Graph, Role};
use crate::weights::{Encoding, Weight};

/// With fewer rows a GEMM only waits for its weight. The timestep's and the modulations' are such.
const MIN_NARROW_ROWS: usize = 16;
/// Inputs with fewer channels are pictures and latents, which are kept exact.
const MIN_NARROW_CHANNELS: usize = 32;
/// In a shallower GEMM, quantizing and scaling take what int8 saves.
const MIN_INT8_DEPTH: usize = 256;

/// The coarsest arithmetic that a network may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Coarsest {
    F32,
    Int16,
    Bf16,
    Int8,
}

impl Coarsest {
    /// `docs/cpu.md` has the measurements behind these.
    pub fn for_graph(graph: &Graph) -> Self {
        match graph.module.role() {
            _ if graph.min_dtype == DType::F32 => Self::Int16,
            Role::TextEncoder => Self::Int16,
            Role::Vae => Self::Bf16,
            Role::Denoiser => Self::Int8,
        }
    }
}

/// For `Q · Kᵀ`, and for `P · V`.
#[derive(Clone, Copy)]
pub(super) struct AttentionGemms<'a> {
    pub scores: &'a dyn Gemm,
    pub values: &'a dyn Gemm,
}

#[derive(Clone, Copy)]
pub(super) struct Arithmetic<'a> {
    pub gemms: &'a Gemms,
    pub coarsest: Coarsest,
}

impl<'a> Arithmetic<'a> {
    fn allowed(self, gemm: &'a Option<Box<dyn Gemm>>, kind: Coarsest) -> Option<&'a dyn Gemm> {
        gemm.as_deref().filter(|_| kind <= self.coarsest)
    }

    fn f32(self) -> &'a dyn Gemm {
        &*self.gemms.f32
    }

    fn int16(self) -> Option<&'a dyn Gemm> {
        self.allowed(&self.gemms.int16, Coarsest::Int16)
    }

    fn bf16(self) -> Option<&'a dyn Gemm> {
        self.allowed(&self.gemms.bf16, Coarsest::Bf16)
    }

    fn on_matrix_unit(self) -> Option<&'a dyn Gemm> {
        self.bf16().filter(|_| self.gemms.has_matrix_unit)
    }

    /// In vector registers int16 is as fast as bf16, and more precise.
    fn narrow(self) -> Option<&'a dyn Gemm> {
        self.on_matrix_unit().or(self.int16()).or(self.bf16())
    }

    pub fn dense(self, rows: usize, channels: usize) -> &'a dyn Gemm {
        let pays = rows >= MIN_NARROW_ROWS && channels >= MIN_NARROW_CHANNELS;
        self.narrow().filter(|_| pays).unwrap_or(self.f32())
    }

    pub fn linear(self, rows: usize, weight: &Weight) -> &'a dyn Gemm {
        let is_in_blocks = |segment: &Weight| {
            matches!(segment.encoding(), Ok(Encoding::Blocks(_))) && segment.deltas().is_empty()
        };
        let suits_int8 = rows >= MIN_NARROW_ROWS
            && weight.columns() >= MIN_INT8_DEPTH
            && weight.segments().iter().all(is_in_blocks);
        let int8 = self.allowed(&self.gemms.int8, Coarsest::Int8);
        int8.filter(|_| suits_int8)
            .unwrap_or(self.dense(rows, weight.columns()))
    }

    /// `None` where a direct convolution is faster. The transforms amplify rounding tenfold, which
    /// bf16 does not bear.
    pub fn winograd(self, channels: usize) -> Option<&'a dyn Gemm> {
        match self.on_matrix_unit() {
            _ if channels < MIN_NARROW_CHANNELS => Some(self.f32()),
            Some(_) => None,
            None => Some(self.int16().unwrap_or(self.f32())),
        }
    }

    /// Scores can be large, and their errors are exponentiated, so they take the more precise of
    /// the two. The values' GEMM is shallow, and gains by bf16 having no scales.
    pub fn attention(self) -> AttentionGemms<'a> {
        AttentionGemms {
            scores: self.narrow().unwrap_or(self.f32()),
            values: self.bf16().or(self.int16()).unwrap_or(self.f32()),
        }
    }
}
