//! Mapped pages in a Windows process's working set.
#![allow(unsafe_code, reason = "calls to the memory manager")]

use windows_sys::Win32::System::Memory::{
    PrefetchVirtualMemory, VirtualUnlock, WIN32_MEMORY_RANGE_ENTRY,
};
use windows_sys::Win32::System::ProcessStatus::{
    K32QueryWorkingSetEx, PSAPI_WORKING_SET_EX_INFORMATION,
};
use windows_sys::Win32::System::Threading::GetCurrentProcess;

/// The most pages of a mapping that are asked about.
const SAMPLES: usize = 4096;
const PAGE_BYTES: usize = 4096;

pub(super) fn prefetch(bytes: &[u8]) {
    let range = WIN32_MEMORY_RANGE_ENTRY {
        VirtualAddress: bytes.as_ptr().cast_mut().cast(),
        NumberOfBytes: bytes.len(),
    };
    // SAFETY: the range is mapped, and is only read.
    unsafe { PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0) };
}

/// Unlocking pages that are not locked reports an error, and moves them to the standby list.
pub(super) fn release(bytes: &[u8]) {
    // SAFETY: the range is mapped, and its contents do not change.
    unsafe { VirtualUnlock(bytes.as_ptr().cast(), bytes.len()) };
}

/// How much of a mapping is in the working set, estimated from evenly spaced pages.
pub(super) fn resident_bytes(bytes: &[u8]) -> usize {
    let spacing = bytes.len().div_ceil(SAMPLES).max(PAGE_BYTES);
    let query = |run: &[u8]| PSAPI_WORKING_SET_EX_INFORMATION {
        VirtualAddress: run.as_ptr().cast_mut().cast(),
        ..Default::default()
    };
    let mut pages = Vec::from_iter(bytes.chunks(spacing).map(query));
    let size = size_of_val(&*pages) as u32;
    // SAFETY: the array has that size. If the call fails, every page stays marked as absent.
    unsafe { K32QueryWorkingSetEx(GetCurrentProcess(), pages.as_mut_ptr().cast(), size) };
    let resident_len = |(page, run): (&PSAPI_WORKING_SET_EX_INFORMATION, &[u8])| {
        // SAFETY: every member of the union is the same integer, whose lowest bit is `Valid`.
        let flags = unsafe { page.VirtualAttributes.Flags };
        (flags & 1) * run.len()
    };
    pages
        .iter()
        .zip(bytes.chunks(spacing))
        .map(resident_len)
        .sum()
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use crate::weights::Bytes;

    const LEN: usize = 8 << 20;

    fn mapped_file() -> (Bytes, tempfile::TempPath) {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(&vec![1; LEN]).unwrap();
        let path = file.into_temp_path();
        (Bytes::map(&path).unwrap(), path)
    }

    #[test]
    fn pages_count_once_they_are_read() {
        let (bytes, _path) = mapped_file();
        let mut files = bytes.files();
        files.extend(&bytes.files());
        assert_eq!(files.unavailable_bytes(), 0);
        bytes.prefault(&Default::default()).unwrap();
        assert_eq!(files.unavailable_bytes(), LEN as u64);
    }

    /// Wine has no working set to remove them from.
    #[test]
    fn released_pages_leave_a_real_working_set() {
        let (bytes, _path) = mapped_file();
        bytes.prefault(&Default::default()).unwrap();
        bytes.slice(0, LEN / 2).unwrap().release();
        assert_eq!(bytes.files().unavailable_bytes(), LEN as u64 / 2);
    }
}
