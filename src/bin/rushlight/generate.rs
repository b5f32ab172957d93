//! `txt2img` and `img2img`.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rushlight::picture;

use crate::args::PictureArgs;
use crate::console::Console;
use crate::engine_args::Demo;

pub fn run(args: &PictureArgs, console: &Console) -> Result<()> {
    ensure!(
        args.request.has_control_image() || !args.engine.has_control_net(),
        "--control-net needs a --control-image"
    );
    let (request, count) = (args.request.request(None)?, args.request.batch_count as usize);
    let paths: Vec<PathBuf> = (0..count).map(|index| numbered(&args.output, index, count)).collect();
    paths.iter().try_for_each(picture::check_writable)?;
    let output = console.follow(args.engine.load(Demo::Textures, false, console)?.spawn(request))?;
    for (index, path) in paths.iter().enumerate() {
        output.save(index, path)?;
        let (image, seed) = (&output.images()[index], output.settings().seed.wrapping_add(index as u64));
        // The picture is safe, so a closed pipe is no failure.
        let _ = writeln!(stdout(), "wrote {} ({}x{}, seed {seed})", path.display(), image.width(), image.height());
    }
    Ok(())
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
