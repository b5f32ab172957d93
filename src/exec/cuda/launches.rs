//! From an operation to the launches that compute it. The choice of kernel depends on the card and the shapes
//! alone, never on timing, so a seed gives the same bytes on every run.

use std::sync::Arc;

use super::driver::{Launch, Stream};
use super::kernels::{ATTENTION, ELEMENTWISE, NORM, PRODUCT, Params, Precision, float};
use super::weights::{Matrix, Weights, address};
use crate::error::Result;
use crate::ops::{Activation, Conv, Finish, GroupNorm, Heads, Op, Pairing};
use crate::weights::Weight;

/// The f32s that one operation may use for its partial sums.
pub(super) const SCRATCH: usize = 4 << 20;
/// The head sizes that `attention.cu` has kernels for.
const HEAD_ROOMS: [usize; 5] = [48, 64, 80, 128, 160];

/// An operand on the card.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub address: u64,
    pub dims: &'a [usize],
}

impl Place<'_> {
    pub fn width(&self) -> usize {
        self.dims[self.dims.len() - 1]
    }

    pub fn rows(&self) -> usize {
        self.dims.iter().rev().skip(1).product()
    }

    /// The threads that it takes to cover it, at eight values of a row each.
    fn eights(&self) -> usize {
        self.rows() * self.width().div_ceil(8)
    }
}

fn address_of(place: Option<Place>) -> u64 {
    place.map_or(0, |place| place.address)
}

/// How many of `out`'s rows each of the operand's serves.
fn run(place: Option<Place>, out: Place) -> usize {
    place.map_or(1, |place| out.rows() / place.rows())
}

/// As `Activation` in `common.cuh`.
fn activation(activation: Option<Activation>) -> usize {
    match activation {
        None => 0,
        Some(Activation::Silu) => 1,
        Some(Activation::Gelu) => 2,
        Some(Activation::QuickGelu) => 3,
        Some(Activation::GeluTanh) => 4,
        Some(Activation::Relu) => 5,
    }
}

/// `Finish` in `common.cuh`, with which several parameter structs begin.
fn finishing(out: Place, bias: u64, finish: &Finish<Place>) -> Params {
    let pointers = Params::default().wide(&[out.address, bias, address_of(finish.gate), address_of(finish.addend)]);
    pointers.narrow(&[run(finish.gate, out), run(finish.addend, out), activation(finish.activation), out.width()])
}

/// `name` is `elementwise`, or `from_host` or `to_host`, for which `x` or `out` is f32.
pub(super) fn elementwise(name: &str, precision: Precision, x: u64, finish: &Finish<Place>, out: Place) -> Launch {
    finishing(out, 0, finish).wide(&[x]).narrow(&[out.rows()]).spread(ELEMENTWISE, name, precision, out.eights(), 1)
}

pub(super) struct Launches<'a> {
    pub stream: &'a Stream,
    pub weights: &'a mut Weights,
    pub precision: Precision,
    /// The address of [`SCRATCH`].
    pub scratch: u64,
    /// The weights that the launches point into.
    pub kept: Vec<Arc<Matrix>>,
}

