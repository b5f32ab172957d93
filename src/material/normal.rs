//! The pixel encoding of normal maps.

/// Normalizes a direction and encodes it. A zero vector becomes the flat normal.
pub(super) fn encode_normal(direction: [f32; 3]) -> [u8; 3] {
    let length = direction.iter().map(|v| v * v).sum::<f32>().sqrt();
    let unit = if length > 1e-6 {
        direction.map(|v| v / length)
    } else {
        [0.0, 0.0, 1.0]
    };
    unit.map(|v| (127.5 * (v + 1.0) + 0.5) as u8)
}
