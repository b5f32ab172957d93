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
    /// The compute dtype that it starts in, or bf16 if its GEMMs have eight bits.
    precision: DType,
}

impl Subject {
    pub fn new(name: impl Into<String>, executor: Arc<dyn Executor>, precision: DType) -> Self {
        let name = name.into();
        println!("{COMPARED_ON} {name}");
        Self {
            name,
            executor,
            precision,
        }
    }

    pub fn rounding(&self) -> f32 {
        self.precision.rounding()
    }
}

pub(super) fn subjects() -> Result<Vec<Subject>> {
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    if let Ok(name) = std::env::var(TEST_ON) {
        return super::gpus::subjects(&name);
    }
    let mut subjects = candle_subjects();
    for (name, cpu) in Cpu::of_every_kind(3, true)? {
        subjects.push(Subject::new(name, Arc::new(cpu), DType::F32));
    }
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
