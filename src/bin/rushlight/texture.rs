//! `texture`: from a prompt or a photograph to a game material.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rushlight::{Engine, Material, MaterialInfo, Preset, Request, TextureRequest};

use crate::companion_args::MapModelArgs;
use crate::contact_sheet::ContactSheet;
use crate::context::CommandContext;
use crate::demo::DemoModel;
use crate::engine_args::EngineArgs;
use crate::errors;
use crate::invocation::Invocation;
use crate::list::{ListArgs, ListCommand};
use crate::original::material_at;
use crate::output::Target;
use crate::parsers::named_output;
use crate::reporter::{JsonArgs, Written};
use crate::request_args::RequestArgs;
use crate::seed_args::Seed;
use crate::texture_args::TextureOptions;

const DEFAULT_FOLDER: &str = "material";
/// In characters. It leaves room for any seed.
const MAX_VARIATION_NAME: usize = 27;
const CONTACT_SHEET: &str = "contact-sheet.png";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct TextureArgs {
    /// The folder for the maps; it is made if need be. With -b, each seed has a folder in it
    /// [default: material, or the first of material-2, ... that is free]
    #[arg(short, long, value_name = "DIR", value_parser = named_output("folder"))]
    output: Option<PathBuf>,
    #[command(flatten)]
    pub json: JsonArgs,
    /// What the files are named after [default: the prompt's first words, or the photograph]
    #[arg(long, conflicts_with = "list")]
    name: Option<String>,
    #[command(flatten)]
    options: TextureOptions,
    #[command(flatten)]
    request: RequestArgs,
    #[command(flatten)]
    maps: MapModelArgs,
    #[command(flatten)]
    list: ListArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(
    args: &TextureArgs,
    invocation: &Invocation,
    context: &mut CommandContext,
) -> Result<()> {
    args.engine.check_pictures(&args.request)?;
    if let Some(list) = args.list.prompt_list() {
        let request = args.engine.request(&args.request, Some(""))?;
        drop(args.texture_request(request.clone())?);
        let folder = args.output.as_deref().unwrap_or(Path::new(DEFAULT_FOLDER));
        return list.run(args, &args.request, request, folder, invocation, context);
    }

    let default_prompt = args.request.init_img.is_some().then_some("");
    let request = args.engine.request(&args.request, default_prompt)?.batch(1);
    let target = Target::named_or(args.output.as_deref(), DEFAULT_FOLDER);
    if args.request.batch_count > 1 {
        return args.make_variations(&request, &target.path(), invocation, context);
    }
    let request = args.texture_request(request)?;
    args.check_writable(&request, &target.path(), invocation)?;
    let engine = args.load_engine(context)?;
    args.make(&engine, request, &target, context).map(drop)
}

impl TextureArgs {
    /// The material that is being made again.
    fn original(&self) -> Option<MaterialInfo> {
        material_at(self.request.remake.from.as_ref()?).ok()
    }

    /// Validated.
    fn texture_request(&self, image: Request) -> Result<TextureRequest> {
        let mut request = self.options.request(image, self.request.circular);
        if let Some(name) = &self.name {
            request = request.name(name);
        }
        if let Some(original) = self.original() {
            request = request.fallback_name(original.name);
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
        for path in request.check_writable(folder, self.options.preset, self.options.format)? {
            invocation.check_not_input(&path)?;
        }
        Ok(())
    }

    fn make(
        &self,
        engine: &Engine,
        request: TextureRequest,
        target: &Target,
        context: &mut CommandContext,
    ) -> Result<Material> {
        let TextureOptions { preset, format, .. } = self.options;
        let (folder, material) = target.write(|folder| {
            let job = engine.spawn_texture(request.save_to(folder, preset, format));
            context.console.wait_for_outcome(job)
        })?;
        // The folder may have been moved since.
        let names = material.files.iter().filter_map(|path| path.file_name());
        context.reporter.wrote(Written {
            files: names.map(|name| folder.join(name)).collect(),
            seed: Some(material.seed),
            variation_seed: material.variation_seed,
            ..Written::new(folder, material.albedo.dimensions())
        });
        Ok(material)
    }

    /// One material for each seed or variation seed, in a folder named after it, and a contact sheet
    /// of them all. One that is blocked does not stop the rest.
    fn make_variations(
        &self,
        request: &Request,
        folder: &Path,
        invocation: &Invocation,
        context: &mut CommandContext,
    ) -> Result<()> {
        let is_redrawn = match self.request.strength {
            Some(strength) => strength > 0.0,
            None => self.engine.model.main_path().is_some() && !self.options.no_circular,
        };
        ensure!(
            self.request.init_img.is_none() || is_redrawn,
            "-b: a photograph has no variations, unless a model redraws its seams"
        );
        let count = self.request.batch_count;
        let first_seed = Seed(self.request.seed()).or_random();
        let first_variation = self.request.variation.first_seed();
        let mut variations = Vec::new();
        for index in 0..count {
            let seed = first_variation
                .unwrap_or(first_seed)
                .wrapping_add(index.into());
            let (picture, folder_name) = match first_variation {
                Some(_) => {
                    let picture = request.clone().seed(first_seed).variation_seed(seed);
                    (picture, format!("{first_seed}-{seed}"))
                }
                None => (request.clone().seed(seed), seed.to_string()),
            };
            let mut request = self.texture_request(picture)?;
            if self.name.is_some() || self.options.preset != Preset::Gltf {
                let name = request.material_name()?;
                let start = String::from_iter(name.chars().take(MAX_VARIATION_NAME));
                request = request.name(format!("{start} {seed}"));
            }
            let folder = folder.join(folder_name);
            self.check_writable(&request, &folder, invocation)?;
            variations.push((request, Target::Named(folder)));
        }

        let engine = self.load_engine(context)?;
        let mut sheet = ContactSheet::new(count);
        let mut blocked = None;
        for (request, target) in variations {
            match self.make(&engine, request, &target, context) {
                Ok(material) => sheet.add(&material),
                Err(error) if errors::is_blocked(&error) => {
                    if let Some(earlier) = blocked.replace(error) {
                        context.reporter.failed(&earlier);
                    }
                }
                Err(error) => return Err(error),
            }
        }
        if let Some(image) = sheet.image() {
            let target = Target::New(folder.join(CONTACT_SHEET));
            let size = image.dimensions();
            let path = target.write_picture(&image.into(), None)?;
            context.reporter.wrote(Written::new(path, size));
        }
        blocked.map_or(Ok(()), Err)
    }
}

impl ListCommand for TextureArgs {
    const EXTENSION: &str = "";

    fn load_engine(&self, context: &mut CommandContext) -> Result<Engine> {
        // A photograph needs no denoiser, so the demo's limits are not worth a note.
        let builder = match self.request.init_img {
            Some(_) => self.engine.quiet_builder(DemoModel::Textures)?,
            None => self.engine.builder(DemoModel::Textures, &context.console)?,
        };
        let is_demo = self.engine.model.main_path().is_none() && self.request.init_img.is_none();
        let has_relief_model = self.maps.normals_model.is_some() || self.maps.depth_model.is_some();
        let has_every_model = has_relief_model && self.maps.materials_model.is_some();
        if !is_demo && !has_every_model {
            context.console.note(
                "The built-in surface network has learnt only from drawn textures. For others, name \
                 --materials-model prs-eth/marigold-iid-appearance-v1-1 and --normals-model \
                 prs-eth/marigold-normals-v1-1.",
            );
        }
        let engine = context.engine(self.maps.apply(builder)?)?;
        let hash = self.original().and_then(|original| original.model_hash);
        if hash.is_some() && hash != engine.model().hash {
            let warning =
                "the material may not be the same: the model's weights are not the original's";
            context.console.warn(warning);
        }
        Ok(engine)
    }

    fn generate(
        &self,
        engine: &Engine,
        request: Request,
        target: &Target,
        context: &mut CommandContext,
    ) -> Result<()> {
        let request = self.texture_request(request)?;
        self.make(engine, request, target, context).map(drop)
    }
}
