//! Which GPUs an engine can rely on: their self-checks, giving one up for the next, and starting a
//! lost one anew.

use std::sync::atomic::Ordering;

use super::candidate::{CPU, DeviceIndex};
use super::devices::unusable;
use super::machine::Machine;
use super::measure::DeviceUsage;
use crate::error::{Error, Result};
use crate::exec::{JobContext, KernelCheck};
use crate::plan::Workload;
use crate::progress::lock;

impl Machine {
    /// The GPUs in use, the fastest first: those that were named or lent, or else the first group
    /// that still has any.
    pub(super) fn gpus(&self) -> Vec<DeviceIndex> {
        let mut gpus: Vec<DeviceIndex> = (1..self.devices.len()).collect();
        gpus.retain(|&gpu| !self.devices[gpu].is_retired.load(Ordering::Relaxed));
        let first_group = gpus.first().map(|&gpu| self.devices[gpu].group);
        gpus.retain(|&gpu| Some(self.devices[gpu].group) == first_group);
        self.sort_by_speed(&mut gpus);
        gpus
    }

    /// Stops using a GPU that has failed, if it was chosen automatically. Otherwise `error` stands.
    pub(super) fn give_up(&self, index: DeviceIndex, error: Error) -> Result<()> {
        let device = &self.devices[index];
        if device.group.is_none() || !matches!(error, Error::Device(_) | Error::OldDriver(_)) {
            return Err(error);
        }
        device.is_retired.store(true, Ordering::Relaxed);
        self.stop(index);
        let next = &self.main_device().name;
        tracing::warn!("{error}, so {next} is used in its place");
        Ok(())
    }

    /// Frees all that the engine has on a device. No session may be running on it.
    fn stop(&self, index: DeviceIndex) {
        let device = &self.devices[index];
        lock(&self.parts).retain_executables(index, |_, _| false);
        *lock(&device.executor) = None;
        if let Some(hardware) = &device.hardware {
            hardware.reset();
        }
    }

    /// Each is started again when it is next needed.
    pub(super) fn stop_lost_devices(&self) {
        for (index, device) in self.devices.iter().enumerate() {
            if device.started().is_some_and(|executor| executor.is_lost()) {
                tracing::warn!("{} was lost, and is started anew", device.id);
                self.stop(index);
            }
        }
    }

    /// Fails if a workload has an op whose kernels have all failed their self-check on a device.
    pub(super) fn check_kernels(&self, index: DeviceIndex, workload: &Workload) -> Result<()> {
        let device = &self.devices[index];
        let mut graphs = workload.phases.iter().flat_map(|phase| &phase.graphs);
        let checked = graphs.try_for_each(|graph| device.sizing.check_kernels(graph));
        checked.map_err(|error| unusable(device.id, error))
    }

    /// Gives up the automatically chosen GPUs on which [`Self::check_kernels`] fails.
    pub(super) fn give_up_failed(&self, workload: &Workload) -> Result<()> {
        let failure = |gpu: DeviceIndex| {
            self.devices[gpu].group?;
            Some((gpu, self.check_kernels(gpu, workload).err()?))
        };
        while let Some((gpu, error)) = self.gpus().into_iter().find_map(failure) {
            self.give_up(gpu, error)?;
        }
        Ok(())
    }

    /// Checks every kernel of the main device, which is started anew if one of them loses it.
    pub fn check_every_kernel(&self, job: &JobContext) -> Result<Vec<KernelCheck>> {
        loop {
            if let Some(kernels) = self.main_executor()?.check_every_kernel(job)? {
                return Ok(kernels);
            }
            self.stop_lost_devices();
        }
    }

    /// Checks the kernels that a device is about to use. After `false` the job has to be planned
    /// again.
    pub(super) fn self_check(
        &self,
        index: DeviceIndex,
        usage: &DeviceUsage,
        job: &JobContext,
    ) -> Result<bool> {
        for placed in usage.parts.iter().filter(|_| index != CPU) {
            let part = &placed.part;
            if part.is_checked.load(Ordering::Relaxed) {
                continue;
            }
            let executor = self.executor(index)?;
            let dtype = executor.dtypes(&part.graph).map(|dtypes| dtypes[0]);
            match dtype.and_then(|dtype| executor.self_check(&part.graph, dtype, job)) {
                Ok(true) => part.is_checked.store(true, Ordering::Relaxed),
                // Other variants have other footprints.
                Ok(false) => {
                    lock(&self.parts).clear();
                    return Ok(false);
                }
                Err(error @ Error::Device(_)) => {
                    self.give_up(index, unusable(self.devices[index].id, error))?;
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}
