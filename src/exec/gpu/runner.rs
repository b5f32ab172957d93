//! Running a program's batches of launches, with their streamed weights.

use std::sync::Arc;
use std::time::Instant;

use super::compiler::Batch;
use super::context::GpuContext;
use super::device::Gpu;
use super::slicer::HostWork;
use crate::error::Result;
use crate::exec::executor::{JobContext, WeightResidency};
use crate::plan::Instruction;
use crate::progress::lock;

pub(super) struct Runner<G: Gpu> {
    pub context: Arc<GpuContext<G>>,
    pub residency: WeightResidency,
}

impl<G: Gpu> Runner<G> {
    /// Each batch's weights are uploaded while the batch before it computes.
    pub fn run(
        &self,
        batches: &mut [Batch<G>],
        instructions: &[Instruction],
        job: &JobContext,
    ) -> Result<()> {
        let gpu = &self.context.gpu;
        let uploader = self.context.uploader(job.monitor, self.residency);
        let upload = |batch: &Batch<G>| -> Result<()> {
            for (slice, weight) in &batch.uploads {
                uploader.copy_stored(slice, weight, true)?;
            }
            Ok(())
        };
        upload(&batches[0])?;
        gpu.wait()?;
        let mut remaining = batches;
        while let [batch, later @ ..] = remaining {
            let upload_next = || upload(&later[0]);
            let mut host_work: HostWork = (!later.is_empty()).then_some(&upload_next);
            self.run_batch(batch, instructions, job, &mut host_work)?;
            if let Some(work) = host_work {
                work()?;
                gpu.wait()?;
            }
            remaining = later;
        }
        Ok(())
    }

    fn run_batch(
        &self,
        batch: &mut Batch<G>,
        instructions: &[Instruction],
        job: &JobContext,
        host_work: &mut HostWork,
    ) -> Result<()> {
        let GpuContext { gpu, slicer, .. } = &*self.context;
        let list = &mut batch.launches;
        let count = list.launches.len();
        if !self.context.profiled {
            return list.run(gpu, slicer, job.monitor, 0..count, host_work);
        }
        let mut start = 0;
        while start < count {
            let index = list.instructions[start];
            let end = list.instructions.partition_point(|&other| other <= index);
            let started = Instant::now();
            list.run(gpu, slicer, job.monitor, start..end, host_work)?;
            lock(&job.profile).record_instruction(&instructions[index], started.elapsed());
            start = end;
        }
        Ok(())
    }
}

impl<G: Gpu> Drop for Runner<G> {
    /// The program's buffers have just been dropped, and wgpu frees them only when it is waited
    /// for.
    fn drop(&mut self) {
        let _ = self.context.gpu.wait();
    }
}
