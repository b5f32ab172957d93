//! One fraction for a whole job, from the time that has passed and an estimate of what is left.
//!
//! Each moment takes the share of the bar's rest that it has of the remaining time. So a better
//! estimate changes the bar's speed, and never its position.

use std::collections::VecDeque;

/// The seconds of measuring that the speed of earlier jobs counts for.
const ASSUMED_SECONDS: f64 = 0.05;
/// The share of a counted phase that its estimate counts as a measurement of.
const ASSUMED_SHARE: f64 = 0.02;
/// Work that has outlasted its estimate is taken to have this share still to come.
const OVERRUN: f64 = 0.05;
const MAX_UNFINISHED: f64 = 0.999;

/// A part of a job, with its cost.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Phase {
    /// Graphs of so many FLOP.
    Device(f64),
    /// Work on pixels that takes about so many seconds.
    Host(f64),
    /// Work whose units are counted as they are done, which corrects the estimate of its seconds.
    Counted { units: f64, seconds: f64 },
}

#[derive(Clone, Copy, Debug, Default)]
enum Current {
    #[default]
    Nothing,
    Device {
        flops_left: f64,
        /// Those of the graph that is running, and how many of them are not counted as done yet.
        run_flops: f64,
        run_flops_left: f64,
    },
    Host {
        expected: f64,
        spent: f64,
    },
    Counted {
        units_left: f64,
        done: f64,
        spent: f64,
    },
    /// A stage whose units take the fraction from one value to another.
    Share {
        from: f64,
        to: f64,
    },
}

#[derive(Debug, Default)]
pub(super) struct Fraction {
    value: f64,
    current: Current,
    later: VecDeque<Phase>,
    /// What the devices have done, and the time of their phases.
    flops: f64,
    seconds: f64,
}

impl Fraction {
    pub fn value(&self) -> f64 {
        self.value
    }

    /// In FLOP/s.
    pub fn speed(&self) -> f64 {
        self.flops.max(1.0) / self.seconds.max(ASSUMED_SECONDS)
    }

    pub fn assume_speed(&mut self, speed: f64) {
        self.seconds = ASSUMED_SECONDS;
        self.flops = speed * ASSUMED_SECONDS;
    }

    pub fn plan(&mut self, phases: impl IntoIterator<Item = Phase>) {
        self.later = phases.into_iter().collect();
    }

    pub fn start(&mut self, phase: Phase) {
        self.later.pop_front();
        self.current = match phase {
            Phase::Device(flops_left) => Current::Device {
                flops_left,
                run_flops: 0.0,
                run_flops_left: 0.0,
            },
            Phase::Host(expected) => Current::Host {
                expected,
                spent: 0.0,
            },
            Phase::Counted { units, seconds } => Current::Counted {
                units_left: units,
                done: ASSUMED_SHARE * units,
                spent: ASSUMED_SHARE * seconds,
            },
        };
    }

    pub fn count(&mut self, units: f64) {
        if let Current::Counted {
            units_left, done, ..
        } = &mut self.current
        {
            *units_left -= units;
            *done += units;
        }
    }

    pub fn begin_run(&mut self, flops: f64) {
        if let Current::Device {
            flops_left,
            run_flops,
            run_flops_left,
        } = &mut self.current
        {
            *flops_left = flops_left.max(flops);
            *run_flops = flops;
            *run_flops_left = flops;
        }
    }

    pub fn end_run(&mut self) {
        self.count_flops(f64::INFINITY, 0.0);
    }

    /// Counts up to `flops` of the running graph as done, but for its last `share_kept`.
    fn count_flops(&mut self, flops: f64, share_kept: f64) {
        if let Current::Device {
            flops_left,
            run_flops,
            run_flops_left,
        } = &mut self.current
        {
            let done = flops.min(*run_flops_left - share_kept * *run_flops);
            let done = done.max(0.0);
            *run_flops_left -= done;
            *flops_left -= done;
            self.flops += done;
        }
    }

    pub fn begin_share(&mut self, share: f64) {
        self.current = Current::Share {
            from: self.value,
            to: self.value + share * (1.0 - self.value),
        };
    }

    /// `done` is from 0 to 1.
    pub fn advance_share(&mut self, done: f64) {
        if let Current::Share { from, to } = self.current {
            self.rise_to(from + done.min(1.0) * (to - from));
        }
    }

    pub fn end_share(&mut self) {
        if matches!(self.current, Current::Share { .. }) {
            self.current = Current::Nothing;
        }
    }

