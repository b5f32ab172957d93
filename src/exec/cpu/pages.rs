//! Zeroed memory straight from the system, whose pages can be given back while its addresses stay.

#[cfg(unix)]
pub(super) use unix::Pages;
#[cfg(windows)]
pub(super) use windows::Pages;

#[cfg(unix)]
mod unix {
    use memmap2::MmapMut;

    pub struct Pages(MmapMut);

    impl Pages {
        pub fn new(bytes: usize) -> Option<Self> {
            let map = MmapMut::map_anon(bytes).ok()?;
            #[cfg(target_os = "linux")]
            let _ = map.advise(memmap2::Advice::HugePage); // Only a hint.
            Some(Self(map))
        }

        pub fn len(&self) -> usize {
            self.0.len()
        }

        pub fn start(&mut self) -> Option<*mut u8> {
            Some(self.0.as_mut_ptr())
        }

        /// Returns whether it worked.
        #[cfg(target_os = "linux")]
        pub fn release(&mut self) -> bool {
            // SAFETY: nothing borrows the contents, and the pages read as zeros afterwards.
            unsafe { self.0.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) }.is_ok()
        }

        /// Only Linux acts on `MADV_DONTNEED` at once, so new pages are mapped over these.
        #[cfg(not(target_os = "linux"))]
        pub fn release(&mut self) -> bool {
            let start = self.0.as_mut_ptr().cast();
            let access = libc::PROT_READ | libc::PROT_WRITE;
            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
            // SAFETY: the range is this mapping's, and nothing borrows its contents.
            unsafe { libc::mmap(start, self.0.len(), access, flags, -1, 0) == start }
        }
    }
}

#[cfg(windows)]
mod windows {
    use std::ffi::c_void;

    use windows_sys::Win32::System::Memory::{
        MEM_COMMIT, MEM_DECOMMIT, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc,
        VirtualFree,
    };

    pub struct Pages {
        start: *mut c_void,
        len: usize,
        is_committed: bool,
    }

    // SAFETY: it owns the memory, and gives it out only through `&mut self`.
    unsafe impl Send for Pages {}
    // SAFETY: as above.
    unsafe impl Sync for Pages {}

    impl Pages {
        pub fn new(len: usize) -> Option<Self> {
            // SAFETY: the system chooses the addresses.
            let start = unsafe { VirtualAlloc(std::ptr::null(), len, MEM_RESERVE, PAGE_READWRITE) };
            (!start.is_null()).then(|| Self {
                start,
                len,
                is_committed: false,
            })
        }

        pub fn len(&self) -> usize {
            self.len
        }

        /// `None` if the system cannot commit that much.
        pub fn start(&mut self) -> Option<*mut u8> {
            if !self.is_committed {
                // SAFETY: the range is reserved, and is ours.
                let start =
                    unsafe { VirtualAlloc(self.start, self.len, MEM_COMMIT, PAGE_READWRITE) };
                self.is_committed = !start.is_null();
            }
            self.is_committed.then_some(self.start.cast())
        }

        pub fn release(&mut self) -> bool {
            self.is_committed = false;
            // SAFETY: nothing borrows the contents, and `start` commits them again before any use.
            unsafe { VirtualFree(self.start, self.len, MEM_DECOMMIT) != 0 }
        }
    }

    impl Drop for Pages {
        fn drop(&mut self) {
            // SAFETY: the reservation is ours.
            unsafe { VirtualFree(self.start, 0, MEM_RELEASE) };
        }
    }
}
