//! The flags of the commands that make pictures, and their translation to the library's types.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rushlight::{Hires, Request, Rng, Sampler, Scheduler, picture};

use crate::engine_args::EngineArgs;
use crate::list::ListArgs;
use crate::materials::MaterialArgs;

/// How the user spelt a setting that the library names in an error.
pub fn flag_of(setting: &str) -> String {
    match setting {
        "width" => "-W/--width".into(),
        "height" => "-H/--height".into(),
        "batch" => "-b/--batch-count".into(),
        "threads" => "-t/--threads".into(),
        "guidance" => "--cfg-scale".into(),
        "distilled_guidance" => "--guidance".into(),
        "references" => "-r/--ref-image".into(),
        "model" => "-m/--model".into(),
        "lora" => "a LoRA's strength".into(),
        _ => format!("--{}", setting.replace('_', "-")),
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct PictureArgs {
    #[command(flatten)]
    pub request: RequestArgs,
    /// Where to write. A batch writes out_0.png, out_1.png, ..., or follows a %03d [default: output.png]
    #[arg(short, long, value_name = "FILE", help_heading = None)]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub list: ListArgs,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(Args, Clone, Copy, Default, PartialEq)]
pub struct CircularArgs {
    /// Seamless both ways
    #[arg(long)]
    circular: bool,
    /// Seamless from left to right
    #[arg(long)]
    circularx: bool,
    /// Seamless from top to bottom
    #[arg(long)]
    circulary: bool,
}

impl CircularArgs {
    /// Across, and down.
    pub fn ways(self) -> (bool, bool) {
        (self.circular || self.circularx, self.circular || self.circulary)
    }
}

#[derive(Args, Clone, Copy, Default, PartialEq)]
struct HiresArgs {
    /// Enlarge the picture, and redraw its detail in a second pass. The other --hires flags imply it
    #[arg(long, help_heading = "Second pass")]
    hires: bool,
    /// What each side is multiplied by [default: 2]
    #[arg(long, value_name = "FACTOR", help_heading = "Second pass")]
    hires_scale: Option<f32>,
    /// The final width, in place of the scale
    #[arg(long, value_name = "WIDTH", help_heading = "Second pass")]
    hires_width: Option<u32>,
    /// The final height, likewise
    #[arg(long, value_name = "HEIGHT", help_heading = "Second pass")]
    hires_height: Option<u32>,
    /// Its steps [default: the first pass's]
    #[arg(long, value_name = "STEPS", help_heading = "Second pass")]
    hires_steps: Option<u32>,
    /// How much it redraws, from 0 to 1 [default: 0.4]
    #[arg(long, value_name = "STRENGTH", help_heading = "Second pass")]
    hires_denoising_strength: Option<f32>,
}

impl HiresArgs {
    fn hires(self) -> Option<Hires> {
        let mut hires = with(Hires::default(), self.hires_scale, Hires::scale);
        hires = with(with(hires, self.hires_width, Hires::width), self.hires_height, Hires::height);
        hires = with(with(hires, self.hires_steps, Hires::steps), self.hires_denoising_strength, Hires::strength);
        (self != Self::default()).then_some(hires)
    }
}

#[derive(Args, Clone, Default, PartialEq)]
pub struct RequestArgs {
    /// What to draw. (word) and (word:1.3) add weight, [word] lowers it
    #[arg(short, long, allow_hyphen_values = true, conflicts_with = "prompt_file")]
    prompt: Option<String>,
    /// Read the prompt from a UTF-8 file
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
    /// What to steer away from
    #[arg(short, long, allow_hyphen_values = true, value_name = "PROMPT", conflicts_with = "negative_prompt_file")]
    negative_prompt: Option<String>,
    /// Read the negative prompt from a UTF-8 file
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
    /// How strongly to follow the prompt; 1 turns guidance off [default: the model's]
    #[arg(long, value_name = "SCALE")]
    cfg_scale: Option<f32>,
    /// The seed; a negative one is replaced by a random one
    #[arg(short, long, default_value_t = 42)]
    seed: i64,
    /// How many pictures to make, each with the next seed
    #[arg(short, long, value_name = "COUNT", default_value_t = 1)]
    pub batch_count: u32,
    /// The picture to start from
    #[arg(short, long, value_name = "FILE")]
    pub init_img: Option<PathBuf>,
    /// How much of that picture to redraw, from 0 to 1 [default: 0.75]
    #[arg(long)]
    strength: Option<f32>,
    /// Redraw only where this picture is white
    #[arg(long, value_name = "FILE")]
    mask: Option<PathBuf>,
    /// A picture for an editing model to work from; it may be given several times
    #[arg(short, long, value_name = "FILE")]
    ref_image: Vec<PathBuf>,
    /// The edges, depth or pose for the ControlNet to follow
    #[arg(long, value_name = "FILE")]
    control_image: Option<PathBuf>,
    /// How closely to follow it [default: 0.9]
    #[arg(long, value_name = "STRENGTH")]
    control_strength: Option<f32>,
    #[command(flatten)]
    circular: CircularArgs,
    #[command(flatten)]
    hires: HiresArgs,
    /// The guidance that FLUX.1 dev takes as an input [default: 3.5]
    #[arg(long, value_name = "SCALE", help_heading = "Sampling")]
    guidance: Option<f32>,
    /// How far a flow model's noise levels are pushed towards noise [default: the model's]
    #[arg(long, value_name = "SHIFT", help_heading = "Sampling")]
    flow_shift: Option<f32>,
    /// The sampler [default: the model's]
    #[arg(long, value_name = "NAME", value_parser = named::<Sampler>(), help_heading = "Sampling")]
    sampling_method: Option<Sampler>,
    /// The spacing of the noise levels [default: the sampler's or the model's]
    #[arg(long, value_name = "NAME", value_parser = named::<Scheduler>(), help_heading = "Sampling")]
    scheduler: Option<Scheduler>,
    /// The noise levels themselves, such as 14.6,4,1,0
    #[arg(long, value_name = "LIST", value_parser = levels, help_heading = "Sampling")]
    sigmas: Option<std::vec::Vec<f64>>,
    /// How much fresh noise the sampler adds [default: the sampler's]
    #[arg(long, help_heading = "Sampling")]
    eta: Option<f32>,
    /// Settings of particular samplers and schedulers, as key=value,key=value
    #[arg(long, value_name = "PAIRS", help_heading = "Sampling")]
    extra_sample_args: Option<String>,
    /// The noise generator: cuda gives AUTOMATIC1111's noise, cpu ComfyUI's [default: cuda]
    #[arg(long, value_name = "NAME", value_parser = named::<Rng>(), help_heading = "Sampling")]
    rng: Option<Rng>,
    /// Another generator for the sampler's noise
    #[arg(long, value_name = "NAME", value_parser = named::<Rng>(), help_heading = "Sampling")]
    sampler_rng: Option<Rng>,
    /// Which CLIP layer to use, counted from the end; 0 or -1 for the model's
    #[arg(long, value_name = "LAYER", value_parser = clap::value_parser!(i32).range(-1..), help_heading = "Sampling")]
    clip_skip: Option<i32>,
}

/// A parser for one of the library's enums, whose help and errors list the names.
pub fn named<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

fn levels(text: &str) -> Result<Vec<f64>, std::num::ParseFloatError> {
    text.trim_matches(['[', ']']).split(',').map(|level| level.trim().parse()).collect()
}

/// `value` after `set`, if the flag was given.
pub fn with<T, V>(value: T, flag: Option<V>, set: impl FnOnce(T, V) -> T) -> T {
    if let Some(flag) = flag { set(value, flag) } else { value }
}

fn read_prompt(text: Option<&String>, file: Option<&Path>) -> Result<Option<String>> {
    let Some(path) = file else { return Ok(text.cloned()) };
    // A byte-order mark and a last line's end may lie beyond the limit.
    let (most, mut bytes) = (Request::MAX_PROMPT_BYTES + 5, Vec::new());
    let read = File::open(path).and_then(|file| file.take(most as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the prompt file {}", path.display()))?;
    ensure!(bytes.len() <= most, "the prompt in {} is longer than the limit of 64 KiB", path.display());
    let text = String::from_utf8(bytes).with_context(|| format!("the prompt file {} is not UTF-8", path.display()))?;
    Ok(Some(text.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']).to_owned()))
}

impl RequestArgs {
    /// The request, checked as far as it can be without a model.
    pub fn request(&self, default_prompt: Option<&str>) -> Result<Request> {
        let prompt =
            read_prompt(self.prompt.as_ref(), self.prompt_file.as_deref())?.or(default_prompt.map(String::from));
        let mut request = Request::new(prompt.context("a prompt is needed: give one with -p or --prompt-file")?);
        let negative = read_prompt(self.negative_prompt.as_ref(), self.negative_prompt_file.as_deref())?;
        request = with(request.literal(self.literal).batch(self.batch_count), negative, Request::negative_prompt);
        request = with(request, self.width, Request::width);
        request = with(request, self.height, Request::height);
        request = with(request, self.steps, Request::steps);
        request = with(request, self.cfg_scale, Request::guidance);
        request = with(request, self.seed.try_into().ok(), Request::seed);
        request = with(request, self.strength, Request::strength);
        request = with(request, self.sampling_method, Request::sampler);
        request = with(request, self.scheduler, Request::scheduler);
        request = with(request, self.sigmas.clone(), Request::sigmas);
        request = with(request, self.eta, Request::eta);
        request = with(request, self.extra_sample_args.as_deref(), Request::extra_sample_args);
        request = with(request, self.rng, Request::rng);
        request = with(request, self.sampler_rng, Request::sampler_rng);
        request = with(request, self.clip_skip.filter(|&layer| layer > 0).map(i32::unsigned_abs), Request::clip_skip);
        request = with(request, self.guidance, Request::distilled_guidance);
        request = with(request, self.flow_shift, Request::flow_shift);
        request = with(request, self.control_strength, Request::control_strength);
        request = with(request.circular(self.circular().0, self.circular().1), self.hires.hires(), Request::hires);
        // Before any picture is resized to a size that may be absurd.
        request.validate()?;
        let fitted = |path: &Option<PathBuf>| path.as_deref().map(|path| self.picture(path)).transpose();
        request = with(request, fitted(&self.init_img)?, Request::image);
        request = with(request, fitted(&self.mask)?, Request::mask);
        request = with(request, fitted(&self.control_image)?, Request::control_image);
        request = self
            .ref_image
            .iter()
            .try_fold(request, |request, path| picture::open(path).map(|image| request.reference(image)))?;
        request.validate()?;
        Ok(request)
    }

    pub fn circular(&self) -> (bool, bool) {
        self.circular.ways()
    }

    /// The same flags, so many seeds on.
    pub fn later(&self, seeds: u32) -> Self {
        Self { seed: if self.seed < 0 { self.seed } else { self.seed.saturating_add(seeds.into()) }, ..self.clone() }
    }

    pub fn has_control_image(&self) -> bool {
        self.control_image.is_some()
    }

    /// The same flags as those of `materials`, which has few of them.
    pub fn for_materials(&self) -> Result<MaterialArgs> {
        let Self { width, height, steps, seed, rng, circular, .. } = *self;
        let init_img = self.init_img.clone().context("a materials model needs a picture: name one with -i")?;
        let shared = Self {
            init_img: Some(init_img.clone()),
            width,
            height,
            steps,
            seed,
            rng,
            circular,
            batch_count: 1,
            ..Self::default()
        };
        ensure!(*self == shared, "a materials model takes only -i, -W, -H, --steps, -s, --rng and --circular");
        Ok(MaterialArgs { init_img, width, height, steps, seed, rng, circular })
    }

    /// A picture file, fitted to `-W` and `-H` if both were given.
    fn picture(&self, path: &Path) -> Result<rushlight::image::DynamicImage> {
        let image = picture::open(path)?;
        Ok(match self.width.zip(self.height).filter(|&size| size != (image.width(), image.height())) {
            Some((width, height)) => picture::crop_and_resize(&image, width, height),
            None => image,
        })
    }
}
