//! The self-check: before a GPU may use a kernel variant, that has to give the CPU's answer on a
//! small problem of the same class.

use std::sync::Arc;

use candle_core::quantized::GgmlDType;

use super::context::GpuContext;
use super::device::Gpu;
use super::kernel::{Gemm, Kernel};
use super::program::GpuProgram;
use super::sizing::{Lowered, lower_for};
use super::target::Target;
use super::variant::GemmVariant;
use super::verdicts::kernel_id;
use crate::error::{Error, Result};
use crate::exec::cpu::Cpu;
use crate::exec::executor::{JobContext, KernelCheck};
use crate::exec::probe::{OpClass, Probe, ProbeClass, RESIDENCY, mismatch};
use crate::ops::Conv;
use crate::plan::{DType, Graph, Instruction};
use crate::weights::Encoding;

/// The quantized weights that are checked ahead of any request: one for each kind of block.
const COMMON_QUANTIZED: [Encoding; 4] = [
    Encoding::Blocks(GgmlDType::Q4_0),
    Encoding::Blocks(GgmlDType::Q4K),
    Encoding::Blocks(GgmlDType::Q6K),
    Encoding::F8E4M3,
];

/// One variant, on one class of problems.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Check {
    kernel: &'static str,
    /// A GEMM's, and otherwise 0.
    stages: usize,
    dtype: DType,
    class: ProbeClass,
}

impl Check {
    /// The check that an instruction needs.
    pub fn of(kernel: &Kernel, instruction: &Instruction, dtype: DType) -> Self {
        let mut views = instruction.operands();
        views.push(instruction.out());
        let mut is_aligned = views.iter().all(|view| view.is_aligned());
        let mut stages = 0;
        let op = match kernel {
            Kernel::Gemm(gemm) => {
                stages = gemm.variant.stages;
                gemm_class(gemm)
            }
            Kernel::Attention(attention) => {
                let head_dim = attention.params.head_dim.get();
                is_aligned &= head_dim.is_multiple_of(8);
                OpClass::Attention {
                    head_dim,
                    keys: attention.variant.checked_keys,
                    is_masked: attention.mask.is_some() || attention.params.causal.get() == 1,
                }
            }
            Kernel::GroupNorm(_) => OpClass::GroupNorm,
            Kernel::Norm(_) => OpClass::Norm,
            Kernel::Rope(rope) => OpClass::Rope(rope.layout),
            Kernel::Elementwise(_) => OpClass::Elementwise,
            Kernel::Copy(_) => OpClass::Copy,
        };
        // One-pass GroupNorm takes some unaligned tensors, and has no other path for them.
        is_aligned |= matches!(kernel, Kernel::GroupNorm(norm) if norm.variant.launches == 1);
        Self {
            kernel: kernel.name(),
            stages,
            dtype,
            class: ProbeClass {
                op,
                is_aligned,
                has_f32: views.iter().any(|view| view.dtype != dtype),
            },
        }
    }

    /// The same problem for another GEMM variant.
    pub fn on(self, variant: &GemmVariant) -> Self {
        Self {
            kernel: variant.kernel,
            stages: variant.stages,
            ..self
        }
    }

    pub fn key(&self) -> String {
        let id = kernel_id(self.kernel, self.dtype);
        format!("{id}/{} {:?}", self.stages, self.class)
    }

    /// `target`, with this variant as the only one of its kind.
    fn only_variant(&self, target: &Target) -> Target {
        let mut only = target.clone();
        let kernel = self.kernel;
        let variants = match self.class.op {
            OpClass::Gemm { .. } => {
                let is_own = |other: &GemmVariant| self.on(other) == *self;
                only.gemm_variants.retain(is_own);
                // A persistent kernel's one workgroup then takes every tile.
                only.busy_workgroups = 1;
                return only;
            }
            OpClass::Attention { .. } => {
                only.attention_variants
                    .retain(|other| other.kernel == kernel);
                return only;
            }
            OpClass::GroupNorm => &mut only.group_norm_variants,
            OpClass::Norm => &mut only.norm_variants,
            OpClass::Rope(_) => &mut only.rope_variants,
            OpClass::Elementwise | OpClass::Copy => return only,
        };
        variants.retain(|other| other.kernel == kernel);
        only
    }
}

