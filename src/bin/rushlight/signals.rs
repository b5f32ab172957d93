//! Ctrl-C, SIGTERM, and the terminal closing.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

#[derive(Clone)]
pub struct Signals {
    /// Until a job starts there is nothing to clean up, so a signal ends the process at once.
    is_idle: Arc<AtomicBool>,
    /// The exit status for the signal that came, or zero.
    status: Arc<AtomicUsize>,
}

impl Signals {
    pub fn install() -> io::Result<Self> {
        let signals = Self {
            is_idle: Arc::new(AtomicBool::new(true)),
            status: Arc::default(),
        };
        // Without a terminal SIGHUP is left as it is, since `nohup` has it ignored.
        #[cfg(unix)]
        if io::stderr().is_terminal() {
            signals.catch(signal_hook::consts::SIGHUP)?;
        }
        signals.catch(SIGTERM)?;
        signals.catch(SIGINT)?;
        // At a terminal, a second Ctrl-C does not wait for the job to stop.
        if io::stderr().is_terminal() {
            flag::register(SIGINT, signals.is_idle.clone())?;
        }
        Ok(signals)
    }

    fn catch(&self, signal: i32) -> io::Result<()> {
        // What shells report for a process that the signal ended.
        let status = 128 + signal;
        flag::register_conditional_shutdown(signal, status, self.is_idle.clone())?;
        flag::register_usize(signal, self.status.clone(), status as usize)?;
        Ok(())
    }

    /// From now on a signal is only noted.
    pub fn defer(&self) {
        self.is_idle.store(false, Ordering::SeqCst);
    }

    /// The exit status for the signal that has come, if one has.
    pub fn received(&self) -> Option<u8> {
        Some(self.status.load(Ordering::SeqCst) as u8).filter(|&status| status != 0)
    }
}
