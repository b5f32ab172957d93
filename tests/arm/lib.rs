#![cfg(test)]
#![allow(dead_code, unused_imports, reason = "the rest of the crate uses them")]

#[path = "../../src/exec"]
mod exec {
    pub mod cpu {
        mod gemm;
        mod matrix;
        mod simd;
    }
}
