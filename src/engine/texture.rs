//! Making a whole material: its picture, each model's estimate of that, the maps, and their files.

use std::sync::Arc;

use image::RgbImage;

use super::core::Core;
use super::loaded::LoadedModel;
use super::texture_cost::{HostPhases, photograph_phases};
use crate::error::Result;
use crate::material::{
    Appearance, Estimates, Geometry, Material, MaterialSettings, check_writable,
};
use crate::models::Task;
use crate::picture::raster::Raster;
use crate::pipeline::{Pipeline, Settings, TexturePlan, TextureRequest, UpscaleRequest};
use crate::progress::{Monitor, Phase, Stage};

impl Core {
    pub fn texture(&self, request: &TextureRequest, monitor: &Arc<Monitor>) -> Result<Material> {
        request.validate()?;
        let mut settings = request.settings()?;
        if let Some((folder, preset, format)) = &request.destination {
            check_writable(folder, &settings, *preset, *format, monitor)?;
        }
        let photograph = photograph_phases(request, self.is_demo);
        monitor.plan(photograph);
        monitor.start(photograph[0]);
        let plan = TexturePlan::new(request, &self.models.main.defaults, !self.is_demo, monitor)?;
        let pool = self.machine.cpu.thread_pool();
        let host = HostPhases::new(request, &plan, pool.current_num_threads());
        // The picture's cost is known once it starts.
        let mut phases = vec![Phase::Device(0.0)];
        phases.extend(self.phases_after_picture(&plan, monitor)?);
        phases.extend([host.maps, host.packing, host.saving]);
        monitor.plan(phases);
        let raster = Raster {
            circular: plan.circular(),
            monitor,
        };

        let output = self.generate(&plan.request, monitor)?;
        let Settings {
            seed,
            variation_seed,
            ..
        } = output.settings;
        self.record(&mut settings, &output.settings, &plan);
        let picture = output.into_images().swap_remove(0).into_rgb8();
        let picture = plan.feather(raster, picture)?;
        let (picture, estimates) = self.estimate_maps(picture, &plan, seed, monitor)?;

        monitor.begin(
            Stage::MakingMaps,
            1 + usize::from(request.packing.is_some()),
        );
        monitor.start(host.maps);
        let mut material = Material::new(raster, picture, estimates, seed, settings)?;
        material.variation_seed = variation_seed;
        monitor.advance(1);
        monitor.start(host.packing);
        if let Some((preset, compression)) = request.packing {
            material.textures = Some(pool.install(|| material.pack(raster, preset, compression))?);
            monitor.advance(1);
        }
        if let Some((folder, preset, format)) = &request.destination {
            monitor.begin(Stage::Saving, 1);
            monitor.start(host.saving);
            self.models.files().check_unchanged()?;
            material.files = material.save_within(folder, *preset, *format, monitor, Some(pool))?;
            monitor.advance(1);
        }
        Ok(material)
    }

    /// Adds what the request left open, and the engine's own settings.
    fn record(&self, settings: &mut MaterialSettings, picture: &Settings, plan: &TexturePlan) {
        settings.options.extend(&picture.main_options());
        settings.options.extend(&self.record.options);
        let upscaler = self.models.main.defaults.upscale_factor;
        let repeats = upscaler.map(|_| plan.upscale_repeats);
        settings.options.set_some("upscale-repeats", repeats);
        settings.model_hash = Some(self.record.model_hash.clone());
    }

    /// Gives the picture at the material's size, and what each model makes of it.
    fn estimate_maps(
        &self,
        picture: RgbImage,
        plan: &TexturePlan,
        seed: u64,
        monitor: &Arc<Monitor>,
    ) -> Result<(RgbImage, Estimates)> {
        let raster = Raster {
            circular: plan.circular(),
            monitor,
        };
        let colors = raster.colors(&picture, plan.surface_size)?.data;
        let work =
            |pipeline: &mut Pipeline| pipeline.estimate_surface(&self.surface, plan, &colors);
        let (surface, _) = self.run(&self.runner(&self.models.main), monitor, work)?;
        let picture = self.enlarge(raster, picture, plan)?;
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
            let geometry = match task {
                Task::Depth => Geometry::Depth,
                _ => Geometry::Normals,
            };
            estimates.geometry = estimate.targets.pop().map(geometry);
        }
        Ok((picture, estimates))
    }

    /// Brings the picture to the material's size, with the upscaler as far as that goes.
    fn enlarge(
        &self,
        raster: Raster,
        mut picture: RgbImage,
        plan: &TexturePlan,
    ) -> Result<RgbImage> {
        let resized = |picture: RgbImage, size| {
            if picture.dimensions() == size {
                return Ok(picture);
            }
            raster.resize_picture(&picture, size)
        };
        for size in plan.upscaler_inputs(&self.models.main.defaults) {
            let request = UpscaleRequest::new(resized(picture, size)?)
                .circular(raster.circular.x, raster.circular.y);
            picture = self.upscale(&request, raster.monitor)?.image.into_rgb8();
        }
        resized(picture, plan.size)
    }
}
