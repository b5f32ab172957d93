//! Compiling and running C and C++ programs against the shared library.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::support::{Sandbox, succeeded};

/// Cargo puts the shared library beside the tests.
fn library_folder() -> PathBuf {
    std::env::current_exe().unwrap().parent().unwrap().into()
}

/// `source` is C or C++ by its extension, and absolute or relative to the repository.
pub fn compile(source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
    let (source, root) = (source.as_ref(), env!("CARGO_MANIFEST_DIR"));
    let [compiler, standard] =
        if source.extension().unwrap() == "c" { ["cc", "-std=c99"] } else { ["c++", "-std=c++17"] };
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(source.file_name().unwrap()).with_added_extension("out");
    // Each test may be a process of its own, so the program appears whole.
    let unfinished = program.with_added_extension(std::process::id().to_string());
    let mut compile = Command::new(compiler);
    compile
        .current_dir(root)
        .args([standard, "-g", "-Wall", "-Werror", "-pthread", "-Iinclude", "-Itests/nvigi"])
        .arg(source);
    compile.arg("-L").arg(library_folder()).arg(format!("-Wl,-rpath,{}", library_folder().display()));
    succeeded(compile.args(flags).arg("-o").arg(&unfinished).output().unwrap());
    std::fs::rename(unfinished, &program).unwrap();
    program
}

/// A sandbox whose folder `models` has the demo models, under the GUIDs that `host.hpp` gives them.
pub fn repository(tiny_models: &[&str]) -> Sandbox {
    let sandbox = Sandbox::with(tiny_models);
    sandbox.run(&format!("card -o models --guid {}", guid('A')));
    sandbox.run(&format!("card -o models --guid {} --materials", guid('B')));
    sandbox
}

pub fn guid(last: char) -> String {
    format!("{{00000000-0000-0000-0000-00000000000{last}}}")
}

/// One case of `tests/nvigi`. `HOST_RUNNER` may name a program to run it under.
pub fn host(sandbox: &Sandbox, case: &str) -> Command {
    static HOST: LazyLock<PathBuf> = LazyLock::new(|| compile("tests/nvigi/main.cpp", &["-ldl"]));
    let mut command = Command::new("env");
    command.args(std::env::var("HOST_RUNNER").unwrap_or_default().split_whitespace()).arg(&*HOST).arg(case);
    command.current_dir(sandbox.path("")).env("RUSHLIGHT_LIBRARY", library_folder().join("librushlight.so"));
    command
}
