//! `--list`: one result for each line of a file.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rushlight::{Engine, Request};

use crate::console::Console;
use crate::errors;
use crate::output::{check_folder_writable, print_status};
use crate::request_args::RequestArgs;

const MAX_LIST_BYTES: u64 = 64 << 20;
/// How many characters of a prompt go into its file name.
const MAX_SLUG_LENGTH: usize = 40;

#[derive(clap::Args)]
#[command(next_help_heading = "Many at once")]
pub struct ListArgs {
    /// A file of prompts, one on each line. -o is then their folder, and what is already there is
    /// skipped
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file", "batch_count"])]
    list: Option<PathBuf>,
    /// Do only shard i of n, counting from 1 or from 0
    #[arg(long, value_name = "i/n", requires = "list", value_parser = parse_shard)]
    shard: Option<Shard>,
}

impl ListArgs {
    /// `None` without `--list`.
    pub fn prompt_list(&self) -> Option<PromptList<'_>> {
        Some(PromptList {
            path: self.list.as_deref()?,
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

/// The lines of a list that are not blank.
pub fn read_prompts(path: &Path) -> Result<Vec<PromptLine>> {
    let name = path.display();
    let too_large = path
        .metadata()
        .is_ok_and(|file| file.len() > MAX_LIST_BYTES);
    ensure!(
        !too_large,
        "the list {name} is larger than the limit of 64 MiB"
    );
    let bytes = std::fs::read(path).with_context(|| format!("cannot read the list {name}"))?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed, "the list {name} is not UTF-8");

    let mut lines = Vec::new();
    for (index, line) in text.lines().enumerate() {
        let prompt = line.trim();
        if !prompt.is_empty() {
            lines.push(PromptLine {
                number: index + 1,
                prompt: prompt.to_owned(),
            });
        }
    }
    ensure!(!lines.is_empty(), "the list {name} has no prompts");
    Ok(lines)
}

/// The prompt's first letters and digits, and a checksum of all of it, so that the name stays the
/// same when other lines change.
fn file_stem(prompt: &str, repeat: u32) -> String {
    let words: Vec<&str> = prompt
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
        .collect();
    let slug = words.join("-").to_lowercase();
    let mut stem: String = slug.chars().take(MAX_SLUG_LENGTH).collect();
    if !stem.is_empty() {
        stem.push('-');
    }
    let mut crc = flate2::Crc::new();
    crc.update(prompt.as_bytes());
    stem += &format!("{:08x}", crc.sum());
    if repeat > 0 {
        stem += &format!("-{}", repeat + 1);
    }
    stem
}

/// A command that accepts `--list`.
pub trait ListCommand {
    /// The extension of each result, or empty if a result is a folder.
    const EXTENSION: &str;

    fn load_engine(&self, console: &Console) -> Result<Engine>;

    /// Runs one request, and saves its result at `output`.
    fn generate(
        &self,
        engine: &Engine,
        request: Request,
        output: &Path,
        console: &Console,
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
    /// A repeated prompt gets the next seed. A line that fails does not stop the rest.
    pub fn run<C: ListCommand>(
        &self,
        command: &C,
        request_args: &RequestArgs,
        folder: &Path,
        console: &Console,
    ) -> Result<()> {
        let pending = self.pending_lines(folder, C::EXTENSION)?;
        // Validates the flags once, before the model is loaded.
        let _ = request_args.request(Some(""))?;
        check_folder_writable(folder)?;
        if pending.is_empty() {
            return Ok(());
        }
        let engine = command.load_engine(console)?;
        std::fs::create_dir_all(folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;

        let mut failed = 0;
        for item in &pending {
            let result = request_args
                .with_seed_offset(item.repeat)
                .request(Some(&item.line.prompt))
                .and_then(|request| command.generate(&engine, request, &item.output, console));
            if let Err(error) = result {
                if errors::is_cancelled(&error) {
                    return Err(error);
                }
                let message = errors::describe(&error);
                console.note(&format!("{message} (line {})", item.line.number));
                failed += 1;
            }
        }
        ensure!(
            failed == 0,
            "{failed} of {} lines of {} failed",
            pending.len(),
            self.path.display()
        );
        Ok(())
    }

    /// This shard's lines, without those whose results exist, which it reports as skipped.
    fn pending_lines(&self, folder: &Path, extension: &str) -> Result<Vec<PendingLine>> {
        let mut occurrences: HashMap<String, u32> = HashMap::new();
        let mut pending = Vec::new();
        for (position, line) in read_prompts(self.path)?.into_iter().enumerate() {
            let count = occurrences.entry(line.prompt.clone()).or_default();
            let repeat = *count;
            *count += 1;
            if self.shard.is_some_and(|shard| !shard.contains(position)) {
                continue;
            }
            let stem = file_stem(&line.prompt, repeat);
            let output = folder.join(stem).with_extension(extension);
            if output.exists() {
                print_status(&format!("skipped {}", output.display()));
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
