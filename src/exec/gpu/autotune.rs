//! Timing a GEMM's tile shapes and stages on the GPU itself.
//!
//! Only variants that gave the same bytes in their self-checks are interchanged, so neither the
//! timings nor their cache can change a picture.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::GpuContext;
use super::device::Gpu;
use super::kernel::Gemm;
use super::program::GpuProgram;
use super::self_check::Check;
use super::slicer::LaunchList;
use super::target::Target;
use super::variant::GemmVariant;
use crate::error::{Error, Result};
use crate::exec::executor::JobContext;
use crate::exec::probe::RESIDENCY;
use crate::ops::{Epilogue, Linear, Ops};
use crate::pace::Scheduling;
use crate::plan::{Module, Tracer, View};
use crate::progress::lock;
use crate::weights::{Bytes, Encoding, Weight};

/// A smaller GEMM takes about as long as its launch.
const MIN_FLOPS: f64 = 5e7;
/// Launches are repeated until they take this long, of which the wait for them is a small part.
const TIMED: Duration = Duration::from_millis(1);
const MAX_REPEATS: usize = 32;
const SPEED_KEY: &str = "speed";

/// A costly epilogue favours the kernels that overlap it with the next tile.
fn epilogue_key(epilogue: &Epilogue<View>) -> String {
    let operands = epilogue.gate.iter().chain(&epilogue.residual).count();
    format!("{:?} and {operands} operands", epilogue.activation)
}

fn tuning_key(gemm: &Gemm) -> String {
    let problem = &gemm.problem;
    format!(
        "tuned {} {} {}x{}x{} in {} taps by {}, then {}",
        gemm.variant.family,
        problem.dtype,
        problem.rows,
        problem.columns,
        problem.depth,
        gemm.params.taps.get(),
        problem.encoding,
        epilogue_key(gemm.epilogue),
    )
}

/// The shorter of two runs, since the first may bring in the code.
fn better_of_two(mut run: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut least = Duration::MAX;
    for _ in 0..2 {
        let started = Instant::now();
        run()?;
        least = least.min(started.elapsed());
    }
    Ok(least)
}

impl Target {
    /// The variants that are known to give the same bytes as the one that `check` is for.
    fn equivalents(&self, gemm: &Gemm, check: Check) -> Vec<GemmVariant> {
        let checksum = |check: Check| self.verdicts.passed(&check.key());
        let own = checksum(check);
        let mut variants = gemm.family.clone();
        variants.retain(|variant| own.is_some() && checksum(check.on(variant)) == own);
        variants
    }

    /// The variant that was the fastest for this shape, if it has been timed.
    pub(super) fn tuned(&self, gemm: &Gemm, check: Check) -> Option<GemmVariant> {
        let name = self.verdicts.journal.get(&tuning_key(gemm))?;
        let mut variants = self.equivalents(gemm, check).into_iter();
        variants.find(|variant| variant.name() == name)
    }

    /// Its FLOP/s in a large GEMM, if that has been measured.
    pub(super) fn measured_speed(&self) -> Option<f64> {
        self.verdicts.journal.get(SPEED_KEY)?.parse().ok()
    }
}

impl<G: Gpu> GpuContext<G> {
    /// Never within a frame budget, nor when graphics come first.
    fn may_tune(&self, job: &JobContext) -> bool {
        !job.monitor.is_paced()
            && *lock(&self.scheduling) != Scheduling::GraphicsFirst
            && *lock(&job.tuning_time) < self.tuning_limit
    }

    pub fn wants_tuning(&self, gemm: &Gemm, job: &JobContext) -> bool {
        let journal = &self.gpu.target().verdicts.journal;
        gemm.family.len() > 1
            && gemm.flops() >= MIN_FLOPS
            && self.may_tune(job)
            && journal.get(&tuning_key(gemm)).is_none()
    }

