//! Running a test's process on the emulator, which stands in for NVIDIA's driver.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

const BUILD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_emulator/build.sh");

/// The folder of an up-to-date `libcuda.so`.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::current_exe()
        .unwrap()
        .with_file_name("cuda-emulator");
    assert!(Command::new(BUILD).arg(&folder).status().unwrap().success());
    folder
});

/// `quirks` are the words that `driver.cpp` lists, and `cublas` if that is to be installed.
pub fn use_emulator<'a>(command: &'a mut Command, quirks: &str) -> &'a mut Command {
    let cublas = quirks.contains("cublas").then(|| FOLDER.join("cublas"));
    let folders = std::env::join_paths([FOLDER.clone()].into_iter().chain(cublas));
    command
        .env("LD_LIBRARY_PATH", folders.unwrap())
        .env("CUDA_EMULATOR", quirks)
}
