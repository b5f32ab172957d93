//! `txt2img` and `img2img`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::Result;
use rushlight::{Engine, picture};

use crate::args::PictureArgs;
use crate::console::Console;
use crate::engine_args::Demo;
use crate::list::Batch;

pub fn run(args: &PictureArgs, console: &Console) -> Result<()> {
    args.engine.check_control(&args.request)?;
    let (count, builder) = (args.request.batch_count as usize, || args.engine.builder(Demo::Textures, console));
    let paths = |output: &Path| (0..count).map(|index| numbered(output, index, count)).collect::<Vec<_>>();
    let make = |engine: &Engine, request, output: &Path| {
        let made = console.follow(engine.spawn(request))?;
        for (index, path) in paths(output).iter().enumerate() {
            made.save(index, path)?;
            let (image, seed) = (&made.images()[index], made.settings().seed.wrapping_add(index as u64));
            // The picture is safe, so a closed pipe is no failure.
            let _ = writeln!(stdout(), "wrote {} ({}x{}, seed {seed})", path.display(), image.width(), image.height());
        }
        Ok(())
    };
    if let Some(list) = &args.list.list {
        let (folder, load) =
            (args.output.as_deref().unwrap_or("output".as_ref()), &|| console.follow(builder()?.spawn()));
        return args.list.run(
            list,
            Batch { request: &args.request, folder, extension: "png", load, make: &make },
            console,
        );
    }
    let (request, output) = (args.request.request(None)?, args.output.as_deref().unwrap_or("output.png".as_ref()));
    paths(output).iter().try_for_each(picture::check_writable)?;
    make(&console.follow(builder()?.planned_for(request.clone()).spawn())?, request, output)
}

/// The path of picture `index`: `%d` or `%03d` in the name is replaced, or else a batch's are numbered `_0`, `_1`.
fn numbered(path: &Path, index: usize, count: usize) -> PathBuf {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or("");
    let filled = name.match_indices('%').find_map(|(at, _)| {
        let (digits, rest) = name[at + 1..].split_once('d')?;
        let width = if digits.is_empty() { 0 } else { usize::from(digits.parse::<u8>().ok()?) };
        Some(format!("{}{index:0width$}{rest}", &name[..at]))
    });
    match (filled, path.file_stem()) {
        (Some(name), _) => path.with_file_name(name),
        (None, Some(stem)) if count > 1 && !path.is_dir() => {
            let mut name = stem.to_owned();
            name.push(format!("_{index}"));
            path.with_file_name(name).with_added_extension(path.extension().unwrap_or_default())
        }
        _ => path.into(),
    }
}
