//! The flags that describe an image to generate, and their translation to a [`Request`].

use std::num::ParseFloatError;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use rushlight::image::{DynamicImage, GenericImageView};
use rushlight::{ControlType, PictureRole, Request, Rng, Sampler, Scheduler, picture, read_text};

use crate::circular_args::CircularArgs;
use crate::hires_args::HiresArgs;
use crate::mask_args::MaskArgs;
use crate::material_args::MaterialArgs;
use crate::parsers::{enum_parser, sampler_parser, scheduler_parser};
use crate::remake::RemakeArgs;
use crate::seed_args::{Seed, VariationArgs};
use crate::shortcut_args::ShortcutArgs;
use crate::streams::{is_stream, open_picture};
use crate::video_args::VideoArgs;

#[derive(Args, Clone, Default, PartialEq)]
pub struct RequestArgs {
    /// The prompt. (word) and (word:1.3) add weight, [word] lowers it
    #[arg(
        short,
        long,
        allow_hyphen_values = true,
        conflicts_with = "prompt_file"
    )]
    prompt: Option<String>,
    /// Read the prompt from a text file
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// What to steer away from
    #[arg(
        short,
        long,
        allow_hyphen_values = true,
        value_name = "PROMPT",
        conflicts_with = "negative_prompt_file"
    )]
    negative_prompt: Option<String>,
    /// Read the negative prompt from a text file
    #[arg(long, value_name = "FILE")]
    negative_prompt_file: Option<PathBuf>,
    /// Take the prompts as plain text, with no weights or other syntax
    #[arg(long)]
    literal: bool,
    /// Width in pixels, rounded up to the model's multiple [default: the model's, or the picture's]
    #[arg(short = 'W', long)]
    width: Option<u32>,
    /// Height in pixels, likewise
    #[arg(short = 'H', long)]
    height: Option<u32>,
    /// Denoising steps [default: the model's]
    #[arg(long)]
    steps: Option<u32>,
    /// The classifier-free guidance scale; 1 turns guidance off [default: the model's]
    #[arg(long, value_name = "SCALE")]
    cfg_scale: Option<f32>,
    /// The seed; a negative one is replaced by a random one
    #[arg(short, long, default_value = "42")]
    seed: Seed,
    /// How many pictures to make, each with the next seed
    #[arg(short, long, value_name = "COUNT", default_value_t = 1)]
    pub batch_count: u32,
    /// The picture to start from, or - for standard input
    #[arg(short, long, value_name = "FILE")]
    pub init_img: Option<PathBuf>,
    /// The denoising strength: how much of that picture to change, from 0 to 1 [default: the
    /// model's, usually 0.75]
    #[arg(long)]
    pub strength: Option<f32>,
    /// A picture for an editing model to work from; it may be given several times
    #[arg(short, long, value_name = "FILE")]
    ref_image: Vec<PathBuf>,
    /// The edges, depth or pose for the ControlNet to follow
    #[arg(long, value_name = "FILE")]
    control_image: Option<PathBuf>,
    /// How closely to follow it [default: 0.9]
    #[arg(long, value_name = "STRENGTH")]
    control_strength: Option<f32>,
    /// What it shows, for a union ControlNet
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    #[arg(value_parser = enum_parser::<ControlType>())]
    control_type: Option<ControlType>,
    /// A picture as a prompt, for the IP-Adapter
    #[arg(long, value_name = "FILE")]
    ip_adapter_image: Option<PathBuf>,
    /// Its weight beside the prompt [default: 1]
    #[arg(long, value_name = "STRENGTH")]
    ip_adapter_strength: Option<f32>,
    /// A LoRA's file or hub name; it may be given several times
    #[arg(long, value_name = "MODEL")]
    lora: Vec<PathBuf>,
    /// The strength of each --lora, in their order [default: 1]
    #[arg(long, value_name = "STRENGTH")]
    lora_strength: Vec<f32>,
    #[command(flatten)]
    pub remake: RemakeArgs,
    #[command(flatten)]
    pub circular: CircularArgs,
    #[command(flatten)]
    mask: MaskArgs,
    #[command(flatten)]
    pub hires: HiresArgs,
    /// How many times to run --upscale-model on each result [default: 1, or 0 with --hires]
    #[arg(long, value_name = "COUNT", help_heading = "Second pass")]
    pub upscale_repeats: Option<u32>,
    #[command(flatten)]
    shortcuts: ShortcutArgs,
    #[command(flatten)]
    pub video: VideoArgs,
    /// How closely InstructPix2Pix keeps to its picture [default: 1.5]
    #[arg(long, value_name = "SCALE", help_heading = "Sampling")]
    img_cfg_scale: Option<f32>,
    /// The guidance that FLUX.1 dev and LCMs take as an input [default: the model's]
    #[arg(long, value_name = "SCALE", help_heading = "Sampling")]
    guidance: Option<f32>,
    /// A flow model's timestep shift, towards higher sigmas [default: the model's]
    #[arg(long, value_name = "SHIFT", help_heading = "Sampling")]
    flow_shift: Option<f32>,
    /// The sampler, also as other programs spell it: "DPM++ 2M Karras" [default: the model's]
    #[arg(
        long,
        value_name = "NAME",
        value_parser = sampler_parser(),
        help_heading = "Sampling"
    )]
    sampling_method: Option<(Sampler, Option<Scheduler>)>,
    /// The sigma schedule [default: the sampler's or the model's]
    #[arg(
        long,
        value_name = "NAME",
        value_parser = scheduler_parser(),
        help_heading = "Sampling"
    )]
    // The inner `None` is AUTOMATIC1111's "Automatic". The full path makes clap take it as a value.
    scheduler: Option<std::option::Option<Scheduler>>,
    /// The sigmas themselves, such as 14.6,4,1,0
    #[arg(long, value_name = "LIST", value_parser = parse_sigmas, help_heading = "Sampling")]
    // The full path makes clap treat the list as one value.
    sigmas: Option<std::vec::Vec<f64>>,
    /// How much fresh noise the sampler adds [default: the sampler's]
    #[arg(long, help_heading = "Sampling")]
    eta: Option<f32>,
    /// Settings of particular samplers and schedulers, as key=value,key=value
    #[arg(long, value_name = "PAIRS", help_heading = "Sampling")]
    extra_sample_args: Option<String>,
    /// The noise generator: cuda gives AUTOMATIC1111's noise, cpu ComfyUI's [default: cuda]
    #[arg(
        long,
        value_name = "NAME",
        value_parser = enum_parser::<Rng>(),
        help_heading = "Sampling"
    )]
    rng: Option<Rng>,
    /// Another generator for the sampler's noise
    #[arg(
        long,
        value_name = "NAME",
        value_parser = enum_parser::<Rng>(),
        help_heading = "Sampling"
    )]
    sampler_rng: Option<Rng>,
    /// Which CLIP layer to use, counted from the end; 0 or -1 for the model's
    #[arg(
        long,
        value_name = "LAYER",
        value_parser = clap::value_parser!(i32).range(-1..),
        help_heading = "Sampling"
    )]
    clip_skip: Option<i32>,
    #[command(flatten)]
    pub variation: VariationArgs,
}

