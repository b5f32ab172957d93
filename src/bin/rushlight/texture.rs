//! `texture`: from a prompt or a photograph to a game material.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rushlight::{Engine, MapFormat, Material, Preset, Request, TextureRequest};

use crate::console::Console;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::invocation::Invocation;
use crate::list::{ListArgs, ListCommand};
use crate::output::{Target, print_status};
use crate::parsers::enum_parser;
use crate::request_args::RequestArgs;

const DEFAULT_FOLDER: &str = "material";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct TextureArgs {
    /// The folder for the maps; it is made if need be [default: material, or the first of
    /// material-2, ... that is free]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// The side of a square result. Above the model's own size it takes the upscaler, or
    /// without one a second pass
    #[arg(long, value_name = "PIXELS")]
    size: Option<u32>,
    /// Whose names, packing and direction of normals to follow
    #[arg(
        long,
        value_name = "ENGINE",
        value_parser = enum_parser::<Preset>(),
        default_value = "gltf"
    )]
    preset: Preset,
    /// ktx2 and dds are block-compressed, with mipmaps
    #[arg(long, value_parser = enum_parser::<MapFormat>(), default_value = "png")]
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

pub fn run(args: &TextureArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    let has_photograph = args.request.init_img.is_some();
    let has_named_model = args.engine.model.main_path().is_some();
    if has_photograph || has_named_model {
        ensure!(
            args.materials_model.is_some(),
            "the demo materials model knows only the demo's textures: name a real one, such as \
             --materials-model prs-eth/marigold-iid-appearance-v1-1"
        );
    }
    args.engine.check_pictures(&args.request)?;

    if let Some(list) = args.list.prompt_list() {
        let request = args.engine.request(&args.request, Some(""))?;
        args.texture_request(request.clone()).validate()?;
        let folder = args.output.as_deref().unwrap_or(Path::new(DEFAULT_FOLDER));
        return list.run(args, &args.request, request, folder, invocation, console);
    }

    let default_prompt = has_photograph.then_some("");
    let request = args.engine.request(&args.request, default_prompt)?;
    args.texture_request(request.clone()).validate()?;
    let target = Target::named_or(args.output.as_deref(), DEFAULT_FOLDER);
    for path in Material::check_writable(target.path(), args.preset, args.format)? {
        invocation.check_not_input(&path)?;
    }
    let engine = args.load_engine(console)?;
    args.generate(&engine, request, &target, console)
}

impl TextureArgs {
    fn texture_request(&self, image: Request) -> TextureRequest {
        let mut circular_x = self.request.circular.x();
        let mut circular_y = self.request.circular.y();
        // With no flag, a texture tiles both ways.
        if !circular_x && !circular_y && !self.no_circular {
            circular_x = true;
            circular_y = true;
        }
        let mut request = TextureRequest::new(image).circular(circular_x, circular_y);
        if let Some(size) = self.size {
            request = request.size(size);
        }
        request
    }
}

impl ListCommand for TextureArgs {
    const EXTENSION: &str = "";

    fn load_engine(&self, console: &Console) -> Result<Engine> {
        let materials = DemoModel::Materials.unless_named(self.materials_model.as_deref())?;
        let mut builder = self.engine.builder(DemoModel::Textures, console)?;
        builder = builder.materials_model(materials);
        if let Some(path) = &self.normals_model {
            builder = builder.normals_model(path);
        }
        console.wait(builder.spawn())
    }

    fn generate(
        &self,
        engine: &Engine,
        request: Request,
        target: &Target,
        console: &Console,
    ) -> Result<()> {
        let request = self.texture_request(request);
        request.validate()?;
        let material = console.wait(engine.spawn_texture(request))?;
        let mut files = Vec::new();
        let folder = target.write(|folder| {
            files = material.save(folder, self.preset, self.format)?;
            anyhow::Ok(())
        })?;
        let (width, height) = material.albedo.dimensions();
        print_status(&format!(
            "wrote {} files in {} ({width}x{height}, seed {})",
            files.len(),
            folder.display(),
            material.seed
        ));
        Ok(())
    }
}
