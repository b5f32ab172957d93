//! The same tests on the GPU executors. A driver's library is chosen when a process starts, so they
//! run in one of their own.

#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
#[path = "../../../tests/cuda_emulator/launcher.rs"]
mod launcher;

use std::process::Command;
use std::sync::Arc;

use super::subjects::{COMPARED_ON, Subject, TEST_ON};
use crate::error::Result;
use crate::exec::ExecutorOptions;
use crate::exec::gpu::Verdicts;
use crate::plan::DType;

pub(super) fn subjects(name: &str) -> Result<Vec<Subject>> {
    match name {
        #[cfg(feature = "cuda")]
        "cuda" => cuda_subjects(),
        #[cfg(feature = "wgpu")]
        "vulkan" | "vulkan-int8" => wgpu_subjects(name == "vulkan-int8"),
        _ => panic!("{TEST_ON} is {name}"),
    }
}

fn options() -> ExecutorOptions {
    ExecutorOptions {
        autotune: Some(std::time::Duration::ZERO),
        ..ExecutorOptions::default()
    }
}

#[cfg(feature = "cuda")]
fn cuda_subjects() -> Result<Vec<Subject>> {
    use crate::exec::cuda::{CudaDevice, CudaHost};

    let device = CudaDevice::open(&CudaHost::new(0))?;
    let mut target = device.target(&options());
    target.verdicts = Arc::new(Verdicts::trusting());
    // Each buffer then ends at one of the emulator's guard pages.
    target.round_buffer = |bytes| bytes;
    target.max_slab_bytes = 0;
    let mut subjects = Vec::new();
    while let [dtype, wider @ ..] = target.dtypes {
        let executor = device.start_with(target.clone(), &options())?;
        subjects.push(Subject::new(format!("CUDA in {dtype}"), executor, *dtype));
        target.dtypes = wider;
    }
    Ok(subjects)
}

/// The first Vulkan adapter: with every variant that it has, with nothing optional, and with low
/// limits. Or else with int8 dot products, which every adapter can at least emulate.
#[cfg(feature = "wgpu")]
fn wgpu_subjects(is_int8: bool) -> Result<Vec<Subject>> {
    use crate::exec::wgpu::{Capabilities, adapters};

    let adapters = adapters(wgpu::Backend::Vulkan)?;
    let subject = |name: &str, capabilities: Capabilities, precision| -> Result<Subject> {
        let target = capabilities.target(Arc::new(Verdicts::trusting()));
        let executor = adapters[0].start_with(capabilities, target, &options())?;
        Ok(Subject::new(name, executor, precision))
    };
    let best = Capabilities {
        int8_dot: false,
        ..adapters[0].capabilities(&options())
    };
    let baseline = Capabilities {
        f16: false,
        subgroups: false,
        cooperative_matrices: None,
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
    let int8 = Capabilities {
        int8_dot: true,
        exact: false,
        ..baseline
    };
    if is_int8 {
        return Ok(vec![subject("wgpu in int8", int8, DType::Bf16)?]);
    }
    let narrowest = if best.f16 { DType::F16 } else { DType::F32 };
    Ok(vec![
        subject("wgpu at its best", best, narrowest)?,
        subject("wgpu's baseline", baseline, DType::F32)?,
        subject("wgpu with low limits", limited, DType::F32)?,
    ])
}

/// The tests in this folder that have one of `filters` in their names.
fn tests_on(name: &str, filters: &[&str]) -> Command {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    tests
        .args(
            filters
                .iter()
                .map(|filter| format!("exec::tests::{filter}")),
        )
        .args(["--skip", "gpus::", "--show-output"])
        .env(TEST_ON, name);
    tests
}

/// A filter that matches nothing would pass too, so this counts the tests that had each subject.
#[track_caller]
fn assert_pass(tests: &mut Command, subjects: &[&str], at_least: usize) {
    let output = tests.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stdout}{stderr}");
    for subject in subjects {
        let count = stdout
            .matches(&format!("{COMPARED_ON} {subject}\n"))
            .count();
        assert!(
            count >= at_least,
            "only {count} tests ran on {subject}: {stdout}"
        );
    }
}

#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
#[test]
fn every_test_passes_on_the_cuda_emulator() {
    let subjects = ["CUDA in f16", "CUDA in bf16", "CUDA in f32"];
    assert_pass(
        launcher::use_emulator(&mut tests_on("cuda", &[""]), ""),
        &subjects,
        20,
    );
}

#[cfg(all(feature = "cuda", target_os = "linux", target_arch = "x86_64"))]
#[test]
fn the_other_generations_kernels_pass_on_the_cuda_emulator() {
    let aligned = ["ops::aligned_linear", "ops::aligned_conv"];
    for (quirk, filters) in [
        ("sm=75", &aligned[..]),
        ("sm=89", &["ops::fp8"]),
        ("sm=90", &[aligned[0], aligned[1], "ops::aligned_attention"]),
    ] {
        let mut tests = tests_on("cuda", filters);
        assert_pass(
            launcher::use_emulator(&mut tests, quirk),
            &["CUDA in f16"],
            filters.len(),
        );
    }
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn every_test_passes_on_an_nvidia_gpu() {
    assert_pass(
        &mut tests_on("cuda", &[""]),
        &["CUDA in f16", "CUDA in f32"],
        20,
    );
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a Vulkan adapter"]
fn every_test_passes_on_vulkan() {
    let subjects = [
        "wgpu at its best",
        "wgpu's baseline",
        "wgpu with low limits",
    ];
    assert_pass(&mut tests_on("vulkan", &[""]), &subjects, 20);
    assert_pass(
        &mut tests_on("vulkan-int8", &["ops::every_encoding"]),
        &["wgpu in int8"],
        1,
    );
}
