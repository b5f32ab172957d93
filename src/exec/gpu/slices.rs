//! Submitting launches in slices of bounded time. A long kernel is cut by its groups, which changes no result.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::{Cut, Effort, Gpu, Runner};
use crate::error::Result;
use crate::progress::{Monitor, lock};

/// What it costs to start a kernel, as [`Effort::cost`].
const START: f64 = 5e6;
/// The share of a slice that is planned, since estimates err.
const PLANNED: f64 = 0.85;

/// Something for the host to do once, while the card works.
pub(super) type Meanwhile<'a> = Option<&'a dyn Fn() -> Result<()>>;

pub(super) struct Batch<G: Gpu> {
    pub launches: Vec<G::Launch>,
    /// The node that each is for.
    pub nodes: Vec<usize>,
    /// Each one's seconds for a unit of cost, once it has been part of a timed slice.
    paces: Vec<Option<f64>>,
}

impl<G: Gpu> Default for Batch<G> {
    fn default() -> Self {
        Self { launches: Vec::new(), nodes: Vec::new(), paces: Vec::new() }
    }
}

impl<G: Gpu> Batch<G> {
    pub fn extend(&mut self, node: usize, launches: Vec<G::Launch>) {
        self.launches.extend(launches);
        self.nodes.resize(self.launches.len(), node);
        self.paces.resize(self.launches.len(), None);
    }

    /// Runs some of the launches, and waits for them. Without a frame budget it also takes and does `meanwhile`.
    pub fn run(
        &mut self,
        runner: &Runner<G>,
        monitor: &Monitor,
        range: Range<usize>,
        meanwhile: &mut Meanwhile,
    ) -> Result<()> {
        let (mut index, mut group) = (range.start, 0);
        while index < range.end {
            let usual = *lock(&runner.pace);
            let each = |index: usize| {
                let Effort { groups, wave, cost } = *self.launches[index].as_ref();
                (groups, wave, (cost + START) / groups as f64, self.paces[index].unwrap_or(usual))
            };
            let (groups, wave, cost, pace) = each(index);
            let left =
                monitor.admit(Duration::from_secs_f64((wave.min(groups - group) as f64 * cost * pace).min(60.0)))?;
            if left.is_some() {
                monitor.uncounted(|| runner.gpu.let_host_finish())?;
            }
            let room = left
                .into_iter()
                .chain(*lock(&runner.longest))
                .min()
                .map_or(f64::INFINITY, |room| PLANNED * room.as_secs_f64());

            let (first, mut cuts, mut expected, mut total) = (index, Vec::<Cut<G>>::new(), 0.0, 0.0);
            while index < range.end {
                let (groups, wave, cost, pace) = each(index);
                let (fitting, rest) = (((room - expected) / (cost * pace)) as usize, groups - group);
                let count = if fitting >= rest { rest } else { fitting / wave * wave };
                let count = if cuts.is_empty() { count.max(wave.min(rest)) } else { count };
                if count > 0 {
                    cuts.push((&self.launches[index], group..group + count));
                    (expected, total) = (expected + count as f64 * cost * pace, total + count as f64 * cost);
                }
                if count < rest {
                    group += count;
                    break;
                }
                (index, group) = (index + 1, 0);
            }

            let (started, timed) = (Instant::now(), first..first + cuts.len());
            runner.gpu.submit(&cuts)?;
            let busy = meanwhile.take_if(|_| left.is_none()).map(|work| work()).transpose()?.is_some();
            runner.gpu.wait()?;
            let seconds = started.elapsed().as_secs_f64().max(1e-6);
            // A short slice's time is mostly the wait, and so is one's that had work beside it.
            if seconds < expected || (!busy && seconds > room / 4.0) {
                let error = (seconds / expected).clamp(0.25, 16.0);
                self.paces[timed].iter_mut().for_each(|pace| *pace = Some(pace.unwrap_or(usual) * error));
                *lock(&runner.pace) = (usual * seconds / total).sqrt();
            }
        }
        Ok(())
    }
}
