//! `--list`: one result for each line of a file.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rushlight::{Engine, Request, read_text};

use crate::context::CommandContext;
use crate::invocation::Invocation;
use crate::output::{Target, check_folder_writable};
use crate::reporter::Reporter;
use crate::request_args::RequestArgs;
use crate::{errors, streams};

const MAX_LIST_BYTES: u64 = 64 << 20;
/// How many characters of a prompt go into its file name.
const MAX_SLUG_LENGTH: usize = 40;
/// How many of the lines that failed are named in the summary.
const MAX_NAMED_FAILURES: usize = 20;

#[derive(clap::Args)]
#[command(next_help_heading = "Many at once")]
pub struct ListArgs {
    /// A file of prompts, one on each line. -o is then their folder, and what was made there
    /// with the same settings is skipped
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file", "batch_count"])]
    list: Option<PathBuf>,
    /// Do only shard i of n, counting from 1 or from 0
    #[arg(long, value_name = "i/n", requires = "list", value_parser = parse_shard)]
    shard: Option<Shard>,
}

impl ListArgs {
    /// `None` without `--list`.
    pub fn prompt_list(&self) -> Option<PromptList<'_>> {
        let path = self.list.as_deref()?;
        // A later run could not tell whether a piped picture is the same.
        streams::reserve_input("--list");
        Some(PromptList {
            path,
            shard: self.shard,
        })
    }
}

/// Every `count`-th prompt. The indices 0 and `count` are the same shard.
#[derive(Clone, Copy)]
struct Shard {
    index: usize,
    count: usize,
}

impl Shard {
    /// `position` counts prompts from 0.
    fn contains(self, position: usize) -> bool {
        (position + 1) % self.count == self.index % self.count
    }
}

fn parse_shard(text: &str) -> Result<Shard, &'static str> {
    if let Some((index, count)) = text.split_once('/')
        && let Ok(index) = index.parse()
        && let Ok(count) = count.parse()
        && count > 0
        && index <= count
    {
        return Ok(Shard { index, count });
    }
    Err("give i/n with i at most n, such as 1/4")
}

pub struct PromptLine {
    /// Counted from 1, blank lines included.
    number: usize,
    pub prompt: String,
}

/// Whether a line starts with a `#` that is not that of a number or of a colour.
fn is_comment(line: &str) -> bool {
    let Some(rest) = line.strip_prefix('#') else {
        return false;
    };
    let word = rest
        .split(|c: char| !c.is_alphanumeric())
        .next()
        .unwrap_or_default();
    let is_color = word.len() == 6 && word.chars().all(|c| c.is_ascii_hexdigit());
    !is_color && word.parse::<u32>().is_err()
}

/// The lines of a list that are neither blank nor comments.
pub fn read_prompts(path: &Path) -> Result<Vec<PromptLine>> {
    let name = path.display();
    let text = read_text(path, MAX_LIST_BYTES)?;

    let mut lines = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let prompt = line.trim();
        if !prompt.is_empty() && !is_comment(prompt) {
            lines.push(PromptLine {
                number: index + 1,
                prompt: prompt.to_owned(),
            });
        }
    }
    ensure!(!lines.is_empty(), "the list {name} has no prompts");
    Ok(lines)
}

/// The prompt's first letters and digits, and the checksum of all of it and of the settings, so
/// that the name stays the same when other lines change.
fn file_stem(prompt: &str, checksum: &str, repeat: u32) -> String {
    let words: Vec<&str> = prompt
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    let slug = words.join("-").to_lowercase();
    let mut stem: String = slug.chars().take(MAX_SLUG_LENGTH).collect();
    if !stem.is_empty() {
        stem.push('-');
    }
    stem += checksum;
    if repeat > 0 {
        stem += &format!("-{}", repeat + 1);
    }
    stem
}

/// A command that accepts `--list`.
pub trait ListCommand {
    /// The extension of each result, or empty if a result is a folder.
    const EXTENSION: &str;

