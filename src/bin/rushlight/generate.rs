//! `txt2img` and `img2img`.

use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;

use anyhow::{Result, ensure};
use clap::Args;
use rushlight::image::GenericImageView;
use rushlight::{Engine, Error, Output, Request};

use crate::context::CommandContext;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::list::{ListArgs, ListCommand};
use crate::output::{Target, numbered_path, with_stem_suffix};
use crate::reporter::{JsonArgs, Written};
use crate::request_args::RequestArgs;
use crate::streams;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct GenerateArgs {
    #[command(flatten)]
    request: RequestArgs,
    /// Where to write, or - for a PNG on standard output. A batch writes out_0.png, out_1.png, ..., or follows a %03d
    /// [default: output.png, or the first of output-2.png, ... that is free]
    #[arg(short, long, value_name = "FILE", help_heading = None)]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub json: JsonArgs,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn txt2img(
    args: &GenerateArgs,
    invocation: &Invocation,
    context: &mut CommandContext,
) -> Result<()> {
    ensure!(
        args.request.init_img.is_none(),
        "-i is for `rushlight img2img`: txt2img takes no starting picture"
    );
    run(args, invocation, context)
}

pub fn img2img(
    args: &GenerateArgs,
    invocation: &Invocation,
    context: &mut CommandContext,
) -> Result<()> {
    ensure!(
        args.request.init_img.is_some(),
        "img2img needs a starting picture: name one with -i"
    );
    run(args, invocation, context)
}

/// Generates with or without an initial image.
pub fn run(
    args: &GenerateArgs,
    invocation: &Invocation,
    context: &mut CommandContext,
) -> Result<()> {
    args.engine.check_pictures(&args.request)?;
    if let Some(list) = args.list.prompt_list() {
        let folder = args.output.as_deref().unwrap_or(Path::new("output"));
        let request = args.picture_request(Some(""))?;
        return list.run(args, &args.request, request, folder, invocation, context);
    }

    let request = args.picture_request(None)?;
    let target = Target::named_or(args.output.as_deref(), "output.png");
    ensure!(
        args.request.batch_count == 1 || !args.output.as_deref().is_some_and(streams::is_stream),
        "-o - writes one picture, so a batch needs a file's name"
    );
    for target in args.batch_targets(&target) {
        target.check_picture(invocation)?;
    }
    let builder = args.engine.builder(DemoModel::Textures, &context.console)?;
    let engine = context.engine_for(builder, &request)?;
    args.generate(&engine, request, &target, context)
}

impl GenerateArgs {
    /// To a video model, a picture is one frame.
    fn picture_request(&self, default_prompt: Option<&str>) -> Result<Request> {
        let request = self.engine.request(&self.request, default_prompt)?;
        ensure!(
            self.request
                .video
                .video_frames
                .is_none_or(|frames| frames == 1),
            "--video-frames is for `rushlight video`, or for -M vid_gen"
        );
        Ok(request.frames(1))
    }

    fn batch_targets(&self, target: &Target) -> impl Iterator<Item = Target> {
        let count = self.request.batch_count as usize;
        (0..count).map(move |index| batch_target(target, index, count))
    }
}

impl ListCommand for GenerateArgs {
    const EXTENSION: &str = "png";

    fn load_engine(&self, context: &mut CommandContext) -> Result<Engine> {
        let builder = self.engine.builder(DemoModel::Textures, &context.console)?;
        context.engine(builder)
    }

    fn generate(
        &self,
        engine: &Engine,
        request: Request,
        target: &Target,
        context: &mut CommandContext,
    ) -> Result<()> {
        // The engine makes the next picture while one is written, and never gets far ahead.
        let (sender, pictures) = sync_channel(1);
        let send = move |index, output| sender.send((index, output)).map_err(|_| Error::Cancelled);
        let job = engine.stream_batch(request, send);
        let write = |(index, output): (usize, Output)| {
            let target = batch_target(target, index, self.request.batch_count as usize);
            let path = target.write_picture(output.image(), Some(&output.parameters(0)))?;
            context.reporter.wrote(Written {
                seed: Some(output.seed(0)),
                variation_seed: output.variation_seed(0),
                ..Written::new(path, output.image().dimensions())
            });
            Ok(())
        };
        let blocked = context.console.wait_for_each(job, pictures, write)?;
        let Some((first, others)) = blocked.split_first() else {
            return Ok(());
        };
        for blocked in others {
            context
                .reporter
                .failed(&Error::Blocked(blocked.clone()).into());
        }
        Err(Error::Blocked(first.clone()).into())
    }
}

/// Where image `index` of `count` goes. A `%d` or `%03d` in a name that the user gave is replaced.
/// Without one, a batch's names end in `_0`, `_1` and so on.
fn batch_target(target: &Target, index: usize, count: usize) -> Target {
    let (Target::Named(path) | Target::New(path)) = target;
    if let Some(path) = numbered_path(path, index) {
        return Target::Named(path);
    }
    if count > 1 && path.file_stem().is_some() && !path.is_dir() {
        return Target::New(with_stem_suffix(path, &format!("_{index}")));
    }
    target.clone()
}
