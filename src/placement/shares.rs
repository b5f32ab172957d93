//! How several GPUs share a network's layers: by their measured speeds and their free memory.
//!
//! The layers run one after another, so a step is quickest when the fastest GPU has all that it can
//! hold.

use std::cmp::Reverse;

use super::candidate::DeviceIndex;
use super::machine::Machine;
use crate::error::Result;
use crate::exec::JobContext;
use crate::progress::Monitor;

/// Shares are coarse, so that a small change in free memory moves no layer.
const UNITS: f64 = 32.0;
/// A smaller difference in speed is within the noise of measuring it.
const FASTER: f64 = 1.3;
/// How much of a faster GPU's budget is tried for weights. Activations need the rest.
const FILLS: [f64; 4] = [0.9, 0.75, 0.6, 0.45];

impl Machine {
    /// Times the GPUs in use, unless they are all of one make.
    pub(super) fn measure_speeds(&self, monitor: &Monitor) -> Result<()> {
        let gpus = self.gpus();
        if gpus
            .iter()
            .all(|&gpu| self.first_of_make(gpu) == self.first_of_make(gpus[0]))
        {
            return Ok(());
        }
        let budgets = self.budgets(&self.free_bytes(0)?);
        for gpu in gpus
            .into_iter()
            .filter(|&gpu| self.first_of_make(gpu) == gpu)
        {
            let measured = self.executor(gpu).and_then(|executor| {
                executor.tracker().set_limit(budgets[gpu]);
                executor.measure_speed(&JobContext::new(monitor))
            });
            if let Err(error) = measured {
                self.give_up(gpu, error)?;
            }
        }
        Ok(())
    }

    /// The device whose speed stands for all of its make.
    fn first_of_make(&self, index: DeviceIndex) -> DeviceIndex {
        let make = |index: DeviceIndex| {
            let info = &self.devices[index].info;
            (info.kind, &info.description)
        };
        (0..index)
            .find(|&other| make(other) == make(index))
            .unwrap_or(index)
    }

    /// How many of `gpus` it is clearly faster than.
    fn speed_rank(&self, gpu: DeviceIndex, gpus: &[DeviceIndex]) -> usize {
        let speed = |gpu| self.devices[self.first_of_make(gpu)].sizing.speed();
        let beats = |&&other: &&DeviceIndex| match (speed(gpu), speed(other)) {
            (Some(own), Some(other)) => own > FASTER * other,
            _ => false,
        };
        gpus.iter().filter(beats).count()
    }

    pub(super) fn sort_by_speed(&self, gpus: &mut [DeviceIndex]) {
        let all = gpus.to_vec();
        gpus.sort_by_key(|&gpu| Reverse(self.speed_rank(gpu, &all)));
    }

    /// The values for [`Self::shares`]'s `fill` that are worth trying, the quickest first.
    pub(super) fn fills(&self) -> Vec<f64> {
        let gpus = self.gpus();
        let differ = gpus.iter().any(|&gpu| self.speed_rank(gpu, &gpus) > 0);
        let fills = FILLS.into_iter().filter(|_| differ);
        fills.chain([0.0]).collect()
    }

    /// Each device's share of `weight_bytes`. The fastest first, each takes `fill` of its budget.
    /// What is left goes to all, in proportion to their budgets.
    pub(super) fn shares(
        &self,
        devices: &[DeviceIndex],
        budgets: &[u64],
        weight_bytes: u64,
        fill: f64,
    ) -> Vec<u32> {
        let mut by_speed = devices.to_vec();
        self.sort_by_speed(&mut by_speed);
        let mut shares = vec![0.0; budgets.len()];
        let mut left = 1.0;
        for &device in &by_speed {
            shares[device] = (fill * budgets[device] as f64 / weight_bytes.max(1) as f64).min(left);
            left -= shares[device];
        }
        let total: f64 = devices.iter().map(|&device| budgets[device] as f64).sum();
        let units = |&device: &DeviceIndex| {
            let share = shares[device] + left * budgets[device] as f64 / total.max(1.0);
            ((share * UNITS).round() as u32).max(1)
        };
        devices.iter().map(units).collect()
    }
}
