//! The executors that are tested.

use std::sync::Arc;

use crate::error::Result;
use crate::exec::candle::{CandleDevice, CandleSizing};
use crate::exec::cpu::Cpu;
use crate::exec::{Executor, ExecutorOptions};
use crate::plan::DType;

/// Set in a process that is to test CUDA, and nothing else.
#[cfg(feature = "cuda")]
pub(in crate::exec) const ON_CUDA: &str = "RUSHLIGHT_TEST_ON_CUDA";
/// What a test prints before the name of each of its subjects.
pub(in crate::exec) const COMPARED_ON: &str = "compared on";

pub(super) struct Subject {
    pub name: String,
    pub executor: Arc<dyn Executor>,
    /// The compute dtype that it starts in.
    pub dtype: DType,
}

impl Subject {
    fn new(name: impl Into<String>, executor: Arc<dyn Executor>, dtype: DType) -> Self {
        let name = name.into();
        println!("{COMPARED_ON} {name}");
        Self {
            name,
            executor,
            dtype,
        }
    }

    /// The largest relative error of rounding to its dtype, if that is narrower than f32.
    pub fn rounding(&self) -> f32 {
        match self.dtype {
            DType::F16 => 0.5f32.powi(11),
            DType::Bf16 => 0.5f32.powi(8),
            DType::F32 => 0.0,
        }
    }
}

pub(super) fn subjects() -> Result<Vec<Subject>> {
    #[cfg(feature = "cuda")]
    if std::env::var_os(ON_CUDA).is_some() {
        return cuda_subjects();
    }
    let mut subjects = candle_subjects();
    for (name, cpu) in Cpu::of_every_kind(3)? {
        subjects.push(Subject::new(name, Arc::new(cpu), DType::F32));
    }
    #[cfg(feature = "wgpu")]
    subjects.extend(wgpu_subjects()?);
    Ok(subjects)
}

/// As it runs on a CPU but with many chunks, and in the dtypes that it has on a GPU.
fn candle_subjects() -> Vec<Subject> {
    let device = CandleDevice(candle_core::Device::Cpu);
    let mut chunked = CandleSizing::new(false, ExecutorOptions::default());
    chunked.chunk_elements = 20_000;
    let narrow = CandleSizing::new(true, ExecutorOptions::default());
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

#[cfg(feature = "cuda")]
fn cuda_subjects() -> Result<Vec<Subject>> {
    use crate::exec::cuda::{CudaDevice, CudaHost};

    let device = CudaDevice::open(&CudaHost::new(0))?;
    let mut target = device.target(ExecutorOptions::default());
    let mut subjects = Vec::new();
    while let [dtype, wider @ ..] = target.dtypes {
        let executor = device.start_with(target.clone(), false)?;
        subjects.push(Subject::new(format!("CUDA in {dtype}"), executor, *dtype));
        target.dtypes = wider;
    }
    Ok(subjects)
}

/// The first Vulkan adapter, if there is one: with every variant that it has, with nothing
/// optional, and with low limits.
#[cfg(feature = "wgpu")]
fn wgpu_subjects() -> Result<Vec<Subject>> {
    use crate::exec::wgpu::{Capabilities, adapters};

    let Ok(adapters) = adapters(wgpu::Backend::Vulkan) else {
        let is_needed = std::env::var_os("RUSHLIGHT_TEST_NEEDS_VULKAN").is_some();
        assert!(!is_needed, "there is no Vulkan adapter");
        return Ok(Vec::new());
    };
    let options = ExecutorOptions {
        cooperative_matrices: true,
        ..ExecutorOptions::default()
    };
    let best = adapters[0].capabilities(options);
    let baseline = Capabilities {
        f16: false,
        subgroups: false,
        cooperative_matrices: false,
        exact: true,
        ..best
    };
    let limited = Capabilities {
        max_binding_bytes: 1 << 20,
        max_buffer_bytes: 3 << 20,
        max_workgroups: 300,
        software: false,
        ..baseline
    };
    let subject = |name: &str, capabilities: Capabilities| -> Result<Subject> {
        let executor = adapters[0].start_with(capabilities, false)?;
        Ok(Subject::new(
            name,
            executor,
            capabilities.target().dtypes[0],
        ))
    };
    Ok(vec![
        subject("wgpu at its best", best)?,
        subject("wgpu's baseline", baseline)?,
        subject("wgpu with low limits", limited)?,
    ])
}