    fn load_engine(&self, context: &mut CommandContext) -> Result<Engine>;

    /// Runs one request, and saves its result at `target`.
    fn generate(
        &self,
        engine: &Engine,
        request: Request,
        target: &Target,
        context: &mut CommandContext,
    ) -> Result<()>;
}

pub struct PromptList<'a> {
    path: &'a Path,
    shard: Option<Shard>,
}

/// A line whose result does not exist yet.
struct PendingLine {
    line: PromptLine,
    /// How many earlier lines have the same prompt.
    repeat: u32,
    output: PathBuf,
}

impl PromptList<'_> {
    /// `request` is that of the flags. A repeated prompt gets the next seed. A line that fails does
    /// not stop the rest, unless it would have failed with any prompt.
    pub fn run<C: ListCommand>(
        &self,
        command: &C,
        request_args: &RequestArgs,
        request: Request,
        folder: &Path,
        invocation: &Invocation,
        context: &mut CommandContext,
    ) -> Result<()> {
        ensure!(
            !streams::is_stream(folder),
            "--list writes a folder, and not to standard output"
        );
        let digest = invocation.digest_settings()?;
        let negative_prompt = request_args.negative_prompt()?.unwrap_or_default();
        let pending = self.pending_lines(&mut context.reporter, |prompt, repeat| {
            let stem = file_stem(prompt, &digest.checksum(prompt, &negative_prompt)?, repeat);
            Ok(folder.join(stem).with_extension(C::EXTENSION))
        })?;
        check_folder_writable(folder)?;
        if pending.is_empty() {
            return Ok(());
        }
        let engine = command.load_engine(context)?;
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;

        let mut failed = Vec::new();
        let mut messages = HashSet::new();
        for item in &pending {
            let mut line_request = request.clone().prompt(&item.line.prompt);
            if let Some(seed) = request_args.seed() {
                line_request = line_request.seed(seed.wrapping_add(item.repeat.into()));
            }
            let target = Target::Named(item.output.clone());
            context.reporter.set_line(Some(item.line.number));
            let Err(error) = command.generate(&engine, line_request, &target, context) else {
                continue;
            };
            failed.push(item.line.number.to_string());
            let message = errors::message(&error);
            let is_same = |other: anyhow::Error| errors::message(&other) == message;
            if !messages.insert(message.clone()) {
                context.reporter.failed_quietly(&error);
            } else if errors::is_cancelled(&error)
                || context.rehearse(&engine, &request).is_err_and(is_same)
            {
                return Err(error);
            } else {
                context.reporter.failed(&error);
            }
        }
        context.reporter.set_line(None);
        let count = failed.len();
        if count > MAX_NAMED_FAILURES {
            failed.truncate(MAX_NAMED_FAILURES);
            failed.push("...".into());
        }
        ensure!(
            count == 0,
            "{count} of {} lines of {} failed: {}",
            pending.len(),
            self.path.display(),
            failed.join(", ")
        );
        Ok(())
    }

    /// This shard's lines, without those whose results exist, which it reports as skipped.
    /// `path_of` takes a prompt, and how many earlier lines have it.
    fn pending_lines(
        &self,
        reporter: &mut Reporter,
        path_of: impl Fn(&str, u32) -> Result<PathBuf>,
    ) -> Result<Vec<PendingLine>> {
        let mut occurrences: HashMap<String, u32> = HashMap::new();
        let mut pending = Vec::new();
        for (position, line) in read_prompts(self.path)?.into_iter().enumerate() {
            let count = occurrences.entry(line.prompt.clone()).or_default();
            let repeat = *count;
            *count += 1;
            if self.shard.is_some_and(|shard| !shard.contains(position)) {
                continue;
            }
            let output = path_of(&line.prompt, repeat)?;
            if output.exists() {
                reporter.set_line(Some(line.number));
                reporter.skipped(&output);
                reporter.set_line(None);
            } else {
                pending.push(PendingLine {
                    line,
                    repeat,
                    output,
                });
            }
        }
        Ok(pending)
    }
}
