//! From an execution context to requests, and from those to pictures.

use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use image::{DynamicImage, RgbImage, RgbaImage};

use super::abi::{
    self, Base, Context, CpuData, InferenceDataImage, InferenceDataSlot, InferenceDataText, RushlightFrameParameters,
    RushlightRuntimeParameters, RushlightTextureParameters, SDRuntimeParameters,
};
use super::chain::{self, Typed};
use super::creation::count;
use super::delivery::{Shown, slot, slots};
use super::instance::Instance;
use super::{Outcome, invalid, lock};
use crate::picture::MAX_SIDE;
use crate::{
    Engine, Error, FrameBudget, Job, MapFormat, MaterialRequest, Preset, Progress, Request, Sampler, Scheduler, Stage,
    Task, TextureRequest,
};

/// How often a running job is checked for news and for a cancel.
const GLANCE: Duration = Duration::from_millis(4);

/// By their numbers in `SDSampleMethod` and `SDScheduler`.
const SAMPLERS: [Sampler; 18] = {
    use Sampler::*;
    [
        Euler,
        EulerA,
        Heun,
        Dpm2,
        Dpmpp2sA,
        Dpmpp2m,
        Dpmpp2mV2,
        Ipndm,
        IpndmV,
        Lcm,
        DdimTrailing,
        Tcd,
        ResMultistep,
        Res2s,
        ErSde,
        EulerCfgPp,
        EulerACfgPp,
        EulerGe,
    ]
};
const SCHEDULERS: [Scheduler; 16] = {
    use Scheduler::*;
    [
        Discrete,
        Karras,
        Exponential,
        Ays,
        Gits,
        SgmUniform,
        Simple,
        Smoothstep,
        KlOptimal,
        Lcm,
        BongTangent,
        Ltx2,
        LogitNormal,
        Flux2,
        Flux,
        Beta,
    ]
};

/// A batch that has been checked. It holds copies of the host's inputs.
pub struct Work {
    pub count: u32,
    engine: Engine,
    wanted: Wanted,
    seed: u64,
    extras: RushlightRuntimeParameters,
    pub is_ticked: bool,
    /// Its frame budget, and where the instance's ticks look for that.
    budget: (FrameBudget, Arc<Mutex<FrameBudget>>),
}

enum Wanted {
    Picture(Box<Request>),
    Materials(MaterialRequest),
    /// With the folder to write in, if any.
    Texture(Box<Request>, RushlightTextureParameters, Option<(PathBuf, Preset, MapFormat)>),
}

/// `None` for `eDefault`.
fn numbered<T: Copy>(name: &str, table: &[T], number: i32) -> Outcome<Option<T>> {
    let known = || table.get(usize::try_from(number).ok()?).copied();
    (number != -1).then(|| known().ok_or_else(|| invalid(format!("{name} has no value {number}")))).transpose()
}

unsafe fn text(inputs: &[InferenceDataSlot], key: &CStr) -> Outcome<Option<String>> {
    // SAFETY: the slots are the host's. The text is read up to its zero byte, and never past its buffer.
    unsafe {
        let data = chain::cast::<InferenceDataText>(slot(inputs, key, InferenceDataText::UID));
        let data = data.and_then(|text| chain::cast::<CpuData>(text.utf8_text)).filter(|data| !data.buffer.is_null());
        let Some(CpuData { buffer, size_in_bytes, .. }) = data else { return Ok(None) };
        // A character past the limit is enough for the request to be refused.
        let bytes = (0..size_in_bytes).map(|place| *buffer.add(place)).take_while(|&byte| byte != 0);
        let bytes: Vec<u8> = bytes.take(Request::MAX_PROMPT_BYTES + 1).collect();
        if bytes.len() > Request::MAX_PROMPT_BYTES {
            return Err(invalid(format!("the text in {key:?} is longer than the limit of 64 KiB")));
        }
        String::from_utf8(bytes).map(Some).map_err(|_| invalid(format!("the text in {key:?} is not UTF-8")))
    }
}

