//! A picture or a material that is to be made again: its stored settings, and the files they name.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rushlight::{MaterialInfo, Parameters};

use crate::streams::{is_stream, open_picture};

const DEMO_NAME: &str = "rushlight-demo";
/// AUTOMATIC1111 stores a model's name without its extension.
const MODEL_EXTENSIONS: [&str; 4] = ["", ".safetensors", ".ckpt", ".gguf"];

pub struct Original {
    /// The picture, or the material's glb.
    pub path: PathBuf,
    /// Each option's long name, and its value unless it is a switch.
    pub settings: Vec<(String, Option<String>)>,
    /// The options for files that it was made from, and whose paths it lacks.
    pub missing: Vec<&'static str>,
    /// `None` for a material.
    parameters: Option<Parameters>,
}

/// The one material that `path` names.
pub fn material_at(path: &Path) -> Result<MaterialInfo> {
    let mut materials = MaterialInfo::find(path)?;
    let name = path.display();
    if materials.len() > 1 {
        let glbs = materials.iter().map(|info| info.path.display().to_string());
        let glbs = Vec::from_iter(glbs).join(", ");
        bail!("{name} holds several materials, so name one of: {glbs}");
    }
    let material = materials.pop();
    let material = material.with_context(|| format!("{name} is not a material of rushlight's"))?;
    ensure!(
        !material.settings.is_empty(),
        "{name} was made before materials kept their settings"
    );
    Ok(material)
}

impl Original {
    pub fn read(path: &Path, may_be_material: bool) -> Result<Self> {
        let parameters = match Self::picture_parameters(path) {
            Ok(parameters) => parameters,
            Err(_) if may_be_material => {
                let material = material_at(path)?;
                return Ok(Self {
                    path: material.path,
                    settings: material.settings,
                    missing: Vec::new(),
                    parameters: None,
                });
            }
            Err(_) if material_at(path).is_ok() => {
                bail!(
                    "{} is a material: `rushlight texture` makes it again",
                    path.display()
                )
            }
            Err(error) => return Err(error),
        };
        Ok(Self {
            path: path.into(),
            settings: parameters.options(),
            missing: parameters.missing_options(),
            parameters: Some(parameters),
        })
    }

    pub fn picture_parameters(path: &Path) -> Result<Parameters> {
        let name = path.display();
        let text = open_picture(path)?
            .parameters()?
            .with_context(|| format!("{name} holds no settings"))?;
        text.parse()
            .with_context(|| format!("the settings in {name} cannot be used"))
    }

    pub fn is_material(&self) -> bool {
        self.parameters.is_none()
    }

    fn stored(&self, option: &str) -> Option<&str> {
        let (_, value) = self.settings.iter().find(|(name, _)| name == option)?;
        value.as_deref()
    }

    fn model_name(&self) -> Option<&str> {
        self.parameters.as_ref()?.get("Model")
    }

    /// Whether its model has the name of the one at `path`.
    pub fn has_model(&self, path: &Path) -> bool {
        let own = self.stored("model").or(self.model_name());
        own.is_some_and(|own| Path::new(own).file_name() == path.file_name())
    }

    /// Adds the model to its settings, if they have only its name.
    pub fn find_model(&mut self) -> Result<()> {
        let name = self.model_name().filter(|name| *name != DEMO_NAME);
        let Some(name) = name.filter(|_| self.stored("model").is_none()) else {
            return Ok(());
        };
        let mut files = MODEL_EXTENSIONS
            .iter()
            .map(|extension| format!("{name}{extension}"));
        let file = files.find(|file| self.locate(file).is_ok_and(|path| path.exists()));
        let file = file.with_context(|| {
            format!(
                "{} was made with the model {name:?}: name its file with -m",
                self.path.display()
            )
        })?;
        self.settings.push(("model".into(), Some(file)));
        Ok(())
    }

    /// A relative path is looked for here, beside the result, and above it. A material keeps its
    /// pictures beside it, so that comes first. A path that is nowhere may be a hub name.
    pub fn locate(&self, stored: &str) -> Result<PathBuf> {
        let path = Path::new(stored);
        let refusal = |what| {
            format!(
                "{} names {stored}, {what}: give that option yourself",
                self.path.display()
            )
        };
        // Merely looking for it would send the user's credentials to that server.
        let is_remote = matches!(path.components().next(), Some(Component::Prefix(_)))
            && stored.starts_with(['\\', '/']);
        ensure!(!is_remote, refusal("a network path"));
        let home = path.strip_prefix("~").ok().zip(std::env::home_dir());
        let mut candidates = match home {
            Some((rest, home)) => vec![home.join(rest)],
            None => vec![path.into(), self.path.with_file_name("").join(path)],
        };
        let fallback = candidates[0].clone();
        if self.is_material() {
            candidates.reverse();
        }
        let absolute = std::path::absolute(&self.path)?;
        candidates.extend(absolute.ancestors().skip(2).map(|folder| folder.join(path)));
        let found = candidates.into_iter().find(|path| path.exists());
        let is_special = |path: &Path| !path.is_file() && !path.is_dir();
        ensure!(
            !is_stream(path) && !found.as_deref().is_some_and(is_special),
            refusal("which is not a file")
        );
        Ok(found.unwrap_or(fallback))
    }
}
