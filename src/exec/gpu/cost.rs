//! What one step of a graph asks of a GPU, counted without running it.

use super::kernel::{GroupNorm, Kernel, Norm};
use super::self_check::Check;
use super::sizing::lower_for;
use super::target::Target;
use super::verdicts::kernel_id;
use crate::error::Result;
use crate::exec::footprint::StepCost;
use crate::plan::Graph;

pub(super) fn step_cost(target: &Target, graph: &Graph) -> Result<StepCost> {
    let dtype = target.working_dtypes(graph)?[0];
    let plan = lower_for(target, graph, dtype);
    let mut cost = StepCost::default();
    for instruction in plan
        .entry_points
        .iter()
        .flat_map(|entry| &entry.instructions)
    {
        let kernel = Kernel::select(target, instruction, dtype)?;
        let mut name = kernel.name();
        // The workspace is written and then read.
        let mut bytes = instruction.bytes() + 2 * kernel.workspace_bytes();
        let mut launches = 1;
        match &kernel {
            Kernel::Gemm(gemm) => {
                launches += usize::from(kernel.workspace_bytes() > 0);
                let tuned = target.tuned(gemm, Check::of(&kernel, instruction, dtype));
                name = tuned.unwrap_or(gemm.variant).kernel;
            }
            Kernel::GroupNorm(GroupNorm { variant, x, .. })
            | Kernel::Norm(Norm { variant, x, .. }) => {
                launches = variant.launches;
                bytes += (variant.passes - 1) * x.bytes();
            }
            _ => {}
        }
        cost.launches += launches as u64;
        cost.bytes += bytes as u64;
        *cost.kernels.entry(kernel_id(name, dtype)).or_default() += 1;
    }
    Ok(cost)
}