fn parse_sigmas(text: &str) -> Result<Vec<f64>, ParseFloatError> {
    let list = text.trim_matches(['[', ']']);
    list.split(',').map(|sigma| sigma.trim().parse()).collect()
}

/// The prompt in `file` if one is named, or else `text`.
fn read_prompt(text: Option<&str>, file: Option<&Path>) -> Result<Option<String>> {
    // In UTF-16, and with its marks and line ends, a file is longer than its prompt.
    const MAX_FILE_BYTES: u64 = 4 * Request::MAX_PROMPT_BYTES as u64;

    let Some(path) = file else {
        return Ok(text.map(String::from));
    };
    let text = read_text(path, MAX_FILE_BYTES)?;
    let prompt = text.trim_end_matches('\n');
    ensure!(
        prompt.len() <= Request::MAX_PROMPT_BYTES,
        "the prompt in {} is longer than the limit of 64 KiB",
        path.display()
    );
    Ok(Some(prompt.to_owned()))
}

impl RequestArgs {
    /// The request, validated as far as it can be without a model.
    pub fn request(&self, default_prompt: Option<&str>) -> Result<Request> {
        // Before any image is resized to a size that may be absurd.
        let request = self.request_without_pictures(default_prompt)?;
        let mut request = self.with_pictures(self.remake.apply(request))?;
        for (role, paths) in self.picture_paths() {
            for path in paths.iter().filter(|path| !is_stream(path)) {
                request = request.picture_path(role, path);
            }
        }
        Ok(request)
    }

