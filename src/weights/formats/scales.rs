//! Scaled fp8 weights, in ComfyUI's two conventions.

use super::common::ParseResult;
use crate::weights::tensor_map::{TensorMap, contains_any};
use crate::weights::weight::Weight;

/// The suffixes of the tensor that scales a module's `weight`.
const SCALE_SUFFIXES: &[&str] = &[".weight_scale", ".scale_weight"];
/// Scales that only matter if activations are quantized too, and the conventions' marker tensors.
const IGNORED_SUFFIXES: &[&str] = &[".input_scale", ".scale_input", ".comfy_quant", "scaled_fp8"];
/// Substrings of the tensor names that other quantization schemes use.
const UNSUPPORTED_PATTERNS: &[&str] = &[
    ".weight_scale_",
    ".quant_state",
    ".qweight",
    ".wscales",
    ".SCB",
    ".pre_quant_scale",
];

/// Moves each scale tensor into its weight. An unrecognized scale is an error, because a model that
/// ignored it would generate noise.
pub(super) fn attach(tensors: &mut TensorMap) -> ParseResult<()> {
    for name in tensors.keys() {
        if contains_any(name, UNSUPPORTED_PATTERNS) {
            return Err(unsupported(name));
        }
    }
    tensors.retain(|name, _| !ends_with_any(name, IGNORED_SUFFIXES));
    let scales: Vec<_> = tensors
        .extract_if(.., |name, _| ends_with_any(name, SCALE_SUFFIXES))
        .collect();
    for (name, scale) in scales {
        attach_one(tensors, &name, &scale).ok_or_else(|| unsupported(&name))?;
    }
    Ok(())
}

/// Returns `None` unless the module has a weight, and `scale` is per-tensor or per-row.
fn attach_one(tensors: &mut TensorMap, scale_name: &str, scale: &Weight) -> Option<()> {
    let (module, _) = scale_name.rsplit_once('.')?;
    let weight = tensors.get_mut(&format!("{module}.weight"))?;
    let is_per_tensor = scale.count() == 1;
    let is_per_row = scale.dims().first() == weight.dims().first() && scale.columns() == 1;
    if !is_per_tensor && !is_per_row {
        return None;
    }
    *weight = weight.clone().with_scales(scale.to_vec().ok()?);
    Some(())
}

fn ends_with_any(name: &str, suffixes: &[&str]) -> bool {
    suffixes.iter().any(|suffix| name.ends_with(suffix))
}

fn unsupported(name: &str) -> String {
    format!("the tensor {name} belongs to an unsupported quantization scheme")
}
