//! For tests: the numbers in `tests/data/sampling`, which stable-diffusion.cpp produced.

use std::fmt::{Debug, Display};
use std::str::FromStr;

use serde_json::Value;

use crate::sampling::NoiseModel;

/// For sigmas, noise and blend weights, which the reference computed in f32.
pub const FINE: f64 = 2e-5;
/// For timesteps and latents, where its rounding errors have added up.
pub const COARSE: f64 = 2e-4;

pub fn load(name: &str) -> Value {
    let path = format!("{}/tests/data/sampling/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn list(value: &Value) -> &[Value] {
    let list = value.as_array().unwrap();
    assert!(!list.is_empty());
    list
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

pub fn size(value: &Value) -> usize {
    number(value) as usize
}

pub fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().unwrap().iter().map(number).collect()
}

pub fn named<T: FromStr<Err: Debug>>(value: &Value) -> T {
    value.as_str().unwrap().parse().unwrap()
}

pub fn noise_model(description: &Value) -> NoiseModel {
    let mut model = NoiseModel::new(named(&description["prediction"]));
    model.shift = description["shift"].as_f64().unwrap_or(model.shift);
    model
}

#[track_caller]
pub fn assert_close<T: Copy + Into<f64>>(found: &[T], expected: &Value, tolerance: f64, case: impl Display) {
    let (found, expected): (Vec<f64>, _) = (found.iter().map(|&value| value.into()).collect(), numbers(expected));
    let close = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * b.abs().max(1.0);
    assert!(found.len() == expected.len() && found.iter().zip(&expected).all(close), "found {found:?}\nin {case}");
}
