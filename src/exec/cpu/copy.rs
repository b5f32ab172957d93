//! Operations that only move values.

use std::ops::Range;

use super::memory::{Block, View};
use super::workers::Workers;
use crate::error::Result;

pub(super) fn narrow(x: View, range: Range<usize>, out: &mut [f32]) {
    let step: usize = x.dims[2..].iter().product();
    for (to, from) in out.chunks_mut(range.len() * step).zip(x.data.chunks(x.dims[1] * step)) {
        to.copy_from_slice(&from[range.start * step..range.end * step]);
    }
}

pub(super) fn concat(workers: &mut Workers, first: View, second: View, axis: usize, out: &mut [f32]) -> Result<()> {
    let [left, right] = [first, second].map(|view| view.dims[axis..].iter().product::<usize>());
    workers.run_rows(Block::new(out, left + right), |rows, mut part| {
        for (index, row) in rows.enumerate() {
            let (to_left, to_right) = part.row(index).split_at_mut(left);
            to_left.copy_from_slice(&first.data[row * left..][..left]);
            to_right.copy_from_slice(&second.data[row * right..][..right]);
        }
    })
}