    /// Does some work in the job's time for tuning, or gives `None` if that is used up.
    pub fn tuning_step<T>(
        &self,
        job: &JobContext,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<Option<T>> {
        if !self.may_tune(job) {
            return Ok(None);
        }
        let started = Instant::now();
        let result = work();
        *lock(&job.tuning_time) += started.elapsed();
        result.map(Some)
    }

    /// Times a GEMM's variants on its own buffers, which hold nothing yet, and records the fastest.
    /// It records nothing until all have been checked and timed.
    pub fn tune(
        &self,
        gemm: &Gemm,
        check: Check,
        job: &JobContext,
        build: impl Fn(GemmVariant) -> Result<Vec<G::Launch>>,
    ) -> Result<()> {
        let target = self.gpu.target();
        let is_checked = |variant| target.verdicts.passed(&check.on(variant).key()).is_some();
        if !self.wants_tuning(gemm, job) || !gemm.family.iter().all(is_checked) {
            return Ok(());
        }
        let variants = target.equivalents(gemm, check);
        let mut times = Vec::new();
        for &variant in &variants {
            let time = || match variants.len() {
                1 => Ok(Duration::ZERO),
                _ => self.time(job, || build(variant)),
            };
            let Some(time) = self.tuning_step(job, time)? else {
                return Ok(());
            };
            times.push((time, variant.name()));
        }
        if let Some((_, fastest)) = times.into_iter().min() {
            let key = tuning_key(gemm);
            tracing::debug!("{key}: {fastest}");
            target.verdicts.journal.put(key, fastest);
        }
        Ok(())
    }

    /// The least time of some launches.
    fn time(
        &self,
        job: &JobContext,
        build: impl Fn() -> Result<Vec<G::Launch>>,
    ) -> Result<Duration> {
        let mut list = LaunchList::<G>::default();
        list.extend(0, build()?);
        let once = self.time_list(&mut list, job)?;
        let repeats = (TIMED.div_duration_f64(once) as usize).clamp(1, MAX_REPEATS);
        if repeats == 1 {
            return Ok(once);
        }
        for _ in 1..repeats {
            list.extend(0, build()?);
        }
        // Launched one by one, short kernels would all take as long as the host does.
        let time = match self.gpu.capture(&list.launches)? {
            Some(graph) => {
                better_of_two(|| self.gpu.replay(&graph).and_then(|()| self.gpu.wait()))?
            }
            None => self.time_list(&mut list, job)?,
        };
        Ok(time / repeats as u32)
    }

    pub fn time_list(&self, list: &mut LaunchList<G>, job: &JobContext) -> Result<Duration> {
        let count = list.launches.len();
        better_of_two(|| list.run(&self.gpu, &self.slicer, job.monitor, 0..count, &mut None))
    }

    /// Measures [`Target::measured_speed`] on ever larger GEMMs, until they take long enough or
    /// pass the budget.
    pub fn measure_speed(self: &Arc<Self>, job: &JobContext) -> Result<()> {
        let target = self.gpu.target();
        if target.measured_speed().is_some() {
            return Ok(());
        }
        let job = &JobContext::new(job.monitor);
        *lock(&job.tuning_time) = Duration::MAX;
        let mut speed = None;
        for side in [128, 256, 512, 1024, 2048] {
            let (flops, time) = match self.time_square_gemms(side, job) {
                Err(Error::OutOfMemory { .. }) => break,
                timed => timed?,
            };
            speed = Some(flops / time.as_secs_f64());
            if time > 10 * TIMED {
                break;
            }
        }
        if let Some(speed) = speed {
            let journal = &target.verdicts.journal;
            journal.put(SPEED_KEY.into(), format!("{speed:.3e}"));
        }
        Ok(())
    }

    /// The FLOPs and the time of a chain of them.
    fn time_square_gemms(
        self: &Arc<Self>,
        side: usize,
        job: &JobContext,
    ) -> Result<(f64, Duration)> {
        const LAYERS: usize = 8;
        let zeros = Bytes::from_buffer(vec![0; Encoding::F16.byte_len(side * side)]);
        let layer = Linear {
            weight: Weight::new("speed", &[side, side], Encoding::F16, zeros),
            bias: None,
        };
        let tracer = Tracer::new(Module::DENOISER);
        let mut x = tracer.input(&[side, side]);
        for _ in 0..LAYERS {
            x = x.linear(&layer)?;
        }
        tracer.end_entry_point(&[&x]);
        let graph = Arc::new(tracer.finish()?);

        let target = self.gpu.target();
        let dtype = loop {
            let dtype = target.working_dtypes(&graph)?[0];
            if self.check_graph(&graph, dtype, job)? {
                break dtype;
            }
        };
        let mut program = GpuProgram::compile(self, target, &graph, dtype, RESIDENCY, job)?;
        let flops = 2.0 * LAYERS as f64 * (side as f64).powi(3);
        Ok((flops, program.time_step(job)?))
    }
}
