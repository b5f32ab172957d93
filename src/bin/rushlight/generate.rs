//! `txt2img` and `img2img`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use rushlight::{Engine, Request, picture};

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::list::{ListArgs, ListCommand};
use crate::output::print_status;
use crate::request_args::RequestArgs;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct GenerateArgs {
    #[command(flatten)]
    request: RequestArgs,
    /// Where to write. A batch writes out_0.png, out_1.png, ..., or follows a %03d
    /// [default: output.png]
    #[arg(short, long, value_name = "FILE", help_heading = None)]
    output: Option<PathBuf>,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn txt2img(args: &GenerateArgs, console: &Console) -> Result<()> {
    ensure!(
        args.request.init_img.is_none(),
        "-i is for `rushlight img2img`: txt2img takes no starting picture"
    );
    run(args, console)
}

pub fn img2img(args: &GenerateArgs, console: &Console) -> Result<()> {
    ensure!(
        args.request.init_img.is_some(),
        "img2img needs a starting picture: name one with -i"
    );
    run(args, console)
}

/// Generates with or without an initial image.
pub fn run(args: &GenerateArgs, console: &Console) -> Result<()> {
    args.engine.check_control_image(&args.request)?;
    if let Some(list) = args.list.prompt_list() {
        let folder = args.output.as_deref().unwrap_or(Path::new("output"));
        return list.run(args, &args.request, folder, console);
    }

    let request = args.request.request(None)?;
    let output = args.output.as_deref().unwrap_or(Path::new("output.png"));
    for path in args.batch_paths(output) {
        picture::check_writable(path)?;
    }
    let builder = args.engine.builder(DemoModel::Textures, console)?;
    let engine = console.wait(builder.planned_for(request.clone()).spawn())?;
    args.generate(&engine, request, output, console)
}

impl GenerateArgs {
    fn batch_paths(&self, output: &Path) -> Vec<PathBuf> {
        let count = self.request.batch_count as usize;
        (0..count)
            .map(|index| batch_path(output, index, count))
            .collect()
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
        output: &Path,
        console: &Console,
    ) -> Result<()> {
        let result = console.wait(engine.spawn(request))?;
        for (index, path) in self.batch_paths(output).iter().enumerate() {
            result.save(index, path)?;
            let image = &result.images()[index];
            let seed = result.settings().seed.wrapping_add(index as u64);
            print_status(&format!(
                "wrote {} ({}x{}, seed {seed})",
                path.display(),
                image.width(),
                image.height()
            ));
        }
        Ok(())
    }
}

/// The path of image `index` of `count`. A `%d` or `%03d` in the name is replaced. Without one, a
/// batch's names end in `_0`, `_1` and so on.
fn batch_path(path: &Path, index: usize, count: usize) -> PathBuf {
    if let Some(name) = path.file_name().and_then(|name| name.to_str())
        && let Some(name) = fill_placeholder(name, index)
    {
        return path.with_file_name(name);
    }
    if let Some(stem) = path.file_stem()
        && count > 1
        && !path.is_dir()
    {
        let mut name = stem.to_owned();
        name.push(format!("_{index}"));
        let extension = path.extension().unwrap_or_default();
        return path.with_file_name(name).with_added_extension(extension);
    }
    path.to_owned()
}

/// `name` with `index` in place of its first `%d` or `%03d`, if it has one.
fn fill_placeholder(name: &str, index: usize) -> Option<String> {
    for (position, _) in name.match_indices('%') {
        let prefix = &name[..position];
        let (digits, suffix) = name[position + 1..].split_once('d')?;
        let width = match digits.parse::<u8>() {
            Ok(width) => usize::from(width),
            Err(_) if digits.is_empty() => 0,
            Err(_) => continue,
        };
        return Some(format!("{prefix}{index:0width$}{suffix}"));
    }
    None
}
