//! `video`: a video from a prompt, or from a picture.

use std::io::stdout;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use rushlight::{Engine, Frame, Request, Video, VideoFormat, VideoWriter, picture};

use crate::context::CommandContext;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::output::{Target, numbered_path};
use crate::reporter::{JsonArgs, Written};
use crate::request_args::RequestArgs;
use crate::streams;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct VideoCommandArgs {
    #[command(flatten)]
    request: RequestArgs,
    /// Where to write: a .webp, .gif, .png or .y4m, numbered pictures such as frame_%03d.png, or - for
    /// Y4M on standard output [default: output.webp, or the first of output-2.webp, ... that is free]
    #[arg(short, long, value_name = "FILE", help_heading = None)]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub json: JsonArgs,
    /// Write all frames as one picture, with their table in a .json beside it [default: flipbook.png]
    #[arg(long, help_heading = "Video")]
    flipbook: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

/// Where the frames go.
enum Output {
    File(PathBuf, VideoFormat),
    Numbered(PathBuf),
    Stdout,
}

impl VideoCommandArgs {
    fn output(&self) -> Result<Output> {
        let Some(path) = &self.output else {
            return Ok(match self.flipbook {
                true => Output::File(free_flipbook_path(), VideoFormat::Flipbook),
                false => Output::File(Target::New("output.webp".into()).path(), VideoFormat::WebP),
            });
        };
        let is_stdout = streams::is_stream(path);
        let is_numbered = numbered_path(path, 0).is_some();
        ensure!(
            !(self.flipbook && (is_stdout || is_numbered)),
            "--flipbook writes one picture, so -o names one"
        );
        Ok(match path.clone() {
            _ if is_stdout => Output::Stdout,
            path if is_numbered => Output::Numbered(path),
            path if self.flipbook => Output::File(path, VideoFormat::Flipbook),
            path => {
                let format = VideoFormat::of(&path)?;
                Output::File(path, format)
            }
        })
    }

    fn load_engine(&self, request: &Request, context: &mut CommandContext) -> Result<Engine> {
        let builder = self.engine.builder(DemoModel::Textures, &context.console)?;
        context.engine_for(builder, request)
    }
}

/// Neither it nor its table replaces a file.
fn free_flipbook_path() -> PathBuf {
    let is_free = |path: &PathBuf| !path.exists() && !VideoWriter::table_path(path).exists();
    let later = (2..).map(|number| format!("flipbook-{number}.png"));
    let mut paths = ["flipbook.png".into()]
        .into_iter()
        .chain(later)
        .map(PathBuf::from);
    paths.find(is_free).unwrap_or_default()
}

pub fn run(
    args: &VideoCommandArgs,
    invocation: &Invocation,
    context: &mut CommandContext,
) -> Result<()> {
    ensure!(
        args.engine.model.main_path().is_some(),
        "video needs a Wan or LTX-Video model: name one with -m or --diffusion-model"
    );
    let request = args.engine.request(&args.request, None)?;
    let (output, engine, video) = match args.output()? {
        Output::File(path, format) => {
            invocation.check_not_input(&path)?;
            if format == VideoFormat::Flipbook {
                invocation.check_not_input(&VideoWriter::table_path(&path))?;
            }
            VideoWriter::create(&path, format)?;
            let engine = args.load_engine(&request, context)?;
            // A flipbook's table names its picture, which so cannot be moved afterwards.
            let target = match args.output {
                None if !args.flipbook => Target::New("output.webp".into()),
                _ => Target::Named(path),
            };
            let (path, video) = target.write(|path| {
                let job = engine.save_video(request, VideoWriter::create(path, format)?);
                context.console.wait_for_outcome(job)
            })?;
            (path, engine, video)
        }
        Output::Numbered(pattern) => {
            for index in 0..Request::MAX_FRAMES as usize {
                invocation.check_not_input(&numbered_path(&pattern, index).unwrap_or_default())?;
            }
            picture::check_writable(numbered_path(&pattern, 0).unwrap_or_default())?;
            let name = pattern.clone();
            let save = move |frame: Frame| {
                let path = numbered_path(&pattern, frame.index as usize).unwrap_or_default();
                picture::save(&frame.image.into(), path, Some(&frame.parameters))
            };
            let engine = args.load_engine(&request, context)?;
            let video = context
                .console
                .wait_for_outcome(engine.stream_video(request, save))?;
            (name, engine, video)
        }
        Output::Stdout => {
            streams::check_output("Y4M")?;
            let engine = args.load_engine(&request, context)?;
            let job = engine.save_video(request, VideoWriter::y4m(stdout()));
            ("-".into(), engine, context.console.wait_for_outcome(job)?)
        }
    };
    context.reporter.wrote(describe(output, &engine, &video));
    Ok(())
}

fn describe(output: PathBuf, engine: &Engine, video: &Video) -> Written {
    let settings = &video.settings;
    let last_pass = settings.hires.as_deref().unwrap_or(settings);
    let factor = engine.model().upscale_factor.unwrap_or(1);
    let scale = factor.pow(settings.upscale_repeats);
    Written {
        seed: Some(settings.seed),
        variation_seed: settings.variation_seed,
        frames: settings.video.as_ref().map(|video| video.frames),
        fps: settings.video.as_ref().map(|video| video.fps),
        ..Written::new(output, (last_pass.width * scale, last_pass.height * scale))
    }
}
