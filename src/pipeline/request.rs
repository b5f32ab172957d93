//! What a caller asks for.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use image::DynamicImage;

use super::canvas::Canvas;
use super::hires::Hires;
use super::request_mask::MaskOptions;
use super::request_video::HighNoise;
use super::step_cache::StepCache;
use crate::error::Result;
use crate::models::{ControlType, Defaults};
use crate::ops::{Array, Circular};
use crate::parameters::{Parameters, PictureRole};
use crate::plan::Surface;
use crate::sampling::{Rng, Sampler, Scheduler};
use crate::text::{LoraTag, take_loras};
use crate::weights::{LoraStrength, ModelSource};

/// A picture or a video to make. Whatever is not set comes from the model.
///
/// Values are checked when the request is run; each method states its limits.
///
/// ```
/// use rushlight::{Request, Sampler};
///
/// let request = Request::new("(mossy:1.3) cobblestone")
///     .size(512, 256)
///     .sampler(Sampler::Euler)
///     .circular(true, true);
/// assert!(request.validate().is_ok());
/// assert!(request.steps(0).validate().is_err());
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Request {
    pub(super) prompt: String,
    pub(super) negative_prompt: String,
    pub(super) literal: bool,
    pub(super) width: Option<u32>,
    pub(super) height: Option<u32>,
    pub(super) steps: Option<u32>,
    pub(super) guidance: Option<f32>,
    pub(super) seed: Option<u64>,
    pub(super) variation_seed: Option<u64>,
    pub(super) variation_strength: Option<f32>,
    pub(super) vae_seed: Option<u64>,
    pub(super) batch: Option<u32>,
    pub(super) image: Option<Arc<DynamicImage>>,
    pub(super) strength: Option<f32>,
    pub(super) sampler: Option<Sampler>,
    pub(super) scheduler: Option<Scheduler>,
    pub(super) sigmas: Option<Vec<f64>>,
    pub(super) eta: Option<f32>,
    pub(super) extra_sample_args: String,
    pub(super) rng: Rng,
    pub(super) sampler_rng: Option<Rng>,
    pub(super) clip_skip: Option<u32>,
    pub(super) distilled_guidance: Option<f32>,
    pub(super) flow_shift: Option<f32>,
    pub(super) references: Vec<Arc<DynamicImage>>,
    pub(super) mask: Option<Arc<DynamicImage>>,
    pub(super) mask_options: MaskOptions,
    pub(super) control_image: Option<Arc<DynamicImage>>,
    pub(super) control_strength: Option<f32>,
    pub(super) control_type: Option<ControlType>,
    pub(super) image_guidance: Option<f32>,
    pub(super) ip_adapter_image: Option<Arc<DynamicImage>>,
    pub(super) ip_adapter_strength: Option<f32>,
    pub(super) loras: Vec<(ModelSource, LoraStrength)>,
    pub(super) previews: bool,
    pub(super) circular: Circular,
    pub(super) hires: Option<Hires>,
    pub(super) fast: bool,
    pub(super) step_cache: Option<StepCache>,
    pub(super) guidance_interval: Option<Range<f32>>,
    pub(super) frames: Option<u32>,
    pub(super) fps: Option<u32>,
    pub(super) end_image: Option<Arc<DynamicImage>>,
    pub(super) looping: bool,
    pub(super) high_noise: HighNoise,
    pub(super) upscale_repeats: u32,
    /// The files of its pictures, as a result stores them.
    pub(super) picture_paths: Vec<(PictureRole, String)>,
    /// The settings of the picture that it is to make again.
    pub(super) original: Option<Arc<Parameters>>,
    /// What the mask and its options come to, once they have been [read](Request::on_canvas).
    pub(super) canvas: Option<Arc<Canvas>>,
    /// The latents of its pictures, which the [items](Request::split) of a batch share.
    pub(super) shared_latents: Option<Arc<OnceLock<Encoded>>>,
    /// What a second pass starts from, in place of the image, which then only gives its alpha.
    pub(super) init_latent: Option<Arc<Array>>,
    /// In a second pass, the steps that the first ran.
    pub(super) first_pass_steps: Option<usize>,
    /// Sampling starts from the image, even on a model that would take it as a reference.
    pub(super) force_img2img: bool,
    /// Textures of the host's, to read the image from and to write the result to.
    pub(super) source: Option<Surface>,
    pub(super) target: Option<Surface>,
}