/// `None` if it has no bytes.
unsafe fn picture(name: &str, image: *const Base) -> Outcome<Option<DynamicImage>> {
    // SAFETY: the structs are the host's.
    let found = unsafe {
        chain::cast::<InferenceDataImage>(image).and_then(|image| Some((image, chain::cast::<CpuData>(image.bytes)?)))
    };
    let found = found.filter(|(_, data)| !data.buffer.is_null() && data.size_in_bytes > 0);
    let Some((InferenceDataImage { w, h, c, .. }, data)) = found else { return Ok(None) };
    if ![w, h].iter().all(|side| (1..=MAX_SIDE as i32).contains(side)) || ![3, 4].contains(&c) {
        return Err(invalid(format!("{name} is {w}x{h}x{c}: a side is from 1 to {MAX_SIDE}, and c is 3 or 4")));
    }
    let len = w as usize * h as usize * c as usize;
    if data.size_in_bytes < len {
        return Err(invalid(format!("{name} is {w}x{h}x{c}, but its buffer has only {} bytes", data.size_in_bytes)));
    }
    // SAFETY: the buffer is at least that long.
    let (bytes, w, h) = (unsafe { std::slice::from_raw_parts(data.buffer, len) }.to_vec(), w as u32, h as u32);
    Ok(if c == 3 {
        RgbImage::from_raw(w, h, bytes).map(Into::into)
    } else {
        RgbaImage::from_raw(w, h, bytes).map(Into::into)
    })
}

fn with<T>(request: Request, value: Option<T>, set: fn(Request, T) -> Request) -> Request {
    value.into_iter().fold(request, set)
}

fn textured(request: Request, texture: &RushlightTextureParameters) -> TextureRequest {
    let request = TextureRequest::new(request).circular(texture.circular[0] != 0, texture.circular[1] != 0);
    if texture.size > 0 { request.size(texture.size) } else { request }
}

impl Work {
    pub unsafe fn read(instance: &Instance, context: *const Context) -> Outcome<Self> {
        // SAFETY: the context is the host's, with all that it points to.
        unsafe {
            if (*context).inputs.is_null() {
                return Err(invalid("the context has no inputs"));
            }
            let (inputs, parameters) = (slots("inputs", (*context).inputs)?, (*context).runtime_parameters);
            let sd = chain::find::<SDRuntimeParameters>(parameters).unwrap_or_default();
            let extras = chain::find::<RushlightRuntimeParameters>(parameters).unwrap_or_default();
            let prompt = text(inputs, abi::PROMPT)?.ok_or_else(|| invalid("the inputs have no prompt text"))?;
            let input = picture("the input image", slot(inputs, abi::IMAGE, InferenceDataImage::UID))?;
            let (engine, (width, height), batch) =
                (&instance.engine, instance.size, count("batchCount", sd.batch_count)?);

            let texture = chain::find::<RushlightTextureParameters>(parameters);
            if texture.is_some() && !instance.card.makes_textures() {
                return Err(invalid("a texture needs a card with a materials_model"));
            }
            let mut request = Request::new(prompt).steps(count("steps", sd.steps)?);
            Request::new("").batch(batch).validate()?;
            request = with(request, numbered("SDSampleMethod", &SAMPLERS, sd.sample_method)?, Request::sampler);
            request = with(request, numbered("SDScheduler", &SCHEDULERS, sd.scheduler)?, Request::scheduler);
            let wanted = if engine.model().task == Task::Materials {
                if extras.previews != 0
                    || extras.num_loras > 0
                    || !extras.mask.is_null()
                    || !extras.control_image.is_null()
                {
                    return Err(invalid("a Marigold model takes no previews, LoRAs, mask or control picture"));
                }
                let input = input.ok_or_else(|| invalid("a Marigold model needs an input image"))?;
                let request = MaterialRequest::new(input)
                    .processing_size(width, height)
                    .steps(sd.steps as u32)
                    .circular(extras.circular[0] != 0, extras.circular[1] != 0);
                request.validate()?;
                Wanted::Materials(request)
            } else {
                request = match input {
                    Some(input) if engine.model().task == Task::Editing => request.image(input),
                    Some(input) => request.image(input).strength(sd.strength),
                    None if texture.is_some_and(|texture| texture.size > 0) => request,
                    None => request.size(width, height),
                };
                request = with(request, text(inputs, abi::NEGATIVE_PROMPT)?, Request::negative_prompt);
                request = with(request, (sd.clip_skip > 1).then_some(sd.clip_skip as u32), Request::clip_skip);
                request = extended(request.guidance(sd.cfg_scale), instance, &extras)?;
                engine.check(&request)?;
                match texture {
                    Some(_) if batch > 1 => return Err(invalid("a texture is one picture, so batchCount must be 1")),
                    Some(texture) => {
                        let presets = [Preset::Gltf, Preset::Unreal, Preset::Unity, Preset::Godot];
                        let preset = numbered("RushlightPreset", &presets, texture.preset as i32)?.unwrap_or_default();
                        let formats = [MapFormat::Png, MapFormat::Ktx2, MapFormat::Dds];
                        let format = numbered("RushlightFormat", &formats, texture.format as i32)?.unwrap_or_default();
                        let folder = chain::text("utf8OutputFolder", texture.utf8_output_folder)?;
                        textured(request.clone(), &texture).validate()?;
                        Wanted::Texture(
                            Box::new(request),
                            texture,
                            folder.map(|folder| (folder.into(), preset, format)),
                        )
                    }
                    None => Wanted::Picture(Box::new(request)),
                }
            };
            let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let seed = if sd.seed == -1 { now() } else { sd.seed as u64 };
            tracing::debug!("a batch of {batch} starts from the seed {seed}");
            let frame = chain::find::<RushlightFrameParameters>(parameters).unwrap_or_default();
            let budget = match [frame.slice_microseconds, frame.frame_microseconds]
                .map(|time| Duration::from_micros(time.into()))
            {
                _ if frame.ticked != 0 => FrameBudget::ticked(),
                [Duration::ZERO, _] => FrameBudget::unlimited(),
                [slice, frame] => FrameBudget::share(slice, frame),
            };
            instance.scheduler.apply(engine);
            let (engine, is_ticked) = (engine.paced(budget.clone()), frame.ticked != 0);
            Ok(Self {
                count: batch,
                engine,
                wanted,
                seed,
                extras,
                is_ticked,
                budget: (budget, instance.budget.clone()),
            })
        }
    }

