//! The terminal: log lines, the progress bar, and Ctrl-C.

use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use rushlight::{Job, Progress, Stage};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

#[derive(Clone)]
pub struct Console {
    /// Draws on stderr if that is a terminal, and otherwise nothing.
    bars: MultiProgress,
    /// Warnings and notes that wait for the command to succeed, so that a failure's first word is `error`.
    /// A person at a terminal, or one who asked for the log, gets them at once.
    held: Option<Arc<Mutex<Vec<String>>>>,
    interrupted: Arc<AtomicBool>,
}

impl Console {
    pub fn start(verbose: bool) -> Result<Self> {
        let held = (!verbose && !io::stderr().is_terminal()).then(Arc::default);
        let console = Self { bars: MultiProgress::new(), held, interrupted: Arc::default() };
        let wanted = Targets::new().with_target("rushlight", if verbose { Level::DEBUG } else { Level::WARN });
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(console.clone()).with(wanted))?;
        let flag = console.interrupted.clone();
        ctrlc::set_handler(move || {
            // A second Ctrl-C does not wait.
            if flag.swap(true, Ordering::Relaxed) {
                std::process::exit(130);
            }
        })?;
        Ok(console)
    }

    /// One line for standard error, above the bar.
    pub fn note(&self, line: &str) {
        match self.held.as_ref().and_then(|held| held.lock().ok()) {
            Some(mut held) => held.push(line.into()),
            None => drop(self.bars.suspend(|| writeln!(io::stderr(), "{line}"))),
        }
    }

    /// Prints the command's failure, if it had one, and then the lines that were held back.
    pub fn finish(mut self, failure: Option<String>) {
        let held = self.held.take().and_then(|held| held.lock().ok().map(|mut lines| std::mem::take(&mut *lines)));
        let mut lines: Vec<_> = failure.into_iter().chain(held.into_iter().flatten()).collect();
        lines.dedup();
        lines.iter().for_each(|line| self.note(line));
    }

    /// Waits for a job, showing its progress, and cancels it on Ctrl-C.
    pub fn follow<T>(&self, mut job: Job<T>) -> Result<T> {
        let bar = self.bars.add(ProgressBar::no_length().with_finish(indicatif::ProgressFinish::AndClear));
        let mut shown = Progress::default();
        bar.set_style(ProgressStyle::with_template("")?);
        loop {
            let ended = job.wait_timeout(Duration::from_millis(50));
            if self.interrupted.load(Ordering::Relaxed) {
                job.cancel();
                drop(job.wait());
                return Err(rushlight::Error::Cancelled.into());
            }
            if let Some(result) = ended {
                return Ok(result?);
            }
            let progress = job.progress();
            if (progress.stage, progress.total) != (shown.stage, shown.total) {
                let counts = match progress.stage {
                    Stage::Downloading | Stage::Loading | Stage::Converting => "{bytes}/{total_bytes}",
                    _ => "{pos}/{len}",
                };
                let template = format!("{:>16} {{wide_bar}} {counts} {{elapsed}}", progress.stage.to_string());
                bar.set_style(ProgressStyle::with_template(&template)?);
                bar.set_length(progress.total);
                bar.reset();
            }
            bar.set_position(progress.done);
            bar.tick();
            shown = progress;
        }
    }
}

impl<S: Subscriber> Layer<S> for Console {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let kind = if *event.metadata().level() <= Level::WARN { "warning: " } else { "" };
        event.record(&mut |_: &tracing::field::Field, message: &dyn std::fmt::Debug| {
            self.note(&format!("{kind}{message:?}"))
        });
    }
}
