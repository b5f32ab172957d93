//! `video`: a video from a prompt, or from a picture.

use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rushlight::{Engine, Frame, Request, Video, VideoFormat, VideoWriter, picture};

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::output::{Target, numbered_path, print_status};
use crate::request_args::RequestArgs;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct VideoCommandArgs {
    #[command(flatten)]
    request: RequestArgs,
    /// Where to write: a .webp, .gif, .png or .y4m, numbered pictures such as frame_%03d.png, or - for
    /// Y4M on standard output [default: output.webp, or the first of output-2.webp, ... that is free]
    #[arg(short, long, value_name = "FILE", help_heading = None)]
    output: Option<PathBuf>,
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
        let is_stdout = path == Path::new("-");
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

    fn load_engine(&self, request: &Request, console: &Console) -> Result<Engine> {
        let builder = self.engine.builder(DemoModel::Textures, console)?;
        console.wait(builder.planned_for(request.clone()).spawn())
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

pub fn run(args: &VideoCommandArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    ensure!(
        args.engine.model.main_path().is_some(),
        "video needs a Wan or LTX-Video model: name one with -m or --diffusion-model"
    );
    let request = args.engine.request(&args.request, None)?;
    match args.output()? {
        Output::File(mut path, format) => {
            invocation.check_not_input(&path)?;
            if format == VideoFormat::Flipbook {
                invocation.check_not_input(&VideoWriter::table_path(&path))?;
            }
            VideoWriter::create(&path, format)?;
            let engine = args.load_engine(&request, console)?;
            let mut video = None;
            let save = |path: &Path| -> Result<()> {
                let job = engine.save_video(request, VideoWriter::create(path, format)?);
                video = Some(console.wait_for_outcome(job)?);
                Ok(())
            };
            // A flipbook's table names its picture, which so cannot be moved afterwards.
            let target = match args.output {
                None if !args.flipbook => Target::New("output.webp".into()),
                _ => Target::Named(path),
            };
            path = target.write(save)?;
            video.inspect(|video| {
                print_status(&format!("wrote {} ({})", path.display(), describe(video)))
            });
        }
        Output::Numbered(pattern) => {
            for index in 0..Request::MAX_FRAMES as usize {
                invocation.check_not_input(&numbered_path(&pattern, index).unwrap_or_default())?;
            }
            picture::check_writable(numbered_path(&pattern, 0).unwrap_or_default())?;
            let name = pattern.display().to_string();
            let save = move |frame: Frame| {
                let path = numbered_path(&pattern, frame.index as usize).unwrap_or_default();
                picture::save(&frame.image.into(), path, Some(&frame.parameters))
            };
            let engine = args.load_engine(&request, console)?;
            let video = console.wait_for_outcome(engine.stream_video(request, save))?;
            print_status(&format!("wrote {name} ({})", describe(&video)));
        }
        Output::Stdout => {
            ensure!(
                !stdout().is_terminal(),
                "-o - writes Y4M, so pipe it to a program such as ffmpeg"
            );
            let engine = args.load_engine(&request, console)?;
            let video =
                console.wait_for_outcome(engine.save_video(request, VideoWriter::y4m(stdout())))?;
            console.note(&format!("wrote Y4M ({})", describe(&video)));
        }
    }
    Ok(())
}

fn describe(video: &Video) -> String {
    let settings = &video.settings;
    let (frames, fps) = settings
        .video
        .as_ref()
        .map_or((1, 1), |video| (video.frames, video.fps));
    format!("{frames} frames at {fps} fps, seed {}", settings.seed)
}