impl Launches<'_> {
    pub fn of(&mut self, op: Op<Place>, out: Place) -> Result<Vec<Launch>> {
        let precision = self.precision;
        Ok(match op {
            Op::Linear { x, layer, finish } => {
                self.product(x, (&layer.weight, layer.bias.as_ref()), None, &finish, out)?
            }
            Op::Conv { x, layer, finish } => {
                self.product(x, (&layer.weight, layer.bias.as_ref()), Some(&layer), &finish, out)?
            }
            Op::Attention { queries, keys, values, bias, heads } => {
                vec![self.attention([queries, keys, values], bias, heads, out)]
            }
            Op::GroupNorm { x, layer, activation } => self.group_norm(x, &layer, activation, out)?,
            Op::Norm { x, layer, modulation } => {
                let (scale, shift) = modulation.map(|by| (by.scale, by.shift)).unzip();
                let (runs, weight, bias) = (
                    x.rows() * x.width() / layer.width,
                    self.vector(layer.weight.as_ref())?,
                    self.vector(layer.bias.as_ref())?,
                );
                let params = Params::default().wide(&[
                    out.address,
                    x.address,
                    address_of(scale),
                    address_of(shift),
                    weight,
                    bias,
                ]);
                let sizes =
                    [runs, layer.width, layer.centred.into(), run(scale, out), run(shift, out), float(layer.eps)];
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
                let params = Params::default().wide(&[out.address, x.address, turns.address]).narrow(&sizes);
                vec![params.spread(ELEMENTWISE, "rope", precision, x.rows() * x.width() / 2, 1)]
            }
            Op::Elementwise { x, finish } => vec![elementwise("elementwise", precision, x.address, &finish, out)],
            Op::Concat { first, second, axis } => {
                let (rows, [left, right]) = (
                    out.dims[..axis].iter().product(),
                    [first, second].map(|x| x.dims[axis..].iter().product::<usize>()),
                );
                let part = |x: Place, offset, width| {
                    self.copy((out.address, offset, left + right), (x.address, 0, width), rows, width)
                };
                vec![part(first, 0, left), part(second, left, right)]
            }
            Op::Narrow { x, range } => {
                let step: usize = x.dims[2..].iter().product();
                let width = range.len() * step;
                vec![self.copy(
                    (out.address, 0, width),
                    (x.address, range.start * step, x.dims[1] * step),
                    x.dims[0],
                    width,
                )]
            }
        })
    }

    fn weight(&mut self, weight: &Weight) -> Result<Arc<Matrix>> {
        self.weights.get(self.stream, weight, self.precision).inspect(|matrix| self.kept.push(matrix.clone()))
    }

    fn vector(&mut self, weight: Option<&Weight>) -> Result<u64> {
        weight.map_or(Ok(0), |weight| Ok(self.weight(weight)?.data.address))
    }

    /// Each side is an address, an offset and a stride, the last two in values.
    fn copy(&self, to: (u64, usize, usize), from: (u64, usize, usize), rows: usize, width: usize) -> Launch {
        let starts = [to, from].map(|side| side.0 + (side.1 * self.precision.bytes()) as u64);
        let params = Params::default().wide(&starts).wide(&[rows, width, to.2, from.2].map(|count| count as u64));
        params.spread(ELEMENTWISE, "copy", self.precision, rows * width.div_ceil(8), 1)
    }

    fn product(
        &mut self,
        x: Place,
        (weight, bias): (&Weight, Option<&Weight>),
        conv: Option<&Conv>,
        finish: &Finish<Place>,
        out: Place,
    ) -> Result<Vec<Launch>> {
        let (matrix, card, exact) = (self.weight(weight)?, &self.stream.context, self.precision == Precision::F32);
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

        let (encoding, scales, scale_step) =
            matrix.packed.as_ref().map_or((1, 0, 0), |packed| (packed.0, address(&packed.1), packed.2));
        // A linear layer is a 1×1 convolution of pictures of one pixel.
        let geometry = conv.map_or([1, 1, 1, 1, 1, 0, 0], |conv| {
            [x.dims[1], x.dims[2], out.dims[1], out.dims[2], conv.stride, conv.lead, conv.upsample.into()]
        });
        let params =
            finishing(out, self.vector(bias)?, finish).wide(&[x.address, matrix.data.address, scales, self.scratch]);
        let params = params.narrow(&[&[rows, x.width(), taps, splits, encoding, scale_step][..], &geometry].concat());
        let name = if matrix.packed.is_some() && !exact {
            format!("product_packed_{side}")
        } else {
            format!("product_{side}")
        };
        let mut launches = vec![params.clone().launch(
            PRODUCT,
            &name,
            self.precision,
            [tiles(side)[0], tiles(side)[1], splits],
            2 * side as u32,
        )];
        launches.extend((splits > 1).then(|| params.spread(PRODUCT, "reduce", self.precision, out.eights(), 1)));
        Ok(launches)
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
        let params =
            Params::default().wide(&[out.address, q.address, k.address, v.address, address_of(bias)]).narrow(&sizes);
        let room = HEAD_ROOMS.into_iter().find(|&room| room >= size).unwrap_or(128);
        let (name, queries, slices) = match self.precision {
            Precision::F32 => ("attention".into(), 4, 1),
            _ => (format!("attention_{room}"), 64, size.div_ceil(room)),
        };
        params.launch(ATTENTION, &name, self.precision, [sizes[0].div_ceil(queries), batch * heads.count, slices], 128)
    }

    fn group_norm(&mut self, x: Place, layer: &GroupNorm, then: Option<Activation>, out: Place) -> Result<Vec<Launch>> {
        let (batch, channels) = (x.dims[0], x.width());
        let (pixels, eights, table) = (x.rows() / batch, channels.div_ceil(8), 2 * batch * channels);
        // Enough parts to fill the card, each of at least eight pixels.
        let parts = (512 * self.stream.context.processors / eights)
            .min(pixels / 8)
            .min((SCRATCH / table).saturating_sub(1))
            .max(1);
        let pointers = [
            out.address,
            x.address,
            self.vector(Some(&layer.weight))?,
            self.vector(Some(&layer.bias))?,
            self.scratch + 4 * table as u64,
            self.scratch,
        ];
        let params = Params::default().wide(&pointers).narrow(&[
            pixels,
            channels,
            layer.groups,
            parts,
            activation(then),
            float(layer.eps),
        ]);
        let passes =
            [("group_moments", parts * eights), ("group_affine", 256 * layer.groups), ("group_apply", pixels * eights)];
        Ok(passes.map(|(name, threads)| params.clone().spread(NORM, name, self.precision, threads, batch)).into())
    }
}
