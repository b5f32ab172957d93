//! One placement, in the terms of the flags that would ask for it.

use std::sync::Arc;

use super::spec::Params;
use crate::exec::{Stay, Storage};
use crate::plan::{Module, Plan};

/// Arrays go by [`Module`], and devices are places among the machine's slots, of which 0 is the CPU.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Choice {
    pub tier: u8,
    pub devices: [Vec<usize>; 4],
    pub params: [Params; 4],
    pub streams: bool,
    /// Which of the workload's.
    pub variant: usize,
}

/// Where a run of a plan's nodes goes: the module that it is booked to, and the device.
pub(super) type Home = (Module, usize);

/// All that decides how a plan is cut: its module's devices, and a ControlNet's if that is placed apart.
pub(super) type Route = (Vec<usize>, Option<usize>);

impl Choice {
    pub fn storage(&self, (module, device): Home) -> Storage {
        let passing = if self.streams { Stay::Streamed } else { Stay::Phase };
        match (self.params[module as usize], device) {
            (Params::Disk, 0) => Storage { card: Stay::Always, pages: passing },
            (Params::Cpu, 0) if self.streams => Storage { card: Stay::Always, pages: passing },
            (_, 0) => Storage { card: Stay::Always, pages: Stay::Always },
            (Params::Device, _) => Storage { card: Stay::Always, pages: Stay::Streamed },
            (Params::Cpu, _) => Storage { card: passing, pages: Stay::Always },
            (Params::Disk, _) => Storage { card: passing, pages: Stay::Streamed },
        }
    }

    pub fn route(&self, plan: &Plan) -> Route {
        let (own, control) = (&self.devices[plan.module as usize], &self.devices[Module::ControlNet as usize]);
        let apart = own != control || self.params[plan.module as usize] != self.params[Module::ControlNet as usize];
        (own.clone(), (apart && plan.step.iter().any(|node| node.module == Module::ControlNet)).then_some(control[0]))
    }
}

/// A plan's consecutive parts. Values pass between them through the host.
pub(super) fn parts(plan: &Arc<Plan>, (devices, control): &Route) -> Vec<(Home, Arc<Plan>)> {
    if devices.len() == 1 && control.is_none() {
        return vec![((plan.module, devices[0]), plan.clone())];
    }
    let plan = Plan::clone(plan).stepping();
    let home = |(node, share): (&crate::plan::Node, usize)| match control.filter(|_| node.module == Module::ControlNet)
    {
        Some(device) => (node.module, device),
        None => (plan.module, devices[share]),
    };
    let (homes, mut start) = (plan.step.iter().zip(plan.shares(devices.len())).map(home).collect::<Vec<Home>>(), 0);
    let part = |run: &[Home]| {
        start += run.len();
        (run[0], Arc::new(plan.part(start - run.len()..start)))
    };
    homes.chunk_by(PartialEq::eq).map(part).collect()
}
