//! Samplers that reach a higher order by reusing earlier steps.

use std::collections::VecDeque;

use super::brownian::BrownianTree;
use super::latent::{Latent, linear_combination};
use super::sampling_loop::SamplingLoop;
use super::step::{Step, clamped_sqrt, phi1, phi2};
use crate::error::Result;

/// `a / b`, or zero where a repeated sigma makes `b` zero.
fn div_or_zero(a: f64, b: f64) -> f64 {
    if b == 0.0 { 0.0 } else { a / b }
}

/// `denoised + factor * (denoised - old_denoised)`.
fn extrapolate_denoised(step: &Step, previous: &Step, factor: f64) -> Latent {
    linear_combination(&[
        (1.0 + factor, &step.denoised),
        (-factor, &previous.denoised),
    ])
}

/// Runs the loop, and passes `update` the previous step if there is one.
fn run_with_previous(
    sampling: &mut SamplingLoop,
    x: Latent,
    mut update: impl FnMut(&mut SamplingLoop, &Step, Option<&Step>) -> Latent,
) -> Result<Latent> {
    let mut previous = None;
    sampling.run(x, |sampling, step| {
        let x = update(sampling, &step, previous.as_ref());
        previous = Some(step);
        Ok(x)
    })
}

/// DPM-Solver++(2M) (Lu et al. 2022, arXiv 2211.01095, algorithm 2).
pub(super) fn dpmpp_2m(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    run_with_previous(sampling, x, |_, step, previous| match previous {
        Some(previous) if !step.is_last() => {
            let denoised = extrapolate_denoised(step, previous, step.h() / (2.0 * previous.h()));
            step.euler_with_denoised(step.sigma_next, &denoised)
        }
        _ => step.euler(step.sigma_next),
    })
}

/// [`dpmpp_2m`] with a damped correction, a variant from AUTOMATIC1111's community.
pub(super) fn dpmpp_2m_v2(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    run_with_previous(sampling, x, |_, step, previous| match previous {
        Some(previous) if !step.is_last() => {
            let h_min = step.h().min(previous.h());
            let h_max = step.h().max(previous.h());
            let h_mean = (h_min + h_max) / 2.0;
            let denoised = extrapolate_denoised(step, previous, div_or_zero(h_min, 2.0 * h_max));
            linear_combination(&[
                (step.sigma_next / step.sigma, &step.x),
                (-(-h_mean).exp_m1(), &denoised),
            ])
        }
        _ => step.euler(step.sigma_next),
    })
}

/// The stochastic form of [`dpmpp_2m`]. Its noise comes from `tree` if there is one.
pub(super) fn dpmpp_2m_sde(
    sampling: &mut SamplingLoop,
    x: Latent,
    tree: Option<&BrownianTree>,
) -> Result<Latent> {
    let eta = sampling.eta;
    // Each step starts on the Brownian path where the one before it ended.
    let mut w_previous = None;
    run_with_previous(sampling, x, |sampling, step, previous| {
        if step.is_last() {
            return step.denoised.clone();
        }
        let h = step.h();
        let denoised = match previous {
            Some(previous) => &extrapolate_denoised(step, previous, h / (2.0 * previous.h())),
            None => &step.denoised,
        };
        let weight = -(-(1.0 + eta) * h).exp_m1();
        let x = linear_combination(&[(1.0 - weight, &step.x), (weight, denoised)]);
        if eta <= 0.0 {
            return x;
        }
        let sigma_up = step.sigma_next * (-(-2.0 * eta * h).exp_m1()).sqrt();
        let Some(tree) = tree else {
            return sampling.add_noise(&x, sigma_up);
        };
        let scale = sigma_up / (step.sigma - step.sigma_next).sqrt();
        let w = w_previous.take().unwrap_or_else(|| tree.at(step.sigma));
        let w_next = w_previous.insert(tree.at(step.sigma_next));
        linear_combination(&[(1.0, &x), (scale, &w), (-scale, w_next)])
    })
}

pub(super) fn dpmpp_2m_sde_brownian(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    let tree = BrownianTree::new(sampling.sigmas, x.len(), sampling.noise);
    dpmpp_2m_sde(sampling, x, tree.as_ref())
}

