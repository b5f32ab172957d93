//! The buffers that a weight takes on a GPU.

use super::memory::MergeInput;
use super::target::Target;
use crate::error::Result;
use crate::exec::weight_cache::WeightLayout;
use crate::weights::{Encoding, Weight};

/// The layout of a bias or of a norm's weight.
pub(super) const VECTOR_LAYOUT: WeightLayout = WeightLayout::Dense(Encoding::F32);

/// The room for `bytes` of a weight. Kernels may read a little past the end, and a streaming slot
/// holds several weights side by side.
pub(super) fn padded(bytes: usize) -> usize {
    match bytes {
        0 => 0,
        _ => (bytes + 16).next_multiple_of(256),
    }
}

/// As many rows of a matrix as one binding holds.
pub(super) struct Piece {
    pub weight: Weight,
    pub first_row: usize,
    /// The encoding that it is repacked in, unless the GEMM reads it as it is stored.
    pub repacked: Option<Encoding>,
}

impl Piece {
    pub fn split(target: &Target, weight: &Weight, layout: WeightLayout) -> Result<Vec<Self>> {
        let whole = Self {
            weight: weight.clone(),
            first_row: 0,
            repacked: match layout {
                WeightLayout::ChannelsLast(encoding) => Some(encoding),
                _ => None,
            },
        };
        let rows = weight.dims()[0];
        let bytes = whole.stored_bytes().max(whole.repacked_bytes());
        let fitting_rows = target.max_binding_bytes.saturating_sub(512) / bytes.div_ceil(rows);
        let step = (fitting_rows / 8 * 8).max(8);
        if step >= rows {
            return Ok(vec![whole]);
        }
        let mut pieces = Vec::new();
        for first_row in (0..rows).step_by(step) {
            pieces.push(Self {
                weight: weight.rows(first_row..rows.min(first_row + step))?,
                first_row,
                repacked: whole.repacked,
            });
        }
        Ok(pieces)
    }

    pub fn stored_bytes(&self) -> usize {
        padded(self.weight.byte_len())
    }

    pub fn repacked_bytes(&self) -> usize {
        let channels = self.weight.dims()[1];
        let count = self.weight.count() / channels * channels.next_multiple_of(8);
        self.repacked.map_or(0, |to| padded(to.byte_len(count)))
    }

    pub fn lora_rank(&self) -> usize {
        self.weight.deltas().iter().map(|delta| delta.rank).sum()
    }

    /// The buffers that it keeps once it is loaded, in the order in which it takes them.
    pub fn loaded_buffers(&self) -> [usize; 2] {
        match self.repacked {
            Some(_) => [self.repacked_bytes(), 0],
            None => [self.stored_bytes(), self.input_bytes(MergeInput::Scales)],
        }
    }

    /// The same if it is streamed: its scales, and its LoRAs' two factors.
    pub fn streamed_buffers(&self) -> [usize; 3] {
        let inputs = [MergeInput::Scales, MergeInput::LoraUp, MergeInput::LoraDown];
        inputs.map(|input| self.input_bytes(input))
    }

    /// What holds it while it is repacked. One with a LoRA is uploaded through the arena instead.
    pub fn staging_bytes(&self) -> usize {
        if self.repacked.is_none() || self.lora_rank() > 0 {
            return 0;
        }
        self.stored_bytes() + self.input_bytes(MergeInput::Scales)
    }

    pub fn input_bytes(&self, input: MergeInput) -> usize {
        match input {
            MergeInput::Stored => self.stored_bytes(),
            MergeInput::Scales => padded(4 * self.weight.scales().len()),
            MergeInput::LoraUp => padded(4 * self.lora_rank() * self.weight.dims()[0]),
            MergeInput::LoraDown => padded(4 * self.lora_rank() * self.weight.columns()),
        }
    }
}
