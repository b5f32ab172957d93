//! The list of samplers, and each one's defaults and requirements.

use super::latent::Latent;
use super::sampling_loop::SamplingLoop;
use super::schedule::Scheduler;
use super::{multistep, single_step};
use crate::error::Result;

/// The solver that steps from one sigma to the next.
///
/// Names print as stable-diffusion.cpp spells them, and also parse as AUTOMATIC1111 and ComfyUI do.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumIter, strum::VariantNames,
)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Sampler {
    /// Euler's method.
    Euler,
    /// Euler's method, with ancestral noise.
    EulerA,
    /// Heun's method (Karras et al. 2022). Two evaluations a step.
    Heun,
    /// DPM-Solver-2 (Lu et al. 2022). Two evaluations a step.
    Dpm2,
    /// DPM-Solver++(2S) with ancestral noise. Two evaluations a step.
    #[strum(to_string = "dpm++2s_a")]
    Dpmpp2sA,
    /// DPM-Solver++(2M).
    #[strum(to_string = "dpm++2m")]
    Dpmpp2m,
    /// DPM-Solver++(2M) with a damped correction.
    #[strum(to_string = "dpm++2mv2")]
    Dpmpp2mV2,
    /// Improved PNDM (Zhang and Chen 2022).
    Ipndm,
    /// Improved PNDM for variable steps (Zhou et al. 2023).
    IpndmV,
    /// For latent consistency models (Luo et al. 2023). It goes with [`Scheduler::Lcm`].
    Lcm,
    /// DDIM (Song et al. 2020), by default on the trailing timesteps of [`Scheduler::Simple`].
    DdimTrailing,
    /// For trajectory consistency models (Zheng et al. 2024). It goes with [`Scheduler::Lcm`].
    Tcd,
    /// The multistep refined exponential solver (Zhang et al. 2023).
    ResMultistep,
    /// The two-stage refined exponential solver. Two evaluations a step.
    #[strum(to_string = "res_2s")]
    Res2s,
    /// The third-order extended reverse-time SDE solver (Cui et al. 2023).
    ErSde,
    /// Euler's method with CFG++ (Chung et al. 2024).
    EulerCfgPp,
    /// Euler's method with CFG++ and ancestral noise.
    EulerACfgPp,
    /// Euler's method with gradient estimation (Permenter and Yuan 2023).
    EulerGe,
    /// The stochastic form of DPM-Solver++(2M).
    #[strum(to_string = "dpm++2m_sde")]
    Dpmpp2mSde,
    /// The stochastic form of DPM-Solver++(2M), with noise from a Brownian tree.
    #[strum(to_string = "dpm++2m_sde_bt")]
    Dpmpp2mSdeBt,
    /// The linear multistep method.
    Lms,
}

impl Sampler {
    /// The default eta, which scales the noise added at each step. `None` if the sampler has no
    /// eta.
    pub fn default_eta(self) -> Option<f64> {
        use Sampler::*;
        match self {
            EulerA | Dpmpp2sA | ErSde | EulerACfgPp | Dpmpp2mSde | Dpmpp2mSdeBt => Some(1.0),
            DdimTrailing | Tcd | ResMultistep | Res2s | EulerGe => Some(0.0),
            Euler | Heun | Dpm2 | Dpmpp2m | Dpmpp2mV2 | Ipndm | IpndmV | Lcm | EulerCfgPp | Lms => {
                None
            }
        }
    }

    /// The sampler's default scheduler, if it overrides the model's.
    pub(crate) fn scheduler(self) -> Option<Scheduler> {
        match self {
            Self::Lcm | Self::Tcd => Some(Scheduler::Lcm),
            Self::DdimTrailing => Some(Scheduler::Simple),
            _ => None,
        }
    }

    /// Whether it has formulas for flow models. The others apply their variance-exploding formulas
    /// to a flow, as in stable-diffusion.cpp.
    pub(crate) fn supports_flow(self) -> bool {
        !matches!(
            self,
            Self::Tcd
                | Self::EulerCfgPp
                | Self::EulerACfgPp
                | Self::Dpmpp2mSde
                | Self::Dpmpp2mSdeBt
        )
    }

    /// How often a step runs the denoiser, unless it is the last.
    pub(crate) fn evaluations(self) -> u32 {
        match self {
            Self::Heun | Self::Dpm2 | Self::Dpmpp2sA | Self::Res2s => 2,
            _ => 1,
        }
    }

    /// Whether it divides by the step size, so that repeated sigmas must be dropped.
    pub(crate) fn needs_distinct_sigmas(self) -> bool {
        matches!(
            self,
            Self::Dpmpp2m | Self::IpndmV | Self::Lms | Self::Dpmpp2mSde | Self::Dpmpp2mSdeBt
        )
    }

    /// Takes `x` from the loop's first sigma to its last.
    pub(crate) fn run(self, sampling: &mut SamplingLoop, x: Latent) -> Result<Latent> {
        match self {
            Self::Euler => single_step::euler(sampling, x),
            Self::EulerA | Self::DdimTrailing => single_step::euler_ancestral(sampling, x),
            Self::Heun => single_step::heun(sampling, x),
            Self::Dpm2 => single_step::dpm2(sampling, x),
            Self::Dpmpp2sA => single_step::dpmpp_2s_ancestral(sampling, x),
            Self::Lcm => single_step::lcm(sampling, x),
            Self::Tcd => single_step::tcd(sampling, x),
            Self::Res2s => single_step::res_2s(sampling, x),
            Self::EulerCfgPp => single_step::euler_cfg_pp(sampling, x),
            Self::EulerACfgPp => single_step::euler_ancestral_cfg_pp(sampling, x),
            Self::Dpmpp2m => multistep::dpmpp_2m(sampling, x),
            Self::Dpmpp2mV2 => multistep::dpmpp_2m_v2(sampling, x),
            Self::Ipndm => multistep::ipndm(sampling, x),
            Self::IpndmV => multistep::ipndm_v(sampling, x),
            Self::ResMultistep => multistep::res_multistep(sampling, x),
            Self::ErSde => multistep::er_sde(sampling, x),
            Self::EulerGe => multistep::euler_gradient_estimation(sampling, x),
            Self::Dpmpp2mSde => multistep::dpmpp_2m_sde(sampling, x, None),
            Self::Dpmpp2mSdeBt => multistep::dpmpp_2m_sde_brownian(sampling, x),
            Self::Lms => multistep::lms(sampling, x),
        }
    }
}
