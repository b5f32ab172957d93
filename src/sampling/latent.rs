//! The samplers' arithmetic, which is f64 on the host whatever the network's device and dtype.

/// A flattened latent. The engine's are in channel, row, column order.
pub(crate) type Latent = Vec<f64>;

/// The sum of the latents, each multiplied by its coefficient.
pub(crate) fn linear_combination(terms: &[(f64, &[f64])]) -> Latent {
    let (_, first) = terms[0];
    let mut sums = vec![0.0; first.len()];
    for &(coefficient, latent) in terms {
        for (sum, value) in sums.iter_mut().zip(latent) {
            *sum += coefficient * value;
        }
    }
    sums
}

pub(crate) fn to_f64(values: &[f32]) -> Latent {
    values.iter().copied().map(f64::from).collect()
}

/// Multiplies by `factor`, then casts to f32.
pub(crate) fn to_f32(values: &[f64], factor: f64) -> Vec<f32> {
    values.iter().map(|value| (value * factor) as f32).collect()
}

pub(super) fn lerp(start: f64, end: f64, weight: f64) -> f64 {
    start + (end - start) * weight
}
