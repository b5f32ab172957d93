//! Checking and timing a device, with no model and no download.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use strum::VariantArray;

use super::job::Job;
use crate::error::{Error, Result};
use crate::exec::candle::CandleDevice;
use crate::exec::cpu::Cpu;
use crate::exec::{
    Executor, ExecutorOptions, Hardware, JobContext, KernelCheck, OpTime, StepCost, cross_check,
};
use crate::models::{SyntheticStep, Workload};
use crate::pipeline::in_range;
use crate::placement::{
    BaseMemory, DeviceInfo, DeviceKind, Machine, MachineOptions, Router, Workloads,
};
use crate::plan::{DType, DryRun, Graph};
use crate::progress::{Monitor, lock};

/// Steps are repeated until they have taken this long, or this often.
const TIMED: Duration = Duration::from_secs(1);
const MAX_STEPS: usize = 20;

/// Checks a device's kernels and times the benchmark workloads on it.
///
/// What it learns is cached, so engines then start without self-checks or autotuning for those
/// workloads.
///
/// ```
/// let checked = rushlight::Doctor::new("cpu").check().wait()?;
/// assert_eq!(checked.failure, None);
/// # Ok::<(), rushlight::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Doctor(MachineOptions);

/// What [`Doctor::check`] finds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceCheck {
    /// The first thing that failed. The device may still run on other kernels.
    pub failure: Option<String>,
    /// Each of a GPU's kernel variants.
    pub kernels: Vec<KernelCheck>,
    /// What a step of each workload that a GPU can run asks of it.
    pub costs: Vec<(Workload, StepCost)>,
}

/// What [`Doctor::time`] measures.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Timing {
    /// The quickest step.
    pub step: Duration,
    /// One step's ops, the slowest first. A GPU is waited for after each, so they add up to more.
    pub ops: Vec<OpTime>,
    /// The flags for the placement that it had, as in [`Fit::args`](crate::Fit::args).
    pub placement: Vec<String>,
}

impl Doctor {
    /// For one device, as [`devices`](crate::devices) names it.
    pub fn new(device: impl Into<String>) -> Self {
        Self(MachineOptions {
            backend: device.into(),
            ..MachineOptions::default()
        })
    }

    /// As [`EngineBuilder::cache_dir`](crate::EngineBuilder::cache_dir).
    pub fn cache_dir(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.executor.cache_dir = Some(folder.into());
        self
    }

    /// As [`EngineBuilder::cublas`](crate::EngineBuilder::cublas).
    pub fn cublas(mut self, cublas: bool) -> Self {
        self.0.executor.cublas = cublas;
        self
    }

    /// Whether NVIDIA's cuBLASLt is installed.
    pub fn finds_cublas() -> bool {
        #[cfg(feature = "cuda")]
        if crate::exec::cuda::cublas_is_installed() {
            return true;
        }
        false
    }

    /// The most FLOP/s that this many of the CPU's threads reach in each arithmetic that they have,
    /// such as `f32` and `int8`. It takes about a second.
    pub fn cpu_peaks(threads: usize) -> Result<Vec<(&'static str, f64)>> {
        Ok(Cpu::new(in_range("threads", threads, 1..=1024)?, false)?.gemm_peaks())
    }

    /// The FLOPs of one step of a workload.
    pub fn flops(workload: Workload) -> Result<f64> {
        Ok(graph_of(workload)?.flops())
    }

    /// Runs every kernel variant that has no verdict yet against the CPU's answer. The CPU itself
    /// is compared with candle.
    pub fn check(&self) -> Job<DeviceCheck> {
        let options = self.0.clone();
        Job::on_new_thread(move |monitor| check(&options, monitor))
    }

    /// The same after forgetting the device's verdicts and timings. A kernel that has crashed the
    /// process is run again.
    pub fn recheck(&self) -> Job<DeviceCheck> {
        let mut forgetful = self.clone();
        forgetful.0.executor.recheck = true;
        forgetful.check()
    }

    /// Autotunes for a workload with no limit, and times its steps.
    pub fn time(&self, workload: Workload) -> Job<Timing> {
        let mut options = self.0.clone();
        Job::on_new_thread(move |monitor| {
            let step = SyntheticStep::new(workload, true)?;
            options.executor.autotune = Some(Duration::MAX);
            let mut timing = time(&options, &step, monitor)?;
            if timing.ops.is_empty() {
                options.executor.profiled = true;
                timing.ops = time(&options, &step, monitor)?.ops;
            }
            Ok(timing)
        })
    }
}

fn machine(options: &MachineOptions) -> Result<Machine> {
    Machine::new(options, DeviceInfo::cpu().cores)
}

fn graph_of(workload: Workload) -> Result<Arc<Graph>> {
    let dry_run = DryRun::default();
    SyntheticStep::new(workload, false)?.bound(&dry_run, |step| step())?;
    let mut phases = dry_run.into_workload().phases.into_iter();
    let graph = phases.find_map(|mut phase| phase.graphs.pop());
    graph.ok_or_else(|| Error::Shape(format!("{workload} has no graph")))
}

fn check(options: &MachineOptions, monitor: &Monitor) -> Result<DeviceCheck> {
    let machine = machine(options)?;
    let job = &JobContext::new(monitor);
    let kernels = machine.check_every_kernel(job)?;
    let mut failure = kernels.iter().find_map(|kernel| kernel.failure.clone());
    if kernels.is_empty() {
        let exact: Arc<dyn Executor> = Arc::new(Cpu::new(1, true)?);
        let own = machine.main_executor()?;
        failure = if machine.main_device().kind == DeviceKind::Cpu {
            let candle =
                CandleDevice(candle_core::Device::Cpu).start(&ExecutorOptions::default())?;
            let in_f32 = cross_check(&exact, &candle, DType::F32, job)?;
            in_f32.or(cross_check(&own, &candle, DType::Bf16, job)?)
        } else {
            cross_check(&own, &exact, DType::F32, job)?
        };
    }
    let mut costs = Vec::new();
    for &workload in Workload::VARIANTS.iter().filter(|_| !kernels.is_empty()) {
        monitor.check()?;
        let cost = machine.main_sizing().step_cost(&*graph_of(workload)?);
        costs.extend(cost.map(|cost| (workload, cost)));
    }
    Ok(DeviceCheck {
        failure,
        kernels,
        costs,
    })
}

fn time(options: &MachineOptions, step: &SyntheticStep, monitor: &Monitor) -> Result<Timing> {
    let machine = machine(options)?;
    let workloads = Workloads::new(|runtime| step.bound(runtime, |step| step()));
    let router = Router::new(&machine, &workloads, BaseMemory::held(0), monitor)?;
    step.bound(&router, |step| {
        // The first step compiles, uploads and tunes.
        step()?;
        let mut quickest = Duration::MAX;
        let started = Instant::now();
        for _ in 0..MAX_STEPS {
            *lock(&router.job.profile) = Default::default();
            let step_started = Instant::now();
            step()?;
            quickest = quickest.min(step_started.elapsed());
            if started.elapsed() > TIMED {
                break;
            }
        }
        let report = router.report();
        Ok(Timing {
            step: quickest,
            ops: report.ops,
            placement: report.fit.args,
        })
    })
}
