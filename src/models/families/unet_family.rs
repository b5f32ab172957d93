//! What the families with a UNet have in common.

use super::scheduler_config::SchedulerConfig;
use super::unet_noise;
use super::variant::Variant;
use crate::error::{Error, Result};
use crate::models::autoencoder::{Autoencoders, LatentFormat};
use crate::models::config::Config;
use crate::models::control_net::ControlNet;
use crate::models::controlled_unet::ControlledUNet;
use crate::models::defaults::{Concat, Defaults, Task};
use crate::models::denoiser::Denoiser;
use crate::models::ip_adapter::{ImagePromptEncoder, IpAdapter};
use crate::models::model::{Model, TextEncoder};
use crate::models::unet::UNet;
use crate::models::unet_config::UNetConfig;
use crate::sampling::{Prediction, Sampler, Scheduler};
use crate::weights::{Checkpoint, ControlLora, Part};

/// A UNet's further inputs and outputs are more latents, or a mask.
pub(super) const LATENT_CHANNELS: usize = 4;

/// A UNet that was trained on latents this small sees their edges from everywhere.
const MAX_SMALL_LATENT_SIDE: usize = 32;

/// From adversarial diffusion distillation (Sauer et al. 2023).
pub(super) const TURBO: Variant = Variant {
    assumption: "nothing marks it as Turbo",
    header_words: &["turbo"],
    contrary_header_words: &["base"],
    name_words: &["sdturbo", "sdxlturbo"],
};

/// A model that lacks only its text encoder.
pub(super) struct UNetModel {
    pub config: UNetConfig,
    pub scheduler: SchedulerConfig,
    pub defaults: Defaults,
    pub denoiser: ControlledUNet,
    autoencoders: Autoencoders,
    image_prompt_encoder: Option<ImagePromptEncoder>,
}

/// The checkpoint must have a ControlNet. A Control LoRA takes its sizes from the UNet.
pub(super) fn load_control_net(checkpoint: &Checkpoint) -> Result<ControlNet> {
    let weights = &checkpoint.parts[&Part::ControlNet];
    if let Some(unet) = checkpoint.parts.get(&Part::Denoiser)
        && let Some(control_lora) = ControlLora::new(weights, unet)
    {
        let mut config = UNetConfig::of(unet)?;
        config.in_channels = LATENT_CHANNELS;
        config.time_cond_proj_dim = None;
        return ControlNet::load(&config, &control_lora.params());
    }
    ControlNet::load(&UNetConfig::of(weights)?, &weights.params())
}

/// Gives `unet` the layers of the checkpoint's IP-Adapter, if it has one.
fn load_ip_adapter(
    family: &str,
    checkpoint: &Checkpoint,
    unet: &mut UNet,
) -> Result<Option<ImagePromptEncoder>> {
    let part = |part| checkpoint.parts.get(&part);
    let (weights, vision) = match (part(Part::IpAdapter), part(Part::ClipVision)) {
        (None, None) => return Ok(None),
        (Some(weights), Some(vision)) => (weights, vision),
        (Some(alone), None) | (None, Some(alone)) => {
            let problem = "an IP-Adapter (--ip-adapter) and its CLIP image encoder (--clip_vision) \
                           go together";
            return Err(alone.error(problem));
        }
    };
    let mut adapter = IpAdapter::load(weights)?;
    if !unet.add_image_attention(std::mem::take(&mut adapter.attentions)) {
        return Err(weights.error(format!("this IP-Adapter is not for {family}")));
    }
    adapter.into_encoder(vision).map(Some)
}

impl UNetModel {
    pub fn load(
        family: &'static str,
        checkpoint: &Checkpoint,
        scaling_factor: f32,
    ) -> Result<Self> {
        let weights = &checkpoint.parts[&Part::Denoiser];
        let config = UNetConfig::of(weights)?;
        let mut unet = UNet::load(&config, &weights.params())?;
        let image_prompt_encoder = load_ip_adapter(family, checkpoint, &mut unet)?;
        let mut control_net = None;
        if let Some(weights) = checkpoint.parts.get(&Part::ControlNet) {
            let network = load_control_net(checkpoint)?;
            if !network.encoder.matches(&unet.encoder) {
                return Err(weights.error(format!("this ControlNet is not for {family}")));
            }
            control_net = Some(network);
        }
        let format = LatentFormat::Scaled {
            shift: 0.0,
            scale: scaling_factor,
        };
        let autoencoders = Autoencoders::load(checkpoint, LATENT_CHANNELS, format)?;
        let vae_scale_factor = autoencoders.best()?.scale_factor();
        let downsamplers = config.block_out_channels.len() - 1;
        let mut defaults = Defaults {
            size: (config.sample_size.at(0) * vae_scale_factor).clamp(64, 4096) as u32,
            size_multiple: (vae_scale_factor << downsamplers.clamp(3, 8)) as u32,
            is_small: config.sample_size.at(0) <= MAX_SMALL_LATENT_SIDE,
            has_control_net: control_net.is_some(),
            needs_control_type: control_net.as_ref().is_some_and(|net| net.union.is_some()),
            has_ip_adapter: image_prompt_encoder.is_some(),
            ..Defaults::new(family, vae_scale_factor, LATENT_CHANNELS)
        };
        let scheduler = SchedulerConfig::of(checkpoint, false)?;
        unet_noise::apply(checkpoint, &scheduler, &mut defaults)?;
        Ok(Self {
            config,
            scheduler,
            defaults,
            denoiser: ControlledUNet {
                unet,
                control_net,
                vae_scale_factor,
                is_refiner: false,
                concat_scale: 1.0,
            },
            autoencoders,
            image_prompt_encoder,
        })
    }

