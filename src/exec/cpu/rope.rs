//! Rotary position embeddings. The loops are plain, and the compiler vectorises them.

use super::memory::{Block, View};
use super::simd::{Simd, vectorised};
use super::workers::Workers;
use crate::error::Result;
use crate::ops::Pairing;

pub(super) fn rope<S: Simd>(
    s: S,
    workers: &mut Workers,
    x: View,
    turns: View,
    pairing: Pairing,
    out: Block,
) -> Result<()> {
    let (size, half) = (turns.width(), turns.width() / 2);
    let turn = |[a, b]: [f32; 2], (cos, sin): (&f32, &f32)| [a * cos - b * sin, a * sin + b * cos];
    workers.run_rows(out, |rows, mut part| {
        vectorised!(s, {
            for (index, row) in rows.enumerate() {
                let (cosines, sines) = turns.row(row % turns.rows()).split_at(half);
                for (from, to) in x.row(row).chunks(size).zip(part.row(index).chunks_mut(size)) {
                    let angles = cosines.iter().zip(sines);
                    if pairing == Pairing::Neighbours {
                        for ((to, from), angle) in to.as_chunks_mut().0.iter_mut().zip(from.as_chunks().0).zip(angles) {
                            *to = turn(*from, angle);
                        }
                    } else {
                        let (low, high) = to.split_at_mut(half);
                        for (i, ((low, high), angle)) in low.iter_mut().zip(high).zip(angles).enumerate() {
                            [*low, *high] = turn([from[i], from[half + i]], angle);
                        }
                    }
                }
            }
        });
    })
}
