//! The flags of the commands that make pictures, and their translation to the library's types.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use rushlight::{
    Engine, EngineBuilder, ModelSource, Prediction, Request, Rng, Sampler, Scheduler, Tiling, WeightType, picture,
};

/// How the user spelt a setting that the library names in an error.
pub fn flag_of(setting: &str) -> String {
    match setting {
        "width" => "-W/--width".into(),
        "height" => "-H/--height".into(),
        "batch" => "-b/--batch-count".into(),
        "threads" => "-t/--threads".into(),
        "guidance" => "--cfg-scale".into(),
        _ => format!("--{}", setting.replace('_', "-")),
    }
}

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct PictureArgs {
    #[command(flatten)]
    pub request: RequestArgs,
    /// Where to write. A batch writes out_0.png, out_1.png, ..., or follows a %03d
    #[arg(short, long, value_name = "FILE", default_value = "output.png")]
    pub output: PathBuf,
    #[command(flatten)]
    pub engine: EngineArgs,
}

#[derive(Args)]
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

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// A checkpoint, a diffusers folder, or owner/name[/file] on the Hugging Face hub [default: the demo model]
    #[arg(short, long)]
    pub model: Option<PathBuf>,
    /// A separate denoiser
    #[arg(long, value_name = "MODEL")]
    pub diffusion_model: Option<PathBuf>,
    /// A separate VAE
    #[arg(long, value_name = "MODEL")]
    vae: Option<PathBuf>,
    /// A separate CLIP text encoder
    #[arg(long = "clip_l", value_name = "MODEL")]
    clip_l: Option<PathBuf>,
    /// What the denoiser predicts [default: what the file says]
    #[arg(long, value_name = "NAME", value_parser = named::<Prediction>())]
    prediction: Option<Prediction>,
}

#[derive(Args)]
pub struct EngineArgs {
    #[command(flatten)]
    model: ModelArgs,
    /// f32 for exact arithmetic; a narrower type converts wider weights as they load
    #[arg(long = "type", value_name = "TYPE", value_parser = named::<WeightType>())]
    weight_type: Option<WeightType>,
    /// The device, as `rushlight devices` names it [default: the best]
    #[arg(long, value_name = "DEVICE", help_heading = "Machine")]
    backend: Option<String>,
    /// Threads to compute with; 0 or -1 for one on each core
    #[arg(short, long, default_value_t = -1, value_parser = clap::value_parser!(i32).range(-1..), help_heading = "Machine")]
    threads: i32,
    /// Run the VAE in tiles, to save memory. The next three flags imply it
    #[arg(long, help_heading = "Machine")]
    vae_tiling: bool,
    /// A tile's size in latent cells [default: 32x32]
    #[arg(long, value_name = "WxH", value_parser = pair::<u32>, help_heading = "Machine")]
    vae_tile_size: Option<(u32, u32)>,
    /// A tile's size as a fraction of the picture, or above 1 as the number of tiles
    #[arg(long, value_name = "WxH", value_parser = pair::<f32>, help_heading = "Machine")]
    vae_relative_tile_size: Option<(f32, f32)>,
    /// The fraction by which tiles overlap, up to 0.5 [default: 0.5]
    #[arg(long, value_name = "FRACTION", help_heading = "Machine")]
    vae_tile_overlap: Option<f32>,
    /// Accepted for stable-diffusion.cpp's sake, as are --diffusion-fa, --mmap, --vae-conv-direct and
    /// --diffusion-conv-direct: what they ask for is always on
    #[arg(long = "fa", aliases = ["diffusion-fa", "mmap", "vae-conv-direct", "diffusion-conv-direct"], help_heading = "Machine")]
    _always_on: bool,
}

/// A parser for one of the library's enums, whose help and errors list the names.
fn named<T>() -> impl TypedValueParser<Value = T>
where
    T: strum::VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

fn levels(text: &str) -> Result<Vec<f64>, std::num::ParseFloatError> {
    text.trim_matches(['[', ']']).split(',').map(|level| level.trim().parse()).collect()
}

/// `WxH`, or one number for both.
fn pair<T: FromStr + PartialOrd + Default>(text: &str) -> Result<(T, T), &'static str> {
    let (width, height) = text.split_once('x').unwrap_or((text, text));
    let side = |text: &str| text.parse().ok().filter(|side| *side > T::default());
    side(width).zip(side(height)).ok_or("give two numbers above zero, such as 16x16")
}

/// `value` after `set`, if the flag was given.
fn with<T, V>(value: T, flag: Option<V>, set: impl FnOnce(T, V) -> T) -> T {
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
        request.validate()?;
        Ok(with(request, self.init_img.as_deref().map(|path| self.picture(path)).transpose()?, Request::image))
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

impl ModelArgs {
    pub fn is_named(&self) -> bool {
        self.model.is_some() || self.diffusion_model.is_some()
    }

    /// `other` is the model to use if no flag names one.
    pub fn builder(&self, other: Option<&Path>) -> Result<EngineBuilder> {
        let main = self.model.as_deref().or(other);
        let mut builder =
            Engine::builder(main.or(self.diffusion_model.as_deref()).map_or_else(demo, |path| Ok(path.into()))?);
        builder = with(builder, main.and(self.diffusion_model.as_ref()), EngineBuilder::diffusion_model);
        builder = with(builder, self.vae.as_ref(), EngineBuilder::vae);
        builder = with(builder, self.clip_l.as_ref(), EngineBuilder::clip_l);
        Ok(with(builder, self.prediction, EngineBuilder::prediction))
    }
}

fn demo() -> Result<ModelSource> {
    #[cfg(feature = "demo")]
    return Ok(ModelSource::demo());
    #[cfg(not(feature = "demo"))]
    anyhow::bail!("this build has no demo model: name a model with -m")
}

impl EngineArgs {
    pub fn uses_demo(&self) -> bool {
        !self.model.is_named()
    }

    pub fn threads(&self) -> usize {
        let cores = || rushlight::devices().iter().find(|device| device.name == "cpu").map_or(1, |cpu| cpu.cores);
        self.threads.try_into().ok().filter(|&threads| threads > 0).unwrap_or_else(cores)
    }

    pub fn builder(&self) -> Result<EngineBuilder> {
        let mut builder = self.model.builder(None)?.threads(self.threads());
        builder = with(builder, self.weight_type, EngineBuilder::weight_type);
        builder = with(builder, self.backend.as_deref(), EngineBuilder::backend);
        let mut tiling = with(Tiling::default(), self.vae_tile_overlap, Tiling::overlap);
        tiling = with(tiling, self.vae_tile_size, |tiling, (width, height)| tiling.size(width, height));
        tiling =
            with(tiling, self.vae_relative_tile_size, |tiling, (width, height)| tiling.relative_size(width, height));
        let shaped =
            self.vae_tile_overlap.is_some() || self.vae_tile_size.is_some() || self.vae_relative_tile_size.is_some();
        Ok(with(builder, (self.vae_tiling || shaped).then_some(tiling), EngineBuilder::vae_tiling))
    }
}
