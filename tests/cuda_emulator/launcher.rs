//! Running a test's process on the emulator, which stands in for NVIDIA's driver.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

const SOURCE: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/tests/cuda_emulator/driver.cpp"
);

/// The folder of a freshly compiled `libcuda.so`.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::current_exe()
        .unwrap()
        .with_extension("cuda-emulator");
    std::fs::create_dir_all(&folder).unwrap();
    let status = Command::new("c++")
        .args([
            "-std=c++17",
            "-O2",
            "-fno-strict-aliasing",
            "-fcf-protection=none",
        ])
        .args(["-fPIC", "-shared", "-Wl,-Bsymbolic", SOURCE, "-o"])
        .arg(folder.join("libcuda.so"))
        .status();
    assert!(status.unwrap().success());
    folder
});

/// `quirks` are the words that `driver.cpp` lists.
pub fn use_emulator<'a>(command: &'a mut Command, quirks: &str) -> &'a mut Command {
    command
        .env("LD_LIBRARY_PATH", &*FOLDER)
        .env("CUDA_EMULATOR", quirks)
}
