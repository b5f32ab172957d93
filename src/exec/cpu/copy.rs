//! Strided copies, for the movements that cannot be views.

use super::matrix::MatrixMut;
use super::split::Split;
use super::workers::{ELEMENTS_PER_TASK, Workers};
use crate::error::Result;
use crate::plan::{CopyLoops, View};

/// `source` and `target` are the spans of the two views.
pub(super) fn copy(
    workers: &mut Workers,
    from: &View,
    source: &[f32],
    out: &View,
    target: &mut [f32],
) -> Result<()> {
    let loops = CopyLoops::new(from, out);
    let len = target.len();
    let target = MatrixMut::new(target, len);
    // A task takes several short runs, or part of a long one.
    let runs = Split::new(loops.runs(), 1, ELEMENTS_PER_TASK / loops.width);
    let pieces = Split::new(loops.width, 1, ELEMENTS_PER_TASK);
    workers.run(runs.count * pieces.count, 0, |task, _, _| {
        let columns = pieces.get(task % pieces.count);
        for run in runs.get(task / pieces.count) {
            let from = loops.start(run, |axis| axis.from_stride) + columns.start;
            let to = loops.start(run, |axis| axis.to_stride) + columns.start;
            // SAFETY: no two elements of a view that is written coincide, and each is in one task.
            let mut part = unsafe { target.view_unchecked(0..1, to..to + columns.len()) };
            part.row(0)
                .copy_from_slice(&source[from..][..columns.len()]);
        }
        Ok(())
    })
}

pub(super) fn zero(out: &View, target: &mut [f32]) {
    let loops = CopyLoops::new(out, out);
    for run in 0..loops.runs() {
        let start = loops.start(run, |axis| axis.to_stride);
        target[start..][..loops.width].fill(0.0);
    }
}