/// Steps along a weighted sum of the latest derivatives, at most `max_order` of them.
/// `coefficients` receives the step and the current order, and returns the newest weight first.
fn linear_multistep(
    sampling: &mut SamplingLoop,
    x: Latent,
    max_order: usize,
    coefficients: impl Fn(&Step, usize) -> Vec<f64>,
) -> Result<Latent> {
    let mut derivatives = VecDeque::new();
    sampling.run(x, |_, step| {
        derivatives.push_front(step.derivative());
        derivatives.truncate(max_order);
        let terms: Vec<_> = coefficients(&step, derivatives.len())
            .into_iter()
            .zip(derivatives.iter().map(Vec::as_slice))
            .collect();
        Ok(step.euler_with_derivative(step.sigma_next, &linear_combination(&terms)))
    })
}

/// The Adams-Bashforth coefficients for equal steps, up to the fourth order.
fn adams_bashforth(order: usize) -> Vec<f64> {
    match order {
        1 => vec![1.0],
        2 => vec![3.0 / 2.0, -1.0 / 2.0],
        3 => vec![23.0 / 12.0, -16.0 / 12.0, 5.0 / 12.0],
        _ => vec![55.0 / 24.0, -59.0 / 24.0, 37.0 / 24.0, -9.0 / 24.0],
    }
}

/// Improved PNDM (Zhang and Chen 2022).
pub(super) fn ipndm(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    linear_multistep(sampling, x, 4, |_, order| adams_bashforth(order))
}

/// Improved PNDM for variable steps (Zhou et al. 2023). As in stable-diffusion.cpp, only the second
/// step is adapted to the spacing.
pub(super) fn ipndm_v(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    let sigma_first = sampling.sigmas[0];
    linear_multistep(sampling, x, 4, |step, order| {
        if order != 2 {
            return adams_bashforth(order);
        }
        let factor = (step.sigma_next - step.sigma) / (2.0 * (step.sigma - sigma_first));
        vec![1.0 + factor, -factor]
    })
}

/// The linear multistep method. The coefficients of older derivatives are applied to those
/// `lms_shift` steps newer, but never to the current one. A shift of 0 is k-diffusion's.
pub(super) fn lms(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    let sigmas = sampling.sigmas;
    let shift = sampling.extra.get("lms_shift", 1.0) as usize;
    let max_order = sampling.extra.get("lms_max_order", 4.0) as usize;
    linear_multistep(sampling, x, max_order, |step, order| {
        // The latest sigmas, on a scale where this step runs from 0 to 1.
        let nodes: Vec<f64> = (0..order)
            .map(|age| (sigmas[step.index - age] - step.sigma) / (step.sigma_next - step.sigma))
            .collect();
        let mut coefficients = vec![0.0; order];
        coefficients[0] = lagrange_integral(&nodes, 0);
        for age in 1..order {
            coefficients[age.saturating_sub(shift).max(1)] += lagrange_integral(&nodes, age);
        }
        coefficients
    })
}

/// The integral from 0 to 1 of the Lagrange basis polynomial of `nodes[index]`.
fn lagrange_integral(nodes: &[f64], index: usize) -> f64 {
    // The polynomial's coefficients, the constant first.
    let mut polynomial = vec![1.0];
    for (other, &root) in nodes.iter().enumerate() {
        if other == index {
            continue;
        }
        // Multiply by (t - root) / distance.
        let distance = nodes[index] - root;
        let times_t = [&[0.0], &polynomial[..]].concat();
        polynomial.push(0.0);
        polynomial =
            linear_combination(&[(1.0 / distance, &times_t), (-root / distance, &polynomial)]);
    }
    polynomial
        .iter()
        .zip(1..)
        .map(|(coefficient, power)| coefficient / f64::from(power))
        .sum()
}

/// The multistep refined exponential solver (Zhang et al. 2023).
pub(super) fn res_multistep(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    run_with_previous(sampling, x, |sampling, step, previous| {
        let ancestral = sampling.ancestral_step(step);
        let x = match previous {
            Some(previous) if ancestral.sigma_down > 0.0 => {
                let h = (step.sigma / ancestral.sigma_down).ln();
                let old_sigma_down = sampling.ancestral_step(previous).sigma_down;
                let b2 = div_or_zero(phi2(h) * h, (old_sigma_down / previous.sigma).ln());
                let b1 = phi1(h) - b2;
                linear_combination(&[
                    ((-h).exp(), &step.x),
                    (h * b1, &step.denoised),
                    (h * b2, &previous.denoised),
                ])
            }
            _ => step.euler(ancestral.sigma_down),
        };
        sampling.add_ancestral_noise(x, ancestral)
    })
}

