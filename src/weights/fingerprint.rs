//! Text encoder fingerprints, which tie baked prompts to the encoders that produced them.

use std::collections::BTreeMap;

use super::baked::BakedPrompts;
use super::checkpoint::Checkpoint;
use super::component::Component;
use super::encoding::Encoding;
use super::tensor_map::contains_any;
use crate::error::Result;

const FIRST_LAYER_PATTERNS: &[&str] = &["layers.0.", "block.0.", "blocks.0.", "blk.0."];

/// The fingerprint of each of a checkpoint's text encoders, by its command-line flag.
pub(crate) fn fingerprints(checkpoint: &Checkpoint) -> BTreeMap<String, u32> {
    let mut fingerprints = BTreeMap::new();
    for component in checkpoint.parts.values() {
        if component.part.encodes_text() {
            fingerprints.insert(component.part.flag().to_owned(), fingerprint(component));
        }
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
        let same_encoders = fingerprints(checkpoint)
            .iter()
            .all(|(flag, fingerprint)| self.header.encoders.get(flag) == Some(fingerprint));
        if same_encoders && self.header.family == family {
            Ok(())
        } else {
            Err(self.mismatch())
        }
    }
}
