//! The phases of a material's job and what each costs, for its progress.

use image::RgbImage;

use super::core::Core;
use crate::error::Result;
use crate::material::{Compression, MapFormat};
use crate::pipeline::{Request, TexturePlan, TextureRequest};
use crate::placement::Workloads;
use crate::progress::{Monitor, Phase};

/// Nanoseconds for each pixel, as measured on one core of a server.
const PHOTOGRAPH_NANOS: f64 = 75.0;
const MAPS_NANOS: f64 = 200.0;
const MIPMAP_NANOS: f64 = 200.0;
const BC7_NANOS: f64 = 1900.0;
const PNG_NANOS: f64 = 200.0;
const PREVIEW_NANOS: f64 = 800.0;
const MAX_PREVIEW_PIXELS: f64 = 512.0 * 512.0;

/// Preparing the request's photograph, and a guess at all that follows. The demo model does not
/// redraw its seams.
pub(super) fn photograph_phases(request: &TextureRequest, is_demo: bool) -> [Phase; 2] {
    let seconds = 1e-9 * PHOTOGRAPH_NANOS * request.photograph_pixels() as f64;
    let later_seconds = if is_demo { 0.5 } else { 5.0 };
    [seconds, later_seconds].map(Phase::Host)
}

/// The work that follows the networks'.
pub(super) struct HostPhases {
    pub maps: Phase,
    pub packing: Phase,
    pub saving: Phase,
}

impl HostPhases {
    pub fn new(request: &TextureRequest, plan: &TexturePlan, threads: usize) -> Self {
        let pixels = f64::from(plan.size.0) * f64::from(plan.size.1);
        let seconds = |nanos| 1e-9 * nanos * pixels;
        let preview = 1e-9 * PREVIEW_NANOS * pixels.min(MAX_PREVIEW_PIXELS);
        let compressing = |maps: usize| {
            // The mipmaps add a third.
            let levels = maps as f64 * 4.0 / 3.0;
            Phase::Counted {
                units: levels * pixels,
                seconds: seconds(levels * BC7_NANOS / threads as f64 + MIPMAP_NANOS),
            }
        };
        Self {
            maps: Phase::Host(seconds(MAPS_NANOS)),
            packing: match request.packing {
                None => Phase::Host(0.0),
                Some((preset, Compression::Block)) => compressing(preset.bc7_maps().0),
                Some(_) => Phase::Host(seconds(MIPMAP_NANOS)),
            },
            saving: match request.destination {
                None => Phase::Host(0.0),
                Some((.., MapFormat::Png)) => Phase::Host(seconds(PNG_NANOS) + preview),
                Some((_, preset, _)) => compressing(preset.bc7_maps().1),
            },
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
