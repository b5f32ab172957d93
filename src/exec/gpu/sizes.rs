//! The form and size of a plan's weights on a card. The planner and the loader both go by this file.

use std::collections::HashMap;

use crate::error::Result;
use crate::exec::Needs;
use crate::plan::Plan;
use crate::weights::{Encoding, Weight};

/// Streamed weights go in banks of about this size, between which the host waits for the card.
const BANK: usize = 64 << 20;

/// The type of a plan's activations. Sums are always f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub(in crate::exec) enum Precision {
    F16,
    #[cfg(feature = "cuda")]
    Bf16,
    F32,
}

impl Precision {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// The rules of a kind of card.
pub(in crate::exec) trait Sizes {
    /// The type that a plan runs in, and then those to try if it overflows.
    fn precisions(&self, plan: &Plan) -> &[Precision];

    /// `None` if the plan is past the card's limits.
    fn arena_bytes(&self, plan: &Plan, precision: Precision) -> Option<usize>;

    /// The most of a weight that one kernel can read.
    fn largest_piece(&self) -> usize;

    /// The encoding that a matrix or a convolution's weight is prepared in, unless the products read it as it is stored.
    fn prepared(&self, weight: &Weight, precision: Precision) -> Result<Option<Encoding>>;
}

/// The room for `bytes`. Kernels may read a little past the end, and slots hold several side by side.
pub(super) fn padded(bytes: usize) -> usize {
    if bytes == 0 { 0 } else { (bytes + 16).next_multiple_of(256) }
}

/// Some rows of a weight.
pub(super) struct Piece {
    pub weight: Weight,
    pub first_row: usize,
    pub prepared: Option<Encoding>,
}

impl Piece {
    pub fn cut(sizes: &dyn Sizes, weight: &Weight, precision: Precision) -> Result<Vec<Self>> {
        let (whole, rows) = (
            Self { weight: weight.clone(), first_row: 0, prepared: sizes.prepared(weight, precision)? },
            weight.dims()[0],
        );
        let row_bytes = whole.stored_bytes().max(whole.prepared_bytes()).div_ceil(rows);
        let step = (sizes.largest_piece().saturating_sub(512) / row_bytes / 4 * 4).max(4);
        if step >= rows {
            return Ok(vec![whole]);
        }
        let piece = |first_row: usize| {
            Ok(Self { weight: weight.rows(first_row..rows.min(first_row + step))?, first_row, ..whole })
        };
        (0..rows).step_by(step).map(piece).collect()
    }

    pub fn stored_bytes(&self) -> usize {
        padded(self.weight.byte_len())
    }

    pub fn prepared_bytes(&self) -> usize {
        let channels = self.weight.dims()[1];
        self.prepared.map_or(0, |to| padded(to.bytes(self.weight.count() / channels * channels.next_multiple_of(8))))
    }

    /// Its scales, and its LoRAs' two halves.
    fn small_bytes(&self) -> Result<usize> {
        let stored = self.weight.stored()?;
        let rank: usize = stored.deltas.iter().map(|delta| delta.rank).sum();
        Ok([stored.scales.len(), rank * self.weight.dims()[0], rank * stored.columns]
            .map(|count| padded(4 * count))
            .iter()
            .sum())
    }
}

/// The sizes of the two slots for stored weights, and of the one for a prepared weight.
pub(super) fn slot_bytes(sizes: &dyn Sizes, plan: &Plan, precision: Precision) -> Result<[usize; 2]> {
    let (mut total, mut largest, mut prepared) = (0, 0, 0);
    for weight in plan.weights().filter(|weight| weight.dims().len() > 1) {
        for piece in Piece::cut(sizes, weight, precision)? {
            total += piece.stored_bytes();
            (largest, prepared) = (largest.max(piece.stored_bytes()), prepared.max(piece.prepared_bytes()));
        }
    }
    Ok([largest.max((total / 16).min(BANK).min(sizes.largest_piece())), prepared])
}

pub(in crate::exec) fn needs(sizes: &dyn Sizes, plan: &Plan) -> Option<Needs> {
    let precision = sizes.precisions(plan)[0];
    let [slot, prepared] = slot_bytes(sizes, plan, precision).ok()?;
    let (mut weights, mut loading, mut slots) = (HashMap::new(), 0, 2 * slot + prepared);
    for weight in plan.weights() {
        let mut bytes = 0;
        if weight.dims().len() == 1 {
            bytes = padded(4 * weight.count());
            slots += if weights.contains_key(&weight.id()) { 0 } else { bytes };
        } else {
            for piece in Piece::cut(sizes, weight, precision).ok()? {
                let (small, stored) = (piece.small_bytes().ok()?, piece.stored_bytes());
                bytes += if piece.prepared.is_some() { piece.prepared_bytes() } else { stored + small };
                loading = loading.max(piece.prepared.map_or(0, |_| stored + small));
                slots += small;
            }
        }
        weights.insert(weight.id(), bytes as u64);
    }
    let work = sizes.arena_bytes(plan, precision)? as u64;
    Some(Needs { work, weights: weights.into_iter().collect(), loading: loading as u64, slots: slots as u64 })
}
