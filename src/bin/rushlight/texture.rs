//! `texture`: from a prompt or a photograph to a game material.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rushlight::{Engine, MapFormat, Material, Preset, Request, TextureRequest, picture};

use crate::companion_args::MapModelArgs;
use crate::console::Console;
use crate::contact_sheet::ContactSheet;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::errors;
use crate::invocation::Invocation;
use crate::list::{ListArgs, ListCommand};
use crate::output::{Target, print_status};
use crate::parsers::enum_parser;
use crate::remake::material_at;
use crate::request_args::RequestArgs;

const DEFAULT_FOLDER: &str = "material";
/// In characters. It leaves room for any seed.
const MAX_VARIATION_NAME: usize = 27;
const CONTACT_SHEET: &str = "contact-sheet.png";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct TextureArgs {
    /// The folder for the maps; it is made if need be. With -b, each seed has a folder in it
    /// [default: material, or the first of material-2, ... that is free]
    #[arg(short, long, value_name = "DIR")]
    output: Option<PathBuf>,
    /// What the files are named after [default: the prompt's first words, or the photograph]
    #[arg(long, conflicts_with = "list")]
    name: Option<String>,
    /// Make a material again from its folder or its glb. Other flags override its settings
    #[arg(long, value_name = "MATERIAL", conflicts_with = "list")]
    from: Option<PathBuf>,
    /// The longer side of the result. Above the model's own size it takes the upscaler, or without
    /// one a second pass; the demo model's picture is only resized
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
    /// Leave a photograph's gradient and vignette in
    #[arg(long)]
    keep_lighting: bool,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    maps: MapModelArgs,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(args: &TextureArgs, invocation: &Invocation, console: &Console) -> Result<()> {
    args.engine.check_pictures(&args.request)?;
    if let Some(list) = args.list.prompt_list() {
        let request = args.engine.request(&args.request, Some(""))?;
        drop(args.texture_request(request.clone())?);
        let folder = args.output.as_deref().unwrap_or(Path::new(DEFAULT_FOLDER));
        return list.run(args, &args.request, request, folder, invocation, console);
    }

    let default_prompt = args.request.init_img.is_some().then_some("");
    let request = args.engine.request(&args.request, default_prompt)?.batch(1);
    let target = Target::named_or(args.output.as_deref(), DEFAULT_FOLDER);
    if args.request.batch_count > 1 {
        return args.make_variations(&request, &target.path(), invocation, console);
    }
    let request = args.texture_request(request)?;
    args.check_writable(&request, &target.path(), invocation)?;
    let engine = args.load_engine(console)?;
    args.make(&engine, request, &target, console).map(drop)
}

impl TextureArgs {
    /// Validated.
    fn texture_request(&self, image: Request) -> Result<TextureRequest> {
        let mut circular_x = self.request.circular.x();
        let mut circular_y = self.request.circular.y();
        // With no flag, a texture tiles both ways.
        if !circular_x && !circular_y && !self.no_circular {
            circular_x = true;
            circular_y = true;
        }
        let mut request = TextureRequest::new(image)
            .circular(circular_x, circular_y)
            .keep_lighting(self.keep_lighting);
        if let Some(size) = self.size {
            request = request.size(size);
        }
        if let Some(name) = &self.name {
            request = request.name(name);
        }
        if let Some(from) = &self.from {
            request = request.fallback_name(material_at(from)?.name);
        } else if let Some(stem) = self.request.init_img.as_deref().and_then(Path::file_stem) {
            request = request.fallback_name(stem.to_string_lossy());
        }
        request.validate()?;
        Ok(request)
    }

    fn check_writable(
        &self,
        request: &TextureRequest,
        folder: &Path,
        invocation: &Invocation,
    ) -> Result<()> {
        for path in request.check_writable(folder, self.preset, self.format)? {
            invocation.check_not_input(&path)?;
        }
        Ok(())
    }

    fn make(
        &self,
        engine: &Engine,
        request: TextureRequest,
        target: &Target,
        console: &Console,
    ) -> Result<Material> {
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
        Ok(material)
    }

    /// One material for each seed, in a folder of that name, and a contact sheet of them all. One that
    /// is blocked does not stop the rest.
    fn make_variations(
        &self,
        request: &Request,
        folder: &Path,
        invocation: &Invocation,
        console: &Console,
    ) -> Result<()> {
        let is_redrawn = match self.request.strength {
            Some(strength) => strength > 0.0,
            None => self.engine.model.main_path().is_some() && !self.no_circular,
        };
        ensure!(
            self.request.init_img.is_none() || is_redrawn,
            "-b: a photograph has no variations, unless a model redraws its seams"
        );
        let count = self.request.batch_count;
        let random_seed = || u64::from(fastrand::u32(..) >> 1);
        let first_seed = self.request.seed().unwrap_or_else(random_seed);
        let mut variations = Vec::new();
        for seed in (0..count).map(|index| first_seed.wrapping_add(index.into())) {
            let mut request = self.texture_request(request.clone().seed(seed))?;
            if self.name.is_some() || self.preset != Preset::Gltf {
                let name = request.material_name()?;
                let start = String::from_iter(name.chars().take(MAX_VARIATION_NAME));
                request = request.name(format!("{start} {seed}"));
            }
            let folder = folder.join(seed.to_string());
            self.check_writable(&request, &folder, invocation)?;
            variations.push((request, Target::Named(folder)));
        }

        let engine = self.load_engine(console)?;
        let mut sheet = ContactSheet::new(count);
        let mut blocked = None;
        for (request, target) in variations {
            match self.make(&engine, request, &target, console) {
                Ok(material) => sheet.add(&material),
                Err(error) if errors::is_blocked(&error) => {
                    if let Some(earlier) = blocked.replace(error) {
                        console.note(&errors::describe(&earlier));
                    }
                }
                Err(error) => return Err(error),
            }
        }
        if let Some(image) = sheet.image() {
            let target = Target::New(folder.join(CONTACT_SHEET));
            let path = target.write(|path| picture::save(&image.into(), path, None))?;
            print_status(&format!("wrote {}", path.display()));
        }
        blocked.map_or(Ok(()), Err)
    }
}

impl ListCommand for TextureArgs {
    const EXTENSION: &str = "";

    fn load_engine(&self, console: &Console) -> Result<Engine> {
        // A photograph needs no denoiser, so the demo's limits are not worth a note.
        let builder = match self.request.init_img {
            Some(_) => self.engine.quiet_builder(DemoModel::Textures)?,
            None => self.engine.builder(DemoModel::Textures, console)?,
        };
        let is_demo = self.engine.model.main_path().is_none() && self.request.init_img.is_none();
        let has_relief_model = self.maps.normals_model.is_some() || self.maps.depth_model.is_some();
        let has_every_model = has_relief_model && self.maps.materials_model.is_some();
        if !is_demo && !has_every_model {
            console.note(
                "The built-in surface network has learnt only from drawn textures. For others, name \
                 --materials-model prs-eth/marigold-iid-appearance-v1-1 and --normals-model \
                 prs-eth/marigold-normals-v1-1.",
            );
        }
        console.wait(self.maps.apply(builder)?.spawn())
    }

    fn generate(
        &self,
        engine: &Engine,
        request: Request,
        target: &Target,
        console: &Console,
    ) -> Result<()> {
        let request = self.texture_request(request)?;
        self.make(engine, request, target, console).map(drop)
    }
}
