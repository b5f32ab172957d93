//! `texture`: from a prompt or a photograph to a game material.

use std::io::{Write, stdout};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rushlight::{Engine, EngineBuilder, MapFormat, Preset, Request, TextureRequest};

use crate::args::{RequestArgs, named, with};
use crate::console::Console;
use crate::engine_args::{Demo, EngineArgs};
use crate::list::{Batch, ListArgs};

#[derive(clap::Args)]
#[group(id = "texture")]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// The folder for the maps; it is made if need be
    #[arg(short, long, value_name = "DIR", default_value = "material")]
    output: PathBuf,
    /// The side of a square result. Above the model's own size it takes a second pass
    #[arg(long, value_name = "PIXELS")]
    size: Option<u32>,
    /// Whose names, packing and direction of normals to follow
    #[arg(long, value_name = "ENGINE", value_parser = named::<Preset>(), default_value = "gltf")]
    preset: Preset,
    /// ktx2 and dds are block-compressed, with mipmaps
    #[arg(long, value_parser = named::<MapFormat>(), default_value = "png")]
    format: MapFormat,
    /// Do not make it seamless
    #[arg(long, conflicts_with_all = ["circular", "circularx", "circulary"])]
    no_circular: bool,
    /// A Marigold appearance model [default: the demo's, with the demo model]
    #[arg(long, value_name = "MODEL")]
    materials_model: Option<PathBuf>,
    /// A Marigold normals model [default: normals are estimated from the shading]
    #[arg(long, value_name = "MODEL")]
    normals_model: Option<PathBuf>,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

impl Args {
    fn texture(&self, request: Request) -> Result<TextureRequest> {
        let (across, down) = Some(self.request.circular())
            .filter(|&ways| ways != (false, false) || self.no_circular)
            .unwrap_or((true, true));
        let request = with(TextureRequest::new(request).circular(across, down), self.size, TextureRequest::size);
        Ok(request.validate().map(|()| request)?)
    }

    fn load(&self, console: &Console) -> Result<Engine> {
        let materials =
            self.materials_model.as_ref().map_or_else(|| Demo::Materials.source(), |path| Ok(path.into()))?;
        let builder = self.engine.builder(Demo::Textures, console)?.materials_model(materials);
        console.follow(with(builder, self.normals_model.as_ref(), EngineBuilder::normals_model).spawn())
    }
}

pub fn run(args: &Args, console: &Console) -> Result<()> {
    let photograph = args.request.init_img.is_some();
    ensure!(
        args.materials_model.is_some() || !(photograph || args.engine.is_named()),
        "the demo materials model knows only the demo's textures: name a real one, such as --materials-model prs-eth/marigold-iid-appearance-v1-1"
    );
    args.engine.check_control(&args.request)?;
    let make = |engine: &Engine, request, folder: &Path| {
        let material = console.follow(engine.spawn_texture(args.texture(request)?))?;
        let (files, (width, height)) =
            (material.save(folder, args.preset, args.format)?.len(), material.albedo.dimensions());
        // The material is safe, so a closed pipe is no failure.
        let _ = writeln!(
            stdout(),
            "wrote {files} files in {} ({width}x{height}, seed {})",
            folder.display(),
            material.seed
        );
        Ok(())
    };
    if let Some(list) = &args.list.list {
        drop(args.texture(args.request.request(Some(""))?)?);
        return args.list.run(
            list,
            Batch {
                request: &args.request,
                folder: &args.output,
                extension: "",
                load: &|| args.load(console),
                make: &make,
            },
            console,
        );
    }
    let request = args.request.request(photograph.then_some(""))?;
    drop(args.texture(request.clone())?);
    crate::materials::check_writable(&args.output)?;
    make(&args.load(console)?, request, &args.output)
}
