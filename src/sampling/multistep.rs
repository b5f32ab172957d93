//! Samplers that reach a higher order by remembering earlier steps.

use std::collections::VecDeque;

use super::brownian::BrownianTree;
use super::walk::{Step, phi};
use super::{Latent, Walk, mix};
use crate::error::Result;

/// `a / b`, or zero where a repeated level makes `b` zero.
fn ratio(a: f64, b: f64) -> f64 {
    if b == 0.0 { 0.0 } else { a / b }
}

/// The step's estimate, carried on by `reach` times its change since `earlier`.
fn extrapolate(step: &Step, earlier: &Step, reach: f64) -> Latent {
    mix(&[(1.0 + reach, &step.denoised), (-reach, &earlier.denoised)])
}

/// A walk that hands `advance` the step before, if there was one.
fn with_previous(
    walk: &mut Walk,
    x: Latent,
    mut advance: impl FnMut(&mut Walk, &Step, Option<&Step>) -> Latent,
) -> Result<Latent> {
    let mut previous = None;
    walk.run(x, |walk, step| {
        let x = advance(walk, &step, previous.as_ref());
        previous = Some(step);
        Ok(x)
    })
}

/// Lu et al. 2022 (arXiv 2211.01095), algorithm 2.
pub(super) fn dpmpp_2m(walk: &mut Walk, x: Latent) -> Result<Latent> {
    with_previous(walk, x, |_, step, previous| match previous.filter(|_| !step.is_last()) {
        Some(previous) => step.towards(step.next, &extrapolate(step, previous, step.h() / (2.0 * previous.h()))),
        None => step.euler(step.next),
    })
}

pub(super) fn dpmpp_2m_v2(walk: &mut Walk, x: Latent) -> Result<Latent> {
    with_previous(walk, x, |_, step, previous| match previous.filter(|_| !step.is_last()) {
        Some(previous) => {
            let (short, long) = (step.h().min(previous.h()), step.h().max(previous.h()));
            let clean = extrapolate(step, previous, ratio(short, 2.0 * long));
            mix(&[(step.next / step.sigma, &step.x), (-(-(short + long) / 2.0).exp_m1(), &clean)])
        }
        None => step.euler(step.next),
    })
}

/// The stochastic form of [`dpmpp_2m`], with its noise from `tree` if there is one.
pub(super) fn dpmpp_2m_sde(walk: &mut Walk, x: Latent, tree: Option<&BrownianTree>) -> Result<Latent> {
    with_previous(walk, x, |walk, step, previous| {
        if step.is_last() {
            return step.denoised.clone();
        }
        let share = -(-(1.0 + walk.eta) * step.h()).exp_m1();
        let clean = previous.map(|previous| extrapolate(step, previous, step.h() / (2.0 * previous.h())));
        let x = mix(&[(1.0 - share, &step.x), (share, clean.as_ref().unwrap_or(&step.denoised))]);
        let amount = step.next * (-(-2.0 * walk.eta * step.h()).exp_m1()).sqrt();
        match tree {
            _ if walk.eta <= 0.0 => x,
            None => walk.add_noise(&x, amount),
            Some(tree) => {
                let amount = amount / (step.sigma - step.next).sqrt();
                mix(&[(1.0, &x), (amount, &tree.at(step.sigma)), (-amount, &tree.at(step.next))])
            }
        }
    })
}

pub(super) fn dpmpp_2m_sde_brownian(walk: &mut Walk, x: Latent) -> Result<Latent> {
    let tree = brownian_span(walk.sigmas).map(|span| BrownianTree {
        seed: BrownianTree::draw_seed(walk.noise),
        span,
        len: x.len(),
    });
    dpmpp_2m_sde(walk, x, tree.as_ref())
}

/// The lowest and highest positive level, if they differ.
pub(super) fn brownian_span(sigmas: &[f64]) -> Option<(f64, f64)> {
    let positive = || sigmas.iter().copied().filter(|&sigma| sigma > 0.0);
    positive().reduce(f64::min).zip(positive().reduce(f64::max)).filter(|(low, high)| low < high)
}

/// A walk along sums of its latest slopes. `weights` gives their factors, the newest first, up to `order` of them.
fn with_slopes(walk: &mut Walk, x: Latent, order: usize, weights: impl Fn(&Step, usize) -> Vec<f64>) -> Result<Latent> {
    let mut slopes = VecDeque::new();
    walk.run(x, |_, step| {
        slopes.push_front(step.slope());
        slopes.truncate(order);
        let terms: Vec<_> = weights(&step, slopes.len()).into_iter().zip(slopes.iter().map(Vec::as_slice)).collect();
        Ok(step.along(step.next, &mix(&terms)))
    })
}

/// Adams and Bashforth's weights (Zhang and Chen 2022). `uneven` adapts the second step to the spacing, and only it.
pub(super) fn ipndm(walk: &mut Walk, x: Latent, uneven: bool) -> Result<Latent> {
    let sigmas = walk.sigmas;
    with_slopes(walk, x, 4, |step, known| match known {
        1 => vec![1.0],
        2 => {
            let reach = if uneven { (step.next - step.sigma) / (2.0 * (step.sigma - sigmas[0])) } else { 0.5 };
            vec![1.0 + reach, -reach]
        }
        3 => [23.0, -16.0, 5.0].map(|weight| weight / 12.0).to_vec(),
        _ => [55.0, -59.0, 37.0, -9.0].map(|weight| weight / 24.0).to_vec(),
    })
}

