//! The executors that are tested.

use std::sync::Arc;

use crate::error::Result;
use crate::exec::candle::{CandleDevice, CandleSizing};
use crate::exec::cpu::Cpu;
use crate::exec::{Executor, ExecutorOptions};
use crate::plan::DType;

/// Names the GPU executors that a process is to test, in place of those on the CPU.
pub(super) const TEST_ON: &str = "RUSHLIGHT_TEST_ON";
/// What a test prints before the name of each of its subjects.
pub(super) const COMPARED_ON: &str = "compared on";

pub(super) struct Subject {
    pub name: String,
    pub executor: Arc<dyn Executor>,
    rounding: f32,
    pub on_one_thread: Option<Arc<dyn Executor>>,
}

impl Subject {
    /// `precision` is the compute dtype that it starts in, or bf16 if its GEMMs have eight bits.
    pub fn new(name: impl Into<String>, executor: Arc<dyn Executor>, precision: DType) -> Self {
        let name = name.into();
        println!("{COMPARED_ON} {name}");
        Self {
            name,
            executor,
            rounding: precision.rounding(),
            on_one_thread: None,
        }
    }

    pub fn rounding(&self) -> f32 {
        self.rounding
    }
}

pub(super) fn subjects() -> Result<Vec<Subject>> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let Ok(name) = std::env::var(TEST_ON) {
        return super::gpus::subjects(&name);
    }
    let mut subjects = candle_subjects();
    subjects.extend(cpu_subjects(true)?);
    Ok(subjects)
}

/// The same, and the CPU's narrow arithmetic.
pub(super) fn subjects_of_every_precision() -> Result<Vec<Subject>> {
    let mut subjects = subjects()?;
    if std::env::var_os(TEST_ON).is_none() {
        subjects.extend(cpu_subjects(false)?);
    }
    Ok(subjects)
}

fn cpu_subjects(is_exact: bool) -> Result<Vec<Subject>> {
    let mut subjects = Vec::new();
    for (name, cpu) in Cpu::of_every_kind(3, is_exact)? {
        let rounding = cpu.rounding();
        let name = if is_exact {
            format!("{name} in f32")
        } else {
            name.into()
        };
        subjects.push(Subject {
            rounding,
            ..Subject::new(name, Arc::new(cpu), DType::F32)
        });
    }
    let (_, cpu) = Cpu::of_every_kind(1, is_exact)?.swap_remove(0);
    subjects[0].on_one_thread = Some(Arc::new(cpu));
    Ok(subjects)
}

/// As it runs on a CPU but with many chunks, and in the dtypes that it has on a GPU.
fn candle_subjects() -> Vec<Subject> {
    let device = CandleDevice(candle_core::Device::Cpu);
    let mut chunked = CandleSizing::new(false, &ExecutorOptions::default());
    chunked.chunk_elements = 20_000;
    let narrow = CandleSizing::new(true, &ExecutorOptions::default());
    vec![
        Subject::new(
            "candle in small chunks",
            device.start_with(chunked, false),
            DType::F32,
        ),
        Subject::new(
            "candle in f16",
            device.start_with(narrow, false),
            DType::F16,
        ),
    ]
}
