//! A plan's values as a card's kernels see them.

use super::{Plan, Value};
use crate::ops::Op;

#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub value: Value,
    pub dims: &'a [usize],
}

/// A copy of `rows` runs of `width` elements from `x`. Each side has an offset and a stride.
pub(crate) struct Strip<'a> {
    pub x: Place<'a>,
    pub rows: usize,
    pub width: usize,
    pub to: [usize; 2],
    pub from: [usize; 2],
}

impl Plan {
    pub fn place(&self, value: Value) -> Place<'_> {
        Place { value, dims: &self.shapes[value] }
    }
}

impl<'a> Place<'a> {
    pub fn width(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub fn rows(&self) -> usize {
        self.dims.iter().rev().skip(1).product()
    }

    pub fn len(&self) -> usize {
        self.dims.iter().product()
    }

    /// How many of its rows each of an operand's serves, or 0 if there is none.
    pub fn run_of(&self, operand: Option<Place>) -> usize {
        operand.map_or(0, |operand| self.rows() / operand.rows())
    }

    /// The copies that make this the result of joining or narrowing.
    pub fn strips(&self, op: &Op<Place<'a>>) -> Vec<Strip<'a>> {
        match *op {
            Op::Concat { first, second, axis } => {
                let (rows, [left, right]) =
                    (self.dims[..axis].iter().product(), [first, second].map(|x| x.dims[axis..].iter().product()));
                [(first, 0, left), (second, left, right)]
                    .map(|(x, offset, width)| Strip { x, rows, width, to: [offset, left + right], from: [0, width] })
                    .into()
            }
            Op::Narrow { x, ref range } => {
                let step: usize = x.dims[2..].iter().product();
                let width = range.len() * step;
                vec![Strip { x, rows: x.dims[0], width, to: [0, width], from: [range.start * step, x.dims[1] * step] }]
            }
            _ => Vec::new(),
        }
    }
}