/// The linear multistep method, with the older weights moved onto slopes `lms_shift` steps newer.
pub(super) fn lms(walk: &mut Walk, x: Latent) -> Result<Latent> {
    let (sigmas, shift) = (walk.sigmas, walk.extra.get("lms_shift", 1.0) as usize);
    with_slopes(walk, x, walk.extra.get("lms_max_order", 4.0) as usize, |step, known| {
        // The earlier levels, on a scale where this step runs from 0 to 1.
        let node = |j: usize| (sigmas[step.index - j] - step.sigma) / (step.next - step.sigma);
        let mut weights = vec![0.0; known];
        for j in 0..known {
            // The coefficients of node j's Lagrange polynomial, the constant first.
            let mut basis = vec![1.0];
            for other in (0..known).filter(|&other| other != j).map(node) {
                let (raised, level) = ([&[0.0], &basis[..]].concat(), [&basis[..], &[0.0]].concat());
                basis = mix(&[(1.0 / (node(j) - other), &raised), (-other / (node(j) - other), &level)]);
            }
            let integral: f64 = basis.iter().zip(1..).map(|(coefficient, power)| coefficient / f64::from(power)).sum();
            weights[j.saturating_sub(shift).max(j.min(1))] += integral;
        }
        weights
    })
}

/// Zhang et al. 2023.
pub(super) fn res_multistep(walk: &mut Walk, x: Latent) -> Result<Latent> {
    with_previous(walk, x, |walk, step, previous| {
        let split = walk.split(step);
        let x = match previous.filter(|_| split.down > 0.0) {
            Some(previous) => {
                let k = (step.sigma / split.down).ln();
                let (phi1, phi2) = phi(k);
                let old = ratio(phi2 * k, (walk.split(previous).down / previous.sigma).ln());
                mix(&[((-k).exp(), &step.x), (k * (phi1 - old), &step.denoised), (k * old, &previous.denoised)])
            }
            None => step.euler(split.down),
        };
        walk.renoise(x, split)
    })
}

/// Permenter and Yuan 2023.
pub(super) fn euler_gradient_estimation(walk: &mut Walk, x: Latent) -> Result<Latent> {
    let gamma = walk.extra.get("gamma", 2.0);
    with_previous(walk, x, |walk, step, previous| {
        let split = walk.split(step);
        let x = match previous.filter(|_| !step.is_last()) {
            Some(previous) => step.along(split.down, &mix(&[(gamma, &step.slope()), (1.0 - gamma, &previous.slope())])),
            None => step.euler(split.down),
        };
        walk.renoise(x, split)
    })
}

/// Cui et al. 2023, of third order. It reads η only as on or off.
pub(super) fn er_sde(walk: &mut Walk, x: Latent) -> Result<Latent> {
    const POINTS: u32 = 200;
    let (sigmas, flow) = (walk.sigmas, walk.flow);
    let alpha = |index: usize| if flow { 1.0 - sigmas[index].min(0.9999) } else { 1.0 };
    let lambda = |index: usize| if flow { 1.0 / alpha(index) - 1.0 } else { sigmas[index] };
    let scale = |lambda: f64| lambda * (lambda.powf(0.3).exp() + 10.0);
    let mut last_rate: Option<Latent> = None;
    with_previous(walk, x, |walk, step, previous| {
        if step.is_last() {
            return step.denoised.clone();
        }
        let i = step.index;
        let (from, to, signal) = (lambda(i), lambda(i + 1), alpha(i + 1));
        let (kept, span) = (scale(to) / scale(from), to - from);
        let mut x = mix(&[(signal / alpha(i) * kept, &step.x), (signal * (1.0 - kept), &step.denoised)]);
        let mean = |power: i32| {
            let points = (0..POINTS).map(|j| to - f64::from(j) * span / f64::from(POINTS));
            scale(to) * points.map(|point| (point - from).powi(power) / scale(point)).sum::<f64>() / f64::from(POINTS)
        };
        if let Some(previous) = previous {
            let per_level = ratio(1.0, from - lambda(i - 1));
            let rate = mix(&[(per_level, &step.denoised), (-per_level, &previous.denoised)]);
            x = mix(&[(1.0, &x), (signal * span * (1.0 - mean(0)), &rate)]);
            if let Some(last_rate) = &last_rate {
                let bend = ratio(2.0 * signal * span * (span / 2.0 - mean(1)), from - lambda(i - 2));
                x = mix(&[(1.0, &x), (bend, &rate), (-bend, last_rate)]);
            }
            last_rate = Some(rate);
        }
        if walk.eta > 0.0 { walk.add_noise(&x, signal * (to * to - (from * kept).powi(2)).max(0.0).sqrt()) } else { x }
    })
}