    /// The outputs of picture `index`, in the order of [`abi::OUTPUTS`].
    pub fn make(&self, index: u32, cancelled: &dyn Fn() -> bool) -> crate::Result<Vec<DynamicImage>> {
        let seed = self.seed.wrapping_add(index.into());
        let grey = |map| DynamicImage::ImageLuma8(map).into_rgb8().into();
        *lock(&self.budget.1) = self.budget.0.clone();
        match &self.wanted {
            Wanted::Texture(request, texture, files) => {
                let material = self.follow(
                    self.engine.spawn_texture(textured(request.clone().seed(seed), texture)),
                    index,
                    cancelled,
                )?;
                files
                    .iter()
                    .try_for_each(|(folder, preset, format)| material.save(folder, *preset, *format).map(drop))?;
                Ok(vec![material.albedo.into(), grey(material.roughness), grey(material.metallic)])
            }
            Wanted::Picture(request) => {
                Ok(self.follow(self.engine.spawn(request.clone().seed(seed)), index, cancelled)?.into_images())
            }
            Wanted::Materials(request) => {
                let maps = self.follow(self.engine.spawn_materials(request.clone().seed(seed)), index, cancelled)?;
                Ok(vec![maps.albedo, grey(maps.roughness), grey(maps.metallic)])
            }
        }
    }

    fn follow<T>(&self, mut job: Job<T>, index: u32, cancelled: &dyn Fn() -> bool) -> crate::Result<T> {
        let mut reported = Progress::default();
        while !cancelled() {
            let (ended, progress, preview) = (job.wait_timeout(GLANCE), job.progress(), job.preview());
            if (progress != reported || preview.is_some()) && !self.report(index, progress, preview) {
                break;
            }
            if let Some(result) = ended {
                return result;
            }
            reported = progress;
        }
        job.cancel();
        job.wait().and(Err(Error::Cancelled))
    }

    /// Whether the host wants to go on.
    fn report(&self, picture: u32, Progress { stage, done, total, .. }: Progress, preview: Option<RgbImage>) -> bool {
        let Some(callback) = self.extras.progress_callback else { return true };
        let stages = [Stage::EncodingText, Stage::EncodingImage, Stage::Sampling, Stage::Decoding];
        let stage = stages.into_iter().zip(1..).find(|known| known.0 == stage).map_or(0, |known| known.1);
        let shown = preview.map(|preview| Shown::new(preview.into()));
        let preview = shown.as_ref().map_or(std::ptr::null(), |shown| &*shown.abi);
        // SAFETY: the callback is the host's, and the preview outlives the call.
        unsafe {
            callback(&abi::Progress { picture, stage, done, total, preview }, self.extras.progress_user_data) != 0
        }
    }
}

/// The request with what NVIDIA's guide lacks.
unsafe fn extended(mut request: Request, instance: &Instance, extras: &RushlightRuntimeParameters) -> Outcome<Request> {
    // SAFETY: the pointers are the host's.
    unsafe {
        for lora in chain::array("loras", extras.loras, extras.num_loras)? {
            let path = chain::text("a LoRA's path", lora.path)?.ok_or_else(|| invalid("a LoRA has no path"))?;
            request = request.lora(instance.card.locate(path)?, lora.strength);
        }
        if let Some(control) = picture("the control image", extras.control_image)? {
            request = request.control_image(control).control_strength(extras.control_strength);
        }
        request = with(request, picture("the mask", extras.mask)?, Request::mask);
        Ok(request
            .literal(extras.literal_prompts != 0)
            .previews(extras.previews != 0)
            .circular(extras.circular[0] != 0, extras.circular[1] != 0))
    }
}
