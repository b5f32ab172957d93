//! Turning a seed's noise towards another's.

use crate::ops::Size;

/// Moves `noise` along a great circle towards `other`, which it reaches at a `strength` of 1. Both
/// are channels-first. As in AUTOMATIC1111, each column of each channel is one vector.
pub(super) fn slerp(noise: &mut [f64], other: &[f64], size: Size, strength: f64) {
    let plane_len = size.height * size.width;
    for (noise, other) in noise.chunks_mut(plane_len).zip(other.chunks(plane_len)) {
        for x in 0..size.width {
            let column = (x..plane_len).step_by(size.width);
            let dot = |a: &[f64], b: &[f64]| column.clone().map(|i| a[i] * b[i]).sum::<f64>();
            let cosine = dot(noise, other) / (dot(noise, noise) * dot(other, other)).sqrt();
            let angle = cosine.acos();
            let weight = |share: f64| {
                // Vectors along one line have no circle between them.
                if angle.sin() > 1e-6 {
                    (share * angle).sin() / angle.sin()
                } else {
                    share
                }
            };
            let (own, others) = (weight(1.0 - strength), weight(strength));
            for index in column {
                noise[index] = own * noise[index] + others * other[index];
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_column_turns_by_its_share_of_its_own_angle() {
        // The first column is 90° from its other, and the second is equal to it.
        let mut noise = [1.0, 3.0, 0.0, 4.0];
        slerp(
            &mut noise,
            &[0.0, 3.0, 1.0, 4.0],
            Size::image(2, 2),
            1.0 / 3.0,
        );
        let expected = [3f64.sqrt() / 2.0, 3.0, 0.5, 4.0];
        for (actual, expected) in noise.iter().zip(expected) {
            assert!((actual - expected).abs() < 1e-12, "{noise:?}");
        }
    }
}