/// The latents of some images.
#[derive(Clone, Debug, Default)]
pub(super) struct Encoded {
    pub latents: Vec<Array>,
    pub is_tiled: bool,
}

/// A kind of request, for planning one that is not yet at hand. See [`Request::like`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// From a prompt alone.
    TextToPicture,
    /// From a picture: img2img, editing or material maps, as the model does.
    PictureToPicture,
    /// From a prompt and a ControlNet's picture.
    Controlled,
}

impl Request {
    /// The longest prompt, in bytes.
    pub const MAX_PROMPT_BYTES: usize = 64 * 1024;

    /// A request for `prompt`, which may weight its words: `(more)`, `[less]`, `(exactly:1.3)`.
    /// `[from:to:0.5]` and `[a|b]` change between steps, `BREAK` starts a new chunk of 75 tokens,
    /// and a backslash makes a bracket plain. To a model without CLIP all of that is prose.
    /// It may name LoRAs, as `<lora:name:0.8>`, and textual inversions, in the engine's folders for
    /// them.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            ..Self::default()
        }
    }

    /// A request that takes the memory of any of this mode and size whose prompts are short.
    pub fn like(mode: Mode, width: u32, height: u32) -> Self {
        let request = Self::new("").size(width, height);
        let blank = DynamicImage::new_rgb8(1, 1);
        match mode {
            Mode::TextToPicture => request,
            Mode::PictureToPicture => request.image(blank),
            Mode::Controlled => request.control_image(blank),
        }
    }

    /// Replaces the prompt, and keeps all else.
    pub fn prompt(self, prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            ..self
        }
    }

    /// What to steer away from. It has no effect at a guidance of 1.
    pub fn negative_prompt(self, prompt: impl Into<String>) -> Self {
        Self {
            negative_prompt: prompt.into(),
            ..self
        }
    }

    /// Takes both prompts as plain text, with no syntax and naming no files. Use this for anything
    /// that a player typed.
    pub fn literal(self, literal: bool) -> Self {
        Self { literal, ..self }
    }

    /// The size in pixels, each side from 1 to 16,384. It is rounded up to the model's multiple.
    pub fn size(self, width: u32, height: u32) -> Self {
        self.width(width).height(height)
    }

    /// The width alone. See [`Request::size`].
    pub fn width(self, width: u32) -> Self {
        Self {
            width: Some(width),
            ..self
        }
    }

    /// The height alone. See [`Request::size`].
    pub fn height(self, height: u32) -> Self {
        Self {
            height: Some(height),
            ..self
        }
    }

    /// The number of denoising steps, from 1 to 1,000.
    pub fn steps(self, steps: u32) -> Self {
        Self {
            steps: Some(steps),
            ..self
        }
    }

    /// The classifier-free guidance (CFG) scale, from 0 to 100. At 1 the negative prompt is not
    /// run, which halves the work.
    pub fn guidance(self, guidance: f32) -> Self {
        Self {
            guidance: Some(guidance),
            ..self
        }
    }

    /// The sampler.
    pub fn sampler(self, sampler: Sampler) -> Self {
        Self {
            sampler: Some(sampler),
            ..self
        }
    }

    /// The scheduler, which spaces the sigmas.
    pub fn scheduler(self, scheduler: Scheduler) -> Self {
        Self {
            scheduler: Some(scheduler),
            ..self
        }
    }

    /// The sigmas themselves, decreasing, usually to 0. They replace the steps and the scheduler.
    pub fn sigmas(self, sigmas: impl IntoIterator<Item = f64>) -> Self {
        Self {
            sigmas: Some(sigmas.into_iter().collect()),
            ..self
        }
    }

    /// How much fresh noise the sampler adds at each step, from 0 to 10.
    pub fn eta(self, eta: f32) -> Self {
        Self {
            eta: Some(eta),
            ..self
        }
    }

    /// Settings of particular samplers and schedulers, as `key=value,key=value`.
    pub fn extra_sample_args(self, pairs: impl Into<String>) -> Self {
        Self {
            extra_sample_args: pairs.into(),
            ..self
        }
    }

    /// The generator of the noise.
    pub fn rng(self, rng: Rng) -> Self {
        Self { rng, ..self }
    }

    /// Another generator for the noise that the sampler adds.
    pub fn sampler_rng(self, rng: Rng) -> Self {
        Self {
            sampler_rng: Some(rng),
            ..self
        }
    }

    /// Which of CLIP's layers gives the prompt's encoding, counted from the end: 1 is the last.
    pub fn clip_skip(self, layer: u32) -> Self {
        Self {
            clip_skip: Some(layer),
            ..self
        }
    }

    /// The guidance that FLUX.1 dev and latent consistency models take as an input, from 0 to 100.
    /// It costs no extra work.
    pub fn distilled_guidance(self, guidance: f32) -> Self {
        Self {
            distilled_guidance: Some(guidance),
            ..self
        }
    }

    /// How far a flow model's sigmas are pushed towards noise, from 0.01 to 100.
    pub fn flow_shift(self, shift: f32) -> Self {
        Self {
            flow_shift: Some(shift),
            ..self
        }
    }

    /// Adds a LoRA, for this request only, at a strength from −100 to 100. The model is not
    /// reloaded.
    pub fn lora(mut self, source: impl Into<ModelSource>, strength: f32) -> Self {
        self.loras
            .push((source.into(), LoraStrength::both(strength)));
        self
    }

    /// Decodes the picture so far at each step, for [`Job::preview`](crate::Job::preview). The
    /// engine needs a [TAESD](crate::EngineBuilder::taesd), unless its model has a video VAE. A video's
    /// preview is its middle frame.
    pub fn previews(self, previews: bool) -> Self {
        Self { previews, ..self }
    }

    /// Makes the picture seamless, so that it tiles along x, along y, or both.
    pub fn circular(self, x: bool, y: bool) -> Self {
        Self {
            circular: Circular { x, y },
            ..self
        }
    }

    /// Adds a second pass, which upscales the picture and refines it with img2img. The request's
    /// size is the first pass's.
    pub fn hires(self, hires: Hires) -> Self {
        Self {
            hires: Some(hires),
            ..self
        }
    }

    /// Runs the engine's [upscaler](crate::EngineBuilder::upscale_model) on each finished picture or
    /// frame this many times, up to 8.
    pub fn upscale(self, repeats: u32) -> Self {
        Self {
            upscale_repeats: repeats,
            ..self
        }
    }

    /// Trades some of the picture's detail for time. With eight steps or more, it gives the default
    /// [`StepCache`], and a [guidance interval](Request::guidance_interval) of `0.0..0.7`.
    pub fn fast(self, fast: bool) -> Self {
        Self { fast, ..self }
    }

    /// Reuses most of the denoiser's work between steps.
    pub fn step_cache(self, cache: StepCache) -> Self {
        Self {
            step_cache: Some(cache),
            ..self
        }
    }

    /// Uses CFG only in the steps within this span, where the whole run is `0.0..1.0`. The others
    /// take half the work.
    pub fn guidance_interval(self, span: Range<f32>) -> Self {
        Self {
            guidance_interval: Some(span),
            ..self
        }
    }

    #[cfg(feature = "wgpu")]
    pub(crate) fn with_target(self, target: Surface) -> Self {
        Self {
            target: Some(target),
            ..self
        }
    }

    #[cfg(feature = "wgpu")]
    pub(crate) fn with_source(self, source: Surface) -> Self {
        Self {
            source: Some(source),
            ..self
        }
    }

    /// The request as far as `model` can take it without its LoRAs, of which one may be what
    /// follows the control picture.
    pub(crate) fn before_loras(&self, model: &Defaults) -> Result<Self> {
        let mut request = self.clone();
        if !model.has_control_net && self.has_loras()? {
            request.control_image = None;
        }
        Ok(request)
    }

    pub(crate) fn prompt_text(&self) -> &str {
        &self.prompt
    }

    pub(crate) fn has_loras(&self) -> Result<bool> {
        Ok(!self.loras.is_empty() || !self.lora_tags()?.is_empty())
    }

    /// The LoRAs that were added outside the prompt, with their strengths.
    pub(crate) fn added_loras(&self) -> &[(ModelSource, LoraStrength)] {
        &self.loras
    }

    pub(crate) fn lora_tags(&self) -> Result<Vec<LoraTag>> {
        if self.literal {
            return Ok(Vec::new());
        }
        let (_, tags) = take_loras(&self.prompt)?;
        Ok(tags)
    }
}
