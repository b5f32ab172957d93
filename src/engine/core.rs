//! What an engine's thread does for each kind of job.

use std::path::Path;
use std::sync::Arc;

use super::loaded::{Loaded, base};
use super::{MaterialMaps, ModelInfo, Output, Report};
use crate::error::{Error, Result};
use crate::material::Material;
use crate::models::{self, Condition, Task};
use crate::pipeline::{MaterialRequest, Pipeline, Request, Settings, TextureRequest, Tiling};
use crate::placement::{Base, Fit, Machine, Router};
use crate::plan::{Device, Recorder, Workload};
use crate::progress::{Monitor, Stage, lock};
use crate::weights::{BakedContents, Library};

/// The builder's settings that requests use.
#[derive(Clone, Debug, Default)]
pub(super) struct Habits {
    pub loras: Option<Library>,
    pub inversions: Option<Library>,
    pub taesd_preview_only: bool,
    pub tiling: Option<Tiling>,
}

pub(super) struct Core {
    pub main: Loaded,
    pub materials: Option<Loaded>,
    pub normals: Option<Loaded>,
    pub info: ModelInfo,
    pub habits: Habits,
    pub machine: Machine,
}

impl Habits {
    /// Gives `work` the model, with the LoRAs of a request, on a device.
    fn with_pipeline<T>(
        &self,
        loaded: &Loaded,
        request: Option<&Request>,
        device: &dyn Device,
        monitor: &Arc<Monitor>,
        work: impl FnOnce(&mut Pipeline) -> Result<T>,
    ) -> Result<T> {
        let adapt = |request: &Request| {
            request
                .validate()
                .and_then(|()| loaded.adapters.apply(&loaded.checkpoint, self.loras.as_ref(), request, monitor))
        };
        let adapted = request.map(adapt).transpose()?.flatten();
        let model = adapted.as_ref().map_or(&loaded.model, |adapted| &adapted.model);
        let result = work(&mut Pipeline {
            model,
            defaults: &loaded.defaults,
            coder: model.codec.coder(self.taesd_preview_only)?,
            tiling: self.tiling.as_ref(),
            prompts: adapted.as_ref().and_then(|adapted| adapted.prompts.as_ref()).unwrap_or(&loaded.prompts),
            inversions: self.inversions.as_ref(),
            device,
            monitor,
            times: Vec::new(),
        });
        result.map_err(|error| match (&loaded.checkpoint.baked, error) {
            (Some(baked), Error::Shape(_)) => baked.mismatch(),
            (_, error) => error,
        })
    }

    /// What a request would run. The model decides which pipeline that is.
    pub fn survey(
        &self,
        loaded: &Loaded,
        request: &Request,
        adapted: bool,
        monitor: &Arc<Monitor>,
    ) -> Result<Workload> {
        let maps = matches!(loaded.defaults.task, Task::Materials | Task::Normals);
        self.with_pipeline(
            loaded,
            Some(request).filter(|_| adapted && !maps),
            &Recorder::default(),
            monitor,
            |pipeline| match maps {
                true => pipeline.survey_maps(&MaterialRequest::like(request)),
                false => pipeline.survey(request),
            },
        )
    }
}

impl Core {
    pub fn models(&self) -> impl Iterator<Item = &Loaded> {
        std::iter::once(&self.main).chain(&self.materials).chain(&self.normals)
    }

    fn base(&self) -> Base {
        base(self.models(), true)
    }

    /// Runs `work` on the machine, and adds to `report`. The other models' pages go back to the system.
    fn run<T>(
        &self,
        loaded: &Loaded,
        request: Option<&Request>,
        monitor: &Arc<Monitor>,
        report: &mut Report,
        work: impl FnOnce(&mut Pipeline) -> Result<T>,
    ) -> Result<T> {
        self.models().filter(|other| !std::ptr::eq(*other, loaded)).for_each(Loaded::release);
        let release = || loaded.release();
        let router = Router::new(&self.machine, monitor, self.base(), &release);
        let result = self.habits.with_pipeline(loaded, request, &router, monitor, |pipeline| {
            work(pipeline).inspect(|_| report.stages.append(&mut pipeline.times))
        })?;
        (report.fit, report.card_peaks) = router.report();
        report.ops.extend(std::mem::take(&mut *lock(&router.watch.profile)).sorted());
        report.slices.extend(monitor.take_slices());
        Ok(result)
    }

    pub fn generate(&self, request: &Request, monitor: &Arc<Monitor>) -> Result<Output> {
        let mut report = Report::default();
        let (images, settings) =
            self.run(&self.main, Some(request), monitor, &mut report, |pipeline| pipeline.generate(request))?;
        Ok(Output { images, settings, model: self.info.name.clone(), report })
    }

