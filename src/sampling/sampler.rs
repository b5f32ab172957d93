//! The samplers' names, and what each needs.

use super::{Latent, Scheduler, Walk, multistep, single_step};
use crate::error::Result;

/// How each step goes from one noise level to the next. Names parse and print as stable-diffusion.cpp spells them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum Sampler {
    /// Euler's method.
    Euler,
    /// Euler's method, with fresh noise at each step.
    EulerA,
    /// Heun's method (Karras et al. 2022). Two evaluations a step.
    Heun,
    /// DPM-Solver-2 (Lu et al. 2022). Two evaluations a step.
    Dpm2,
    /// DPM-Solver++(2S) with fresh noise. Two evaluations a step.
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
    /// Improved PNDM for uneven steps (Zhou et al. 2023).
    IpndmV,
    /// For latent consistency models (Luo et al. 2023).
    Lcm,
    /// DDIM (Song et al. 2020), by default on trailing timesteps.
    DdimTrailing,
    /// For trajectory consistency models (Zheng et al. 2024).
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
    /// The same with fresh noise.
    EulerACfgPp,
    /// Euler's method with gradient estimation (Permenter and Yuan 2023).
    EulerGe,
    /// The stochastic form of DPM-Solver++(2M).
    #[strum(to_string = "dpm++2m_sde")]
    Dpmpp2mSde,
    /// The same with noise from a Brownian tree.
    #[strum(to_string = "dpm++2m_sde_bt")]
    Dpmpp2mSdeBt,
    /// The linear multistep method.
    Lms,
}

impl Sampler {
    /// How much fresh noise it adds unless told otherwise; `None` if it has no such setting.
    pub(crate) fn default_eta(self) -> Option<f64> {
        use Sampler::*;
        match self {
            EulerA | Dpmpp2sA | ErSde | EulerACfgPp | Dpmpp2mSde | Dpmpp2mSdeBt => Some(1.0),
            DdimTrailing | Tcd | ResMultistep | Res2s | EulerGe => Some(0.0),
            Euler | Heun | Dpm2 | Dpmpp2m | Dpmpp2mV2 | Ipndm | IpndmV | Lcm | EulerCfgPp | Lms => None,
        }
    }

    /// The scheduler that it brings with it, in place of the model's.
    pub(crate) fn scheduler(self) -> Option<Scheduler> {
        match self {
            Self::Lcm | Self::Tcd => Some(Scheduler::Lcm),
            Self::DdimTrailing => Some(Scheduler::Simple),
            _ => None,
        }
    }

    /// Whether it has formulas for flow models. The others run on them all the same, as in stable-diffusion.cpp.
    pub(crate) fn suits_flow(self) -> bool {
        !matches!(self, Self::Tcd | Self::EulerCfgPp | Self::EulerACfgPp | Self::Dpmpp2mSde | Self::Dpmpp2mSdeBt)
    }

    /// Whether it divides by a step's length, so that repeated levels must be dropped.
    pub(crate) fn needs_distinct_levels(self) -> bool {
        matches!(self, Self::Dpmpp2m | Self::IpndmV | Self::Lms | Self::Dpmpp2mSde | Self::Dpmpp2mSdeBt)
    }

    /// Takes `x` from the walk's first level to its last.
    pub(crate) fn run(self, walk: &mut Walk, x: Latent) -> Result<Latent> {
        match self {
            Self::Euler => single_step::euler(walk, x),
            Self::EulerA | Self::DdimTrailing => single_step::euler_ancestral(walk, x),
            Self::Heun => single_step::heun(walk, x),
            Self::Dpm2 => single_step::dpm2(walk, x),
            Self::Dpmpp2sA => single_step::dpmpp_2s_ancestral(walk, x),
            Self::Lcm => single_step::lcm(walk, x),
            Self::Tcd => single_step::tcd(walk, x),
            Self::Res2s => single_step::res_2s(walk, x),
            Self::EulerCfgPp => single_step::euler_cfg_pp(walk, x),
            Self::EulerACfgPp => single_step::euler_ancestral_cfg_pp(walk, x),
            Self::Dpmpp2m => multistep::dpmpp_2m(walk, x),
            Self::Dpmpp2mV2 => multistep::dpmpp_2m_v2(walk, x),
            Self::Ipndm => multistep::ipndm(walk, x, false),
            Self::IpndmV => multistep::ipndm(walk, x, true),
            Self::ResMultistep => multistep::res_multistep(walk, x),
            Self::ErSde => multistep::er_sde(walk, x),
            Self::EulerGe => multistep::euler_gradient_estimation(walk, x),
            Self::Dpmpp2mSde => multistep::dpmpp_2m_sde(walk, x, None),
            Self::Dpmpp2mSdeBt => multistep::dpmpp_2m_sde_brownian(walk, x),
            Self::Lms => multistep::lms(walk, x),
        }
    }
}
