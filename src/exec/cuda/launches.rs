//! From an operation to the launches that compute it. The choice of kernel depends on the card and the shapes
//! alone, never on timing, so a seed gives the same bytes on every run.

use super::arena::{Arena, is_packed};
use super::context::Context;
use super::driver::{Buffer, Launch};
use super::kernels::{ATTENTION, ELEMENTWISE, NORM, PREPARE, PRODUCT, Params};
use crate::error::{Error, Result};
use crate::exec::gpu::{Effort, Matrix, Precision, Preparation, Span, Weights, float};
use crate::ops::{Activation, Conv, Finish, GroupNorm, Heads, Op, Pairing};
use crate::plan::{Node, Place, Plan, Strip};

/// The f32s that one operation may use for its partial sums.
pub(super) const SCRATCH: usize = 4 << 20;
/// The head sizes that `attention.cu` has kernels for.
const HEAD_ROOMS: [usize; 5] = [48, 64, 80, 128, 160];

/// The threads that it takes to cover a value, at eight of a row each.
fn eights(place: Place) -> usize {
    place.rows() * place.width().div_ceil(8)
}

fn start(span: Option<&Span<Buffer>>) -> u64 {
    span.map_or(0, |span| span.buffer.address + span.bytes.start as u64)
}

/// The address of a matrix's scales, and the step between two rows'.
fn scales(matrix: &Matrix<Buffer>) -> (u64, usize) {
    matrix.scales.as_ref().map_or((0, 0), |(span, count)| (start(Some(span)), usize::from(*count > 1)))
}

/// `name` is `from_host` or `to_host`, for which the first or the second address is of f32.
pub(super) fn convert(name: &str, precision: Precision, [from, to]: [u64; 2], place: Place) -> Launch {
    let finish = Params::default().wide(&[to, 0, 0, 0]).narrow(&[0, 0, 0, place.width()]);
    finish.wide(&[from]).narrow(&[place.rows()]).spread(ELEMENTWISE, name, precision, eights(place), 1)
}

/// See `prepare.cu`.
pub(super) fn prepare(
    Preparation { from, to, channels, taps, lora }: &Preparation<Buffer>,
    precision: Precision,
) -> Launch {
    let ((scales, scale_step), rows) = (scales(from), from.rows.len());
    let (up, down, rank) =
        lora.as_ref().map_or((0, 0, 0), |(up, down, rank)| (start(Some(up)), start(Some(down)), *rank));
    let params = Params::default().wide(&[start(Some(&to.data)), start(Some(&from.data)), scales, up, down]);
    let sizes = [rows, *channels, *taps, from.encoding.number(), scale_step, rank];
    params.narrow(&sizes).spread(PREPARE, "prepare", precision, rows * taps * channels.next_multiple_of(8), 1)
}

pub(super) struct Launches<'a> {
    pub card: &'a Context,
    pub arena: &'a Arena,
    pub weights: &'a Weights<'a, Buffer>,
}

