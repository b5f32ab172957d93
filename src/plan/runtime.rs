//! What a pipeline runs its graphs on.

use std::sync::Arc;

use super::graph::Graph;
use super::surface::SurfaceTile;
use crate::error::Result;
use crate::ops::Array;
use crate::weights::Weight;

/// The ways in which a pipeline can do with less memory. The fit planner chooses them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Strategy {
    /// The side of the VAE's tiles in latent cells, or `None` for the engine's own setting.
    pub vae_tile_size: Option<u32>,
    /// A video is decoded in tiles of time.
    pub temporal_tiling: bool,
    /// The side of the upscaler's tiles in pixels, or `None` for the engine's own setting.
    pub upscale_tile_size: Option<u32>,
    /// CFG runs the prompt and the negative prompt in turn, and not as one batch.
    pub sequential_cfg: bool,
}

/// What one run reads, and where its output goes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Io<'a> {
    /// In the order in which they were traced.
    pub inputs: &'a [&'a Array],
    /// A texture that is the one input.
    pub source: Option<&'a SurfaceTile<'a>>,
    /// A texture that gets the one output, which is then not returned.
    pub target: Option<&'a SurfaceTile<'a>>,
}

/// A graph that is bound to a request's constants. Its state lasts as long as it does.
pub(crate) trait Session {
    /// Fails with [`Error::Restart`](crate::Error::Restart) if the strategy has changed in a way
    /// that concerns this graph.
    fn run(&mut self, entry_point: usize, io: Io) -> Result<Vec<Array>>;

    /// On a dry run, counts so many runs of an entry point into the job's cost.
    fn declare_runs(&mut self, _entry_point: usize, _count: f64) {}

    /// Runs an entry point that has one output.
    fn call(&mut self, entry_point: usize, inputs: &[&Array]) -> Result<Array> {
        let io = Io {
            inputs,
            ..Io::default()
        };
        Ok(self.run(entry_point, io)?.swap_remove(0))
    }
}

/// The devices as one job sees them, or a [dry run](super::DryRun) of that job.
pub(crate) trait Runtime {
    fn bind(&self, graph: &Arc<Graph>, constants: Vec<Array>) -> Result<Box<dyn Session + '_>>;

    /// The strength of each of the request's LoRAs.
    fn adapter_strengths(&self) -> &[f32];

    /// The tile size for a latent with this longest side, if the VAE has to be tiled.
    fn vae_tile_size(&self, longest_side: usize) -> Option<u32>;

    /// Whether a video's VAE has to be tiled in time.
    fn temporal_tiling(&self) -> bool;

    /// The upscaler's tile size for a picture with this longest side, if it has to be a small one.
    fn upscale_tile_size(&self, longest_side: usize) -> Option<u32>;

    /// Whether a batch of both prompts would take too much memory.
    fn sequential_cfg(&self) -> bool;

    /// Whether only shapes matter. A pipeline then binds its graphs, and skips its heavy loops.
    fn is_dry_run(&self) -> bool {
        false
    }

    /// States the RAM that the pipeline's own images and latents take while the next graphs run.
    fn declare_host_bytes(&self, _bytes: usize) {}

    /// States that `graph` reads or writes a texture, through buffers of this size.
    fn declare_surface(&self, _graph: &Arc<Graph>, _bytes: usize) {}

    /// On a dry run, the [cost](Graph::cost) of the runs so far.
    fn cost(&self) -> f64 {
        0.0
    }

    /// States that the runs since the cost was `start` happen `count` times in all.
    fn declare_repeats(&self, _start: f64, _count: usize) {}

    /// Rows of an embedding table, as `[1, rows, width]`. Tables stay on the host, since a request
    /// reads few of their rows.
    fn gather_rows(&self, table: &Weight, rows: &[usize]) -> Result<Array> {
        let mut data = Vec::with_capacity(rows.len() * table.columns());
        for &row in rows {
            let row = table.rows(row..row + 1)?;
            data.extend(row.merged(self.adapter_strengths())?);
        }
        table.release();
        Ok(Array::new(&[1, rows.len(), table.columns()], data))
    }
}
