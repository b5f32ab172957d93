//! The phases of a material's job and what each costs, for its progress.

use image::RgbImage;

use super::core::Core;
use crate::error::Result;
use crate::material::{Compression, MapFormat};
use crate::pipeline::{Request, TexturePlan, TextureRequest};
use crate::placement::Workloads;
use crate::progress::{Monitor, Phase};

/// Nanoseconds for each pixel, as measured on one core of a server.
const PHOTOGRAPH_NANOS: f64 = 150.0;
const MAPS_NANOS: f64 = 450.0;
const PLAIN_PACKING_NANOS: f64 = 150.0;
const BLOCK_PACKING_NANOS: f64 = 2000.0;
const PNG_NANOS: f64 = 200.0;
/// Before a photograph is prepared, the rest of its job is taken to last so many times as long.
const AFTER_PHOTOGRAPH: f64 = 10.0;

/// Preparing the request's photograph, and a guess at all that follows.
pub(super) fn photograph_phases(request: &TextureRequest) -> [Phase; 2] {
    let seconds = 1e-9 * PHOTOGRAPH_NANOS * request.photograph_pixels() as f64;
    [seconds, 1.0 + AFTER_PHOTOGRAPH * seconds].map(Phase::Host)
}

/// The work that follows the networks'.
pub(super) struct HostPhases {
    pub maps: Phase,
    pub packing: Phase,
    pub saving: Phase,
}

impl HostPhases {
    pub fn new(request: &TextureRequest, plan: &TexturePlan) -> Self {
        let pixels = f64::from(plan.size.0) * f64::from(plan.size.1);
        let phase = |nanos| Phase::Host(1e-9 * nanos * pixels);
        Self {
            maps: phase(MAPS_NANOS),
            packing: phase(match request.packing {
                None => 0.0,
                Some((_, Compression::Block)) => BLOCK_PACKING_NANOS,
                Some(_) => PLAIN_PACKING_NANOS,
            }),
            saving: phase(match request.destination {
                None => 0.0,
                Some((.., MapFormat::Png)) => PNG_NANOS,
                Some(_) => PNG_NANOS + BLOCK_PACKING_NANOS,
            }),
        }
    }
}

impl Core {
    /// The runs of networks that follow the picture's, in order. Fails if one that estimates maps does
    /// not fit, so that they are never refused after the picture is generated.
    pub(super) fn phases_after_picture(
        &self,
        plan: &TexturePlan,
        monitor: &Monitor,
    ) -> Result<Vec<Phase>> {
        let checked = |workloads: Workloads| -> Result<Phase> {
            self.machine.fit(&workloads, self.base_memory())?.check()?;
            Ok(Phase::Device(workloads.cost()?))
        };
        let runner = self.runner(&self.models.main);
        let surface = runner.workloads(monitor, |pipeline| {
            pipeline.estimate_surface(&self.surface, plan, &[])
        });
        let mut phases = vec![checked(surface)?];
        for (width, height) in plan.upscaler_inputs(&self.models.main.defaults) {
            let request = Request::new("").size(width, height);
            let upscaling =
                runner.workloads(monitor, |pipeline| pipeline.plan_upscale_request(&request));
            phases.push(Phase::Device(upscaling.cost()?));
        }
        let (width, height) = plan.marigold_size();
        for loaded in self.models.materials.iter().chain(&self.models.geometry) {
            let request = plan.maps_request(RgbImage::new(width, height), &loaded.defaults);
            let runner = self.runner(loaded);
            let task = loaded.defaults.task;
            let maps = runner.workloads(monitor, |pipeline| pipeline.estimate(&request, task));
            phases.push(checked(maps)?);
        }
        Ok(phases)
    }
}
