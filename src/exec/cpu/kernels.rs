//! Choosing an instruction set, and each op's kernel within it.

use super::attention::AttentionInputs;
use super::memory::{Buffer, Matrix, MatrixMut};
use super::simd::{self, Simd};
use super::workers::Workers;
use super::{attention, conv, epilogue, linear, norm, rope, winograd};
use crate::error::Result;
use crate::ops::Op;

/// What kernels need beside their operands.
pub(super) struct KernelContext<'a> {
    pub workers: Workers<'a>,
    /// Memory that the threads fill together.
    pub workspace: &'a mut Buffer,
    pub adapter_strengths: &'a [f32],
}

/// The kernels, compiled for one instruction set.
pub(super) trait Kernels: Send + Sync {
    fn run(&self, context: &mut KernelContext, op: Op<Matrix>, out: MatrixMut) -> Result<()>;
}

impl<S: Simd> Kernels for S {
    fn run(&self, context: &mut KernelContext, op: Op<Matrix>, out: MatrixMut) -> Result<()> {
        let simd = *self;
        let workers = &mut context.workers;
        let strengths = context.adapter_strengths;
        match op {
            Op::Linear { x, layer, epilogue } => {
                linear::linear(simd, workers, x, &layer, strengths, &epilogue, out)
            }
            Op::Conv { x, layer, epilogue } => {
                let input = conv::ConvInput::new(x, &layer, strengths)?;
                if winograd::supports(x.dims, &layer) {
                    winograd::conv(simd, workers, context.workspace, input, &epilogue, out)
                } else {
                    conv::conv(simd, workers, input, &epilogue, out)
                }
            }
            Op::Attention {
                query,
                key,
                value,
                mask,
                config,
            } => {
                let inputs = AttentionInputs {
                    query,
                    key,
                    value,
                    mask,
                };
                attention::attention(simd, workers, inputs, config, out)
            }
            Op::GroupNorm {
                x,
                layer,
                activation,
            } => norm::group_norm(simd, workers, x, &layer, activation, out),
            Op::Norm {
                x,
                layer,
                modulation,
            } => norm::norm(simd, workers, x, &layer, modulation, out),
            Op::Rope { x, table, layout } => rope::rope(simd, workers, x, table, layout, out),
            Op::Elementwise { x, epilogue } => {
                epilogue::elementwise(simd, workers, x, &epilogue, out)
            }
        }
    }
}

pub(super) struct InstructionSet {
    pub name: &'static str,
    pub kernels: Box<dyn Kernels>,
}

impl InstructionSet {
    pub fn new(name: &'static str, kernels: impl Simd) -> Self {
        Self {
            name,
            kernels: Box::new(kernels),
        }
    }

    /// Those that this CPU has, the fastest first.
    pub fn available() -> Vec<Self> {
        let portable: simd::Portable = simd::Portable;
        let sets = [
            #[cfg(target_arch = "x86_64")]
            simd::Avx512::detect().map(|set| Self::new("AVX-512", set)),
            #[cfg(target_arch = "x86_64")]
            simd::Avx2::detect().map(|set| Self::new("AVX2", set)),
            Some(Self::new("portable", portable)),
        ];
        sets.into_iter().flatten().collect()
    }
}

/// The name of the instruction set that the kernels use on this CPU.
pub(crate) fn instruction_set() -> &'static str {
    InstructionSet::available()[0].name
}
