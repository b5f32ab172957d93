//! Which weights a chosen type applies to.

use candle_core::quantized::GgmlDType;

use super::{Encoding, Part, Weight};
use crate::error::Result;

/// The bulk of a network is the matrices of its repeated blocks. Its first and last layers and its
/// embeddings are small, and their errors reach everything, so they are never quantized.
const BULK: &[&str] = &["block", "layers.", "blk."];
const SENSITIVE: &[&str] = &["emb", "rel_b", "relative_attention_bias"];
/// A language model's table of tokens is as large as several of its blocks.
const LARGE_TABLE: usize = 100_000_000;

fn is_matrix(weight: &Weight) -> bool {
    weight.dims().len() >= 2 && weight.columns() == weight.dims()[1]
}

/// The encoding that a weight has in a model of the type `target`.
pub(super) fn chosen(part: Part, weight: &Weight, target: Encoding) -> Result<Encoding> {
    let (stored, named) =
        (weight.stored()?.encoding, |words: &[&str]| words.iter().any(|word| weight.name().contains(word)));
    let half = if stored == Encoding::Bf16 { stored } else { Encoding::F16 };
    let name_in_network = weight.name().rsplit("embedders").next().unwrap_or_default();
    let bulk = named(BULK) && !SENSITIVE.iter().any(|word| name_in_network.contains(word));
    let eight_bits = Encoding::Blocks(GgmlDType::Q8_0);
    let fitting = |choices: &[Encoding]| choices.iter().copied().find(|to| weight.columns().is_multiple_of(to.block()));
    Ok(match target {
        _ if weight.dims().len() < 2 => Encoding::F32,
        _ if target.block() == 1 => target,
        _ if !is_matrix(weight) || matches!(part, Part::Vae | Part::Taesd) => half,
        _ if bulk => fitting(&[target, eight_bits]).unwrap_or(half),
        _ if weight.count() > LARGE_TABLE => fitting(&[eight_bits]).unwrap_or(half),
        _ => half,
    })
}

/// The encoding that a weight has to be converted to as it is loaded, if any.
pub(super) fn in_memory(part: Part, weight: &Weight, target: Option<Encoding>) -> Result<Option<Encoding>> {
    // Kernels read whole blocks along a matrix's rows. ComfyUI's files have them in other shapes too.
    let block = weight.stored()?.encoding.block();
    if block > 1 && !(is_matrix(weight) && weight.columns().is_multiple_of(block)) {
        return Ok(Some(Encoding::F16));
    }
    let chosen = target.map(|target| chosen(part, weight, target)).transpose()?;
    Ok(chosen.filter(|to| to.bytes(weight.count()) < weight.byte_len()))
}
