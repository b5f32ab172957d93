//! The pixel encoding of normal maps.

use image::Rgb;

/// Normalizes a direction and encodes it. A zero vector becomes the flat normal.
pub(super) fn encode_normal(direction: [f32; 3]) -> Rgb<u8> {
    let length = direction.iter().map(|v| v * v).sum::<f32>().sqrt();
    let unit = if length > 1e-6 {
        direction.map(|v| v / length)
    } else {
        [0.0, 0.0, 1.0]
    };
    Rgb(unit.map(|v| (127.5 * (v + 1.0)).round() as u8))
}

/// Restores the unit length of a normal whose channels are from 0 to 1.
pub(super) fn renormalize(Rgb(channels): Rgb<f32>) -> Rgb<u8> {
    encode_normal(channels.map(|channel| 2.0 * channel - 1.0))
}
