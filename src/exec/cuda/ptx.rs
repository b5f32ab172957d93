//! The embedded PTX. The driver compiles a module whole, so each kernel is loaded as one of its
//! own.

use std::ffi::CString;
use std::io::read_to_string;
use std::sync::OnceLock;

use lzma_rust2::LzmaReader;

macro_rules! ptx {
    ($name:literal) => {
        include_bytes!(concat!("../../../kernels/cuda/ptx/", $name, ".ptx.lzma"))
    };
}

pub(super) static FILES: [&[u8]; 4] = [ptx!("sm_90a"), ptx!("sm_89"), ptx!("sm_80"), ptx!("sm_75")];

const ENTRY: &str = ".visible .entry ";

/// A compute capability, such as 86 for 8.6.
pub(super) type Capability = usize;

/// One of the [`FILES`], unpacked on first use.
fn text(index: usize) -> Option<&'static str> {
    static TEXTS: [OnceLock<Option<String>>; 4] = [const { OnceLock::new() }; 4];
    let unpack =
        || read_to_string(LzmaReader::new_mem_limit(FILES[index], u32::MAX, None).ok()?).ok();
    TEXTS[index].get_or_init(unpack).as_deref()
}

/// A kernel's module, from the newest PTX that has it and that the GPU can run.
pub(super) fn module(kernel: &str, capability: Capability) -> Option<CString> {
    let runs = [capability == 90, capability >= 89, capability >= 80, true];
    let start = format!("{kernel}(");
    (0..FILES.len())
        .filter(|&index| runs[index])
        .find_map(|index| {
            let mut parts = text(index)?.split(ENTRY);
            let header = parts.next()?;
            let entry = parts.find(|entry| entry.starts_with(&start))?;
            CString::new([header, ENTRY, entry].concat()).ok()
        })
}
