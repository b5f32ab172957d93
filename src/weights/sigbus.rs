//! Surviving the truncation of a mapped file, as by `cp` over it.
//!
//! Reading a page beyond the file's new end raises SIGBUS, which would kill the host. The handler
//! replaces the mapping with zeros and marks it, so that the job ends with an error. It is
//! installed only while a file is mapped, and passes on every SIGBUS that is not for one.

#![allow(unsafe_code, reason = "a signal handler")]

use std::ffi::{c_int, c_void};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, mem, ptr};

use crate::progress::lock;

const MAX_MAPPINGS: usize = 1024;

/// One mapping, in a form that a signal handler may read. `start` is zero while it is free.
struct Slot {
    start: AtomicUsize,
    len: AtomicUsize,
    has_faulted: AtomicBool,
}

static SLOTS: [Slot; MAX_MAPPINGS] = [const {
    Slot {
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        has_faulted: AtomicBool::new(false),
    }
}; MAX_MAPPINGS];

/// The action that the handler displaced, while it is installed. Slots change under this lock.
static DISPLACED: Mutex<Option<libc::sigaction>> = Mutex::new(None);
/// The same for the handler, which cannot take a lock.
static NEXT_HANDLER: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);
static NEXT_TAKES_INFO: AtomicBool = AtomicBool::new(false);

type InfoHandler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
type PlainHandler = unsafe extern "C" fn(c_int);

pub(super) struct SigbusGuard(&'static Slot);

impl SigbusGuard {
    /// `mapping` must stay mapped until the guard is dropped.
    pub fn new(mapping: &[u8]) -> io::Result<Self> {
        let mut displaced = lock(&DISPLACED);
        let Some(slot) = SLOTS.iter().find(|slot| slot.start.load(SeqCst) == 0) else {
            let problem = format!("{MAX_MAPPINGS} model files are open already");
            return Err(io::Error::other(problem));
        };
        displaced.get_or_insert_with(install);
        slot.has_faulted.store(false, SeqCst);
        slot.start.store(mapping.as_ptr().addr(), SeqCst);
        slot.len.store(mapping.len(), SeqCst);
        Ok(Self(slot))
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        let mut displaced = lock(&DISPLACED);
        self.0.len.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
        // A host may unload this library. If it has installed a handler of its own since, that one
        // stays, and may still pass signals on to this one.
        let is_last = SLOTS.iter().all(|slot| slot.start.load(SeqCst) == 0);
        if is_last
            && current_action().sa_sigaction == handler_address()
            && let Some(action) = displaced.take()
        {
            set_action(&action);
        }
    }
}

fn handler_address() -> usize {
    handle as InfoHandler as usize
}

fn current_action() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and the call only writes to it.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        action
    }
}

fn set_action(action: &libc::sigaction) {
    // SAFETY: the action is either this module's or one that was in place before.
    unsafe { libc::sigaction(libc::SIGBUS, action, ptr::null_mut()) };
}

/// Returns the action that was in place.
fn install() -> libc::sigaction {
    let displaced = current_action();
    NEXT_HANDLER.store(displaced.sa_sigaction, SeqCst);
    NEXT_TAKES_INFO.store(displaced.sa_flags & libc::SA_SIGINFO != 0, SeqCst);
    let mut action = displaced;
    action.sa_sigaction = handler_address();
    action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
    set_action(&action);
    displaced
}

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the system gives an `SA_SIGINFO` handler a valid `info`.
    if replace_with_zeros(unsafe { (*info).si_addr() }.addr()) {
        return;
    }
    // SAFETY: the next handler has the type that its flags gave it.
    unsafe {
        match NEXT_HANDLER.load(SeqCst) {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::signal(signal, libc::SIG_DFL);
                libc::raise(signal);
            }
            next if NEXT_TAKES_INFO.load(SeqCst) => {
                mem::transmute::<usize, InfoHandler>(next)(signal, info, context);
            }
            next => mem::transmute::<usize, PlainHandler>(next)(signal),
        }
    }
}

/// Returns whether `address` is in a guarded mapping, which can now be read again.
fn replace_with_zeros(address: usize) -> bool {
    for slot in &SLOTS {
        let start = slot.start.load(SeqCst);
        let len = slot.len.load(SeqCst);
        if start != 0 && address.wrapping_sub(start) < len {
            slot.has_faulted.store(true, SeqCst);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED;
            let start = ptr::without_provenance_mut(start);
            // SAFETY: the range is a read-only mapping that the faulting thread keeps alive.
            let zeros = unsafe { libc::mmap(start, len, libc::PROT_READ, flags, -1, 0) };
            return zeros != libc::MAP_FAILED;
        }
    }
    false
}
