//! The embedded PTX. The driver compiles a module whole, so each kernel is loaded as one of its
//! own.

use std::ffi::CString;

macro_rules! ptx {
    ($name:literal) => {
        include_str!(concat!("../../../kernels/cuda/ptx/", $name, ".ptx"))
    };
}

pub(super) static FILES: [&str; 4] = [ptx!("sm_90a"), ptx!("sm_89"), ptx!("sm_80"), ptx!("sm_75")];

const ENTRY: &str = ".visible .entry ";

/// A compute capability, such as 86 for 8.6.
pub(super) type Capability = usize;

/// A kernel's module, from the newest PTX that has it and that the GPU can run.
pub(super) fn module(kernel: &str, capability: Capability) -> Option<CString> {
    let runs = [capability == 90, capability >= 89, capability >= 80, true];
    let start = format!("{kernel}(");
    let mut files = FILES.iter().zip(runs).filter(|(_, runs)| *runs);
    files.find_map(|(file, _)| {
        let mut parts = file.split(ENTRY);
        let header = parts.next()?;
        let entry = parts.find(|entry| entry.starts_with(&start))?;
        CString::new([header, ENTRY, entry].concat()).ok()
    })
}
