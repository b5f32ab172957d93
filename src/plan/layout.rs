//! Packing a plan's values into one arena.

use std::cmp::Reverse;
use std::ops::{Range, RangeInclusive};

use super::Plan;

/// Elements in a cache line. Every value starts on one.
const ALIGNMENT: usize = 16;

/// Where each value lives, in elements. Values that are alive together never overlap.
#[derive(Debug)]
pub(crate) struct Layout {
    pub places: Vec<Range<usize>>,
    pub len: usize,
}

impl Layout {
    pub fn of(plan: &Plan) -> Self {
        Self::pack(&(0..plan.shapes.len()).map(|value| plan.len(value)).collect::<Vec<_>>(), &plan.lifetimes())
    }

    /// Largest first, each at the lowest offset that is free for its whole life (Pisarchyk and Lee 2020).
    fn pack(lengths: &[usize], lives: &[RangeInclusive<usize>]) -> Self {
        let mut order: Vec<usize> = (0..lengths.len()).collect();
        order.sort_by_key(|&value| Reverse(lengths[value]));
        let mut places = vec![0..0; lengths.len()];
        let mut by_offset: Vec<usize> = Vec::new();
        for value in order {
            let life = &lives[value];
            let mut start = 0;
            for &other in &by_offset {
                if lives[other].start() <= life.end() && life.start() <= lives[other].end() {
                    if start + lengths[value] <= places[other].start {
                        break;
                    }
                    start = start.max(places[other].end.next_multiple_of(ALIGNMENT));
                }
            }
            places[value] = start..start + lengths[value];
            by_offset.insert(by_offset.partition_point(|&other| places[other].start < start), value);
        }
        Self { len: places.iter().map(|place| place.end).max().unwrap_or(0), places }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_alive_together_never_overlap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let lengths: Vec<usize> = (0..40).map(|_| rng.usize(1..500)).collect();
            let lives: Vec<_> = (0..40).map(|start| start..=start + rng.usize(..12)).collect();
            let places = Layout::pack(&lengths, &lives).places;
            for (a, b) in (0..40).flat_map(|b| (0..b).map(move |a| (a, b))).filter(|&(a, b)| lives[a].contains(&b)) {
                assert!(places[a].end <= places[b].start || places[b].end <= places[a].start);
            }
        }
    }

    #[test]
    fn a_chain_needs_room_for_two_values() {
        let lives: Vec<_> = (0..10).map(|time| time..=time + 1).collect();
        assert_eq!(Layout::pack(&[64; 10], &lives).len, 128);
    }
}