fn gemm_class(gemm: &Gemm) -> OpClass {
    let taps = |conv: &Conv| [conv.time.kernel, conv.y.kernel, conv.x.kernel];
    let is_resampled = |conv: &Conv| {
        let axes = [conv.time, conv.y, conv.x];
        axes.iter().any(|axis| axis.upsample || axis.circular)
    };
    OpClass::Gemm {
        encoding: gemm.problem.encoding,
        taps: gemm.conv.map(taps),
        is_resampled: gemm.conv.is_some_and(is_resampled),
        has_lora: gemm.problem.has_lora,
    }
}

/// Every variant of a target, each on the common problems that it takes.
fn every_check(target: &Target, dtype: DType) -> Result<Vec<Check>> {
    let common = ProbeClass::common(dtype.encoding());
    let mut checks = Vec::new();
    let mut add = |kernel, stages, classes: &[ProbeClass], is_own: fn(OpClass) -> bool| {
        for &class in classes.iter().filter(|class| is_own(class.op)) {
            checks.push(Check {
                kernel,
                stages,
                dtype,
                class,
            });
        }
    };
    let quantized = COMMON_QUANTIZED.map(|encoding| {
        ProbeClass::aligned(OpClass::Gemm {
            encoding,
            taps: None,
            is_resampled: false,
            has_lora: false,
        })
    });
    for variant in &target.gemm_variants {
        let mut classes = common.clone();
        classes.extend(&quantized[..if variant.is_8_bit { 4 } else { 1 }]);
        let is_own = |op| matches!(op, OpClass::Gemm { .. });
        add(variant.kernel, variant.stages, &classes, is_own);
    }
    for variant in &target.attention_variants {
        let class = ProbeClass::aligned(OpClass::Attention {
            head_dim: variant.max_head_dim.min(512),
            keys: variant.checked_keys,
            is_masked: false,
        });
        add(variant.kernel, 0, &[class], |_| true);
    }
    for variant in &target.group_norm_variants {
        add(variant.kernel, 0, &common, |op| op == OpClass::GroupNorm);
    }
    for variant in &target.norm_variants {
        add(variant.kernel, 0, &common, |op| op == OpClass::Norm);
    }
    for variant in &target.rope_variants {
        add(variant.kernel, 0, &common, |op| {
            matches!(op, OpClass::Rope(_))
        });
    }
    add(Kernel::ELEMENTWISE, 0, &common, |op| {
        op == OpClass::Elementwise
    });
    add(Kernel::COPY, 0, &common, |op| op == OpClass::Copy);

    let mut taken = Vec::new();
    for check in checks {
        let only = Target {
            verdicts: Arc::default(),
            ..check.only_variant(target)
        };
        if Lowered::new(&only, &Probe::new(check.class)?.graph, dtype).is_ok() {
            taken.push(check);
        }
    }
    Ok(taken)
}

