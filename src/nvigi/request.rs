//! Translating an execution context to a request of the Rust API.

use std::time::Duration;

use image::DynamicImage;

use super::abi::{
    self, Context, InferenceDataImage, InferenceDataSlot, RushlightFrameParameters,
    RushlightRuntimeParameters, RushlightTextureParameters, RushlightVideoParameters,
    SDRuntimeParameters,
};
use super::chain::{self, non_negative};
use super::error::{Result, invalid_parameter};
use super::material::TextureOptions;
use super::model::LoadedModel;
use super::seeds::Seeds;
use super::slots;
use super::video::{self, FrameReceiver};
use crate::{FrameBudget, MaterialRequest, Request, Sampler, Scheduler, Task};

/// Indexed by `SDSampleMethod`.
const SAMPLERS: [Sampler; 18] = [
    Sampler::Euler,
    Sampler::EulerA,
    Sampler::Heun,
    Sampler::Dpm2,
    Sampler::Dpmpp2sA,
    Sampler::Dpmpp2m,
    Sampler::Dpmpp2mV2,
    Sampler::Ipndm,
    Sampler::IpndmV,
    Sampler::Lcm,
    Sampler::DdimTrailing,
    Sampler::Tcd,
    Sampler::ResMultistep,
    Sampler::Res2s,
    Sampler::ErSde,
    Sampler::EulerCfgPp,
    Sampler::EulerACfgPp,
    Sampler::EulerGe,
];
/// Indexed by `SDScheduler`.
const SCHEDULERS: [Scheduler; 16] = [
    Scheduler::Discrete,
    Scheduler::Karras,
    Scheduler::Exponential,
    Scheduler::Ays,
    Scheduler::Gits,
    Scheduler::SgmUniform,
    Scheduler::Simple,
    Scheduler::Smoothstep,
    Scheduler::KlOptimal,
    Scheduler::Lcm,
    Scheduler::BongTangent,
    Scheduler::Ltx2,
    Scheduler::LogitNormal,
    Scheduler::Flux2,
    Scheduler::Flux,
    Scheduler::Beta,
];

const NO_MARGINS: [u32; 4] = [0; 4];

/// A validated evaluation. It holds copies of the host's inputs.
pub struct BatchRequest {
    pub item: ItemRequest,
    pub count: u32,
    pub first_seeds: Seeds,
    /// Kept for its progress callback.
    pub extras: RushlightRuntimeParameters,
    pub frame_budget: FrameBudget,
    /// Whether the job runs only when the host ticks it.
    pub is_ticked: bool,
}

/// The request for each item of a batch, without its seeds.
pub enum ItemRequest {
    Image(Box<Request>),
    Materials(MaterialRequest),
    Texture(Box<Request>, TextureOptions),
    Video(Box<Request>, Option<FrameReceiver>),
}

impl BatchRequest {
    pub unsafe fn read(model: &LoadedModel, context: *const Context) -> Result<Self> {
        // SAFETY: the context is the host's, with all that it points to.
        unsafe {
            let parser = RequestParser::new(model, context)?;
            let Some(prompt) = slots::read_text(parser.inputs, abi::SLOT_PROMPT)? else {
                return Err(invalid_parameter("the inputs have no prompt text"));
            };
            let input = slots::find::<InferenceDataImage>(parser.inputs, abi::SLOT_IMAGE);
            let input = slots::read_image("the input image", input)?;
            let count = non_negative("batchCount", parser.sd.batch_count)?;
            let item = parser.item_request(prompt, input, count)?;

            let first_seeds = Seeds::first(&parser.sd, &parser.extras, count);
            tracing::debug!(
                "a batch of {count} starts from the seed {}",
                first_seeds.seed
            );
            Ok(Self {
                item,
                count,
                first_seeds,
                extras: parser.extras,
                frame_budget: frame_budget(&parser.frame),
                is_ticked: parser.frame.ticked != 0,
            })
        }
    }
}

/// One context's slots and parameter structs. Its `unsafe` methods follow their pointers, so the
/// context must still be valid.
struct RequestParser<'a> {
    model: &'a LoadedModel,
    inputs: &'a [InferenceDataSlot],
    sd: SDRuntimeParameters,
    extras: RushlightRuntimeParameters,
    frame: RushlightFrameParameters,
    texture: Option<RushlightTextureParameters>,
    video: Option<RushlightVideoParameters>,
}

