//! Links `src/nvigi/tls_indexes.c` into a DLL that MinGW builds. Other targets need nothing.

use std::env::var;

fn main() {
    const SOURCE: &str = "src/nvigi/tls_indexes.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    if var("TARGET").is_ok_and(|target| target.ends_with("-windows-gnu")) {
        // The linker is GCC, which compiles it.
        println!(
            "cargo::rustc-link-arg-cdylib={}/{SOURCE}",
            env!("CARGO_MANIFEST_DIR")
        );
        for symbol in ["TlsAlloc", "TlsFree", "__imp_TlsAlloc", "__imp_TlsFree"] {
            println!("cargo::rustc-link-arg-cdylib=-Wl,--wrap={symbol}");
        }
        println!("cargo::rustc-link-arg-cdylib=-lkernel32");
    }
}
