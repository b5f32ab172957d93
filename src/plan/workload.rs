//! Everything that a request will run, found by tracing it without computing.

use std::cell::RefCell;
use std::sync::Arc;

use super::{Device, Io, Plan, Session};
use crate::error::Result;
use crate::ops::Array;

/// Plans that are alive together.
#[derive(Clone, Default)]
pub(crate) struct Phase {
    pub plans: Vec<Arc<Plan>>,
    /// The pictures and latents that the host holds meanwhile.
    pub host_bytes: u64,
}

/// A request's phases with one way of running the VAE.
pub(crate) struct Variant {
    /// The side of its tiles in latent cells, or `None` for the engine's own setting.
    pub tile: Option<u32>,
    pub phases: Vec<Phase>,
}

pub(crate) struct Workload {
    /// The one that takes most memory first.
    pub variants: Vec<Variant>,
    /// The bytes for pixels, if the VAE reads or writes a [`Surface`](super::Surface) and so must run on the host's device.
    pub surface_bytes: u64,
}

impl Workload {
    pub fn of(plans: Vec<Arc<Plan>>) -> Self {
        Self { variants: vec![Variant { tile: None, phases: vec![Phase { plans, host_bytes: 0 }] }], surface_bytes: 0 }
    }
}

/// A device that only keeps the plans that it is given. Their outputs have the right shapes, and are zeros.
#[derive(Default)]
pub(crate) struct Recorder(RefCell<Vec<Arc<Plan>>>);

impl Recorder {
    pub fn take(&self) -> Vec<Arc<Plan>> {
        self.0.take()
    }
}

impl Device for Recorder {
    fn start(&self, plan: Plan) -> Result<Box<dyn Session + '_>> {
        let plan = Arc::new(plan);
        self.0.borrow_mut().push(plan.clone());
        Ok(Box::new(Blank(plan)))
    }
}

struct Blank(Arc<Plan>);

impl Session for Blank {
    fn step(&mut self, _: Io) -> Result<Vec<Array>> {
        Ok(self.0.outputs.iter().map(|&value| Array::filled(&self.0.shapes[value], 0.0)).collect())
    }
}