impl<'a> RequestParser<'a> {
    unsafe fn new(model: &'a LoadedModel, context: *const Context) -> Result<Self> {
        // SAFETY: the context is the host's, with all that it points to.
        unsafe {
            if (*context).inputs.is_null() {
                return Err(invalid_parameter("the context has no inputs"));
            }
            let parameters = (*context).runtime_parameters;
            Ok(Self {
                model,
                inputs: slots::as_slice("inputs", (*context).inputs)?,
                sd: chain::find(parameters).unwrap_or_default(),
                extras: chain::find(parameters).unwrap_or_default(),
                frame: chain::find(parameters).unwrap_or_default(),
                texture: chain::find(parameters),
                video: chain::find(parameters),
            })
        }
    }

    unsafe fn item_request(
        &self,
        prompt: String,
        input: Option<DynamicImage>,
        count: u32,
    ) -> Result<ItemRequest> {
        if self.texture.is_some() && self.model.task() == Task::Materials {
            return Err(invalid_parameter(
                "a texture needs a card with a picture model",
            ));
        }
        if self.video.is_some()
            && (self.model.task() != Task::Video || self.texture.is_some() || count > 1)
        {
            return Err(invalid_parameter(
                "a video needs a Wan or LTX-Video model, a batchCount of 1, and no texture parameters",
            ));
        }
        let steps = non_negative("steps", self.sd.steps)?;
        Request::new("").batch(count).validate()?;
        let sampler = enum_value("SDSampleMethod", &SAMPLERS, self.sd.sample_method)?;
        let scheduler = enum_value("SDScheduler", &SCHEDULERS, self.sd.scheduler)?;
        if self.model.task() == Task::Materials {
            return Ok(ItemRequest::Materials(self.material_request(input, steps)?));
        }

        let mut request = Request::new(prompt)
            .steps(steps)
            .guidance(self.sd.cfg_scale);
        if let Some(sampler) = sampler {
            request = request.sampler(sampler);
        }
        if let Some(scheduler) = scheduler {
            request = request.scheduler(scheduler);
        }
        if self.sd.clip_skip > 1 {
            request = request.clip_skip(self.sd.clip_skip as u32);
        }
        let is_photograph = self.texture.is_some() && input.is_some();
        if self.model.engine.model().upscale_factor.is_some() && !is_photograph {
            request = request.upscale(1);
        }
        request = self.with_input_or_size(request, input);
        // SAFETY: the slots and the extras are the host's.
        unsafe {
            if let Some(negative) = slots::read_text(self.inputs, abi::SLOT_NEGATIVE_PROMPT)? {
                request = request.negative_prompt(negative);
            }
            request = self.with_extras(request)?;
        }
        if let Some(parameters) = &self.video {
            // SAFETY: the struct is a copy of the host's.
            let request = unsafe { video::apply(parameters, request) }?;
            self.model.engine.check(&request)?;
            return Ok(ItemRequest::Video(
                Box::new(request),
                FrameReceiver::new(parameters),
            ));
        }
        let request = request.frames(1);
        self.model.engine.check(&request)?;

        let Some(texture) = &self.texture else {
            return Ok(ItemRequest::Image(Box::new(request)));
        };
        if count > 1 {
            return Err(invalid_parameter(
                "a texture is one picture, so batchCount must be 1",
            ));
        }
        // SAFETY: the struct is a copy of the host's.
        let options = unsafe { TextureOptions::read(texture) }?;
        options.request(request.clone()).validate()?;
        Ok(ItemRequest::Texture(Box::new(request), options))
    }

