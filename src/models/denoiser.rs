//! Running any denoising network on a runtime, with the branches of CFG as one batch or in turn.

use super::conditioning::{Branch, Conditions, DenoiserInputs};
use super::step_cache::{CacheAge, CacheTracer, Reuse};
use crate::error::{Error, Result};
use crate::ops::{Array, Circular, Ops, Size};
use crate::plan::{DType, Graph, GraphCache, Io, Module, Runtime, Session, Traced, Tracer};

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

    /// `[rows, width]`, usually of one row.
    fn embed_timestep(&self, timestep: f64) -> Array;

    /// Completes `conditions`, which has what [`Conditions::batch`] gives and the axes that tile.
    fn add_conditions(
        &self,
        runtime: &dyn Runtime,
        inputs: &DenoiserInputs,
        branches: &[Branch],
        conditions: &mut Conditions<Array>,
    ) -> Result<()>;

    /// `latent` and `timestep` are repeated for each of the prompts. Where a video's frames have
    /// different timesteps, `timestep` has a row for each.
    fn trace(
        &self,
        cache: &mut CacheTracer,
        latent: &Traced,
        timestep: &Traced,
        conditions: &Conditions<Traced>,
    ) -> Result<Traced>;
}

#[derive(PartialEq)]
struct GraphKey {
    latent_size: Size,
    timestep_dims: Vec<usize>,
    caches_steps: bool,
    /// The shapes of each batch's conditions.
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

    /// See [`DenoiserNetwork::has_fixed_positions`].
    pub fn has_fixed_positions(&self) -> bool {
        self.network.has_fixed_positions()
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
            caches: Vec::new(),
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
            CacheTracer::trace(&tracer, key.caches_steps, |cache| {
                let latent = tracer.input(&key.latent_size.dims(1, network.latent_channels()));
                let timestep = tracer.input(&key.timestep_dims);
                let batch = shapes.context[0];
                let latent = latent.repeat_batch(batch)?;
                let timestep = timestep.repeat_batch(batch)?;
                network.trace(cache, &latent, &timestep, &conditions)
            })?;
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
    /// One for each batch. `None` while it holds nothing.
    caches: Vec<Option<CacheAge>>,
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
            timestep_dims: self.embed_timestep(0.0).dims,
            caches_steps: self.inputs.caches_steps,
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
        self.caches = key.batches.iter().map(|_| None).collect();
        let graph = self
            .denoiser
            .graphs
            .get_or_trace(key, |key| self.denoiser.trace(key))?;
        self.session = Some(self.runtime.bind(&graph, constants)?);
        Ok(())
    }

    fn embed_timestep(&self, timestep: f64) -> Array {
        let network = &self.denoiser.network;
        let noisy = network.embed_timestep(timestep);
        if !self.inputs.has_clean_first_frame {
            return noisy;
        }
        let clean = network.embed_timestep(0.0);
        let mut rows = vec![&clean];
        rows.resize(self.inputs.latent_size.frames.unwrap_or(1), &noisy);
        Array::concat(rows, 0)
    }

    /// Changes the prompts, and the axes along which the image tiles.
    pub fn update(&mut self, branches: Vec<Branch<'a>>, circular: Circular) -> Result<()> {
        let prompt = |branch: &Branch| std::ptr::from_ref(branch.prompt);
        let old_prompts = self.branches.iter().map(prompt);
        if circular == self.circular && branches.iter().map(prompt).eq(old_prompts) {
            return Ok(());
        }
        self.branches = branches;
        self.circular = circular;
        self.bind()
    }

    /// On a dry run, counts so many predictions in full, and so many from the step cache.
    pub fn declare_runs(&mut self, full: f64, cached: f64) {
        let Some(session) = &mut self.session else {
            return;
        };
        for batch in 0..self.caches.len() {
            if self.inputs.caches_steps {
                session.declare_runs(2 * batch, full);
                session.declare_runs(2 * batch + 1, cached);
            } else {
                session.declare_runs(batch, full + cached);
            }
        }
    }

    /// The network's prediction for each branch, as a batch.
    pub fn predict(&mut self, latent: &Array, timestep: f64) -> Result<Array> {
        self.predict_with(latent, timestep, None)
    }

    /// With `reuse`, it may take features from the last step that ran in full.
    pub fn predict_with(
        &mut self,
        latent: &Array,
        timestep: f64,
        reuse: Option<Reuse>,
    ) -> Result<Array> {
        if !self.denoiser.has_fixed_positions() || self.circular == Circular::default() {
            return self.forward(latent, timestep, reuse);
        }
        // Each step sees the edges somewhere else, a whole number of patches away. So no features
        // of another step line up.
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
        let prediction = self.forward(&latent.crop(top, left, size), timestep, None)?;
        Ok(prediction.crop(size.height - top, size.width - left, size))
    }

    fn forward(&mut self, latent: &Array, timestep: f64, reuse: Option<Reuse>) -> Result<Array> {
        let timestep = self.embed_timestep(timestep);
        let io = Io {
            inputs: &[latent, &timestep],
            ..Io::default()
        };
        loop {
            let batches = 0..self.caches.len();
            let run = |batch| self.run_batch(batch, io, reuse);
            match batches.map(run).collect::<Result<Vec<_>>>() {
                Err(Error::Restart) => self.bind()?,
                predictions => return Array::concat(&predictions?, 0).check_finite("denoiser"),
            }
        }
    }

    fn run_batch(&mut self, batch: usize, io: Io, reuse: Option<Reuse>) -> Result<Array> {
        let session = self.session.as_mut().ok_or(Error::Restart)?;
        if !self.inputs.caches_steps {
            return session.call(batch, io.inputs);
        }
        if let (Some(cache), Some(reuse)) = (&mut self.caches[batch], reuse)
            && cache.is_worth_trying(reuse)
        {
            let mut outputs = session.run(2 * batch + 1, io)?;
            if cache.accepts(outputs.get(1), reuse) {
                return Ok(outputs.swap_remove(0));
            }
        }
        let mut outputs = session.run(2 * batch, io)?;
        let prediction = outputs.remove(0);
        self.caches[batch] = Some(CacheAge::new(outputs.pop()));
        Ok(prediction)
    }
}
