//! What a caller who wants a whole game material asks for.

use std::path::{Path, PathBuf};

use super::limits::check_range;
use super::request::Request;
use crate::error::{Error, Result};
use crate::material::{self, Compression, MapFormat, MaterialSettings, Name, Preset};
use crate::picture::MAX_SIDE;
use crate::progress::Monitor;
use crate::text::{Prompt, take_loras};

/// A game material to make. See [`Engine::texture`](crate::Engine::texture).
#[derive(Clone, Debug)]
#[must_use]
pub struct TextureRequest {
    pub(super) picture: Request,
    pub(super) size: Option<u32>,
    name: Option<String>,
    fallback_name: String,
    pub(super) keeps_lighting: bool,
    pub(crate) packing: Option<(Preset, Compression)>,
    pub(crate) destination: Option<(PathBuf, Preset, MapFormat)>,
}

impl TextureRequest {
    /// From a prompt, or from the photograph that is the request's [`image`](Request::image). It
    /// tiles both ways.
    pub fn new(picture: Request) -> Self {
        Self {
            picture: picture.circular(true, true),
            size: None,
            name: None,
            fallback_name: String::new(),
            keeps_lighting: false,
            packing: None,
            destination: None,
        }
    }

    /// The longer side of the result, up to 16,384. It is square unless the request has a size of its
    /// own, and a photograph is cropped to it.
    ///
    /// Above the model's own size, the picture is generated at that and refined by a
    /// [second pass](Request::hires) of at most four times that. The engine's upscaler, or else a
    /// filter, does the rest. A request that [upscales](Request::upscale) has no second pass
    /// unless it asks for one, and nor has a model as small as the demo, whose pattern it would spoil.
    pub fn size(mut self, side: u32) -> Self {
        self.size = Some(side);
        self
    }

    /// The axes along which it tiles.
    pub fn circular(mut self, x: bool, y: bool) -> Self {
        self.picture = self.picture.circular(x, y);
        self
    }

    /// What its files are named after, by each [preset](Preset)'s convention. Only letters and digits
    /// count, up to 48 of them. The default is the prompt's first five words.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// What stands for an empty prompt in the default name, such as a photograph's file name.
    pub fn fallback_name(mut self, name: impl Into<String>) -> Self {
        self.fallback_name = name.into();
        self
    }

    /// Leaves a photograph's gradient and vignette in, as for a surface whose colour does change from
    /// side to side.
    pub fn keep_lighting(mut self, keeps: bool) -> Self {
        self.keeps_lighting = keeps;
        self
    }

    /// Has the job also make [`Material::textures`](crate::Material::textures), so that a host only
    /// has to upload them.
    pub fn pack(mut self, preset: Preset, compression: Compression) -> Self {
        self.packing = Some((preset, compression));
        self
    }

    /// Has the job also [save](crate::Material::save) the material, within its frame budget. A job
    /// that fails or is cancelled writes nothing.
    pub fn save_to(
        mut self,
        folder: impl Into<PathBuf>,
        preset: Preset,
        format: MapFormat,
    ) -> Self {
        self.destination = Some((folder.into(), preset, format));
        self
    }

    /// Checks every limit that does not depend on the models.
    pub fn validate(&self) -> Result<()> {
        let picture = &self.picture;
        let error = |name, problem| Err(Error::setting(name, problem));
        check_range("size", self.size, 1..=MAX_SIDE)?;
        if picture.batch.is_some_and(|count| count != 1) {
            return error(
                "batch",
                "a request makes one material: give each seed its own",
            );
        }
        if picture.has_mask() {
            return error("mask", "a texture's seams are masked by themselves");
        }
        if self.size.is_some() && picture.hires.is_some_and(|hires| hires.has_size()) {
            let problem = "it takes the place of the hires pass's scale, width and height";
            return error("size", problem);
        }
        if self
            .name
            .as_deref()
            .map(Name::given)
            .is_some_and(|name| name.is_none())
        {
            return error("name", "it needs a letter or a digit");
        }
        let has_seams = picture.circular.x || picture.circular.y;
        if picture.image.is_some() && picture.strength.is_some() && !has_seams {
            let problem = "it is that of a photograph's seams, and one that does not tile has none";
            return error("strength", problem);
        }
        if picture.image.is_some() && picture.hires.is_some() {
            return error("hires", "a photograph has no first pass: give a size");
        }
        if picture.image.is_none() && self.keeps_lighting {
            return error("keep_lighting", "it is for a photograph");
        }
        picture.validate()
    }

    /// The [name](crate::Material::name) that its material will have.
    pub fn material_name(&self) -> Result<String> {
        Ok(self.settings()?.name.text())
    }

    /// Fails if its material could not be [saved](crate::Material::save) in `folder`. Otherwise it
    /// returns the files that saving would replace or remove. Changes nothing.
    pub fn check_writable(
        &self,
        folder: impl AsRef<Path>,
        preset: Preset,
        format: MapFormat,
    ) -> Result<Vec<PathBuf>> {
        let monitor = Monitor::default();
        material::check_writable(folder.as_ref(), &self.settings()?, preset, format, &monitor)
    }

    /// The number of pixels in its photograph, or 0.
    pub(crate) fn photograph_pixels(&self) -> u64 {
        let image = self.picture.image.as_ref();
        image.map_or(0, |image| {
            u64::from(image.width()) * u64::from(image.height())
        })
    }

    /// As far as the request gives them.
    pub(crate) fn settings(&self) -> Result<MaterialSettings> {
        let picture = &self.picture;
        let mut options = picture.options();
        options.set_some("size", self.size);
        options.set_some("name", self.name.as_ref());
        options.switch("keep-lighting", self.keeps_lighting);
        options.switch("no-circular", !picture.circular.x && !picture.circular.y);

        let mut inputs = Vec::new();
        for (option, suffix, image) in [
            ("init-img", "source", &picture.image),
            ("control-image", "control", &picture.control_image),
            ("ip-adapter-image", "style", &picture.ip_adapter_image),
        ] {
            inputs.extend(image.clone().map(|image| (option, suffix.into(), image)));
        }
        for (number, image) in (1..).zip(&picture.references) {
            inputs.push(("ref-image", format!("reference{number}"), image.clone()));
        }
        let prompt = if picture.literal {
            picture.prompt.clone()
        } else {
            Prompt::strip_syntax(&take_loras(&picture.prompt)?.0)
        };
        let name = self.name.as_deref().and_then(Name::given);
        Ok(MaterialSettings {
            name: name.unwrap_or_else(|| Name::derived([&*prompt, &self.fallback_name])),
            options,
            inputs,
            model_hash: None,
        })
    }
}
