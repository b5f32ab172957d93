//! The table of operations on CUDA: on a card if there is one, and otherwise on the host's model of one.

#[path = "../../../tests/cuda_host/model.rs"]
mod model;

use std::process::Command;

/// The driver's library is chosen when a process starts, so the table runs in one of its own.
#[test]
fn the_table_passes() {
    let mut tests = Command::new(std::env::current_exe().unwrap());
    tests.arg("exec::tests::").env(crate::exec::tests::ON_CUDA, "1");
    if !super::cards().is_ok_and(|mut cards| cards.next().is_some_and(|card| card.is_ok())) {
        model::use_model(&mut tests, "");
    }
    let output = tests.output().unwrap();
    assert!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}
