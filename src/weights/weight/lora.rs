//! The LoRAs that a weight carries beside its stored values.

use std::sync::Arc;

use super::{Origin, Weight};

/// A LoRA's change to a weight, which is seen as a matrix of its first axis by all the others:
/// `strength · up · down`.
#[derive(Clone, Debug)]
pub(crate) struct LoraDelta {
    /// The index of its strength among those that are bound with each request.
    pub adapter: usize,
    pub rank: usize,
    /// `[rows, rank]`, with `alpha / rank` multiplied in.
    pub up: Arc<[f32]>,
    /// `[rank, columns]`.
    pub down: Arc<[f32]>,
}

impl LoraDelta {
    /// The adapter whose strength is always 1.
    pub const FIXED_STRENGTH: usize = 0;
}

/// All of a weight's LoRAs as one, of their total rank.
#[derive(Debug)]
pub(crate) struct LoraFactors {
    /// `[rows, rank]`.
    pub up: Weight,
    /// `[rank, columns]`.
    pub down: Weight,
    /// The adapter that each unit of the rank is from.
    pub adapters: Vec<usize>,
}

impl Weight {
    pub fn with_delta(mut self, delta: LoraDelta) -> Self {
        self.deltas = self.deltas.iter().cloned().chain([delta]).collect();
        self.factors = Arc::default();
        self
    }

    pub fn without_deltas(&self) -> Self {
        Self {
            deltas: Arc::default(),
            factors: Arc::default(),
            ..self.clone()
        }
    }

    pub fn deltas(&self) -> &[LoraDelta] {
        &self.deltas
    }

    /// The strength of each of its LoRAs, given those of the request's.
    pub fn lora_strengths(&self, adapter_strengths: &[f32]) -> Vec<f32> {
        let adapters = self.deltas.iter().map(|delta| delta.adapter);
        adapters.map(|adapter| adapter_strengths[adapter]).collect()
    }

    /// The RAM that a LoRA takes for this weight.
    pub fn lora_bytes(&self) -> usize {
        if self.origin == Origin::LoraFactor {
            // A factor is a copy, beside the delta that it was made from.
            return 2 * self.byte_len();
        }
        let deltas = self.deltas.iter();
        deltas
            .map(|delta| 4 * (delta.up.len() + delta.down.len()))
            .sum()
    }

    /// The `up` matrices of its LoRAs side by side, each times `strength(adapter)`.
    pub fn lora_up(&self, strength: impl Fn(usize) -> f32) -> Vec<f32> {
        let mut up = Vec::new();
        for row in 0..self.dims[0] {
            for delta in self.deltas() {
                let factors = &delta.up[row * delta.rank..][..delta.rank];
                let strength = strength(delta.adapter);
                up.extend(factors.iter().map(|factor| factor * strength));
            }
        }
        up
    }

    /// The `down` matrices of its LoRAs, one below another.
    pub fn lora_down(&self) -> Vec<f32> {
        let rows = self.deltas.iter().flat_map(|delta| &*delta.down);
        rows.copied().collect()
    }

    /// Its LoRAs at strength 1, as weights of their own.
    pub fn lora_factors(&self) -> &LoraFactors {
        self.factors.get_or_init(|| {
            let mut adapters = Vec::new();
            for delta in self.deltas() {
                adapters.extend(std::iter::repeat_n(delta.adapter, delta.rank));
            }
            let rank = adapters.len();
            let factor = |dims: [usize; 2], values: Vec<f32>| Self {
                origin: Origin::LoraFactor,
                ..Self::from_f32(&self.name, &dims, &values)
            };
            LoraFactors {
                up: factor([self.dims[0], rank], self.lora_up(|_| 1.0)),
                down: factor([rank, self.columns()], self.lora_down()),
                adapters,
            }
        })
    }
}