    fn picture_paths(&self) -> [(PictureRole, &[PathBuf]); 6] {
        [
            (PictureRole::Init, self.init_img.as_slice()),
            (PictureRole::Mask, self.mask.mask.as_slice()),
            (PictureRole::Reference, &self.ref_image),
            (PictureRole::Control, self.control_image.as_slice()),
            (PictureRole::IpAdapter, self.ip_adapter_image.as_slice()),
            (PictureRole::End, self.video.end_img.as_slice()),
        ]
    }

    /// The same with stand-ins for the prompt, the starting picture and the mask, unless they are given.
    pub fn request_with_placeholders(&self) -> Result<Request> {
        let placeholder = || DynamicImage::new_rgb8(1, 1);
        let mut request = self
            .request_without_pictures(Some(""))?
            .image(placeholder());
        if self.mask != MaskArgs::default() {
            request = request.mask(placeholder());
        }
        self.with_pictures(request)
    }

    pub fn request_without_pictures(&self, default_prompt: Option<&str>) -> Result<Request> {
        let mut request = self.request_with_prompts(default_prompt)?;
        request = self.with_output_options(request);
        request = self.with_sampling_options(request)?;
        request = self.shortcuts.apply(request)?;
        request.validate()?;
        Ok(request)
    }

    fn request_with_prompts(&self, default_prompt: Option<&str>) -> Result<Request> {
        let prompt = read_prompt(self.prompt.as_deref(), self.prompt_file.as_deref())?
            .or(default_prompt.map(String::from))
            .context("a prompt is needed: give one with -p or --prompt-file")?;
        let mut request = Request::new(prompt).literal(self.literal);
        if let Some(negative) = self.negative_prompt()? {
            request = request.negative_prompt(negative);
        }
        if let Some(layer) = self.clip_skip
            && layer > 0
        {
            request = request.clip_skip(layer.unsigned_abs());
        }
        ensure!(
            self.lora_strength.len() <= self.lora.len(),
            "each --lora-strength needs a --lora"
        );
        for (index, path) in self.lora.iter().enumerate() {
            request = request.lora(path, self.lora_strength.get(index).copied().unwrap_or(1.0));
        }
        Ok(request)
    }

    fn with_output_options(&self, request: Request) -> Request {
        let mut request = request
            .batch(self.batch_count)
            .circular(self.circular.x(), self.circular.y());
        if let Some(width) = self.width {
            request = request.width(width);
        }
        if let Some(height) = self.height {
            request = request.height(height);
        }
        if let Some(hires) = self.hires.hires() {
            request = request.hires(hires);
        }
        self.video
            .apply(request.upscale(self.upscale_repeats.unwrap_or(0)))
    }

    fn with_sampling_options(&self, mut request: Request) -> Result<Request> {
        if let Some(seed) = self.seed() {
            request = request.seed(seed);
        }
        if let Some(steps) = self.steps {
            request = request.steps(steps);
        }
        if let Some(scale) = self.cfg_scale {
            request = request.guidance(scale);
        }
        if let Some(guidance) = self.guidance {
            request = request.distilled_guidance(guidance);
        }
        if let Some(strength) = self.strength {
            request = request.strength(strength);
        }
        if let Some(strength) = self.control_strength {
            request = request.control_strength(strength);
        }
        if let Some(scale) = self.img_cfg_scale {
            request = request.image_guidance(scale);
        }
        if let Some((sampler, _)) = self.sampling_method {
            request = request.sampler(sampler);
        }
        if let Some(scheduler) = self.scheduler()? {
            request = request.scheduler(scheduler);
        }
        if let Some(sigmas) = self.sigmas.clone() {
            request = request.sigmas(sigmas);
        }
        if let Some(shift) = self.flow_shift {
            request = request.flow_shift(shift);
        }
        if let Some(eta) = self.eta {
            request = request.eta(eta);
        }
        if let Some(pairs) = self.extra_sample_args.as_deref() {
            request = request.extra_sample_args(pairs);
        }
        if let Some(rng) = self.rng {
            request = request.rng(rng);
        }
        if let Some(rng) = self.sampler_rng {
            request = request.sampler_rng(rng);
        }
        Ok(self.variation.apply(request))
    }

