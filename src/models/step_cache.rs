//! Reusing most of a denoiser's work from an earlier step.
//!
//! A cached denoiser has two entry points for each batch: a full one, which also stores features in
//! the graph's state, and a cheap one, which reads them. Both trace the whole network, and
//! dead-code elimination removes what the cheap one does not need.

use crate::error::Result;
use crate::ops::{Array, Ops};
use crate::plan::{Traced, Tracer};

/// About the tokens on which two steps' first blocks are compared.
const PROBE_TOKENS: usize = 256;

/// When a step may use the cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reuse {
    /// A UNet runs in full once in this many steps.
    pub interval: u32,
    /// A transformer runs in full once its first block's residual has changed by this share.
    pub threshold: f32,
}

/// The image's tokens in a transformer's residual stream.
pub(super) struct BlockOutputs<T> {
    pub input: T,
    pub first: T,
    pub last: T,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Uncached,
    Full,
    Cheap,
}

/// The cache of one batch, while its entry points are traced.
pub(super) struct CacheTracer<'a> {
    pub tracer: &'a Tracer,
    pass: Pass,
    state: Option<Traced>,
    probe: Option<Traced>,
}

impl<'a> CacheTracer<'a> {
    /// Traces `network` as one entry point, or if it `is_cached` as a full one and then a cheap
    /// one. Each gives the prediction, and a transformer's then also its probe.
    pub fn trace(
        tracer: &'a Tracer,
        is_cached: bool,
        network: impl Fn(&mut Self) -> Result<Traced>,
    ) -> Result<()> {
        let passes: &[Pass] = if is_cached {
            &[Pass::Full, Pass::Cheap]
        } else {
            &[Pass::Uncached]
        };
        let mut cache = Self {
            tracer,
            pass: Pass::Uncached,
            state: None,
            probe: None,
        };
        for &pass in passes {
            cache.pass = pass;
            let prediction = network(&mut cache)?;
            let outputs = [&prediction].into_iter().chain(&cache.probe);
            tracer.end_entry_point(&Vec::from_iter(outputs));
        }
        Ok(())
    }

    /// DeepCache (Ma et al. 2024): a UNet's deep features change slowly, so only the layers outside
    /// them run at every step.
    pub fn deep_features(&mut self, features: Traced) -> Result<Traced> {
        if self.pass == Pass::Full {
            let state = self.tracer.state(features.dims());
            self.tracer.update(&state, &features)?;
            self.state = Some(state);
            return Ok(features);
        }
        Ok(self.state.clone().unwrap_or(features))
    }

    /// First-block caching: while a transformer's first block adds about the same as it did, so do
    /// the later ones. Gives the last block's output.
    pub fn later_blocks(&mut self, blocks: BlockOutputs<Traced>) -> Result<Traced> {
        if self.pass == Pass::Uncached {
            return Ok(blocks.last);
        }
        let first = sample_tokens(&blocks.first)?;
        self.probe = Some(sample_tokens(&blocks.input)?.scale_add(-1.0, Some(&first))?);
        if let Some(residual) = &self.state {
            return blocks.first.add_broadcast(residual);
        }
        let state = self.tracer.state(blocks.last.dims()).keep_f32();
        let residual = blocks.first.scale_add(-1.0, Some(&blocks.last))?;
        self.tracer.update(&state, &residual)?;
        self.state = Some(state);
        Ok(blocks.last)
    }
}

/// Evenly spaced tokens. An odd stride does not keep to a few of the image's columns.
fn sample_tokens(x: &Traced) -> Result<Traced> {
    let [batch, tokens, width] = [0, 1, 2].map(|axis| x.dims()[axis]);
    let stride = (tokens / PROBE_TOKENS) | 1;
    let count = tokens / stride;
    x.narrow(1, 0..count * stride)?
        .reshape(&[batch, count, stride * width])?
        .narrow(2, 0..width)
}

/// What the host knows of one batch's cache.
pub(super) struct CacheAge {
    /// The cheap steps since the full one.
    cheap_steps: u32,
    /// The full step's, if the network is a transformer.
    probe: Option<Array>,
}

impl CacheAge {
    pub fn new(probe: Option<Array>) -> Self {
        Self {
            cheap_steps: 0,
            probe,
        }
    }

    pub fn is_worth_trying(&self, reuse: Reuse) -> bool {
        self.probe.is_some() || self.cheap_steps + 1 < reuse.interval
    }

    /// Whether a cheap step that gave `probe` is close enough to stand.
    pub fn accepts(&mut self, probe: Option<&Array>, reuse: Reuse) -> bool {
        self.cheap_steps += 1;
        let (Some(old), Some(new)) = (&self.probe, probe) else {
            return true;
        };
        let pairs = old.data.iter().zip(&new.data);
        let change: f64 = pairs.map(|(old, new)| f64::from((old - new).abs())).sum();
        let size: f64 = old.data.iter().map(|old| f64::from(old.abs())).sum();
        change < f64::from(reuse.threshold) * size
    }
}
