//! Running the surface network on a material's picture.

use super::stages::Pipeline;
use super::texture::TexturePlan;
use crate::error::{Error, Result};
use crate::material::Material;
use crate::models::{SurfaceNetwork, SurfaceOutput};
use crate::ops::{Array, Size};
use crate::picture::raster::Field;

impl Pipeline<'_> {
    /// Runs the surface network on `colors`, which have the plan's size for it. A dry run needs none,
    /// and counts the RAM of the finished material.
    pub fn estimate_surface(
        &mut self,
        network: &SurfaceNetwork,
        plan: &TexturePlan,
        colors: &[[f32; 3]],
    ) -> Result<Field<{ SurfaceOutput::COUNT }>> {
        let pixels = plan.size.0 as usize * plan.size.1 as usize;
        self.runtime
            .declare_host_bytes(Material::BYTES_PER_PIXEL * pixels);
        let (width, height) = plan.surface_size;
        let size = Size::image(height as usize, width as usize);
        let graph = network.graph(size, plan.circular())?;
        let mut session = self.runtime.bind(&graph, Vec::new())?;
        let raster = self.raster(plan.circular());
        if self.runtime.is_dry_run() {
            session.declare_runs(0, 1.0);
            return raster.field((0, 0), |_, _| Default::default());
        }
        let input = Array::new(&size.dims(1, 3), SurfaceNetwork::input(colors));
        let output = loop {
            match session.call(0, &[&input]) {
                Err(Error::Restart) => {}
                result => break result?.check_finite("surface network")?,
            }
        };
        let (raw, _) = output.data.as_chunks();
        raster.field((width, height), |x, y| {
            SurfaceNetwork::outputs(raw[(y * width + x) as usize])
        })
    }
}