impl Launches<'_> {
    pub fn of(&self, plan: &Plan, node: &Node) -> Result<Vec<Launch>> {
        let (op, out, precision) =
            (node.op.map(|&value| plan.place(value)), plan.place(node.result), self.arena.precision);
        Ok(match op {
            Op::Linear { x, finish, .. } => self.product(x, None, &finish, out)?,
            Op::Conv { x, layer, finish } => self.product(x, Some(&layer), &finish, out)?,
            Op::Attention { queries, keys, values, bias, heads } => {
                vec![self.attention([queries, keys, values], bias, heads, out)]
            }
            Op::GroupNorm { x, layer, activation } => self.group_norm(x, &layer, activation, out),
            Op::Norm { x, layer, modulation } => {
                let ((scale, shift), runs) = (modulation.map(|by| (by.scale, by.shift)).unzip(), x.len() / layer.width);
                let sizes = [
                    runs,
                    layer.width,
                    layer.centred.into(),
                    out.run_of(scale).max(1),
                    out.run_of(shift).max(1),
                    float(layer.eps),
                ];
                let params = self.pointers([Some(out), Some(x), scale, shift]).wide(&self.vectors());
                vec![params.narrow(&sizes).spread(NORM, "norm", precision, 32 * runs, 1)]
            }
            Op::Rope { x, turns, pairing } => {
                let sizes = [
                    x.rows(),
                    turns.rows(),
                    x.width() / turns.width(),
                    turns.width(),
                    (pairing == Pairing::Halves).into(),
                ];
                vec![self.pointers([out, x, turns].map(Some)).narrow(&sizes).spread(
                    ELEMENTWISE,
                    "rope",
                    precision,
                    x.len() / 2,
                    1,
                )]
            }
            Op::Elementwise { x, finish } => {
                let params = self.finishing(out, &finish).wide(&[self.arena.address(x)]).narrow(&[out.rows()]);
                vec![params.spread(ELEMENTWISE, "elementwise", precision, eights(out), 1)]
            }
            Op::Concat { .. } | Op::Narrow { .. } => {
                let copy = |Strip { x, rows, width, to, from }| {
                    let starts = [(out, to), (x, from)]
                        .map(|(place, side)| self.arena.address(place) + (side[0] * precision.bytes()) as u64);
                    let params =
                        Params::default().wide(&starts).wide(&[rows, width, to[1], from[1]].map(|count| count as u64));
                    params.spread(ELEMENTWISE, "copy", precision, rows * width.div_ceil(8), 1)
                };
                out.strips(&op).into_iter().map(copy).collect()
            }
        })
    }

    fn address(&self, place: Option<Place>) -> u64 {
        place.map_or(0, |place| self.arena.address(place))
    }

    fn pointers<const N: usize>(&self, places: [Option<Place>; N]) -> Params {
        Params::default().wide(&places.map(|place| self.address(place)))
    }

    fn vectors(&self) -> [u64; 2] {
        self.weights.vectors.each_ref().map(|vector| start(vector.as_ref()))
    }

    /// `Finish` in `common.cuh`, with which several parameter structs begin.
    fn finishing(&self, out: Place, finish: &Finish<Place>) -> Params {
        let pointers = self.pointers([Some(out)]).wide(&[
            self.vectors()[1],
            self.address(finish.gate),
            self.address(finish.addend),
        ]);
        pointers.narrow(&[
            out.run_of(finish.gate),
            out.run_of(finish.addend),
            Activation::number(finish.activation),
            out.width(),
        ])
    }

    /// A launch that may be cut along its grid's first axis.
    fn divisible(&self, launch: Launch, cost: usize) -> Launch {
        let wave = (2 * self.card.processors).div_ceil(launch.grid[1] * launch.grid[2]);
        Launch { effort: Effort { groups: launch.grid[0], wave, cost: cost as f64 }, ..launch }
    }

    fn product(&self, x: Place, conv: Option<&Conv>, finish: &Finish<Place>, out: Place) -> Result<Vec<Launch>> {
        let matrix = self.weights.matrix.ok_or_else(|| Error::Shape("a product has no matrix".into()))?;
        let (card, precision, exact) = (self.card, self.arena.precision, self.arena.precision == Precision::F32);
        let (rows, columns, taps) = (out.rows(), out.width(), if conv.is_some() { 9 } else { 1 });
        let tiles = |side: usize| [rows.div_ceil(side), columns.div_ceil(side)];
        let blocks = |side| tiles(side)[0] * tiles(side)[1];
        // The large tile reads half as much, if there are enough to go round and they are not mostly padding.
        let large = !exact
            && card.shared_bytes >= 48 << 10
            && blocks(128) >= card.processors
            && 4 * blocks(128) <= blocks(64) * 5 / 4;
        let side = if large { 128 } else { 64 };
        // Each split gets at least eight steps of the depth.
        let splits =
            (2 * card.processors / blocks(side)).min(taps * x.width() / 256).min(SCRATCH / (rows * columns)).max(1);

        // A linear layer is a 1×1 convolution of pictures of one pixel.
        let geometry = conv.map_or([1, 1, 1, 1, 1, 0, 0, 0, 0], |conv| {
            let [down, across] = conv.wraps.map(usize::from);
            [x.dims[1], x.dims[2], out.dims[1], out.dims[2], conv.stride, conv.lead, conv.upsample.into(), down, across]
        });
        let (scales, scale_step) = scales(matrix);
        let params = self.finishing(out, finish).wide(&[
            self.arena.address(x),
            start(Some(&matrix.data)),
            scales,
            self.arena.scratch(),
        ]);
        let params = params
            .narrow(&[&[rows, x.width(), taps, splits, matrix.encoding.number(), scale_step][..], &geometry].concat())
            .wide(&[0]);
        let name = format!("product_{}{side}", if is_packed(matrix.encoding) && !exact { "packed_" } else { "" });
        let product =
            params.clone().launch(PRODUCT, &name, precision, [tiles(side)[0], tiles(side)[1], splits], 2 * side as u32);
        let reduce = (splits > 1).then(|| params.spread(PRODUCT, "reduce", precision, eights(out), 1));
        Ok(std::iter::once(self.divisible(product, 2 * blocks(side) * side * side * taps * x.width()))
            .chain(reduce)
            .collect())
    }

    fn attention(&self, [q, k, v]: [Place; 3], bias: Option<Place>, heads: Heads, out: Place) -> Launch {
        let (batch, size) = (q.dims[0], q.width() / heads.count);
        let sizes = [
            q.rows() / batch,
            k.rows() / batch,
            heads.count,
            k.width() / size,
            size,
            heads.causal.into(),
            float(heads.scale(size)),
        ];
        let params = self.pointers([Some(out), Some(q), Some(k), Some(v), bias]).narrow(&sizes).wide(&[0]);
        let room = HEAD_ROOMS.into_iter().find(|&room| room >= size).unwrap_or(128);
        let (name, queries, slices) = match self.arena.precision {
            Precision::F32 => ("attention".into(), 4, 1),
            _ => (format!("attention_{room}"), 64, size.div_ceil(room)),
        };
        let grid = [sizes[0].div_ceil(queries), batch * heads.count, slices];
        self.divisible(
            params.launch(ATTENTION, &name, self.arena.precision, grid, 128),
            2 * (1 + slices) * q.len() * sizes[1],
        )
    }

    fn group_norm(&self, x: Place, layer: &GroupNorm, then: Option<Activation>, out: Place) -> Vec<Launch> {
        let (batch, channels) = (x.dims[0], x.width());
        let (pixels, eights, table) = (x.rows() / batch, channels.div_ceil(8), 2 * batch * channels);
        // Enough parts to fill the card, each of at least eight pixels.
        let parts =
            (512 * self.card.processors / eights).min(pixels / 8).min((SCRATCH / table).saturating_sub(1)).max(1);
        let scratch = self.arena.scratch();
        let pointers =
            self.pointers([out, x].map(Some)).wide(&self.vectors()).wide(&[scratch + 4 * table as u64, scratch]);
        let params =
            pointers.narrow(&[pixels, channels, layer.groups, parts, Activation::number(then), float(layer.eps)]);
        let passes =
            [("group_moments", parts * eights), ("group_affine", 256 * layer.groups), ("group_apply", pixels * eights)];
        passes.map(|(name, threads)| params.clone().spread(NORM, name, self.arena.precision, threads, batch)).into()
    }
}
