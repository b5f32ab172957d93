//! For tests: the numbers in `tests/data/sampling`, which stable-diffusion.cpp produced.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde_json::Value;

use crate::sampling::NoiseModel;

/// The tolerance for sigmas, noise and blend weights, which the reference computed in f32.
pub const TIGHT_TOLERANCE: f64 = 2e-5;
/// The tolerance for timesteps and latents, where its rounding errors have added up.
pub const LOOSE_TOLERANCE: f64 = 2e-4;

pub fn load(name: &str) -> Value {
    let path = format!(
        "{}/tests/data/sampling/{name}.json",
        env!("CARGO_MANIFEST_DIR")
    );
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// An array, which must not be empty, so that a loop over it tests something.
pub fn list(value: &Value) -> &[Value] {
    let list = value.as_array().unwrap();
    assert!(!list.is_empty());
    list
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

pub fn integer(value: &Value) -> usize {
    number(value) as usize
}

pub fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().unwrap().iter().map(number).collect()
}

/// Parses a string, such as a sampler's name.
pub fn parse<T: FromStr<Err: Debug>>(value: &Value) -> T {
    value.as_str().unwrap().parse().unwrap()
}

pub fn noise_model(description: &Value) -> NoiseModel {
    let mut model = NoiseModel::new(parse(&description["prediction"]));
    if let Some(shift) = description["shift"].as_f64() {
        model.shift = shift;
    }
    model
}

/// The tolerance is absolute up to a magnitude of 1, and relative above it.
#[track_caller]
pub fn assert_close<T: Copy + Into<f64>>(
    actual: &[T],
    expected: &Value,
    tolerance: f64,
    case: impl Display,
) {
    let actual: Vec<f64> = actual.iter().map(|&value| value.into()).collect();
    let expected = numbers(expected);
    assert_eq!(actual.len(), expected.len(), "got {actual:?}\nin {case}");
    for (value, expected) in actual.iter().zip(expected) {
        assert!(
            (value - expected).abs() <= tolerance * expected.abs().max(1.0),
            "{value} is not {expected}: got {actual:?}\nin {case}"
        );
    }
}
