//! `run`: many jobs, with one load of their model.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::cli::GENERATING_COMMANDS;
use crate::companion_args::MapModelArgs;
use crate::context::CommandContext;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::job_args::{Defaults, JobArgs};
use crate::job_reader::{JobLine, read_lines};
use crate::request_args::RequestArgs;
use crate::texture_args::TextureOptions;
use crate::{errors, sd_cli, streams};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct RunArgs {
    /// A file with one job on each line, or - for standard input. A job is a JSON object of long
    /// options, such as {"prompt": "lava", "seed": 7, "output": "lava.png"}. The flags given here are
    /// its defaults
    jobs: PathBuf,
    /// What a job is unless it has a "command" [default: txt2img, or img2img with a starting picture]
    #[arg(long, value_parser = GENERATING_COMMANDS)]
    command: Option<String>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten, next_help_heading = "Textures")]
    texture: TextureOptions,
    #[command(flatten)]
    maps: MapModelArgs,
}

pub fn run(args: &RunArgs, invocation: &Invocation, context: &mut CommandContext) -> Result<()> {
    streams::reserve_input("`run`");
    let lines = read_lines(&args.jobs)?;
    let is_default = |long: &str| long != "command" && long != "verbose";
    let typed = invocation.typed_flags().iter();
    let mut runner = JobRunner {
        args,
        defaults: Defaults {
            command: args.command.as_deref(),
            flags: Vec::from_iter(typed.filter(|flag| is_default(&flag.long))),
        },
        program: sd_cli::program(),
        context,
        faults_of_defaults: None,
        writers: HashMap::new(),
    };
    let mut count = 0;
    let mut failed = 0;
    while let Some(line) = runner.context.console.receive(&lines, || {})? {
        count += 1;
        if !runner.answer(&line?)? {
            failed += 1;
        }
    }
    ensure!(failed == 0, "{failed} of {count} jobs failed");
    Ok(())
}

struct JobRunner<'a> {
    args: &'a RunArgs,
    defaults: Defaults<'a>,
    program: clap::Command,
    context: &'a mut CommandContext,
    /// The messages of the errors that the defaults cause by themselves, once a job has failed.
    faults_of_defaults: Option<Vec<String>>,
    /// The line that last wrote each file.
    writers: HashMap<PathBuf, usize>,
}

impl JobRunner<'_> {
    /// Runs a job, and says whether it succeeded. Fails if no later job should be run.
    fn answer(&mut self, line: &JobLine) -> Result<bool> {
        self.context.reporter.begin_job(line.number);
        let mut id = None;
        let result = JobArgs::parse(&line.bytes).and_then(|job| {
            let result = self.execute(&job);
            if job.names_output() {
                self.warn_of_replaced_outputs(line.number);
            }
            id = job.id;
            result
        });
        let answered = self.context.reporter.answer_job(id, result.as_ref().err());
        answered.context("cannot write to standard output")?;
        match result {
            Ok(()) => Ok(true),
            Err(error) if errors::is_cancelled(&error) || self.is_from_defaults(&error) => {
                Err(error)
            }
            Err(_) => Ok(false),
        }
    }

    fn execute(&mut self, job: &JobArgs) -> Result<()> {
        let args = job.command_line(&self.program, &self.defaults, &self.context.console)?;
        let (cli, mut invocation) = sd_cli::try_parse(&mut self.program, args)?;
        invocation.add_input(&self.args.jobs);
        cli.command.run(&invocation, self.context)
    }

    fn warn_of_replaced_outputs(&mut self, line: usize) {
        let mut replaced = None;
        for written in self.context.reporter.held() {
            for path in written.files.iter().chain([&written.output]) {
                if !path.is_file() {
                    continue;
                }
                let file = path.canonicalize().unwrap_or_else(|_| path.clone());
                let earlier = self.writers.insert(file, line);
                replaced = replaced.or(earlier.map(|earlier| (path, earlier)));
            }
        }
        if let Some((path, earlier)) = replaced {
            let name = path.display();
            let warning = format!("{name} was also the output of line {earlier}, and is replaced");
            self.context.console.warn(&warning);
        }
    }

    /// Whether the defaults alone fail in the same way, as every job that keeps them would.
    fn is_from_defaults(&mut self, error: &anyhow::Error) -> bool {
        // A line that does not parse is at fault itself.
        if error.is::<serde_json::Error>() || error.is::<clap::Error>() {
            return false;
        }
        let faults = self.faults_of_defaults.get_or_insert_with(|| {
            let checks = [
                self.args.check_request(),
                self.args.check_engine(self.context),
            ];
            // They are about no job.
            self.context.console.take_warnings();
            let faults = checks.into_iter().filter_map(Result::err);
            faults.map(|error| errors::message(&error)).collect()
        });
        faults.contains(&errors::message(error))
    }
}

impl RunArgs {
    fn check_request(&self) -> Result<()> {
        let request = self.request.request_with_placeholders()?;
        let request = self
            .texture
            .request(request.batch(1), self.request.circular);
        Ok(request.validate()?)
    }

    fn check_engine(&self, context: &mut CommandContext) -> Result<()> {
        let builder = self.engine.quiet_builder(DemoModel::Textures)?;
        let engine = context.engine(self.maps.apply(builder)?)?;
        context.rehearse(&engine, &self.request.request_without_pictures(Some(""))?)
    }
}
