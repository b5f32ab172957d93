//! TAESD in its author's layout, where each half is a plain list of layers, often in its own file.

use crate::weights::tensor_map::{TensorMap, has_prefix};

/// Gives such a file's tensors diffusers' names. Any other's are returned as they are.
pub(crate) fn rename_original_taesd(tensors: TensorMap) -> TensorMap {
    // The second residual block of an encoder has the index of a decoder's first.
    let half_with = |start: &str| {
        let has_block = |index: usize| has_prefix(&tensors, &format!("{start}{index}.conv.0."));
        let half = if has_block(1) { "encoder" } else { "decoder" };
        has_block(3).then_some(half)
    };
    let starts = [
        "",
        "encoder.",
        "decoder.",
        "taesd_encoder.",
        "taesd_decoder.",
    ];
    let halves: Vec<_> = starts
        .into_iter()
        .filter_map(|start| Some((start, half_with(start)?)))
        .collect();
    let rename = |name: &str| {
        halves.iter().find_map(|&(start, half)| {
            let (index, rest) = name.strip_prefix(start)?.split_once('.')?;
            // The decoder starts with a clamp, which diffusers does not count.
            let index = index.parse::<usize>().ok()?;
            let index = index.checked_sub(usize::from(half == "decoder"))?;
            Some(format!("{half}.layers.{index}.{rest}"))
        })
    };
    tensors
        .into_iter()
        .map(|(name, weight)| (rename(&name).unwrap_or(name), weight))
        .collect()
}
