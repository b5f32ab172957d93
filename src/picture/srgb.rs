//! The sRGB transfer function.

use std::sync::LazyLock;

/// From an sRGB byte to linear light, from 0 to 1.
pub(crate) fn to_linear(byte: u8) -> f32 {
    static TABLE: LazyLock<[f32; 256]> =
        LazyLock::new(|| std::array::from_fn(|byte| decode(byte as u8)));
    TABLE[usize::from(byte)]
}

fn decode(byte: u8) -> f32 {
    let srgb = f32::from(byte) / 255.0;
    if srgb <= 0.04045 {
        srgb / 12.92
    } else {
        ((srgb + 0.055) / 1.055).powf(2.4)
    }
}

/// From linear light to an sRGB byte, saturating.
pub(crate) fn to_srgb(linear: f32) -> u8 {
    let srgb = if linear <= 0.003_130_8 {
        12.92 * linear
    } else {
        1.055 * linear.powf(1.0 / 2.4) - 0.055
    };
    (255.0 * srgb).round() as u8
}
