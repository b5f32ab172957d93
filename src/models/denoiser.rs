//! Running any denoising network on a runtime, with the branches of CFG as one batch or in turn.

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use crate::error::{Error, Result};
use crate::ops::{Array, Circular, Ops, Size};
use crate::plan::{DType, Graph, GraphCache, Module, Runtime, Session, Traced, Tracer};

pub(super) trait DenoiserNetwork: Send + Sync {
    /// See [`Graph::min_dtype`].
    fn min_dtype(&self) -> DType {
        DType::F16
    }

    /// Whether it has no way to tile, so that the latent has to be rolled between steps instead.
    fn has_fixed_positions(&self) -> bool {
        false
    }

    /// Those of the noisy latent, and of the prediction.
    fn latent_channels(&self) -> usize;

    /// `[1, width]`.
    fn embed_timestep(&self, timestep: f64) -> Array;

    /// Completes `conditions`, which has what [`Conditions::batch`] gives and the axes that tile.
    fn add_conditions(
        &self,
        runtime: &dyn Runtime,
        inputs: &DenoiserInputs,
        branches: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()>;

    /// `latent` and `timestep` have the batch size of the prompts.
    fn trace(
        &self,
        tracer: &Tracer,
        latent: &Traced,
        timestep: &Traced,
        conditions: &Conditions<Traced>,
    ) -> Result<Traced>;
}

#[derive(PartialEq)]
struct GraphKey {
    latent_size: Size,
    /// The shapes of each entry point's conditions.
    batches: Vec<Conditions<Vec<usize>>>,
}

pub(crate) struct Denoiser {
    network: Box<dyn DenoiserNetwork>,
    graphs: GraphCache<GraphKey>,
}

impl Denoiser {
    pub(super) fn new(network: impl DenoiserNetwork + 'static) -> Self {
        Self {
            network: Box::new(network),
            graphs: GraphCache::default(),
        }
    }

    pub fn bind<'a>(
        &'a self,
        runtime: &'a dyn Runtime,
        branches: Vec<Branch<'a>>,
        inputs: &'a DenoiserInputs,
        circular: Circular,
    ) -> Result<BoundDenoiser<'a>> {
        let mut bound = BoundDenoiser {
            denoiser: self,
            runtime,
            branches,
            inputs,
            circular,
            session: None,
            entry_points: 0,
        };
        bound.bind()?;
        Ok(bound)
    }

    /// The entry points share the weights, and the memory of their activations.
    fn trace(&self, key: &GraphKey) -> Result<Graph> {
        let network = &self.network;
        let tracer = Tracer::new(Module::DENOISER);
        tracer.set_min_dtype(network.min_dtype());
        for shapes in &key.batches {
            let conditions = shapes.map(|dims| tracer.constant(dims));
            let latent = tracer.input(&key.latent_size.dims(1, network.latent_channels()));
            let timestep = tracer.input(&network.embed_timestep(0.0).dims);
            let batch = shapes.context[0];
            let latent = latent.repeat_batch(batch)?;
            let timestep = timestep.repeat_batch(batch)?;
            let prediction = network.trace(&tracer, &latent, &timestep, &conditions)?;
            tracer.end_entry_point(&[&prediction]);
        }
        tracer.finish()
    }
}

/// A denoiser with one request's conditions.
pub(crate) struct BoundDenoiser<'a> {
    denoiser: &'a Denoiser,
    runtime: &'a dyn Runtime,
    branches: Vec<Branch<'a>>,
    inputs: &'a DenoiserInputs,
    circular: Circular,
    session: Option<Box<dyn Session + 'a>>,
    entry_points: usize,
}

impl<'a> BoundDenoiser<'a> {
    fn bind(&mut self) -> Result<()> {
        self.session = None;
        // A batch reads the weights once, but takes each branch's activations.
        let count = self.branches.len();
        let dims = |index: usize| &self.branches[index].prompt.context.dims;
        let is_batched = count > 1
            && (1..count).all(|index| dims(index) == dims(0))
            && !self.runtime.sequential_cfg();
        let mut key = GraphKey {
            latent_size: self.inputs.latent_size,
            batches: Vec::new(),
        };
        let mut constants = Vec::new();
        for branches in self.branches.chunks(if is_batched { count } else { 1 }) {
            let mut conditions = Conditions::batch(branches, self.inputs);
            conditions.circular = self.circular;
            self.denoiser.network.add_conditions(
                self.runtime,
                self.inputs,
                branches,
                &mut conditions,
            )?;
            key.batches.push(conditions.map(|array| array.dims.clone()));
            conditions.map(|array| constants.push(array.clone()));
        }
        self.entry_points = key.batches.len();
        let graph = self
            .denoiser
            .graphs
            .get_or_trace(key, |key| self.denoiser.trace(key))?;
        self.session = Some(self.runtime.bind(&graph, constants)?);
        Ok(())
    }

    /// Changes the prompts, and the axes along which the image tiles.
    pub fn update(&mut self, branches: Vec<Branch<'a>>, circular: Circular) -> Result<()> {
        let mut pairs = branches.iter().zip(&self.branches);
        if circular == self.circular && pairs.all(|(new, old)| std::ptr::eq(new.prompt, old.prompt))
        {
            return Ok(());
        }
        self.branches = branches;
        self.circular = circular;
        self.bind()
    }

    /// The network's prediction for each branch, as a batch.
    pub fn predict(&mut self, latent: &Array, timestep: f64) -> Result<Array> {
        if !self.denoiser.network.has_fixed_positions() {
            return self.forward(latent, timestep);
        }
        // Each step sees the edges somewhere else, a whole number of patches away.
        let size = latent.size();
        let roll = |is_circular: bool, prime: u64, len: usize| {
            if is_circular {
                2 * (timestep.to_bits() % prime) as usize % len
            } else {
                0
            }
        };
        let top = roll(self.circular.y, 10_007, size.height);
        let left = roll(self.circular.x, 10_009, size.width);
        let prediction = self.forward(&latent.crop(top, left, size), timestep)?;
        Ok(prediction.crop(size.height - top, size.width - left, size))
    }

    fn forward(&mut self, latent: &Array, timestep: f64) -> Result<Array> {
        let timestep = self.denoiser.network.embed_timestep(timestep);
        loop {
            if let Some(session) = &mut self.session {
                let run = |entry_point| session.call(entry_point, &[latent, &timestep]);
                match (0..self.entry_points).map(run).collect::<Result<Vec<_>>>() {
                    Err(Error::Restart) => {}
                    predictions => return Array::concat(&predictions?, 0).check_finite("denoiser"),
                }
            }
            self.bind()?;
        }
    }
}
