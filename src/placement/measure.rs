//! The memory that a workload takes under one choice. No weight is read.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use super::choice::{Choice, Home, Route, parts};
use super::machine::Machine;
use crate::exec::{Needs, Stay};
use crate::plan::{Module, Plan, Workload};
use crate::weights::WeightId;

type Sized = HashMap<WeightId, u64>;

struct Part {
    home: Home,
    needs: Needs,
    /// Each weight's module, and its bytes that are a file's pages.
    weights: HashMap<WeightId, (Module, u64)>,
    /// The host's copies of its inputs and outputs, and its LoRAs.
    host_bytes: u64,
}

#[derive(Default)]
pub(super) struct Measure {
    /// For each device.
    pub peaks: Vec<u64>,
    /// The weights that stay on each device.
    pub kept: Vec<HashSet<WeightId>>,
    /// The most weights, and the most working memory, that a module has on a device at once.
    pub rows: BTreeMap<Home, [u64; 2]>,
}

pub(super) struct Measurer<'a> {
    pub machine: &'a Machine,
    pub workload: &'a Workload,
    /// The RAM that the engine takes before it runs anything.
    pub base: u64,
    /// By a plan's address. `None` is past a device's limits.
    known: HashMap<(usize, Route), Option<Rc<[Part]>>>,
}

impl<'a> Measurer<'a> {
    pub fn new(machine: &'a Machine, workload: &'a Workload, base: u64) -> Self {
        Self { machine, workload, base, known: HashMap::new() }
    }

    fn parts(&mut self, plan: &Arc<Plan>, route: Route) -> Option<Rc<[Part]>> {
        let measure = |(home, plan): (Home, Arc<Plan>)| {
            let (mut weights, mut host_bytes) = (HashMap::new(), 4 * plan.crossing().sum::<usize>());
            for (module, weight) in plan
                .setup
                .iter()
                .chain(&plan.step)
                .flat_map(|node| node.op.weights().into_iter().map(|weight| (node.module, weight)))
            {
                weights.insert(weight.id(), (module, weight.mapped_len() as u64));
                host_bytes += weight
                    .stored()
                    .ok()?
                    .deltas
                    .iter()
                    .map(|delta| 4 * (delta.up.len() + delta.down.len()))
                    .sum::<usize>();
            }
            Some(Part {
                home,
                needs: self.machine.slots[home.1].sizing.needs(&plan)?,
                weights,
                host_bytes: host_bytes as u64,
            })
        };
        let known = self.known.entry((Arc::as_ptr(plan).addr(), route));
        known.or_insert_with_key(|(_, route)| parts(plan, route).into_iter().map(measure).collect()).clone()
    }

    /// `None` if a plan is past its device's limits.
    pub fn of(&mut self, choice: &Choice) -> Option<Measure> {
        let (slots, total) = (&self.machine.slots, |weights: &Sized| weights.values().sum::<u64>());
        // Slot 0 has the pages, whichever device they are for.
        let (mut kept, mut phases, mut rows) =
            (vec![Sized::new(); slots.len()], Vec::new(), BTreeMap::<Home, (Sized, [u64; 2])>::new());
        for phase in &self.workload.variants[choice.variant].phases {
            let (mut bytes, mut pages, mut work) =
                (vec![0; slots.len()], Sized::new(), BTreeMap::<Home, [u64; 2]>::new());
            // What is taken only while one weight is on its way.
            let mut passing = vec![0; slots.len()];
            for plan in &phase.plans {
                for Part { home, needs, weights, host_bytes } in &*self.parts(plan, choice.route(plan))? {
                    let (storage, device, mapped) =
                        (choice.storage(*home), home.1, || weights.iter().map(|(id, weight)| (*id, weight.1)));
                    let largest = mapped().map(|weight| weight.1).max().unwrap_or(0);
                    match storage.pages {
                        Stay::Always => kept[0].extend(mapped()),
                        Stay::Phase => pages.extend(mapped()),
                        Stay::Streamed => passing[0] = passing[0].max(largest),
                    }
                    match storage.card {
                        Stay::Always => kept[device].extend(needs.weights.iter().copied()),
                        Stay::Phase => bytes[device] += needs.weights.iter().map(|weight| weight.1).sum::<u64>(),
                        Stay::Streamed => bytes[device] += needs.slots,
                    }
                    passing[device] =
                        passing[device].max(if storage.card == Stay::Streamed { 0 } else { needs.loading });
                    (bytes[device], work.entry(*home).or_default()[1]) =
                        (bytes[device] + needs.work, work.get(home).map_or(0, |row| row[1]) + needs.work);
                    bytes[0] += host_bytes;
                    bytes[device] += if home.0 == Module::Vae { self.workload.surface_bytes } else { 0 };
                    if (if device == 0 { storage.pages } else { storage.card }) == Stay::Streamed {
                        work.entry(*home).or_default()[0] += if device == 0 { largest } else { needs.slots };
                    } else {
                        for (id, size) in if device == 0 {
                            weights.keys().map(|id| (*id, id[1] as u64)).collect()
                        } else {
                            needs.weights.clone()
                        } {
                            rows.entry((weights[&id].0, device)).or_default().0.insert(id, size);
                        }
                    }
                }
            }
            for (home, sizes) in work {
                let most = &mut rows.entry(home).or_default().1;
                *most = [most[0].max(sizes[0]), most[1].max(sizes[1])];
            }
            pages.retain(|id, _| !kept[0].contains_key(id));
            bytes[0] += phase.host_bytes + total(&pages);
            phases.push(bytes.iter().zip(passing).map(|(bytes, passing)| bytes + passing).collect::<Vec<u64>>());
        }
        let used: HashSet<usize> = rows.keys().map(|home| home.1).collect();
        let base = self.base + used.iter().map(|&device| slots[device].sizing.host_bytes()).sum::<u64>();
        let (staying, mut peaks) = (kept.iter().map(total).collect::<Vec<_>>(), vec![0; slots.len()]);
        for phase in phases {
            let on = |device: usize| staying[device] + phase[device];
            // Unified memory is counted once: in RAM, where it also has to fit the card's own budget.
            let ram = base + (0..slots.len()).filter(|&device| slots[device].info.shares_memory).map(on).sum::<u64>();
            peaks
                .iter_mut()
                .enumerate()
                .for_each(|(device, peak)| *peak = u64::max(*peak, if device == 0 { ram } else { on(device) }));
        }
        let rows =
            rows.into_iter().map(|(home, (weights, [slots, work]))| (home, [total(&weights) + slots, work])).collect();
        Some(Measure { peaks, kept: kept.into_iter().map(|kept| kept.into_keys().collect()).collect(), rows })
    }
}
