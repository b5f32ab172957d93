//! Finding all that a job will run, by running its pipeline on a runtime that computes nothing.

use std::cell::RefCell;
use std::sync::Arc;

use super::graph::Graph;
use super::runtime::{Io, Runtime, Session, Strategy};
use crate::error::Result;
use crate::ops::Array;
use crate::weights::Weight;

/// Graphs that are bound at the same time.
pub(crate) struct Phase {
    pub graphs: Vec<Arc<Graph>>,
    /// The images and latents that the host holds meanwhile.
    pub host_bytes: u64,
}

impl Phase {
    fn covers(&self, other: &Self) -> bool {
        let graphs = self.graphs.iter().map(Arc::as_ptr);
        self.host_bytes >= other.host_bytes && graphs.eq(other.graphs.iter().map(Arc::as_ptr))
    }
}

/// What a job runs under one [`Strategy`].
#[derive(Default)]
pub(crate) struct Workload {
    pub phases: Vec<Phase>,
    /// The graphs that read or write a texture, and the bytes that each needs for its pixels.
    pub surfaces: Vec<(Arc<Graph>, u64)>,
    /// The longest side of the latents whose tiling is the planner's to choose, or 0.
    pub tileable_side: usize,
    /// The same of the pictures that are upscaled.
    pub upscaled_side: usize,
    /// Whether a video could be decoded either whole or in tiles of time.
    pub has_temporal_choice: bool,
    /// Whether CFG could be run either as a batch or in turn.
    pub has_cfg_choice: bool,
    /// The [cost](Graph::cost) of all its runs.
    pub cost: f64,
}

impl Workload {
    /// The bytes that a graph needs for the pixels of a texture, or 0.
    pub fn surface_bytes(&self, graph: &Arc<Graph>) -> u64 {
        let own = self
            .surfaces
            .iter()
            .filter(|(other, _)| Arc::ptr_eq(other, graph));
        own.map(|(_, bytes)| *bytes).fold(0, u64::max)
    }
}

#[derive(Default)]
struct Recording {
    workload: Workload,
    bound: Vec<Arc<Graph>>,
    host_bytes: usize,
}

/// A runtime that only records its graphs. Their outputs have the right shapes, and are zeros.
#[derive(Default)]
pub(crate) struct DryRun {
    strategy: Strategy,
    recording: RefCell<Recording>,
}

impl DryRun {
    pub fn new(strategy: Strategy) -> Self {
        Self {
            strategy,
            recording: RefCell::default(),
        }
    }

    pub fn into_workload(self) -> Workload {
        self.recording.into_inner().workload
    }
}

impl Runtime for DryRun {
    fn bind(&self, graph: &Arc<Graph>, _: Vec<Array>) -> Result<Box<dyn Session + '_>> {
        let recording = &mut *self.recording.borrow_mut();
        recording.bound.push(graph.clone());
        let phase = Phase {
            graphs: recording.bound.clone(),
            host_bytes: recording.host_bytes as u64,
        };
        let phases = &mut recording.workload.phases;
        if !phases.iter().any(|known| known.covers(&phase)) {
            phases.push(phase);
        }
        Ok(Box::new(DrySession {
            dry_run: self,
            graph: graph.clone(),
        }))
    }

    fn adapter_strengths(&self) -> &[f32] {
        &[]
    }

    fn vae_tile_size(&self, longest_side: usize) -> Option<u32> {
        let workload = &mut self.recording.borrow_mut().workload;
        workload.tileable_side = workload.tileable_side.max(longest_side);
        self.strategy.vae_tile_size
    }

    fn temporal_tiling(&self) -> bool {
        self.recording.borrow_mut().workload.has_temporal_choice = true;
        self.strategy.temporal_tiling
    }

    fn upscale_tile_size(&self, longest_side: usize) -> Option<u32> {
        let workload = &mut self.recording.borrow_mut().workload;
        workload.upscaled_side = workload.upscaled_side.max(longest_side);
        self.strategy.upscale_tile_size
    }

    fn sequential_cfg(&self) -> bool {
        self.recording.borrow_mut().workload.has_cfg_choice = true;
        self.strategy.sequential_cfg
    }

    fn is_dry_run(&self) -> bool {
        true
    }

    fn declare_host_bytes(&self, bytes: usize) {
        self.recording.borrow_mut().host_bytes = bytes;
    }

    fn declare_surface(&self, graph: &Arc<Graph>, bytes: usize) {
        let workload = &mut self.recording.borrow_mut().workload;
        workload.surfaces.push((graph.clone(), bytes as u64));
    }

    fn cost(&self) -> f64 {
        self.recording.borrow().workload.cost
    }

    fn declare_repeats(&self, start: f64, count: usize) {
        let cost = &mut self.recording.borrow_mut().workload.cost;
        *cost = start + (*cost - start) * count as f64;
    }

    fn gather_rows(&self, table: &Weight, rows: &[usize]) -> Result<Array> {
        Ok(Array::filled(&[1, rows.len(), table.columns()], 0.0))
    }
}

struct DrySession<'a> {
    dry_run: &'a DryRun,
    graph: Arc<Graph>,
}

impl Session for DrySession<'_> {
    fn declare_runs(&mut self, entry_point: usize, count: f64) {
        self.dry_run.recording.borrow_mut().workload.cost += count * self.graph.cost(entry_point);
    }

    fn run(&mut self, entry_point: usize, _: Io) -> Result<Vec<Array>> {
        self.declare_runs(entry_point, 1.0);
        let outputs = self.graph.entry_points[entry_point].outputs.iter();
        let zeros = outputs.map(|&value| Array::filled(self.graph.dims(value), 0.0));
        Ok(zeros.collect())
    }
}

impl Drop for DrySession<'_> {
    fn drop(&mut self) {
        let bound = &mut self.dry_run.recording.borrow_mut().bound;
        if let Some(index) = bound
            .iter()
            .position(|graph| Arc::ptr_eq(graph, &self.graph))
        {
            bound.remove(index);
        }
    }
}
