//! Choosing an instruction set, and each op's kernel within it.

use super::arithmetic::Arithmetic;
use super::attention::{AttentionInputs, KeyBlocks};
use super::gemm::{Gemm, Gemms, SetVisitor, self_check, visit_sets};
use super::matrix::MatrixMut;
use super::memory::{Buffer, Matrix};
use super::simd::Simd;
use super::workers::Workers;
use super::{attention, conv, epilogue, linear, norm, rope, winograd};
use crate::error::{Error, Result};
use crate::ops::Op;
use crate::plan::View;

/// Names an instruction set to use in place of the fastest.
const CHOICE_VARIABLE: &str = "RUSHLIGHT_CPU";

/// What kernels need beside their operands.
pub(super) struct KernelContext<'a> {
    pub workers: Workers<'a>,
    /// Memory that the threads fill together.
    pub workspace: &'a mut Buffer,
    pub adapter_strengths: &'a [f32],
    pub arithmetic: Arithmetic<'a>,
}

/// What an op takes of [`KernelContext::workspace`], in elements.
pub(super) fn workspace_len(
    arithmetic: Arithmetic,
    op: &Op<View>,
    out: &View,
    threads: usize,
) -> usize {
    match op {
        Op::Linear { layer, .. } => {
            let layout = arithmetic.linear(out.rows(), &layer.weight).layout();
            linear::workspace_len(layout, out.rows(), &layer.weight, threads)
        }
        Op::Conv { x, layer, .. } if winograd::supports(&x.dims, layer) => {
            let len =
                |gemm: &dyn Gemm| winograd::workspace_len(gemm.layout(), &x.dims, layer, threads);
            arithmetic.winograd(x.width()).map_or(0, len)
        }
        Op::Attention {
            query, key, config, ..
        } => {
            KeyBlocks::new(arithmetic.attention(), &query.dims, &key.dims, *config).workspace_len()
        }
        _ => 0,
    }
}

/// The kernels, compiled for one instruction set.
pub(super) trait Kernels: Send + Sync {
    fn run(&self, context: &mut KernelContext, op: Op<Matrix>, out: MatrixMut) -> Result<()>;

    fn self_check(&self, gemms: &Gemms) -> Result<(), String>;
}

impl<S: Simd> Kernels for S {
    fn self_check(&self, gemms: &Gemms) -> Result<(), String> {
        self_check(*self, gemms)
    }

    fn run(&self, context: &mut KernelContext, op: Op<Matrix>, out: MatrixMut) -> Result<()> {
        let simd = *self;
        let workers = &mut context.workers;
        match op {
            Op::Linear { x, layer, epilogue } => {
                linear::linear(simd, context, x, &layer, &epilogue, out)
            }
            Op::Conv { x, layer, epilogue } => {
                let input = conv::ConvInput::new(x, &layer, context.adapter_strengths)?;
                match context.arithmetic.winograd(x.width()) {
                    Some(gemm) if winograd::supports(x.dims, &layer) => {
                        winograd::conv(simd, context, gemm, input, &epilogue, out)
                    }
                    _ => conv::conv(simd, context, input, &epilogue, out),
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
                attention::attention(simd, context, inputs, config, out)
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
                activation,
            } => norm::norm(simd, workers, x, &layer, modulation, activation, out),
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
    pub gemms: Gemms,
}

impl SetVisitor for Vec<InstructionSet> {
    fn visit<S: Simd>(&mut self, name: &'static str, simd: S, gemms: Gemms) {
        self.push(InstructionSet {
            name,
            kernels: Box::new(simd),
            gemms,
        });
    }

    #[cfg(target_arch = "x86_64")]
    fn wants_amx(&self) -> bool {
        matches!(&*named_set(), "" | "amx")
    }
}

fn named_set() -> String {
    std::env::var(CHOICE_VARIABLE).unwrap_or_default()
}

impl InstructionSet {
    /// Those that this CPU has, the fastest first.
    pub fn available() -> Vec<Self> {
        let mut sets = Vec::new();
        visit_sets(&mut sets);
        sets
    }

    /// The fastest that passes its self-check, unless the user has named one.
    pub fn chosen() -> Result<Self> {
        let sets = Self::available();
        let names = Vec::from_iter(sets.iter().map(|set| set.name)).join(", ");
        let name = named_set();
        let mut problem = format!("this CPU has no \"{name}\", only {names}");
        for set in sets
            .into_iter()
            .filter(|set| name.is_empty() || set.name == name)
        {
            match set.kernels.self_check(&set.gemms) {
                Ok(()) => return Ok(set),
                Err(wrong) => problem = format!("{} fails its self-check: {wrong}", set.name),
            }
            tracing::warn!("{problem}");
        }
        Err(Error::setting(CHOICE_VARIABLE, problem))
    }
}

/// The name of the instruction set that the kernels use on this CPU.
pub(crate) fn instruction_set() -> &'static str {
    InstructionSet::chosen().map_or("no instruction set", |set| set.name)
}