    pub fn materials(&self, request: &MaterialRequest, monitor: &Arc<Monitor>) -> Result<MaterialMaps> {
        let (loaded, mut report) = (self.materials.as_ref().unwrap_or(&self.main), Report::default());
        let maps = self.run(loaded, None, monitor, &mut report, |pipeline| pipeline.materials(request))?;
        Ok(MaterialMaps::new(maps, report))
    }

    pub fn texture(&self, request: &TextureRequest, monitor: &Arc<Monitor>) -> Result<Material> {
        let problem =
            "a texture needs a materials model beside the picture model, such as prs-eth/marigold-iid-appearance-v1-1";
        let (materials, report) = (
            self.materials.as_ref().ok_or_else(|| Error::setting("materials_model", problem))?,
            &mut Report::default(),
        );
        let asked = |loaded: &Loaded, picture: &image::DynamicImage, settings: &Settings| {
            TextureRequest::maps(picture, settings).tiled(picture.width().max(picture.height()) > loaded.defaults.size)
        };
        // Settled now, so that the maps are never refused after the picture is drawn.
        for loaded in self.models().skip(1) {
            self.machine.fit(&self.habits.survey(loaded, &Request::new(""), false, monitor)?, self.base())?.check()?;
        }
        let (picture, settings) = self
            .run(&self.main, Some(&request.picture), monitor, report, |pipeline| pipeline.texture_picture(request))?;
        let maps = self.run(materials, None, monitor, report, |pipeline| {
            pipeline.materials(&asked(materials, &picture, &settings))
        })?;
        let predict = |loaded| {
            self.run(loaded, None, monitor, report, |pipeline| pipeline.normals(&asked(loaded, &picture, &settings)))
        };
        let normals = self.normals.as_ref().map(predict).transpose()?;
        monitor.check()?;
        let [across, down] = settings.circular.into();
        Ok(Material::new(
            picture.into_rgb8(),
            (maps.albedo.into_rgb8(), maps.roughness, maps.metallic),
            normals,
            [down, across],
            settings.seed,
        ))
    }

    pub fn fit(&self, request: &Request, monitor: &Arc<Monitor>) -> Result<Fit> {
        self.machine.fit(&self.habits.survey(&self.main, request, true, monitor)?, self.base())
    }

    /// Brings in the weights that would stay for this request.
    pub fn preload(&self, request: &Request, monitor: &Arc<Monitor>) -> Result<()> {
        let router = Router::new(&self.machine, monitor, self.base(), &|| ());
        router.expect(self.habits.survey(&self.main, request, false, monitor)?)?;
        router.preload()
    }

    pub fn bake(&self, requests: &[Request], path: &Path, monitor: &Arc<Monitor>) -> Result<()> {
        let (loaded, mut prompts) = (&self.main, Vec::new());
        if loaded.checkpoint.baked.is_some() {
            return Err(Error::setting(
                "baked",
                "an engine with baked prompts has no text encoder to bake others with",
            ));
        }
        // An engine checks itself, and warms up, with the empty prompt.
        for request in std::iter::once(&Request::new("")).chain(requests) {
            if request.has_loras()? {
                return Err(Error::setting(
                    "prompt",
                    "leave LoRAs out of a list to bake, and name them when it is used",
                ));
            }
            for prompt in Settings::checked(&request.clone().guidance(2.0), &loaded.defaults)?
                .prompts(self.habits.inversions.as_ref())?
            {
                if !prompts.contains(&prompt) {
                    prompts.push(prompt);
                }
            }
        }
        let (recorder, mut shapes, mut plans) = (Recorder::default(), Vec::new(), Vec::new());
        let arrays = |Condition { context, pooled }| std::iter::once(context).chain(pooled);
        for prompt in &prompts {
            monitor.check()?;
            shapes.push(arrays((loaded.model.text)(&recorder, prompt)?).map(|array| array.dims).collect());
            // The longest prompt's plans stand for all.
            plans = std::cmp::max_by_key(plans, recorder.take(), |plans| {
                plans.iter().flat_map(|plan| plan.crossing()).sum::<usize>()
            });
        }
        let router = Router::new(&self.machine, monitor, self.base(), &|| ());
        router.expect(Workload::of(plans))?;
        monitor.begin(Stage::EncodingText, prompts.len());
        let keys = prompts.iter().map(|prompt| prompt.baked()).collect();
        BakedContents::new(
            models::family(&loaded.checkpoint)?,
            loaded.defaults.family,
            loaded.fingerprints.clone(),
            keys,
        )
        .write(path, &shapes, |index| {
            let values = arrays((loaded.model.text)(&router, &prompts[index])?)
                .map(|array| Ok(array.finite("text encoder")?.data));
            values.collect::<Result<Vec<_>>>().map(|values| values.concat()).inspect(|_| monitor.advance(1))
        })
    }
}
