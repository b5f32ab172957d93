//! Running a test's process on the stand-in for NVIDIA's driver.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

/// The folder of a freshly compiled `libcuda.so`.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::current_exe().unwrap().with_extension("cuda-host");
    std::fs::create_dir_all(&folder).unwrap();
    let mut compile = Command::new("c++");
    compile.args([
        "-std=c++17",
        "-O2",
        "-fno-strict-aliasing",
        "-fcf-protection=none",
        "-fPIC",
        "-shared",
        "-Wl,-Bsymbolic",
        "-o",
    ]);
    compile.arg(folder.join("libcuda.so")).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_host/driver.cpp"));
    assert!(compile.status().unwrap().success());
    folder
});

/// `quirks` are the words that `driver.cpp` lists.
pub fn use_model<'a>(command: &'a mut Command, quirks: &str) -> &'a mut Command {
    command.env("LD_LIBRARY_PATH", &*FOLDER).env("CUDA_MODEL", quirks)
}
