//! The embedded PTX. The driver compiles a module whole, so each kernel is loaded as one of its
//! own.

use std::cell::OnceCell;
use std::ffi::CString;
use std::io::read_to_string;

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

/// The [`FILES`], each unpacked on first use. As statics they would leak when a host unloads the
/// library.
#[derive(Default)]
pub(super) struct Ptx([OnceCell<Option<String>>; 4]);

impl Ptx {
    fn text(&self, index: usize) -> Option<&str> {
        let unpack =
            || read_to_string(LzmaReader::new_mem_limit(FILES[index], u32::MAX, None).ok()?).ok();
        self.0[index].get_or_init(unpack).as_deref()
    }

    /// A kernel's module, from the newest PTX that has it and that the GPU can run.
    pub fn module(&self, kernel: &str, capability: Capability) -> Option<CString> {
        let runs = [capability == 90, capability >= 89, capability >= 80, true];
        let start = format!("{kernel}(");
        (0..FILES.len())
            .filter(|&index| runs[index])
            .find_map(|index| {
                let mut parts = self.text(index)?.split(ENTRY);
                let header = parts.next()?;
                let entry = parts.find(|entry| entry.starts_with(&start))?;
                CString::new(retargeted(&[header, ENTRY, entry].concat(), capability)).ok()
            })
    }
}

/// Whether a kernel may be launched while the one before it still runs.
pub(super) fn has_dependent_launch(capability: Capability) -> bool {
    capability >= 90
}

/// Every kernel has the instruction for a dependent launch, which only sm_90's PTX may hold.
fn retargeted(ptx: &str, capability: Capability) -> String {
    if !has_dependent_launch(capability) {
        return ptx.replace("griddepcontrol.wait;", "");
    }
    let targets = [".target sm_75", ".target sm_80", ".target sm_89"];
    let raise = |ptx: String, target| ptx.replacen(target, ".target sm_90", 1);
    targets.into_iter().fold(ptx.into(), raise)
}
