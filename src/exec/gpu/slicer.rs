//! Submitting launches in slices of bounded time. A long kernel is cut by its workgroups, which
//! changes no result.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::device::{Gpu, LaunchRange};
use crate::error::Result;
use crate::progress::{Monitor, lock};

/// What it costs to start a kernel, in FLOPs.
const LAUNCH_FLOPS: f64 = 5e6;
/// The share of a slice that is planned, since estimates err.
const PLANNED_SHARE: f64 = 0.85;

/// Something for the host to do once, while the GPU works.
pub(super) type HostWork<'a> = Option<&'a dyn Fn() -> Result<()>>;

/// What is known of one GPU's timing.
pub(super) struct Slicer {
    /// The longest that a submission may take, whatever the frame budget.
    pub max_submission: Mutex<Option<Duration>>,
    /// As last measured.
    seconds_per_flop: Mutex<f64>,
}

impl Slicer {
    pub fn new(max_submission: Option<Duration>) -> Self {
        Self {
            max_submission: Mutex::new(max_submission),
            // A slow GPU's, until one is measured.
            seconds_per_flop: Mutex::new(1e-11),
        }
    }

    /// The seconds of work to put in a submission, given what is left of the frame's slice.
    fn allowance(&self, left: Option<Duration>) -> f64 {
        let limit = left.into_iter().chain(*lock(&self.max_submission)).min();
        limit.map_or(f64::INFINITY, |limit| PLANNED_SHARE * limit.as_secs_f64())
    }
}

/// Launches, in order.
pub(super) struct LaunchList<G: Gpu> {
    pub launches: Vec<G::Launch>,
    /// The instruction that each is for.
    pub instructions: Vec<usize>,
    /// Each one's own speed, once it has been part of a timed slice.
    seconds_per_flop: Vec<Option<f64>>,
}

impl<G: Gpu> Default for LaunchList<G> {
    fn default() -> Self {
        Self {
            launches: Vec::new(),
            instructions: Vec::new(),
            seconds_per_flop: Vec::new(),
        }
    }
}

/// The next group to run.
#[derive(Clone, Copy)]
struct Cursor {
    launch: usize,
    group: usize,
}

struct Submission<'a, L> {
    ranges: Vec<LaunchRange<'a, L>>,
    flops: f64,
    expected_seconds: f64,
    /// What follows it.
    next: Cursor,
}

/// What some submitted work should take.
struct Expectation {
    launches: Range<usize>,
    flops: f64,
    seconds: f64,
}

impl Expectation {
    fn and(self, next: Self) -> Self {
        Self {
            launches: self.launches.start..next.launches.end,
            flops: self.flops + next.flops,
            seconds: self.seconds + next.seconds,
        }
    }
}

impl<G: Gpu> LaunchList<G> {
    pub fn extend(&mut self, instruction: usize, launches: Vec<G::Launch>) {
        self.launches.extend(launches);
        self.instructions.resize(self.launches.len(), instruction);
        self.seconds_per_flop.resize(self.launches.len(), None);
    }

    /// Runs some of the launches, and waits for them. Without a frame budget it also takes
    /// `host_work` and does it.
    pub fn run(
        &mut self,
        gpu: &G,
        slicer: &Slicer,
        monitor: &Monitor,
        launches: Range<usize>,
        host_work: &mut HostWork,
    ) -> Result<()> {
        let mut cursor = Cursor {
            launch: launches.start,
            group: 0,
        };
        let mut in_flight = VecDeque::new();
        let mut last_end = Instant::now();
        while cursor.launch < launches.end {
            let first = cursor.launch;
            let default_speed = *lock(&slicer.seconds_per_flop);
            let smallest = self.submission(cursor, first + 1, 0.0, default_speed);
            let least = Duration::from_secs_f64(smallest.expected_seconds.min(60.0));
            let left = monitor.admit(least)?;
            if left.is_some() {
                monitor.uncounted(|| gpu.wait_for_host())?;
            }
            // Together they keep the host's own work waiting no longer than one would.
            let depth = if left.is_some() {
                1
            } else {
                G::SUBMISSIONS_IN_FLIGHT
            };
            let allowance = slicer.allowance(left) / depth as f64;
            let submission = self.submission(cursor, launches.end, allowance, default_speed);
            cursor = submission.next;

            if in_flight.is_empty() {
                last_end = Instant::now();
            }
            gpu.submit(&submission.ranges)?;
            in_flight.push_back(Expectation {
                launches: first..first + submission.ranges.len(),
                flops: submission.flops,
                seconds: submission.expected_seconds,
            });
            let overlapped = host_work.take_if(|_| left.is_none());
            if let Some(work) = overlapped {
                work()?;
            }
            let ended = if depth == 1 || cursor.launch == launches.end {
                gpu.wait()?;
                in_flight.len()
            } else {
                gpu.wait_for_room()?;
                (in_flight.len() + 1).saturating_sub(depth)
            };
            let Some(expected) = in_flight.drain(..ended).reduce(Expectation::and) else {
                continue;
            };
            let seconds = last_end.elapsed().as_secs_f64().max(1e-6);
            last_end = Instant::now();
            // A short slice's time is mostly the wait, and an overlapped one's may be the host's.
            let is_informative = overlapped.is_none() && seconds > allowance / 4.0;
            if is_informative || seconds < expected.seconds {
                self.learn(slicer, expected, seconds);
            }
        }
        Ok(())
    }

    fn learn(&mut self, slicer: &Slicer, expected: Expectation, seconds: f64) {
        let default_speed = &mut *lock(&slicer.seconds_per_flop);
        let correction = (seconds / expected.seconds).clamp(0.25, 16.0);
        for speed in &mut self.seconds_per_flop[expected.launches] {
            *speed = Some(speed.unwrap_or(*default_speed) * correction);
        }
        *default_speed = (*default_speed * seconds / expected.flops).sqrt();
    }

    /// As much as fits in `allowance` seconds, in whole waves, and at least one wave.
    fn submission(
        &self,
        start: Cursor,
        end: usize,
        allowance: f64,
        default_speed: f64,
    ) -> Submission<'_, G::Launch> {
        let mut submission = Submission {
            ranges: Vec::new(),
            flops: 0.0,
            expected_seconds: 0.0,
            next: start,
        };
        while submission.next.launch < end {
            let cursor = submission.next;
            let launch = &self.launches[cursor.launch];
            let cost = launch.as_ref();
            let group_flops = (cost.flops + LAUNCH_FLOPS) / cost.groups as f64;
            let speed = self.seconds_per_flop[cursor.launch].unwrap_or(default_speed);
            let group_seconds = group_flops * speed;

            let remaining = cost.groups - cursor.group;
            let fitting = ((allowance - submission.expected_seconds) / group_seconds) as usize;
            let mut count = if fitting >= remaining {
                remaining
            } else {
                fitting / cost.wave * cost.wave
            };
            if submission.ranges.is_empty() {
                count = count.max(cost.wave.min(remaining));
            }
            if count > 0 {
                let groups = cursor.group..cursor.group + count;
                submission.ranges.push(LaunchRange { launch, groups });
                submission.flops += count as f64 * group_flops;
                submission.expected_seconds += count as f64 * group_seconds;
            }
            if count < remaining {
                submission.next.group += count;
                break;
            }
            submission.next = Cursor {
                launch: cursor.launch + 1,
                group: 0,
            };
        }
        submission
    }
}
