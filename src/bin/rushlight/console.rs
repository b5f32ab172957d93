//! The terminal: log lines and the progress bar.

use std::collections::HashSet;
use std::fmt::Debug;
use std::io::{self, IsTerminal, Write};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use rushlight::{DEFAULTS_LOG_TARGET, Job, Progress, Stage};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::output::printable;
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
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        let bar = self.bars.add(bar);
        bar.set_style(ProgressStyle::with_template("")?);
        let mut shown = Progress::default();
        loop {
            if self.signals.received().is_some() {
                job.cancel();
                return Ok(job.wait()?);
            }
            if let Some(result) = job.wait_timeout(POLL_INTERVAL) {
                return Ok(result?);
            }
            let progress = job.progress();
            if progress.stage != shown.stage || progress.total != shown.total {
                bar.set_style(bar_style(progress.stage)?);
                bar.set_length(progress.total);
                bar.reset();
            }
            bar.set_position(progress.done);
            bar.tick();
            shown = progress;
        }
    }
}

fn bar_style(stage: Stage) -> Result<ProgressStyle> {
    let counts = match stage {
        Stage::Downloading | Stage::Loading | Stage::Converting => "{bytes}/{total_bytes}",
        _ => "{pos}/{len}",
    };
    let name = stage.to_string();
    let template = format!("{name:>16} {{wide_bar}} {counts} {{elapsed}}");
    Ok(ProgressStyle::with_template(&template)?)
}

impl<S: Subscriber> Layer<S> for Console {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let prefix = match *event.metadata().level() {
            Level::ERROR | Level::WARN => "warning: ",
            _ => "",
        };
        event.record(&mut |_: &Field, message: &dyn Debug| {
            self.note(&format!("{prefix}{message:?}"))
        });
    }
}