    /// Counts time in which the job has worked.
    pub fn elapse(&mut self, seconds: f64) {
        match &mut self.current {
            Current::Nothing | Current::Share { .. } => return,
            Current::Host { spent, .. } | Current::Counted { spent, .. } => *spent += seconds,
            Current::Device { .. } => {
                self.count_flops(seconds * self.speed(), OVERRUN);
                self.seconds += seconds;
            }
        }
        if seconds > 0.0 {
            let share = seconds / (seconds + self.seconds_left());
            self.rise_to(self.value + share * (1.0 - self.value));
        }
    }

    fn seconds_left(&self) -> f64 {
        let seconds = |phase: &Phase| match *phase {
            Phase::Device(flops) => flops / self.speed(),
            Phase::Host(seconds) | Phase::Counted { seconds, .. } => seconds,
        };
        let current = match self.current {
            Current::Device { flops_left, .. } => seconds(&Phase::Device(flops_left)),
            Current::Host { expected, spent } => (expected - spent).max(OVERRUN * spent),
            Current::Counted {
                units_left,
                done,
                spent,
            } => spent * (units_left / done).max(OVERRUN),
            Current::Nothing | Current::Share { .. } => 0.0,
        };
        current + self.later.iter().map(seconds).sum::<f64>()
    }

    fn rise_to(&mut self, value: f64) {
        self.value = self.value.max(value.min(MAX_UNFINISHED));
    }

    pub fn end(&mut self, has_succeeded: bool) {
        self.current = Current::Nothing;
        if has_succeeded {
            self.value = 1.0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a job of some steps, a decode and host work, on a device whose speed was assumed
    /// wrongly. Returns the fraction's largest distance from the share of the time.
    fn largest_error(rng: &mut fastrand::Rng) -> f64 {
        const SPEED: f64 = 1e9;
        const TICK: f64 = 0.01;
        let mut runs = vec![rng.usize(10..100); rng.usize(4..30)];
        runs.push(rng.usize(10..500));
        let host_ticks = rng.usize(1..500);
        let device_ticks: usize = runs.iter().sum();

        let mut fraction = Fraction::default();
        fraction.assume_speed(SPEED * 2f64.powf(4.0 * rng.f64() - 2.0));
        let device = Phase::Device(device_ticks as f64 * TICK * SPEED);
        let host = Phase::Host(host_ticks as f64 * TICK * (0.75 + 0.5 * rng.f64()));
        fraction.plan([device, host]);
        let mut values = Vec::new();
        let mut wait = |fraction: &mut Fraction, ticks| {
            for _ in 0..ticks {
                fraction.elapse(TICK);
                values.push(fraction.value());
            }
        };
        fraction.start(device);
        for ticks in runs {
            fraction.begin_run(ticks as f64 * TICK * SPEED);
            wait(&mut fraction, ticks);
            fraction.end_run();
        }
        fraction.start(host);
        wait(&mut fraction, host_ticks);

        assert!(values.is_sorted() && values[values.len() - 1] < 1.0);
        let error =
            |(tick, value): (usize, &f64)| (value - tick as f64 / values.len() as f64).abs();
        values.iter().enumerate().map(error).fold(0.0, f64::max)
    }

    #[test]
    fn the_fraction_follows_the_time_though_its_estimates_are_off() {
        let mut rng = fastrand::Rng::with_seed(19);
        for _ in 0..200 {
            // The host's estimate is off by up to a quarter, and may be nearly all of the job.
            let error = largest_error(&mut rng);
            assert!(error < 0.25, "{error}");
        }
    }

    #[test]
    fn counted_work_corrects_an_estimate_that_is_five_times_too_short() {
        let mut fraction = Fraction::default();
        fraction.start(Phase::Counted {
            units: 1000.0,
            seconds: 2.0,
        });
        for unit in 1..=1000 {
            fraction.elapse(0.01);
            fraction.count(1.0);
            assert!((fraction.value() - f64::from(unit) / 1000.0).abs() < 0.1);
        }
    }

    #[test]
    fn shares_follow_their_units_and_a_restarted_one_does_not_fall() {
        let mut fraction = Fraction::default();
        fraction.begin_share(0.5);
        fraction.advance_share(0.5);
        assert_eq!(fraction.value(), 0.25);
        fraction.begin_share(1.0);
        fraction.advance_share(0.0);
        assert_eq!(fraction.value(), 0.25);
        fraction.advance_share(2.0);
        assert!(fraction.value() < 1.0);
        fraction.end(true);
        assert_eq!(fraction.value(), 1.0);
    }
}
