//! Operations that only move values.

use super::memory::{Block, View};
use super::workers::Workers;
use crate::error::{Error, Result};
use crate::weights::Weight;

pub(super) fn gather(ids: View, table: &Weight, mut out: Block) -> Result<()> {
    let (stored, count) = (table.stored()?, table.dims()[0]);
    for (row, id) in ids.data.iter().map(|&id| id as usize).enumerate() {
        if id >= count {
            return Err(Error::Shape(format!("there is no row {id} among the {count} of {}", table.name())));
        }
        stored.encoding.decode(stored.bytes(id, 0..out.columns()), out.row(row));
    }
    Ok(())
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
