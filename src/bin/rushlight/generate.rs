//! `txt2img` and `img2img`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use rushlight::{Engine, Error, Request, picture};

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::list::{ListArgs, ListCommand};
use crate::output::{Target, numbered_path, print_status, with_stem_suffix};
use crate::request_args::RequestArgs;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct GenerateArgs {
    #[command(flatten)]
    request: RequestArgs,
    /// Where to write. A batch writes out_0.png, out_1.png, ..., or follows a %03d
    /// [default: output.png, or the first of output-2.png, ... that is free]
    #[arg(short, long, value_name = "FILE", help_heading = None)]
    output: Option<PathBuf>,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn txt2img(args: &GenerateArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    ensure!(
        args.request.init_img.is_none(),
        "-i is for `rushlight img2img`: txt2img takes no starting picture"
    );
    run(args, invocation, console)
}

pub fn img2img(args: &GenerateArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    ensure!(
        args.request.init_img.is_some(),
        "img2img needs a starting picture: name one with -i"
    );
    run(args, invocation, console)
}

/// Generates with or without an initial image.
pub fn run(args: &GenerateArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    args.engine.check_pictures(&args.request)?;
    if let Some(list) = args.list.prompt_list() {
        let folder = args.output.as_deref().unwrap_or(Path::new("output"));
        let request = args.picture_request(Some(""))?;
        return list.run(args, &args.request, request, folder, invocation, console);
    }

    let request = args.picture_request(None)?;
    let target = Target::named_or(args.output.as_deref(), "output.png");
    for path in args.batch_targets(&target).map(|target| target.path()) {
        invocation.check_not_input(&path)?;
        picture::check_writable(path)?;
    }
    let builder = args.engine.builder(DemoModel::Textures, console)?;
    let engine = console.wait(builder.planned_for(request.clone()).spawn())?;
    args.generate(&engine, request, &target, console)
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

    fn load_engine(&self, console: &Console) -> Result<Engine> {
        let builder = self.engine.builder(DemoModel::Textures, console)?;
        console.wait(builder.spawn())
    }

    fn generate(
        &self,
        engine: &Engine,
        request: Request,
        target: &Target,
        console: &Console,
    ) -> Result<()> {
        let result = console.wait(engine.spawn(request))?;
        for (index, image) in result.images().iter().enumerate() {
            let seed = result.seed(index);
            let position = seed.wrapping_sub(result.settings().seed) as usize;
            let target = batch_target(target, position, self.request.batch_count as usize);
            let path = target.write(|path| result.save(index, path))?;
            print_status(&format!(
                "wrote {} ({}x{}, seed {seed})",
                path.display(),
                image.width(),
                image.height()
            ));
        }
        let Some((first, others)) = result.blocked().split_first() else {
            return Ok(());
        };
        for blocked in others {
            console.note(&format!("error: {blocked}"));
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
