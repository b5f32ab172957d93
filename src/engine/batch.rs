//! Generating a batch's pictures: all at once, or each handed over as it is made.

use std::sync::Arc;

use super::core::Core;
use super::handle::Engine;
use super::job::Job;
use super::output::Output;
use super::runner::Runner;
use crate::error::{Error, Result};
use crate::filter::Blocked;
use crate::pipeline::{Recorder, Request};
use crate::progress::{Monitor, Phase};

impl Engine {
    /// Queues a request whose pictures are made one after another, in the memory of one.
    ///
    /// Each goes to `on_picture` with its index in the batch as soon as it is made. That is called on
    /// the engine's thread, and its error ends the job. The job gives the pictures that the
    /// [filter](crate::EngineBuilder::filter) withheld, and fails if that is all of them.
    ///
    /// ```
    /// # #[cfg(feature = "demo")] {
    /// use rushlight::{Engine, ModelSource, Request};
    ///
    /// let engine = Engine::builder(ModelSource::demo()).build()?;
    /// let request = Request::new("lava").size(64, 64).steps(1).batch(3);
    /// # let folder = tempfile::tempdir().unwrap();
    /// let save = move |index, output: rushlight::Output| {
    ///     output.save(0, folder.path().join(format!("{index}.png")))
    /// };
    /// engine.stream_batch(request, save).wait()?;
    /// # }
    /// # Ok::<(), rushlight::Error>(())
    /// ```
    pub fn stream_batch(
        &self,
        request: Request,
        on_picture: impl FnMut(usize, Output) -> Result<()> + Send + 'static,
    ) -> Job<Vec<Blocked>> {
        self.job(move |core, monitor| core.stream_batch(&request, on_picture, monitor))
    }
}

/// What a batch's pictures have in common.
struct Batch<'a> {
    core: &'a Core,
    request: Request,
    /// See [`Request::on_canvas`].
    on_canvas: Request,
    picture_fields: Vec<(String, String)>,
    runner: Runner<'a>,
    monitor: &'a Monitor,
}

impl<'a> Batch<'a> {
    fn new(core: &'a Core, request: &Request, monitor: &'a Arc<Monitor>) -> Result<Self> {
        let defaults = &core.models.main.defaults;
        let request = request.for_picture(defaults);
        let on_canvas = request.on_canvas(defaults, monitor)?;
        Ok(Self {
            core,
            runner: core.adapted_runner(&on_canvas, monitor)?,
            picture_fields: request.picture_fields(monitor)?,
            request,
            on_canvas,
            monitor,
        })
    }

    /// `part` is all of it, or one of its pictures.
    fn generate(&self, part: &Request) -> Result<Output> {
        let (generated, report) = self.core.run(&self.runner, self.monitor, |pipeline| {
            pipeline.generate(part)
        })?;
        let recorder = Recorder {
            request: &self.request,
            settings: &generated.settings,
            engine: &self.core.record,
            pictures: &self.picture_fields,
        };
        let (batch_indices, images): (Vec<_>, _) = generated.images.into_iter().unzip();
        let parameters = batch_indices
            .iter()
            .map(|&index| recorder.parameters(index));
        Ok(Output {
            parameters: parameters.collect(),
            images,
            batch_indices,
            blocked: generated.blocked,
            settings: generated.settings,
            report,
        })
    }

    fn compare_with_original(&self, output: &Output) {
        if let Some(parameters) = output.parameters.first() {
            self.request.warn_if_not_as_original(parameters);
        }
    }
}

impl Core {
    pub fn generate(&self, request: &Request, monitor: &Arc<Monitor>) -> Result<Output> {
        let batch = Batch::new(self, request, monitor)?;
        let output = batch.generate(&batch.on_canvas)?;
        batch.compare_with_original(&output);
        Ok(output)
    }

    fn stream_batch(
        &self,
        request: &Request,
        mut on_picture: impl FnMut(usize, Output) -> Result<()>,
        monitor: &Arc<Monitor>,
    ) -> Result<Vec<Blocked>> {
        let batch = Batch::new(self, request, monitor)?;
        let parts = batch.on_canvas.split();
        let count = parts.len();
        let mut blocked = Vec::new();
        for (index, part) in parts.enumerate() {
            if index == 0 && count > 1 {
                let cost = batch.runner.request_workloads(&part, monitor).cost()?;
                monitor.plan(vec![Phase::Device(cost); count]);
            }
            match batch.generate(&part) {
                Err(Error::Blocked(picture @ Blocked::Picture { .. })) => blocked.push(picture),
                output => {
                    let output = output?;
                    if index == blocked.len() {
                        batch.compare_with_original(&output);
                    }
                    self.models.files().check_unchanged()?;
                    on_picture(index, output)?;
                }
            }
        }
        if blocked.len() == count {
            return Err(Error::Blocked(blocked.swap_remove(0)));
        }
        Ok(blocked)
    }
}
