//! The executors' tests on CUDA: on a GPU if there is one, and otherwise on the emulator.

#[path = "../../../tests/cuda_emulator/launcher.rs"]
mod launcher;

use std::process::Command;

use crate::exec::tests::{COMPARED_ON, ON_CUDA};

/// The driver's library is chosen when a process starts, so they run in one of their own.
#[test]
fn every_executor_test_passes() {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    tests
        .args(["exec::tests::", "--show-output"])
        .env(ON_CUDA, "1");
    let has_gpu = super::devices().is_ok_and(|mut devices| devices.any(|device| device.is_ok()));
    if !has_gpu {
        launcher::use_emulator(&mut tests, "");
    }
    let output = tests.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stdout}{stderr}");
    // A filter that matches nothing would pass too.
    for dtype in ["f16", "bf16", "f32"] {
        let count = stdout
            .matches(&format!("{COMPARED_ON} CUDA in {dtype}\n"))
            .count();
        assert!(count >= 15, "only {count} tests ran in {dtype}: {stdout}");
    }
}
