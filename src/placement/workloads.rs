//! A job's dry runs, each made when the planner first asks for it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use tracing::subscriber::{NoSubscriber, with_default};

use crate::error::Result;
use crate::plan::{DryRun, Runtime, Strategy, Workload};

type Job<'a> = Box<dyn Fn(&dyn Runtime) -> Result<()> + 'a>;

pub(crate) struct Workloads<'a> {
    job: Job<'a>,
    known: RefCell<HashMap<Strategy, Rc<Workload>>>,
}

impl<'a> Workloads<'a> {
    /// `job` is the very code that is then run on the devices.
    pub fn new(job: impl Fn(&dyn Runtime) -> Result<()> + 'a) -> Self {
        Self {
            job: Box::new(job),
            known: RefCell::default(),
        }
    }

    /// The job's [cost](crate::plan::Graph::cost), if memory is not short.
    pub fn cost(&self) -> Result<f64> {
        Ok(self.get(Strategy::default())?.cost)
    }

    pub(super) fn get(&self, strategy: Strategy) -> Result<Rc<Workload>> {
        if let Some(workload) = self.known.borrow().get(&strategy) {
            return Ok(workload.clone());
        }
        let dry_run = DryRun::new(strategy);
        // Its warnings are given once, by the real run.
        with_default(NoSubscriber::new(), || (self.job)(&dry_run))?;
        let workload = Rc::new(dry_run.into_workload());
        self.known.borrow_mut().insert(strategy, workload.clone());
        Ok(workload)
    }
}
