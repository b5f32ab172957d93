//! Tracing a request's stages without running them, so that its memory is settled before the first.

use std::sync::Arc;

use super::Pipeline;
use super::autoencode::{Autoencoder, Source};
use crate::error::Result;
use crate::models::{Condition, Guides};
use crate::ops::Array;
use crate::plan::{Phase, Recorder, Variant, Workload};
use crate::text::Prompt;

/// The tiles that the planner may choose, in latent cells.
const TILES: [u32; 3] = [32, 16, 8];
/// About the copies of a latent that a sampler holds, in f32s.
const LATENT_COPIES: usize = 24;

/// What a request will run.
pub(super) struct Outline<'a> {
    pub prompts: &'a [Prompt],
    pub sources: &'a [Source<'a>],
    pub guides: &'a Guides,
    pub previews: bool,
    /// The bytes that its results take.
    pub result_bytes: usize,
    pub on_surface: bool,
}

impl Pipeline<'_> {
    /// Latents of zeros, of the sizes that these would have.
    pub(super) fn blank_latents(&self, sources: &[Source]) -> Vec<Array> {
        let (scale, channels) = (self.defaults.scale, self.defaults.channels);
        sources
            .iter()
            .map(|source| Array::filled(&[1, source.size[0] / scale, source.size[1] / scale, channels], 0.0))
            .collect()
    }

    pub(super) fn workload(
        &self,
        Outline { prompts, sources, guides, previews, result_bytes, on_surface }: Outline,
    ) -> Result<Workload> {
        let (recorder, quiet) = (Recorder::default(), tracing::subscriber::NoSubscriber::new());
        let encode = |prompt| (self.model.text)(&recorder, prompt);
        let conditions = tracing::subscriber::with_default(quiet, || {
            prompts.iter().map(encode).collect::<Result<Vec<Condition>>>()
        })?;
        let (texts, conditions) = (recorder.take(), conditions.iter().collect::<Vec<_>>());
        for batch in conditions.chunk_by(|a, b| a.context.dims == b.context.dims) {
            drop(self.model.denoiser.start(&recorder, batch, guides)?);
        }
        let (denoisers, Guides { size, wraps, .. }, scale) = (recorder.take(), guides, self.defaults.scale);

        let floats = conditions.iter().map(|condition| condition.context.data.len()).sum::<usize>()
            + LATENT_COPIES * size[0] * size[1] * self.defaults.channels;
        let phase =
            |plans, pixels: usize| Phase { plans, host_bytes: (result_bytes + 4 * floats + 16 * pixels) as u64 };
        let variant = |tile| {
            let mut phases: Vec<Phase> = texts.iter().map(|plan| phase(vec![plan.clone()], 0)).collect();
            for source in sources {
                phases.push(phase(
                    vec![Autoencoder::encoder(self, source, *wraps).plan(tile)?.into()],
                    2 * source.size[0] * source.size[1],
                ));
            }
            let decoder = |coder| Autoencoder::decoder(self, coder, *size, *wraps).plan(tile).map(Arc::new);
            let (preview, pixels) = (
                self.model.codec.taesd.as_ref().filter(|_| previews).map(decoder).transpose()?,
                size[0] * size[1] * scale * scale,
            );
            phases.push(phase(denoisers.iter().cloned().chain(preview).collect(), if previews { pixels } else { 0 }));
            phases.push(phase(vec![decoder(self.coder)?], pixels));
            Ok(Variant { tile, phases })
        };
        let longest =
            sources.iter().flat_map(|source| source.size.map(|side| side / scale)).chain(*size).max().unwrap_or(0);
        let tiles = TILES.into_iter().filter(|&tile| self.tiling.is_none() && (tile as usize) < longest).map(Some);
        let surface_bytes = if on_surface { 16 * (longest * scale).pow(2) as u64 } else { 0 };
        Ok(Workload {
            variants: std::iter::once(None).chain(tiles).map(variant).collect::<Result<_>>()?,
            surface_bytes,
        })
    }
}
