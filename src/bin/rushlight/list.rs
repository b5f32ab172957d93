//! `--list`: one result for each line of a file.

use std::collections::HashMap;
use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rushlight::{Engine, Error, Request};

use crate::args::RequestArgs;
use crate::console::Console;

#[derive(clap::Args)]
#[command(next_help_heading = "Many at once")]
pub struct ListArgs {
    /// A file of prompts, one on each line. -o is then their folder, and what is already there is skipped
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file", "batch_count"])]
    pub list: Option<PathBuf>,
    /// Do only share i of n, counting from 1 or from 0
    #[arg(long, value_name = "i/n", requires = "list", value_parser = shard)]
    shard: Option<(usize, usize)>,
}

fn shard(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text.split_once('/').and_then(|(share, count)| share.parse().ok().zip(count.parse().ok()));
    numbers.filter(|&(share, count)| count > 0 && share <= count).ok_or("give i/n with i at most n, such as 1/4")
}

/// The lines that are not blank, each with its number.
pub fn lines(path: &Path) -> Result<Vec<(usize, String)>> {
    ensure!(
        !path.metadata().is_ok_and(|file| file.len() > 64 << 20),
        "the list {} is larger than the limit of 64 MiB",
        path.display()
    );
    let bytes = std::fs::read(path).with_context(|| format!("cannot read the list {}", path.display()))?;
    let (text, _, damaged) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!damaged, "the list {} is not UTF-8", path.display());
    let lines: Vec<_> =
        (1..).zip(text.lines().map(|line| line.trim().to_owned())).filter(|line| !line.1.is_empty()).collect();
    ensure!(!lines.is_empty(), "the list {} has no prompts", path.display());
    Ok(lines)
}

/// The prompt's first letters and digits, and a checksum of all of it. It stays the same when other lines change.
fn name(prompt: &str, repeat: u32) -> String {
    let words =
        prompt.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
    let mut sum = flate2::Crc::new();
    sum.update(prompt.as_bytes());
    let repeat = if repeat > 0 { format!("-{}", repeat + 1) } else { String::new() };
    format!("{}-{:08x}{repeat}", String::from_iter(words.to_lowercase().chars().take(40)), sum.sum())
        .trim_start_matches('-')
        .into()
}

/// What a command makes of a list.
pub struct Batch<'a> {
    pub request: &'a RequestArgs,
    pub folder: &'a Path,
    /// Of each result, or empty for a folder.
    pub extension: &'a str,
    pub load: &'a dyn Fn() -> Result<Engine>,
    pub make: &'a dyn Fn(&Engine, Request, &Path) -> Result<()>,
}

impl ListArgs {
    /// A line that comes again gets the next seed. One that fails does not stop the rest.
    pub fn run(
        &self,
        list: &Path,
        Batch { request, folder, extension, load, make }: Batch,
        console: &Console,
    ) -> Result<()> {
        let ((share, shares), mut seen, mut waiting) = (self.shard.unwrap_or((1, 1)), HashMap::new(), Vec::new());
        for (index, (number, prompt)) in lines(list)?.into_iter().enumerate() {
            let repeat = *seen.entry(prompt.clone()).and_modify(|repeat| *repeat += 1).or_insert(0);
            let path = folder.join(name(&prompt, repeat)).with_extension(extension);
            match ((index + 1) % shares == share % shares, path.exists()) {
                (true, true) => drop(writeln!(stdout(), "skipped {}", path.display())),
                (true, false) => waiting.push((number, prompt, repeat, path)),
                _ => {}
            }
        }
        drop(request.request(Some(""))?);
        crate::materials::check_writable(folder)?;
        if waiting.is_empty() {
            return Ok(());
        }
        let (engine, mut failed) = (load()?, 0);
        std::fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        for (number, prompt, repeat, path) in &waiting {
            match request.later(*repeat).request(Some(prompt)).and_then(|request| make(&engine, request, path)) {
                Err(error) if matches!(error.downcast_ref(), Some(Error::Cancelled)) => return Err(error),
                Err(error) => {
                    console.note(&format!("{} (line {number})", crate::describe(&error)));
                    failed += 1;
                }
                Ok(()) => {}
            }
        }
        ensure!(failed == 0, "{failed} of {} lines of {} failed", waiting.len(), list.display());
        Ok(())
    }
}