impl<G: Gpu> GpuContext<G> {
    /// Checks the variants that a graph would use. Gives `false` as soon as one fails, since others
    /// are then chosen.
    pub fn check_graph(
        self: &Arc<Self>,
        graph: &Graph,
        dtype: DType,
        job: &JobContext,
    ) -> Result<bool> {
        let target = self.gpu.target();
        let plan = lower_for(target, graph, dtype);
        let mut checked = Vec::new();
        let mut alternatives = Vec::new();
        for instruction in plan.instructions() {
            let kernel = Kernel::select(target, instruction, dtype)?;
            let check = Check::of(&kernel, instruction, dtype);
            if !checked.contains(&check) {
                if !self.check(check, job)? {
                    return Ok(false);
                }
                checked.push(check);
            }
            if let Kernel::Gemm(gemm) = &kernel
                && self.wants_tuning(gemm, job)
            {
                alternatives.extend(gemm.family.iter().map(|variant| check.on(variant)));
            }
        }
        for check in alternatives {
            match self.tuning_step(job, || self.check(check, job)) {
                Ok(Some(false)) => return Ok(false),
                Ok(_) | Err(Error::OutOfMemory { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Checks every variant, and stops early if one loses the device.
    pub fn check_all(self: &Arc<Self>, job: &JobContext) -> Result<Option<Vec<KernelCheck>>> {
        let target = self.gpu.target();
        let mut kernels: Vec<(&str, DType)> = Vec::new();
        for &dtype in target.dtypes {
            for check in every_check(target, dtype)? {
                let is_new = target.verdicts.failure(check.kernel, dtype).is_none();
                if is_new && !self.check(check, job)? && self.gpu.check_alive().is_err() {
                    return Ok(None);
                }
                if !kernels.contains(&(check.kernel, dtype)) {
                    kernels.push((check.kernel, dtype));
                }
            }
        }
        let describe = |(kernel, dtype)| KernelCheck {
            kernel: kernel_id(kernel, dtype),
            failure: target.verdicts.failure(kernel, dtype),
        };
        Ok(Some(kernels.into_iter().map(describe).collect()))
    }

    /// Whether it passes, now or by an earlier verdict.
    pub fn check(self: &Arc<Self>, check: Check, job: &JobContext) -> Result<bool> {
        let verdicts = &self.gpu.target().verdicts;
        if verdicts.failure(check.kernel, check.dtype).is_some() {
            return Ok(false);
        }
        let key = check.key();
        if verdicts.passed(&key).is_some() {
            return Ok(true);
        }
        // A job of its own keeps it out of the request's profile.
        let job = &JobContext::new(job.monitor);
        let probe = Probe::new(check.class)?;
        let expected = probe.run_in_f32(Arc::new(Cpu::new(1, true)?), job)?;
        // A device that is lost already says nothing of this kernel.
        self.gpu.check_alive()?;

        let id = kernel_id(check.kernel, check.dtype);
        let attempt = verdicts.journal.begin_attempt(&id);
        let outcome = self.run_probe(check, &probe, &expected, job);
        let is_lost = self.gpu.check_alive().is_err();
        drop(attempt);
        let failure = match outcome {
            Ok(checksum) => {
                verdicts.record_pass(&key, checksum);
                return Ok(true);
            }
            Err(Error::Device(reason)) if is_lost => verdicts.record_crash(&id, &reason),
            Err(Error::Device(reason)) => verdicts.record_failure(&id, &reason),
            Err(Error::NotFinite { .. }) => verdicts.record_failure(&id, "it overflowed"),
            Err(error) => return Err(error),
        };
        tracing::warn!("{failure}");
        Ok(false)
    }

    /// Gives the checksum of its results. A wrong one is an error.
    fn run_probe(
        self: &Arc<Self>,
        check: Check,
        probe: &Probe,
        expected: &[f32],
        job: &JobContext,
    ) -> Result<u32> {
        let mut only = check.only_variant(self.gpu.target());
        let gemm = only.gemm_variants.first().copied();
        let gemm = gemm.filter(|_| matches!(check.class.op, OpClass::Gemm { .. }));
        let precision = match gemm {
            Some(variant) if variant.is_8_bit => DType::Bf16,
            _ => check.dtype,
        };
        let max_split_k = 1 + usize::from(gemm.is_some_and(|variant| variant.has_split_k));
        let mut checksum = flate2::Crc::new();
        for split_k in 1..=max_split_k {
            only.forced_split_k = Some(split_k);
            let graph = &probe.graph;
            let mut program = GpuProgram::compile(self, &only, graph, check.dtype, RESIDENCY, job)?;
            let found = probe.run(&mut program, job)?;
            if let Some(problem) = mismatch(&found, expected, precision) {
                return Err(Error::Device(problem));
            }
            checksum.update(bytemuck::cast_slice(&found));
        }
        Ok(checksum.sum())
    }
}
