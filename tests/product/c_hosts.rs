//! Compiling and running C and C++ programs against the shared library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Sandbox, assert_success};

/// Cargo puts the shared library beside the tests.
fn library_folder() -> PathBuf {
    let test_binary = std::env::current_exe().unwrap();
    test_binary.parent().unwrap().into()
}

/// `source` is C or C++ by its extension, and absolute or relative to the repository.
pub fn compile(source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
    let source = source.as_ref();
    let program = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join(source.file_name().unwrap())
        .with_added_extension("out");
    // Each test may be a process of its own, so the program is renamed into place when complete.
    let temporary = program.with_added_extension(std::process::id().to_string());

    let is_c = source.extension().unwrap() == "c";
    let output = Command::new(if is_c { "cc" } else { "c++" })
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .arg(if is_c { "-std=c99" } else { "-std=c++17" })
        .args(["-g", "-Wall", "-Werror", "-pthread"])
        .args(["-Iinclude", "-Itests/nvigi"])
        .arg(source)
        .arg("-L")
        .arg(library_folder())
        .arg(format!("-Wl,-rpath,{}", library_folder().display()))
        .args(flags)
        .arg("-o")
        .arg(&temporary)
        .output();
    assert_success(output.unwrap());
    std::fs::rename(temporary, &program).unwrap();
    program
}

/// A sandbox whose folder `models` has the demo models, under the GUIDs that `host.hpp` gives them.
pub fn repository(tiny_models: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with(tiny_models);
    sandbox.run(&format!("card -o models --guid {}", guid('A')));
    sandbox.run(&format!("card -o models --guid {} --materials", guid('B')));
    sandbox
}

pub fn guid(last_digit: char) -> String {
    format!("{{00000000-0000-0000-0000-00000000000{last_digit}}}")
}

/// Runs a compiled host in the sandbox. `HOST_RUNNER` may name a program to run it under.
pub fn host_command(sandbox: &Sandbox, program: &Path) -> Command {
    let runner = std::env::var("HOST_RUNNER").unwrap_or_default();
    let library = library_folder().join("librushlight.so");
    let mut command = Command::new("env");
    command
        .args(runner.split_whitespace())
        .arg(program)
        .current_dir(sandbox.path(""))
        .env("RUSHLIGHT_LIBRARY", library);
    command
}

/// Runs one `TEST_CASE` of `tests/nvigi`.
pub fn case_command(sandbox: &Sandbox, case: &str) -> Command {
    static HOST: LazyLock<PathBuf> = LazyLock::new(|| compile("tests/nvigi/main.cpp", &["-ldl"]));
    let mut command = host_command(sandbox, &HOST);
    command.arg(case);
    command
}
