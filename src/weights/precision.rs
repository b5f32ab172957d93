//! Choosing each weight's dtype when a model is cast or quantized.

use candle_core::quantized::GgmlDType;

use super::encoding::Encoding;
use super::part::Part;
use super::tensor_map::contains_any;
use super::weight::Weight;
use crate::error::Result;

/// Most of a network's size is in the matrices of its repeated blocks. Its first and last layers
/// are small, and their errors affect everything, so they are not quantized.
const BLOCK_PATTERNS: &[&str] = &["block", "layers.", "blk.", "refiner."];
/// For the same reason, embeddings and tables of modulations are not quantized even inside a block.
const EMBEDDING_PATTERNS: &[&str] = &[
    "emb",
    "rel_b",
    "relative_attention_bias",
    "scale_shift_table",
    "distilled_guidance",
];
/// The exception is a language model's token embedding, which is as large as several of its blocks.
/// A matrix with more elements than this is quantized to 8 bits.
const LARGE_MATRIX_ELEMENTS: usize = 100_000_000;

const Q8_0: Encoding = Encoding::Blocks(GgmlDType::Q8_0);

/// Whether this is the weight of a linear layer or a 1x1 convolution.
fn is_matrix(weight: &Weight) -> bool {
    weight.dims().len() >= 2 && weight.columns() == weight.dims()[1]
}

/// Kernels read whole blocks along the rows of a matrix.
fn can_quantize(weight: &Weight, encoding: Encoding) -> bool {
    is_matrix(weight) && weight.columns().is_multiple_of(encoding.block_size())
}

fn is_block_weight(name: &str) -> bool {
    // The "emb" in the prefix `conditioner.embedders` does not mark an embedding.
    let name_in_network = name.rsplit("embedders").next().unwrap_or_default();
    contains_any(name, BLOCK_PATTERNS) && !contains_any(name_in_network, EMBEDDING_PATTERNS)
}

/// The dtype of `weight` in a model that is converted to `target`.
pub(super) fn encoding_for(part: Part, weight: &Weight, target: Encoding) -> Result<Encoding> {
    let half_precision = match weight.stored()?.encoding {
        Encoding::Bf16 => Encoding::Bf16,
        _ => Encoding::F16,
    };
    if weight.dims().len() < 2 {
        return Ok(Encoding::F32);
    }
    if target.block_size() == 1 {
        return Ok(target);
    }
    if matches!(
        part,
        Part::Vae | Part::Taesd | Part::Upscaler | Part::Classifier
    ) {
        return Ok(half_precision);
    }
    let in_block = is_block_weight(weight.name());
    if in_block && can_quantize(weight, target) {
        return Ok(target);
    }
    if (in_block || weight.count() > LARGE_MATRIX_ELEMENTS) && can_quantize(weight, Q8_0) {
        return Ok(Q8_0);
    }
    Ok(half_precision)
}

/// The dtype that `weight` must be converted to as it is loaded, if any.
pub(super) fn conversion_on_load(
    part: Part,
    weight: &Weight,
    target: Option<Encoding>,
) -> Result<Option<Encoding>> {
    // ComfyUI's files also quantize shapes that the kernels cannot read.
    let stored = weight.stored()?.encoding;
    if stored.block_size() > 1 && !can_quantize(weight, stored) {
        return Ok(Some(Encoding::F16));
    }
    // A classifier stays as it is stored, since a thousandth can change its verdict.
    let Some(target) = target.filter(|_| part != Part::Classifier) else {
        return Ok(None);
    };
    let encoding = encoding_for(part, weight, target)?;
    let is_smaller = encoding.byte_len(weight.count()) < weight.byte_len();
    Ok(is_smaller.then_some(encoding))
}
