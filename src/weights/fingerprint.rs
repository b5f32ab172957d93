//! Text encoder fingerprints, which tie baked prompts to the encoders that produced them.

use std::collections::BTreeMap;

use super::baked::BakedPrompts;
use super::checkpoint::Checkpoint;
use super::component::Component;
use super::encoding::Encoding;
use super::tensor_map::contains_any;
use crate::error::Result;

const FIRST_LAYER_PATTERNS: &[&str] = &["layers.0.", "block.0.", "blocks.0.", "blk.0."];

fn text_encoders(checkpoint: &Checkpoint) -> impl Iterator<Item = &Component> {
    let components = checkpoint.parts.values();
    components.filter(|component| component.part.encodes_text())
}

/// The fingerprint of each of a checkpoint's text encoders, by its command-line flag. A converted one
/// keeps its original's, so that the two share their baked prompts.
pub(crate) fn fingerprints(checkpoint: &Checkpoint) -> BTreeMap<String, u32> {
    let mut fingerprints = BTreeMap::new();
    for encoder in text_encoders(checkpoint) {
        let original = encoder.original_fingerprint;
        let value = original.unwrap_or_else(|| fingerprint(encoder));
        fingerprints.insert(encoder.part.flag().to_owned(), value);
    }
    fingerprints
}

/// The sum of the CRC-32s of the first row, as f16, of each matrix in the first layer.
fn fingerprint(encoder: &Component) -> u32 {
    let mut sum = 0u32;
    for (name, weight) in &encoder.tensors {
        if weight.dims().len() != 2 || !contains_any(name, FIRST_LAYER_PATTERNS) {
            continue;
        }
        let first_row = weight
            .rows(0..1)
            .and_then(|row| row.to_vec())
            .unwrap_or_default();
        let mut crc = flate2::Crc::new();
        crc.update(&Encoding::F16.encode(&first_row).unwrap_or_default());
        sum = sum.wrapping_add(crc.sum());
    }
    sum
}

impl BakedPrompts {
    /// Fails unless the prompts were baked for `family`, and with whichever text encoders the
    /// checkpoint has.
    pub fn check(&self, family: &str, checkpoint: &Checkpoint) -> Result<()> {
        let same_encoders = text_encoders(checkpoint).all(|encoder| {
            let baked = self.header.encoders.get(encoder.part.flag());
            baked.is_some_and(|&baked| {
                encoder.original_fingerprint == Some(baked) || fingerprint(encoder) == baked
            })
        });
        if same_encoders && self.header.family == family {
            Ok(())
        } else {
            Err(self.mismatch())
        }
    }
}
