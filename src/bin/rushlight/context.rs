//! What the generating commands work with, and what `run` keeps from one job to the next.

use std::time::Instant;

use anyhow::Result;
use rushlight::{Engine, EngineBuilder, Request};

use crate::console::Console;
use crate::reporter::{Format, Reporter};

pub struct CommandContext {
    pub console: Console,
    pub reporter: Reporter,
    /// Whether the engine may serve other requests than the first.
    has_many_jobs: bool,
    /// The text of the last engine's settings, and that engine.
    kept: Option<(String, Engine)>,
}

impl CommandContext {
    pub fn new(format: Format, console: &Console) -> Self {
        Self {
            console: console.clone(),
            reporter: Reporter::new(format, console.clone()),
            has_many_jobs: format == Format::Jobs,
            kept: None,
        }
    }

    /// The last engine if it has these settings, or else a new one in its place.
    pub fn engine(&mut self, builder: EngineBuilder) -> Result<Engine> {
        let settings = format!("{builder:?}");
        // One that differs gives up its memory before the next is planned.
        self.kept.take_if(|(kept, _)| *kept != settings);
        if let Some((_, engine)) = &self.kept {
            return Ok(engine.clone());
        }
        let started = Instant::now();
        let engine = self.console.wait(builder.spawn())?;
        self.reporter.load_time = Some(started.elapsed());
        self.kept = Some((settings, engine.clone()));
        Ok(engine)
    }

    /// The same, and a command's only request must fit before any weight is read.
    pub fn engine_for(&mut self, builder: EngineBuilder, request: &Request) -> Result<Engine> {
        match self.has_many_jobs {
            true => self.engine(builder),
            false => self.engine(builder.planned_for(request.clone())),
        }
    }

    /// Fails as running `request` would, as far as can be told without running it.
    pub fn rehearse(&self, engine: &Engine, request: &Request) -> Result<()> {
        engine.check(request)?;
        Ok(self.console.wait(engine.fit(request.clone()))?.check()?)
    }
}
