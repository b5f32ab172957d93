//! Ctrl-C, SIGTERM, and the terminal closing.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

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
        signals.catch(io::stderr().is_terminal())?;
        Ok(signals)
    }

    /// At a terminal, a second Ctrl-C does not wait for the job to stop.
    #[cfg(unix)]
    fn catch(&self, is_terminal: bool) -> io::Result<()> {
        use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
        use signal_hook::flag;

        // Without a terminal SIGHUP is left as it is, since `nohup` has it ignored.
        let hangup = is_terminal.then_some(SIGHUP);
        for signal in hangup.into_iter().chain([SIGTERM, SIGINT]) {
            // What shells report for a process that the signal ended.
            let status = 128 + signal;
            flag::register_conditional_shutdown(signal, status, self.is_idle.clone())?;
            flag::register_usize(signal, self.status.clone(), status as usize)?;
        }
        if is_terminal {
            flag::register(SIGINT, self.is_idle.clone())?;
        }
        Ok(())
    }

    /// The same for the console's Ctrl-C and Ctrl-Break.
    #[cfg(windows)]
    fn catch(&self, is_terminal: bool) -> io::Result<()> {
        const INTERRUPTED: u8 = 130;
        let signals = self.clone();
        let on_interrupt = move || {
            if signals.is_idle.fetch_or(is_terminal, Ordering::SeqCst) {
                std::process::exit(INTERRUPTED.into());
            }
            signals.status.store(INTERRUPTED.into(), Ordering::SeqCst);
        };
        ctrlc::set_handler(on_interrupt).map_err(io::Error::other)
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
