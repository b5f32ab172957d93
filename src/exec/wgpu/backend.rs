//! wgpu as a [`Gpu`].

use std::time::Duration;

use super::device::{Buffer, Device};
use super::dispatch::{self, Launch};
use super::launches::{self, LaunchBuilder};
use super::pixels::{Canvas, Transfer};
use crate::error::Result;
use crate::exec::gpu::{
    Gpu, Kernel, KernelWeights, LaunchRange, Memory, Repack, TUNING_LIMIT, Target,
};
use crate::exec::tracker::Tracker;
use crate::pace::Scheduling;
use crate::plan::{SurfaceTile, View};

pub(super) struct Wgpu {
    pub device: Device,
    pub target: Target,
}

impl Gpu for Wgpu {
    type Buffer = Buffer;
    type Launch = Launch;
    type Graph = ();
    type Canvas = Option<Canvas>;

    fn target(&self) -> &Target {
        &self.target
    }

    fn tracker(&self) -> &Tracker {
        &self.device.tracker
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer> {
        self.device.allocate(bytes)
    }

    fn upload(&self, to: &Buffer, offset: usize, bytes: &[u8], _prefetch: bool) -> Result<()> {
        self.device.upload(to, offset, bytes)
    }

    fn download(&self, from: &Buffer, offset: usize, bytes: &mut [u8]) -> Result<()> {
        self.device.download(from, offset, bytes)
    }

    fn launches(
        &self,
        kernel: &Kernel,
        out: &View,
        weights: &KernelWeights<Buffer>,
        memory: &Memory<Buffer>,
    ) -> Result<Vec<Launch>> {
        let builder = LaunchBuilder {
            device: &self.device,
            memory,
            weights,
            out,
        };
        builder.build(kernel)
    }

    fn repack_launches(&self, repack: &Repack<Buffer>) -> Result<Vec<Launch>> {
        launches::repack(&self.device, repack)
    }

    fn submit(&self, launches: &[LaunchRange<Launch>]) -> Result<()> {
        dispatch::submit(&self.device, launches)
    }

    fn wait(&self) -> Result<()> {
        self.device.wait()
    }

    const SUBMISSIONS_IN_FLIGHT: usize = 2;

    fn wait_for_room(&self) -> Result<()> {
        self.device.wait_for_previous()
    }

    fn check_alive(&self) -> Result<()> {
        self.device.submit(|_| ())?;
        self.device.wait()
    }

    /// A software adapter's timings are the CPU's noise.
    fn default_tuning_limit(&self) -> Duration {
        if self.device.capabilities.software {
            Duration::ZERO
        } else {
            TUNING_LIMIT
        }
    }

    fn wait_for_host(&self) -> Result<()> {
        self.device.wait_for(None)
    }

    /// wgpu has no priorities. Even the longest is far from the two seconds after which Windows
    /// resets a driver.
    fn set_scheduling(&self, mode: Scheduling) -> Option<Duration> {
        Some(Duration::from_millis(match mode {
            Scheduling::ComputeFirst => 100,
            Scheduling::Balance => 16,
            Scheduling::GraphicsFirst => 4,
        }))
    }

    fn read_surface(
        &self,
        canvas: &mut Option<Canvas>,
        memory: &Memory<Buffer>,
        view: &View,
        tile: &SurfaceTile,
    ) -> Result<()> {
        let device = &self.device;
        Transfer {
            device,
            memory,
            view,
            tile,
        }
        .read(canvas)
    }

    fn write_surface(
        &self,
        canvas: &mut Option<Canvas>,
        memory: &Memory<Buffer>,
        view: &View,
        tile: &SurfaceTile,
    ) -> Result<()> {
        let device = &self.device;
        Transfer {
            device,
            memory,
            view,
            tile,
        }
        .write(canvas)
    }
}
