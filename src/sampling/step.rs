//! One sampling step, and the updates that samplers are built from.

use super::latent::{Latent, linear_combination};

/// The state at the start of a step from `sigma` to `sigma_next`.
pub(super) struct Step {
    pub index: usize,
    pub sigma: f64,
    pub sigma_next: f64,
    pub x: Latent,
    pub denoised: Latent,
    /// The unconditional estimate, if CFG computed one.
    pub uncond_denoised: Option<Latent>,
}

/// An ancestral step: go to `sigma_down`, multiply by `alpha_ratio`, and add `sigma_up` of noise.
#[derive(Clone, Copy)]
pub(super) struct AncestralStep {
    pub sigma_down: f64,
    pub sigma_up: f64,
    /// α(`sigma_next`) / α(`sigma_down`), where α is the signal's scale. It is 1 except in a flow.
    pub alpha_ratio: f64,
}

impl Step {
    /// Whether the step ends at zero noise.
    pub fn is_last(&self) -> bool {
        self.sigma_next == 0.0
    }

    /// The step size in log sigma.
    pub fn h(&self) -> f64 {
        (self.sigma / self.sigma_next).ln()
    }

    /// dx/dσ.
    pub fn derivative(&self) -> Latent {
        to_derivative(&self.x, self.sigma, &self.denoised)
    }

    /// An Euler step to `sigma_to`.
    pub fn euler(&self, sigma_to: f64) -> Latent {
        self.euler_with_denoised(sigma_to, &self.denoised)
    }

    /// An Euler step to `sigma_to`, with another estimate of the clean latent.
    pub fn euler_with_denoised(&self, sigma_to: f64, denoised: &[f64]) -> Latent {
        let ratio = sigma_to / self.sigma;
        linear_combination(&[(ratio, &self.x), (1.0 - ratio, denoised)])
    }

    /// An Euler step to `sigma_to`, with another derivative.
    pub fn euler_with_derivative(&self, sigma_to: f64, derivative: &[f64]) -> Latent {
        linear_combination(&[(1.0, &self.x), (sigma_to - self.sigma, derivative)])
    }

    /// k-diffusion's `get_ancestral_step`, for variance-exploding models.
    pub fn ancestral_ve(&self, eta: f64) -> AncestralStep {
        if eta <= 0.0 || self.is_last() {
            return self.without_noise();
        }
        let sigma_next = self.sigma_next;
        let full_noise = clamped_sqrt(1.0 - (sigma_next / self.sigma).powi(2));
        let sigma_up = sigma_next.min(eta * sigma_next * full_noise);
        AncestralStep {
            sigma_down: clamped_sqrt(sigma_next * sigma_next - sigma_up * sigma_up),
            sigma_up,
            alpha_ratio: 1.0,
        }
    }

    /// The ancestral step of a rectified flow.
    pub fn ancestral_flow(&self, eta: f64) -> AncestralStep {
        if eta <= 0.0 || self.is_last() {
            return self.without_noise();
        }
        let sigma_next = self.sigma_next;
        let sigma_down = sigma_next * (1.0 + eta.min(1.0) * (sigma_next / self.sigma - 1.0));
        let alpha_ratio = if sigma_down < 1.0 {
            (1.0 - sigma_next) / (1.0 - sigma_down)
        } else {
            1.0
        };
        AncestralStep {
            sigma_down,
            sigma_up: clamped_sqrt(sigma_next * sigma_next - (alpha_ratio * sigma_down).powi(2)),
            alpha_ratio,
        }
    }

    fn without_noise(&self) -> AncestralStep {
        AncestralStep {
            sigma_down: self.sigma_next,
            sigma_up: 0.0,
            alpha_ratio: 1.0,
        }
    }
}

/// Converts a denoiser's output to the ODE's derivative, as k-diffusion's `to_d` does.
pub(super) fn to_derivative(x: &[f64], sigma: f64, denoised: &[f64]) -> Latent {
    linear_combination(&[(1.0 / sigma, x), (-1.0 / sigma, denoised)])
}

/// The square root, or zero for a negative argument.
pub(super) fn clamped_sqrt(value: f64) -> f64 {
    value.max(0.0).sqrt()
}

/// φ₁(−h), the first φ function of exponential integrators.
pub(super) fn phi1(h: f64) -> f64 {
    if h.abs() < 1e-9 {
        return 1.0;
    }
    -(-h).exp_m1() / h
}

/// φ₂(−h), the second.
pub(super) fn phi2(h: f64) -> f64 {
    if h.abs() < 1e-9 {
        return 0.5;
    }
    (1.0 - phi1(h)) / h
}
