//! A compiled graph: compile once, bind for each request, run for each step.

use std::sync::Arc;

use super::executor::{Executor, JobContext, Program, WeightResidency};
use crate::error::{Error, Result};
use crate::ops::Array;
use crate::plan::{Bindings, DType, Graph, Io};

/// After an error other than a cancel or a restart, it is to be dropped.
pub(crate) struct Executable {
    /// `None` while it is being replaced by a wider one, so that the two never add up.
    program: Option<Box<dyn Program>>,
    executor: Arc<dyn Executor>,
    graph: Arc<Graph>,
    residency: WeightResidency,
    dtype: DType,
    /// Whether an overflow has moved it to a wider dtype.
    has_overflowed: bool,
    bindings: Arc<Bindings>,
    /// Whether it is idle, and still has the setup's results for `bindings`.
    has_kept_setup: bool,
    /// The state while there is no program that has it.
    saved_state: Option<Vec<Array>>,
}

impl Executable {
    pub fn compile(
        executor: Arc<dyn Executor>,
        graph: Arc<Graph>,
        residency: WeightResidency,
        job: &JobContext,
    ) -> Result<Self> {
        let mut executable = Self {
            program: None,
            dtype: checked_dtype(&executor, &graph, None, job)?.unwrap_or(DType::F32),
            executor,
            graph,
            residency,
            has_overflowed: false,
            bindings: Arc::default(),
            has_kept_setup: false,
            saved_state: None,
        };
        executable.compile_program(job)?;
        Ok(executable)
    }

    /// Begins a request. Without `state`, that is zeros.
    pub fn bind(
        &mut self,
        bindings: Arc<Bindings>,
        state: Option<&[Array]>,
        job: &JobContext,
    ) -> Result<()> {
        let is_repeated = std::mem::take(&mut self.has_kept_setup) && self.bindings == bindings;
        self.bindings = bindings.clone();
        let program = self.program()?;
        if is_repeated {
            return program.rebind(&bindings, job);
        }
        program.bind(&bindings, job)?;
        match state {
            Some(state) => program.write_state(state),
            None => Ok(()),
        }
    }

    /// A step that gives NaN or infinity is run again, from the same state, in a wider dtype. That
    /// then stays for the rest of the request.
    pub fn run(&mut self, entry_point: usize, io: Io, job: &JobContext) -> Result<Vec<Array>> {
        if io.source.is_none() {
            let inputs = &self.graph.entry_points[entry_point].inputs;
            self.graph.check_shapes(inputs, io.inputs)?;
        }
        loop {
            let result = self.program()?.run(entry_point, io, job);
            if overflowed(&result)
                && let Some(wider) =
                    checked_dtype(&self.executor, &self.graph, Some(self.dtype), job)?
            {
                tracing::warn!("a network overflowed, and is run again in {wider}");
                let state = self.read_state()?;
                self.saved_state = Some(state.clone());
                self.dtype = wider;
                self.has_overflowed = true;
                self.compile_program(job)?;
                self.bind(self.bindings.clone(), Some(&state), job)?;
                self.saved_state = None;
                continue;
            }
            let outputs = result?;
            self.program()?.commit(entry_point, job)?;
            return Ok(outputs);
        }
    }

    /// Copies the state to the host, from where [`Executable::bind`] takes it to any device.
    pub fn read_state(&mut self) -> Result<Vec<Array>> {
        match self.saved_state.take() {
            Some(state) => Ok(state),
            None => self.program()?.read_state(),
        }
    }

    /// Ends a request, and gives the executable back if it can serve another. One that has moved to
    /// a wider dtype cannot: a picture would then depend on the requests before it.
    ///
    /// With `keeps_setup`, a next request with equal bindings skips the setup. The graph must have
    /// no state.
    pub fn unbind(mut self, keeps_setup: bool) -> Option<Self> {
        self.has_kept_setup = keeps_setup;
        if !keeps_setup {
            self.bindings = Arc::default();
        }
        self.program.as_mut()?.unbind(keeps_setup);
        (!self.has_overflowed).then_some(self)
    }

    /// Frees what [`Executable::unbind`] has kept.
    pub fn forget_setup(&mut self) {
        if std::mem::take(&mut self.has_kept_setup)
            && let Some(program) = &mut self.program
        {
            self.bindings = Arc::default();
            program.unbind(false);
        }
    }

    fn compile_program(&mut self, job: &JobContext) -> Result<()> {
        self.program = None;
        let executor = self.executor.clone();
        self.program = Some(executor.compile(&self.graph, self.dtype, self.residency, job)?);
        let tracker = self.executor.tracker();
        tracker.count(|created| created.executables += 1);
        Ok(())
    }

    fn program(&mut self) -> Result<&mut Box<dyn Program>> {
        let failed = || Error::Worker("an executable was used after it failed".into());
        self.program.as_mut().ok_or_else(failed)
    }
}

/// The narrowest dtype that is wider than `above`, and whose kernels pass their self-check.
fn checked_dtype(
    executor: &Arc<dyn Executor>,
    graph: &Graph,
    above: Option<DType>,
    job: &JobContext,
) -> Result<Option<DType>> {
    loop {
        let mut dtypes = executor.dtypes(graph)?.into_iter();
        match dtypes.find(|&dtype| Some(dtype) > above) {
            Some(dtype) if !executor.clone().self_check(graph, dtype, job)? => {}
            found => return Ok(found),
        }
    }
}

fn overflowed(result: &Result<Vec<Array>>) -> bool {
    match result {
        Ok(outputs) => !outputs.iter().all(Array::is_finite),
        Err(error) => matches!(error, Error::NotFinite { .. }),
    }
}