    /// [`UNetModel::load`] for a model that generates images.
    pub fn load_generator(
        family: &'static str,
        checkpoint: &Checkpoint,
        scaling_factor: f32,
    ) -> Result<Self> {
        let mut model = Self::load(family, checkpoint, scaling_factor)?;
        let inputs = model.config.in_channels;
        let outputs = model.config.out_channels;
        let is_marigold = checkpoint.index["_class_name"]
            .as_str()
            .is_some_and(|class| class.starts_with("Marigold"));
        match (inputs, outputs) {
            (4, LATENT_CHANNELS) => {}
            (9, LATENT_CHANNELS) => model.defaults.concat = Some(Concat::Inpaint),
            (8, LATENT_CHANNELS) if !is_marigold => model.use_pix2pix_defaults(scaling_factor),
            _ => {
                return Err(Error::model(
                    &checkpoint.parts[&Part::Denoiser].label,
                    format!(
                        "its UNet takes {inputs} channels and gives {outputs}, as for depth or \
                         upscaling, which rushlight does not run"
                    ),
                ));
            }
        }
        if model.config.time_cond_proj_dim.is_some() {
            model.use_lcm_defaults();
        }
        model.scheduler.apply(&mut model.defaults);
        Ok(model)
    }

    /// InstructPix2Pix (Brooks et al. 2023).
    fn use_pix2pix_defaults(&mut self, scaling_factor: f32) {
        let defaults = &mut self.defaults;
        defaults.task = Task::Editing;
        defaults.concat = Some(Concat::Edit);
        defaults.guidance = 7.5;
        defaults.image_guidance = Some(1.5);
        defaults
            .reasons
            .push("edits as InstructPix2Pix, by its 8 input channels".into());
        // It takes the picture's latent unscaled, but for CosXL Edit.
        if defaults.noise_model.prediction != Prediction::EdmV {
            let vae = self.autoencoders.vae.as_ref();
            self.denoiser.concat_scale =
                vae.map_or(scaling_factor, |vae| vae.latent_scale()).recip();
        }
    }

    /// A latent consistency model (Luo et al. 2023).
    fn use_lcm_defaults(&mut self) {
        let defaults = &mut self.defaults;
        defaults.steps = 4;
        defaults.guidance = 1.0;
        defaults.distilled_guidance = Some(8.5);
        defaults.sampler = Sampler::Lcm;
        defaults
            .reasons
            .push("an LCM, since it takes guidance as an input".into());
    }

    /// What a folder says of whether this is a Turbo model. One predicts noise on trailing
    /// timesteps, which `is_conclusive` says to be enough.
    pub fn configured_as_turbo(&self, is_conclusive: bool) -> Option<bool> {
        if self.scheduler.class.is_empty() {
            return None;
        }
        let predicts_noise = self.defaults.noise_model.prediction == Prediction::Eps;
        let could_be = self.scheduler.is_trailing() && predicts_noise;
        (!could_be || is_conclusive).then_some(could_be)
    }

    pub fn use_turbo_defaults(&mut self, family: &'static str) {
        self.defaults.family = family;
        self.defaults.size = 512;
        self.defaults.steps = 4;
        self.defaults.guidance = 1.0;
        self.defaults.scheduler = Scheduler::Simple;
    }

    pub fn with_text_encoder(self, text_encoder: TextEncoder) -> Model {
        Model {
            image_prompt_encoder: self.image_prompt_encoder,
            ..Model::new(
                self.defaults,
                text_encoder,
                Denoiser::new(self.denoiser),
                self.autoencoders,
            )
        }
    }
}
