//! A router as a pipeline's runtime.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::bound_graph::{BoundGraph, DeviceError};
use super::router::Router;
use crate::error::{Error, Result};
use crate::ops::Array;
use crate::plan::{Bindings, Graph, Io, Module, Role, Runtime, Session, Strategy};

impl Router<'_> {
    fn strategy(&self) -> Strategy {
        self.decision.borrow().placement.strategy
    }
}

impl Runtime for Router<'_> {
    fn bind(&self, graph: &Arc<Graph>, constants: Vec<Array>) -> Result<Box<dyn Session + '_>> {
        let bindings = Bindings {
            constants,
            adapter_strengths: self.adapter_strengths.clone(),
        };
        let bound = Rc::new(RefCell::new(BoundGraph::new(graph.clone(), bindings)));
        let mut all = self.bound_graphs.borrow_mut();
        all.retain(|other| other.strong_count() > 0);
        all.push(Rc::downgrade(&bound));
        Ok(Box::new(RoutedSession {
            router: self,
            bound,
            strategy: self.strategy(),
            costs: Vec::from_iter((0..graph.entry_points.len()).map(|entry| graph.cost(entry))),
        }))
    }

    fn adapter_strengths(&self) -> &[f32] {
        &self.adapter_strengths
    }

    fn vae_tile_size(&self, _longest_side: usize) -> Option<u32> {
        self.strategy().vae_tile_size
    }

    fn temporal_tiling(&self) -> bool {
        self.strategy().temporal_tiling
    }

    fn upscale_tile_size(&self, _longest_side: usize) -> Option<u32> {
        self.strategy().upscale_tile_size
    }

    fn sequential_cfg(&self) -> bool {
        self.strategy().sequential_cfg
    }
}

struct RoutedSession<'a> {
    router: &'a Router<'a>,
    bound: Rc<RefCell<BoundGraph>>,
    /// The one that its caller knows of.
    strategy: Strategy,
    /// That of each entry point.
    costs: Vec<f64>,
}

impl RoutedSession<'_> {
    fn check_strategy(&mut self) -> Result<()> {
        let current = self.router.strategy();
        let known = std::mem::replace(&mut self.strategy, current);
        let module = self.bound.borrow().graph.module;
        let has_changed = match module.role() {
            _ if module == Module::UPSCALER => known.upscale_tile_size != current.upscale_tile_size,
            Role::Denoiser => known.sequential_cfg != current.sequential_cfg,
            Role::Vae => {
                known.vae_tile_size != current.vae_tile_size
                    || known.temporal_tiling != current.temporal_tiling
            }
            Role::TextEncoder => false,
        };
        if has_changed {
            Err(Error::Restart)
        } else {
            Ok(())
        }
    }
}

impl Session for RoutedSession<'_> {
    fn run(&mut self, entry_point: usize, io: Io) -> Result<Vec<Array>> {
        let router = self.router;
        router.follow_budget()?;
        loop {
            self.check_strategy()?;
            let decision = router.decision();
            let result = router.job.monitor.run_graph(self.costs[entry_point], || {
                let mut bound = self.bound.borrow_mut();
                bound.run(router.machine, &decision, entry_point, io, &router.job)
            });
            match result {
                Ok(outputs) => return Ok(outputs),
                Err(DeviceError {
                    device,
                    error: error @ Error::OutOfMemory { .. },
                }) => {
                    router.back_off(device).map_err(|_| error)?;
                }
                Err(DeviceError { error, .. }) => return Err(error),
            }
        }
    }
}
