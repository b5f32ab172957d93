//! RRDBNet under its older names: ESRGAN's first, where it is one list of layers, and its second,
//! which BSRGAN also has.

use super::naming::{replace_segments, split_index};
use super::tables::Replacements;
use crate::weights::tensor_map::{TensorMap, has_prefix};

/// Here the name in the file comes first.
const SECOND_NAMES: Replacements = &[
    ("RRDB_trunk", "body"),
    ("RDB1", "rdb1"),
    ("RDB2", "rdb2"),
    ("RDB3", "rdb3"),
    ("trunk_conv", "conv_body"),
    ("upconv1", "conv_up1"),
    ("upconv2", "conv_up2"),
    ("upconv3", "conv_up3"),
    ("HRconv", "conv_hr"),
];

/// Gives such a file's tensors Real-ESRGAN's names. Any other's are returned as they are.
pub(crate) fn rename_older_esrgan(tensors: TensorMap) -> TensorMap {
    if !has_prefix(&tensors, "model.1.sub.0.RDB1.") && !has_prefix(&tensors, "RRDB_trunk.") {
        return tensors;
    }
    let layers = tensors.keys().filter_map(|name| split_index(name, "model"));
    let last = layers.map(|(index, _)| index).fold(0, usize::max);
    let rename = |name: &str| {
        let renamed = from_list(name, last);
        replace_segments(renamed.as_deref().unwrap_or(name), SECOND_NAMES)
    };
    let renamed = tensors
        .into_iter()
        .map(|(name, weight)| (rename(&name), weight));
    renamed.collect()
}

/// Activations and upsamplings have indices too.
fn from_list(name: &str, last: usize) -> Option<String> {
    let (index, rest) = split_index(name, "model")?;
    Some(match index {
        0 => format!("conv_first.{rest}"),
        1 => match split_index(rest, "sub")? {
            (block, rest) if rest.starts_with("RDB") => {
                format!("body.{block}.{}", rest.replace(".0.", "."))
            }
            (_, rest) => format!("conv_body.{rest}"),
        },
        _ if index == last => format!("conv_last.{rest}"),
        _ if index == last - 2 => format!("conv_hr.{rest}"),
        _ => format!("conv_up{}.{rest}", index / 3),
    })
}