/// Euler's method with gradient estimation (Permenter and Yuan 2023).
pub(super) fn euler_gradient_estimation(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    let gamma = sampling.extra.get("gamma", 2.0);
    run_with_previous(sampling, x, |sampling, step, previous| {
        let ancestral = sampling.ancestral_step(step);
        let x = match previous {
            Some(previous) if !step.is_last() => {
                let derivative = linear_combination(&[
                    (gamma, &step.derivative()),
                    (1.0 - gamma, &previous.derivative()),
                ]);
                step.euler_with_derivative(ancestral.sigma_down, &derivative)
            }
            _ => step.euler(ancestral.sigma_down),
        };
        sampling.add_ancestral_noise(x, ancestral)
    })
}

/// The third-order extended reverse-time SDE solver (Cui et al. 2023). Eta only switches its noise
/// on or off.
pub(super) fn er_sde(sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
    // The signal's scale α and the noise-to-signal ratio λ at each sigma.
    let mut alphas = vec![1.0; sampling.sigmas.len()];
    let mut lambdas = sampling.sigmas.to_vec();
    if sampling.flow {
        for (index, sigma) in sampling.sigmas.iter().enumerate() {
            alphas[index] = 1.0 - sigma.min(0.9999);
            lambdas[index] = 1.0 / alphas[index] - 1.0;
        }
    }
    let mut old_denoised_d: Option<Latent> = None;
    run_with_previous(sampling, x, |sampling, step, previous| {
        if step.is_last() {
            return step.denoised.clone();
        }
        let i = step.index;
        let lambda = lambdas[i];
        let lambda_next = lambdas[i + 1];
        let alpha_next = alphas[i + 1];
        let dt = lambda_next - lambda;
        let ratio = er_noise_scale(lambda_next) / er_noise_scale(lambda);
        let mut x = linear_combination(&[
            (alpha_next / alphas[i] * ratio, &step.x),
            (alpha_next * (1.0 - ratio), &step.denoised),
        ]);
        if let Some(previous) = previous {
            // The derivative of `denoised` with respect to λ, by a finite difference.
            let inverse_old_dt = div_or_zero(1.0, lambda - lambdas[i - 1]);
            let denoised_d = linear_combination(&[
                (inverse_old_dt, &step.denoised),
                (-inverse_old_dt, &previous.denoised),
            ]);
            let second_order = alpha_next * dt * (1.0 - er_moment(lambda, lambda_next, 0));
            x = linear_combination(&[(1.0, &x), (second_order, &denoised_d)]);
            if let Some(old_denoised_d) = &old_denoised_d {
                let third_order = div_or_zero(
                    2.0 * alpha_next * dt * (dt / 2.0 - er_moment(lambda, lambda_next, 1)),
                    lambda - lambdas[i - 2],
                );
                x = linear_combination(&[
                    (1.0, &x),
                    (third_order, &denoised_d),
                    (-third_order, old_denoised_d),
                ]);
            }
            old_denoised_d = Some(denoised_d);
        }
        if sampling.eta <= 0.0 {
            return x;
        }
        let lambda_up = clamped_sqrt(lambda_next * lambda_next - (lambda * ratio).powi(2));
        sampling.add_noise(&x, alpha_next * lambda_up)
    })
}

/// The noise scale function f(λ) of [`er_sde`].
fn er_noise_scale(lambda: f64) -> f64 {
    lambda * (lambda.powf(0.3).exp() + 10.0)
}

/// The mean over a step of `(t - lambda)^power * f(lambda_next) / f(t)`, by the rectangle rule.
fn er_moment(lambda: f64, lambda_next: f64, power: i32) -> f64 {
    const POINTS: u32 = 200;
    let dt = lambda_next - lambda;
    let sum: f64 = (0..POINTS)
        .map(|point| lambda_next - f64::from(point) * dt / f64::from(POINTS))
        .map(|t| (t - lambda).powi(power) / er_noise_scale(t))
        .sum();
    er_noise_scale(lambda_next) * sum / f64::from(POINTS)
}
