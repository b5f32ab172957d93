//! The embedded PTX, and how a kernel's name and parameters are put together.

use super::driver::Launch;
use crate::exec::gpu::{Effort, Precision};

macro_rules! modules {
    ($($name:ident $file:literal),*) => {
        $(pub(super) static $name: &str = concat!(include_str!(concat!("../../../kernels/cuda/ptx/", $file, ".ptx")), "\0");)*
    };
}
modules!(ATTENTION "attention", ELEMENTWISE "elementwise", NORM "norm", PREPARE "prepare", PRODUCT "product");

/// The bytes of a kernel's parameter struct. Fields go in the order of the `.cu` file's.
#[derive(Clone, Default)]
pub(super) struct Params(Vec<u64>);

impl Params {
    /// Pointers, with zero for null, or 64-bit counts.
    pub fn wide(mut self, fields: &[u64]) -> Self {
        self.0.extend(fields);
        self
    }

    /// The run of 32-bit fields that ends a struct.
    pub fn narrow(mut self, fields: &[usize]) -> Self {
        self.0.extend(fields.chunks(2).map(|pair| pair.iter().rev().fold(0, |word, &field| word << 32 | field as u64)));
        self
    }

    pub fn launch(
        self,
        module: &'static str,
        name: &str,
        precision: Precision,
        grid: [usize; 3],
        threads: u32,
    ) -> Launch {
        let cost = (grid.iter().product::<usize>() * threads as usize) as f64 * 8.0 * Effort::MOVE;
        Launch {
            kernel: (module, format!("{name}_{precision}")),
            grid,
            threads,
            params: self.0,
            effort: Effort { groups: 1, wave: 1, cost },
        }
    }

    /// A launch with at least `count` threads, for each of `batch`.
    pub fn spread(self, module: &'static str, name: &str, precision: Precision, count: usize, batch: usize) -> Launch {
        self.launch(module, name, precision, [count.div_ceil(256), batch, 1], 256)
    }
}
