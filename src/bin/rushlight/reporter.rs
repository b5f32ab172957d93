//! Telling of results and failures: in words, as lines of JSON, or in one answer for a whole job.

use std::io::{self, Write, stdout};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::console::Console;
use crate::output::print_status;
use crate::{errors, streams};

#[derive(clap::Args)]
pub struct JsonArgs {
    /// Print a line of JSON for each result, and for a failure
    #[arg(long, help_heading = None)]
    pub json: bool,
}

/// A picture, a video or a folder that was written.
#[derive(Clone, Default, Serialize)]
pub struct Written {
    #[serde(serialize_with = "serialize_path")]
    pub output: PathBuf,
    /// What a folder was given.
    #[serde(
        skip_serializing_if = "Vec::is_empty",
        serialize_with = "serialize_paths"
    )]
    pub files: Vec<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variation_seed: Option<u64>,
    pub width: u32,
    pub height: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frames: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fps: Option<u32>,
}

fn serialize_path<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

fn serialize_paths<S: Serializer>(paths: &[PathBuf], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(paths.iter().map(|path| path.to_string_lossy()))
}

impl Written {
    pub fn new(output: PathBuf, (width, height): (u32, u32)) -> Self {
        Self {
            output,
            width,
            height,
            ..Self::default()
        }
    }

    fn describe(&self) -> String {
        let mut details = vec![format!("{}x{}", self.width, self.height)];
        if let (Some(frames), Some(fps)) = (self.frames, self.fps) {
            details.push(format!("{frames} frames at {fps} fps"));
        }
        details.extend(self.seed.map(|seed| format!("seed {seed}")));
        details.extend(
            self.variation_seed
                .map(|seed| format!("variation seed {seed}")),
        );
        let name = self.output.display();
        let place = match self.files.len() {
            0 if streams::is_stream(&self.output) => "to standard output".into(),
            0 => name.to_string(),
            count => format!("{count} files in {name}"),
        };
        format!("wrote {place} ({})", details.join(", "))
    }
}

/// One line of JSON.
#[derive(Default, Serialize)]
pub struct Answer {
    ok: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    blocked: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    skipped: bool,
    /// Of a result that was skipped.
    #[serde(rename = "output", skip_serializing_if = "Option::is_none")]
    existing: Option<String>,
    #[serde(flatten)]
    written: Option<Written>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    outputs: Vec<Written>,
    seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    load_seconds: Option<f64>,
    warnings: Vec<String>,
}

impl Answer {
    pub fn failure(error: &anyhow::Error) -> Self {
        Self {
            error: Some(errors::message(error)),
            blocked: errors::is_blocked(error),
            ..Self::default()
        }
    }

    pub fn print(&self) -> io::Result<()> {
        let mut out = stdout().lock();
        writeln!(out, "{}", serde_json::to_string(self)?)?;
        out.flush()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Words,
    Json,
    /// Results are held until [`Reporter::answer_job`].
    Jobs,
}

pub struct Reporter {
    format: Format,
    console: Console,
    /// The line of a list or of a file of jobs that is being worked on.
    line: Option<usize>,
    /// When the work began that has not been told of yet.
    started: Instant,
    /// How much of that went into loading an engine.
    pub load_time: Option<Duration>,
    held: Vec<Written>,
}

impl Reporter {
    pub fn new(format: Format, console: Console) -> Self {
        match format {
            Format::Words => {}
            Format::Json => streams::reserve_output("--json"),
            Format::Jobs => streams::reserve_output("`run`"),
        }
        Self {
            format,
            console,
            line: None,
            started: Instant::now(),
            load_time: None,
            held: Vec::new(),
        }
    }

    pub fn set_line(&mut self, line: Option<usize>) {
        self.line = line;
    }

    /// Starts the clock, which does not count the wait for a job.
    pub fn begin_job(&mut self, line: usize) {
        self.line = Some(line);
        self.started = Instant::now();
        self.load_time = None;
    }

    pub fn wrote(&mut self, written: Written) {
        match self.format {
            Format::Jobs => self.held.push(written),
            Format::Json => self.print(Answer {
                written: Some(written),
                ..Answer::default()
            }),
            Format::Words if streams::is_stream(&written.output) => {
                self.console.note(&written.describe());
            }
            Format::Words => self
                .console
                .without_bar(|| print_status(&written.describe())),
        }
    }

    pub fn skipped(&mut self, output: &Path) {
        if self.format == Format::Words {
            return print_status(&format!("skipped {}", output.display()));
        }
        self.print(Answer {
            skipped: true,
            existing: Some(output.display().to_string()),
            ..Answer::default()
        });
    }

    /// Tells of a result that failed while the rest go on.
    pub fn failed(&mut self, error: &anyhow::Error) {
        if self.format == Format::Jobs {
            return self.console.warn(&errors::message(error));
        }
        let place = self.line.map(|line| format!(" (line {line})"));
        let message = errors::describe(error) + &place.unwrap_or_default();
        self.console.note(&message);
        self.failed_quietly(error);
    }

    /// The same with nothing on standard error.
    pub fn failed_quietly(&mut self, error: &anyhow::Error) {
        if self.format == Format::Json {
            self.print(Answer::failure(error));
        }
    }

    /// What the job has written so far.
    pub fn held(&self) -> &[Written] {
        &self.held
    }

    pub fn answer_job(
        &mut self,
        id: Option<Value>,
        error: Option<&anyhow::Error>,
    ) -> io::Result<()> {
        let outputs = std::mem::take(&mut self.held);
        let answer = Answer {
            id,
            written: outputs.first().cloned(),
            outputs,
            ..error.map(Answer::failure).unwrap_or_default()
        };
        self.complete(answer).print()
    }

    /// The result is already safe on disk, so a closed pipe is not an error.
    fn print(&mut self, answer: Answer) {
        let answer = self.complete(answer);
        let _ = self.console.without_bar(|| answer.print());
    }

    fn complete(&mut self, answer: Answer) -> Answer {
        let started = std::mem::replace(&mut self.started, Instant::now());
        Answer {
            ok: answer.error.is_none(),
            line: self.line,
            seconds: started.elapsed().as_secs_f64(),
            load_seconds: self.load_time.take().map(|time| time.as_secs_f64()),
            warnings: self.console.take_warnings(),
            ..answer
        }
    }
}