    fn material_request(&self, input: Option<DynamicImage>, steps: u32) -> Result<MaterialRequest> {
        let extras = &self.extras;
        if extras.previews != 0
            || extras.num_loras > 0
            || !extras.mask.is_null()
            || !extras.control_image.is_null()
        {
            return Err(invalid_parameter(
                "a Marigold model takes no previews, LoRAs, mask or control picture",
            ));
        }
        if extras.variation_strength != 0.0
            || extras.mask_blur != 0.0
            || extras.invert_mask != 0
            || extras.only_masked != 0
            || extras.mask_padding != 0
            || extras.outpaint != NO_MARGINS
            || extras.fast != 0
        {
            return Err(invalid_parameter(
                "a Marigold model takes no variation, mask options, outpainting or `fast`",
            ));
        }
        let Some(input) = input else {
            return Err(invalid_parameter("a Marigold model needs an input image"));
        };
        let request = MaterialRequest::new(input)
            .processing_size(self.model.width, self.model.height)
            .steps(steps)
            .circular(extras.circular_x != 0, extras.circular_y != 0);
        request.validate()?;
        Ok(request)
    }

    /// An input image or a texture's size takes the place of the instance's size, except in a video.
    fn with_input_or_size(&self, request: Request, input: Option<DynamicImage>) -> Request {
        match input {
            Some(input) if self.model.task() == Task::Editing => request.image(input),
            Some(input) if self.model.task() == Task::Video => request
                .image(input)
                .size(self.model.width, self.model.height),
            Some(input) => request.image(input).strength(self.sd.strength),
            None if self.texture.is_some_and(|texture| texture.size > 0) => request,
            None => request.size(self.model.width, self.model.height),
        }
    }

    /// Applies `RushlightRuntimeParameters`.
    unsafe fn with_extras(&self, mut request: Request) -> Result<Request> {
        let extras = &self.extras;
        // SAFETY: the pointers are the host's.
        unsafe {
            for lora in chain::array("loras", extras.loras, extras.num_loras)? {
                let Some(path) = chain::string("a LoRA's path", lora.path)? else {
                    return Err(invalid_parameter("a LoRA has no path"));
                };
                request = request.lora(self.model.card.locate(path)?, lora.strength);
            }
            if let Some(control) = slots::read_image("the control image", extras.control_image)? {
                request = request.control_image(control);
                // A model that has no such strength takes only the default.
                if extras.control_strength != RushlightRuntimeParameters::default().control_strength
                {
                    request = request.control_strength(extras.control_strength);
                }
                if let Some(kind) = self.model.card.control_type() {
                    request = request.control_type(kind);
                }
            }
            if let Some(mask) = slots::read_image("the mask", extras.mask)? {
                request = request.mask(mask);
            }
        }
        if extras.variation_strength != 0.0 {
            request = request.variation_strength(extras.variation_strength);
        }
        Ok(self
            .with_mask_options(request)?
            .fast(extras.fast != 0)
            .literal(extras.literal_prompts != 0)
            .previews(extras.previews != 0)
            .circular(extras.circular_x != 0, extras.circular_y != 0))
    }

    fn with_mask_options(&self, mut request: Request) -> Result<Request> {
        let extras = &self.extras;
        if extras.only_masked != 0 {
            request = request
                .only_masked(extras.mask_padding)
                .size(self.model.width, self.model.height);
        } else if extras.mask_padding > 0 {
            return Err(invalid_parameter("maskPadding needs onlyMasked"));
        }
        if extras.outpaint != NO_MARGINS {
            request = request.outpaint(extras.outpaint);
        }
        Ok(request
            .mask_blur(extras.mask_blur)
            .invert_mask(extras.invert_mask != 0))
    }
}

/// Looks up a value of the C enum `name`. `None` for `eDefault`, which is -1.
pub fn enum_value<T: Copy>(name: &str, table: &[T], value: i32) -> Result<Option<T>> {
    if value == -1 {
        return Ok(None);
    }
    match usize::try_from(value) {
        Ok(index) if index < table.len() => Ok(Some(table[index])),
        _ => Err(invalid_parameter(format!("{name} has no value {value}"))),
    }
}

pub fn frame_budget(parameters: &RushlightFrameParameters) -> FrameBudget {
    if parameters.ticked != 0 {
        return FrameBudget::ticked();
    }
    if parameters.slice_microseconds == 0 {
        return FrameBudget::unlimited();
    }
    let slice = Duration::from_micros(parameters.slice_microseconds.into());
    let frame = Duration::from_micros(parameters.frame_microseconds.into());
    FrameBudget::share(slice, frame)
}
