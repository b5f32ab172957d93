//! Making a whole material: its picture, each model's estimate of that, and the maps.

use std::sync::Arc;

use image::{Rgb32FImage, RgbImage};

use super::core::Core;
use super::loaded::LoadedModel;
use crate::error::Result;
use crate::material::{Appearance, Dimensions, Estimates, Geometry, Material, Raster};
use crate::models::Task;
use crate::pipeline::{Pipeline, TexturePlan, TextureRequest, UpscaleRequest};
use crate::progress::{Monitor, Stage};

impl Core {
    pub fn texture(&self, request: &TextureRequest, monitor: &Arc<Monitor>) -> Result<Material> {
        let main = &self.models.main;
        let plan = TexturePlan::new(request, &main.defaults, !self.is_demo, monitor)?;
        self.check_maps_fit(&plan)?;
        let raster = Raster {
            circular: plan.circular(),
            monitor,
        };

        let output = self.generate(&plan.request, monitor)?;
        let seed = output.settings.seed;
        let mut settings = request.settings()?;
        settings.options.extend(&self.stored_options);
        settings.options.extend(&output.settings.main_options());
        let repeats = main.defaults.upscale_factor.map(|_| plan.upscale_repeats);
        settings.options.set_some("upscale-repeats", repeats);
        let picture = output.into_images().swap_remove(0).into_rgb8();
        let picture = plan.feather(raster, picture)?;

        let colors = raster.colors(&picture, plan.surface_size)?.data;
        let work =
            |pipeline: &mut Pipeline| pipeline.estimate_surface(&self.surface, &plan, &colors);
        let (surface, _) = self.run(&self.runner(main), monitor, work)?;
        let picture = self.enlarge(raster, picture, &plan)?;
        let request_for = |loaded: &LoadedModel| -> Result<_> {
            let image = raster.resize_picture(&picture, plan.marigold_size())?;
            Ok(plan.maps_request(image, &loaded.defaults).seed(seed))
        };
        let mut estimates = Estimates {
            surface,
            appearance: None,
            geometry: None,
        };
        if let Some(loaded) = &self.models.materials {
            let maps = self.materials(&request_for(loaded)?, monitor)?;
            estimates.appearance = Some(Appearance {
                albedo: maps.albedo.into_rgb8(),
                roughness: maps.roughness,
                metallic: maps.metallic,
            });
        }
        if let Some(loaded) = &self.models.geometry {
            let request = request_for(loaded)?;
            let task = loaded.defaults.task;
            let work = |pipeline: &mut Pipeline| pipeline.estimate(&request, task);
            let (mut estimate, _) = self.run(&self.runner(loaded), monitor, work)?;
            let geometry: fn(Rgb32FImage) -> Geometry = match task {
                Task::Depth => Geometry::Depth,
                _ => Geometry::Normals,
            };
            estimates.geometry = estimate.targets.pop().map(geometry);
        }

        monitor.begin(
            Stage::MakingMaps,
            1 + usize::from(request.packing.is_some()),
        );
        let mut material = Material::new(raster, picture, estimates, seed, settings)?;
        monitor.advance(1);
        if let Some((preset, compression)) = request.packing {
            material.textures = Some(material.pack(raster, preset, compression)?);
            monitor.advance(1);
        }
        Ok(material)
    }

    /// So that the maps are never refused after the picture is generated.
    fn check_maps_fit(&self, plan: &TexturePlan) -> Result<()> {
        let runner = self.runner(&self.models.main);
        let workloads =
            runner.workloads(|pipeline| pipeline.estimate_surface(&self.surface, plan, &[]));
        self.machine.fit(&workloads, self.base_memory())?.check()?;
        let (width, height) = plan.marigold_size();
        for loaded in self.models.materials.iter().chain(&self.models.geometry) {
            let request = plan.maps_request(RgbImage::new(width, height), &loaded.defaults);
            let runner = self.runner(loaded);
            let workloads =
                runner.workloads(|pipeline| pipeline.estimate(&request, loaded.defaults.task));
            self.machine.fit(&workloads, self.base_memory())?.check()?;
        }
        Ok(())
    }

    /// Brings the picture to the material's size, with the upscaler as far as that goes.
    fn enlarge(
        &self,
        raster: Raster,
        mut picture: RgbImage,
        plan: &TexturePlan,
    ) -> Result<RgbImage> {
        let scale = self.models.main.defaults.upscale_factor.unwrap_or(1);
        let is_short = |(width, height): Dimensions| width < plan.size.0 || height < plan.size.1;
        let mut repeats = 0;
        while repeats < plan.upscale_repeats || scale > 1 && is_short(picture.dimensions()) {
            // A run that was not asked for need not pass the size.
            let enough = (plan.size.0.div_ceil(scale), plan.size.1.div_ceil(scale));
            if repeats >= plan.upscale_repeats && picture.width() > enough.0 {
                picture = raster.resize_picture(&picture, enough)?;
            }
            let request =
                UpscaleRequest::new(picture).circular(raster.circular.x, raster.circular.y);
            picture = self.upscale(&request, raster.monitor)?.image.into_rgb8();
            repeats += 1;
        }
        if picture.dimensions() == plan.size {
            return Ok(picture);
        }
        raster.resize_picture(&picture, plan.size)
    }
}