    /// The one that `--scheduler` names, or that the sampler's name ends in.
    fn scheduler(&self) -> Result<Option<Scheduler>> {
        let with_sampler = self.sampling_method.and_then(|(_, scheduler)| scheduler);
        let named = self.scheduler.flatten();
        if let (Some(with_sampler), Some(named)) = (with_sampler, named) {
            ensure!(
                with_sampler == named,
                "--sampling-method names the scheduler {with_sampler}, and --scheduler {named}"
            );
        }
        Ok(named.or(with_sampler))
    }

    fn with_pictures(&self, mut request: Request) -> Result<Request> {
        if let Some(path) = &self.init_img {
            request = request.image(self.resized(open_picture(path)?.into_image()?));
        }
        if let Some(path) = &self.video.end_img {
            request = request.end_image(self.resized(open_picture(path)?.into_image()?));
        }
        if let Some(path) = &self.mask.mask {
            request = request.mask(self.resized(open_picture(path)?.into_data()?));
        }
        if let Some(path) = &self.control_image {
            request = request.control_image(self.resized(open_picture(path)?.into_data()?));
        }
        if let Some(kind) = self.control_type {
            request = request.control_type(kind);
        }
        if let Some(path) = &self.ip_adapter_image {
            request = request.ip_adapter_image(open_picture(path)?.into_image()?);
        }
        if let Some(strength) = self.ip_adapter_strength {
            request = request.ip_adapter_strength(strength);
        }
        for path in &self.ref_image {
            request = request.reference(open_picture(path)?.into_image()?);
        }
        request = self.mask.apply(request);
        request.validate()?;
        Ok(request)
    }

    /// Fits an image to `-W` and `-H` if both were given.
    fn resized(&self, image: DynamicImage) -> DynamicImage {
        if let Some(width) = self.width
            && let Some(height) = self.height
            && !self.mask.keeps_whole_picture()
            && image.dimensions() != (width, height)
        {
            return picture::crop_and_resize(&image, width, height);
        }
        image
    }

    /// `None` for a random one.
    pub fn seed(&self) -> Option<u64> {
        self.seed.0
    }

    pub fn negative_prompt(&self) -> Result<Option<String>> {
        read_prompt(
            self.negative_prompt.as_deref(),
            self.negative_prompt_file.as_deref(),
        )
    }

    pub fn has_ip_adapter_image(&self) -> bool {
        self.ip_adapter_image.is_some()
    }

    pub fn has_control_image(&self) -> bool {
        self.control_image.is_some()
    }

    /// The flags as those of `materials`. Fails if one was given that `materials` lacks.
    pub fn material_args(&self) -> Result<MaterialArgs> {
        let init_img = self
            .init_img
            .clone()
            .context("a materials model needs a picture: name one with -i")?;
        let supported = Self {
            init_img: Some(init_img.clone()),
            width: self.width,
            height: self.height,
            steps: self.steps,
            seed: self.seed,
            rng: self.rng,
            circular: self.circular,
            batch_count: 1,
            ..Self::default()
        };
        ensure!(
            *self == supported,
            "a materials model takes only -i, -W, -H, --steps, -s, --rng and --circular"
        );
        Ok(MaterialArgs {
            init_img,
            width: self.width,
            height: self.height,
            steps: self.steps,
            seed: self.seed,
            rng: self.rng,
            circular: self.circular,
        })
    }
}
