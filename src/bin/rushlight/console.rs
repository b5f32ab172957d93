//! The terminal: log lines, the progress bar, and Ctrl-C.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use rushlight::{Job, Progress, Stage};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub struct Console {
    /// Draws on stderr if that is a terminal, and otherwise nothing.
    bars: MultiProgress,
    interrupted: Arc<AtomicBool>,
}

impl Console {
    pub fn start(verbose: bool) -> Result<Self> {
        let (bars, interrupted) = (MultiProgress::new(), Arc::new(AtomicBool::new(false)));
        let wanted = Targets::new().with_target("rushlight", if verbose { Level::DEBUG } else { Level::WARN });
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Log(bars.clone())).with(wanted))?;
        let flag = interrupted.clone();
        ctrlc::set_handler(move || {
            // A second Ctrl-C does not wait.
            if flag.swap(true, Ordering::Relaxed) {
                std::process::exit(130);
            }
        })?;
        Ok(Self { bars, interrupted })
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
                    Stage::Downloading | Stage::Loading => "{bytes}/{total_bytes}",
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

/// Prints each event as one line, above the bar.
struct Log(MultiProgress);

impl<S: Subscriber> Layer<S> for Log {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let kind = if *event.metadata().level() <= Level::WARN { "warning: " } else { "" };
        event.record(&mut |_: &tracing::field::Field, message: &dyn std::fmt::Debug| {
            let _ = self.0.suspend(|| writeln!(io::stderr(), "{kind}{message:?}"));
        });
    }
}
