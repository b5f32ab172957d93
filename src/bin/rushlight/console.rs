//! The terminal: log lines and the progress bar.

use std::collections::HashSet;
use std::fmt::Debug;
use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use indicatif::MultiProgress;
use rushlight::{DEFAULTS_LOG_TARGET, Job};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::output::printable;
use crate::progress_bar::JobBar;
use crate::signals::Signals;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Console {
    /// Draws on stderr if that is a terminal, and otherwise nothing.
    bars: MultiProgress,
    /// Warnings and notes that are printed when the command ends, so that a failure's output starts
    /// with `error`. `None` at a terminal or with `--verbose`, where they are printed at once.
    deferred: Option<Arc<Mutex<Vec<String>>>>,
    /// Each line is given once, however many requests repeat it.
    noted: Arc<Mutex<HashSet<String>>>,
    /// The warnings that no line of JSON has carried yet.
    warnings: Arc<Mutex<Vec<String>>>,
    pub signals: Signals,
}

impl Console {
    /// Installs the process's log subscriber and signal handlers.
    pub fn start(verbose: bool) -> Result<Self> {
        let defer_notes = !verbose && !io::stderr().is_terminal();
        let console = Self {
            bars: MultiProgress::new(),
            deferred: defer_notes.then(Arc::default),
            noted: Arc::default(),
            warnings: Arc::default(),
            signals: Signals::install()?,
        };

        let level = if verbose { Level::DEBUG } else { Level::WARN };
        let filter = Targets::new()
            .with_target("rushlight", level)
            .with_target(DEFAULTS_LOG_TARGET, Level::INFO);
        let subscriber = tracing_subscriber::registry()
            .with(console.clone())
            .with(filter);
        tracing::subscriber::set_global_default(subscriber)?;
        Ok(console)
    }

    /// Prints or defers one line for stderr.
    pub fn note(&self, line: &str) {
        if self
            .noted
            .lock()
            .is_ok_and(|mut noted| !noted.insert(line.into()))
        {
            return;
        }
        if let Some(deferred) = &self.deferred
            && let Ok(mut deferred) = deferred.lock()
        {
            deferred.push(line.into());
        } else {
            self.print_above_bar(line);
        }
    }

    pub fn warn(&self, warning: &str) {
        if let Ok(mut warnings) = self.warnings.lock()
            && warnings.iter().all(|earlier| earlier != warning)
        {
            warnings.push(warning.into());
        }
        self.note(&format!("warning: {warning}"));
    }

    pub fn take_warnings(&self) -> Vec<String> {
        let taken = self
            .warnings
            .lock()
            .map(|mut all| std::mem::take(&mut *all));
        taken.unwrap_or_default()
    }

    /// Keeps the bar from drawing over what `print` writes to standard output.
    pub fn without_bar<T>(&self, print: impl FnOnce() -> T) -> T {
        self.bars.suspend(print)
    }

    fn print_above_bar(&self, line: &str) {
        // There is nowhere to report a failed write to stderr.
        let _ = self
            .bars
            .suspend(|| writeln!(io::stderr(), "{}", printable(line)));
    }

    /// Prints the command's error, if it had one, and then the deferred lines.
    pub fn finish(self, error: Option<String>) {
        let mut lines = Vec::from_iter(error);
        if let Some(deferred) = &self.deferred
            && let Ok(mut deferred) = deferred.lock()
        {
            lines.append(&mut deferred);
        }
        for line in &lines {
            self.print_above_bar(line);
        }
    }

    /// Fails if a signal has asked the command to stop.
    pub fn check_signals(&self) -> Result<()> {
        match self.signals.received() {
            Some(_) => Err(rushlight::Error::Cancelled.into()),
            None => Ok(()),
        }
    }

    /// Waits for a job while showing its progress. A signal cancels it, and discards its result.
    pub fn wait<T>(&self, job: Job<T>) -> Result<T> {
        let result = self.wait_for_outcome(job);
        self.check_signals()?;
        result
    }

    /// The same for a job that writes a file, whose result stands if a signal came too late.
    pub fn wait_for_outcome<T>(&self, mut job: Job<T>) -> Result<T> {
        self.signals.defer();
        let bar = JobBar::new(&self.bars)?;
        loop {
            if self.signals.received().is_some() {
                job.cancel();
                return Ok(job.wait()?);
            }
            if let Some(result) = job.wait_timeout(POLL_INTERVAL) {
                return Ok(result?);
            }
            bar.show(job.progress());
        }
    }

    /// The same for a job that sends `items`, each of which goes to `take` as it comes.
    pub fn wait_for_each<T, I>(
        &self,
        job: Job<T>,
        items: Receiver<I>,
        mut take: impl FnMut(I) -> Result<()>,
    ) -> Result<T> {
        self.signals.defer();
        let bar = JobBar::new(&self.bars)?;
        let mut take_all = || {
            while let Some(item) = self.receive(&items, || bar.show(job.progress()))? {
                bar.show(job.progress());
                take(item)?;
            }
            anyhow::Ok(())
        };
        let taken = take_all();
        if taken.is_err() {
            job.cancel();
        }
        // The job may be waiting to send.
        drop(items);
        let outcome = job.wait();
        taken?;
        Ok(outcome?)
    }

    /// The next item, or `None` once its sender is gone. A signal ends the wait.
    pub fn receive<I>(&self, items: &Receiver<I>, while_waiting: impl Fn()) -> Result<Option<I>> {
        loop {
            let received = items.recv_timeout(POLL_INTERVAL);
            self.check_signals()?;
            match received {
                Ok(item) => return Ok(Some(item)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => while_waiting(),
            }
        }
    }
}

impl<S: Subscriber> Layer<S> for Console {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let is_warning = matches!(*event.metadata().level(), Level::ERROR | Level::WARN);
        event.record(&mut |_: &Field, message: &dyn Debug| match is_warning {
            true => self.warn(&format!("{message:?}")),
            false => self.note(&format!("{message:?}")),
        });
    }
}
