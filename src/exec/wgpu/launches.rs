//! From an operation to its dispatches. The choice of kernel depends on the device and the shapes alone, never on
//! timing, so a seed gives the same bytes on every run.

use std::ops::Range;

use super::arena::Arena;
use super::dispatch::{Dispatch, Launch, Operand, Part};
use super::kernels::Kernel;
use super::{Buffer, Wgpu};
use crate::error::{Error, Result};
use crate::exec::gpu::{Effort, Matrix, Precision, Preparation, Weights, float};
use crate::ops::{Activation, Conv, Finish, GroupNorm, Heads, Op, Pairing};
use crate::plan::{Node, Place, Plan, Strip};

/// About the groups that it takes to keep a large card busy.
const BUSY: usize = 192;

/// The operands in their order, with those not given absent.
pub(super) fn operands<'a, const N: usize>(given: [(usize, Operand<'a>); N]) -> [Operand<'a>; 8] {
    let mut all: [Operand; 8] = Default::default();
    given.into_iter().for_each(|(slot, operand)| all[slot] = operand);
    all
}

/// Groups of 256, where a unit has `threads`.
pub(super) fn spread<'a>(threads: usize) -> Box<dyn Fn(usize) -> usize + 'a> {
    Box::new(move |units| (units * threads).div_ceil(256))
}

fn scales(matrix: &Matrix<Buffer>) -> (Operand<'_>, usize) {
    matrix.scales.as_ref().map_or((Operand::Absent, 0), |(span, count)| (Some(span).into(), *count))
}

pub(super) fn prepare(gpu: &Wgpu, job: &Preparation<Buffer>) -> Result<Vec<Launch>> {
    let Preparation { from, to, channels, taps, lora } = job;
    let ((scales, scale_count), rank, row) =
        (scales(from), lora.as_ref().map_or(0, |lora| lora.2), taps * channels.next_multiple_of(8));
    let [up, down] = [lora.as_ref().map(|lora| &lora.0), lora.as_ref().map(|lora| &lora.1)].map(Operand::from);
    let dispatch = Dispatch {
        kernel: Kernel { encoding: from.encoding.number(), ..Kernel::new("prepare", Precision::F32, 1) },
        sizes: vec![*channels, *taps, scale_count, rank, to.encoding.number()],
        operands: operands([(0, Some(&to.data).into()), (1, up), (2, down), (4, Some(&from.data).into()), (6, scales)]),
        units: from.rows.len(),
        groups: spread(row / 2),
        cost: (from.rows.len() * row) as f64 * Effort::MOVE * (1.0 + rank as f64 / 4.0),
    };
    dispatch.launches(gpu, None)
}

pub(super) struct Launches<'a> {
    pub gpu: &'a Wgpu,
    pub arena: &'a Arena,
    pub weights: &'a Weights<'a, Buffer>,
}

impl<'a> Launches<'a> {
    pub fn of(&self, plan: &'a Plan, node: &Node) -> Result<Vec<Launch>> {
        let (op, out) = (node.op.map(|&value| plan.place(value)), plan.place(node.result));
        let dispatches = match op {
            Op::Linear { x, finish, .. } => self.product(x, None, &finish, out)?,
            Op::Conv { x, layer, finish } => self.product(x, Some(layer), &finish, out)?,
            Op::Attention { queries, keys, values, bias, heads } => {
                vec![self.attention([queries, keys, values], bias, heads, out)]
            }
            Op::GroupNorm { x, layer, activation } => self.group_norm(x, &layer, activation, out),
            Op::Norm { x, layer, modulation } => {
                let ((scale, shift), width, [weight, bias]) =
                    (modulation.map(|by| (by.scale, by.shift)).unzip(), layer.width, &self.weights.vectors);
                let given = [
                    (0, self.runs(out, width)),
                    (1, self.runs(x, width)),
                    (2, self.spread(scale, out)),
                    (3, self.spread(shift, out)),
                ];
                let mut operands = operands(given);
                (operands[5], operands[6]) = (weight.as_ref().into(), bias.as_ref().into());
                let flags = [layer.centred, weight.is_some(), bias.is_some()].map(usize::from);
                let sizes = [&[width], &flags[..], &[out.run_of(scale), out.run_of(shift), float(layer.eps)]].concat();
                vec![Dispatch {
                    units: out.len() / width,
                    groups: Box::new(|units| units),
                    ..self.moving("norm", width, sizes, operands, out)
                }]
            }
            Op::Rope { x, turns, pairing } => {
                let sizes = vec![turns.rows(), x.width(), turns.width(), (pairing == Pairing::Halves).into()];
                let all = self.value(turns, move |_| 0..turns.len());
                let operands = operands([(0, self.runs(out, out.width())), (1, self.runs(x, x.width())), (2, all)]);
                vec![Dispatch { groups: spread(x.width() / 2), ..self.moving("rope", 1, sizes, operands, out) }]
            }
            Op::Elementwise { x, finish } => {
                let (sizes, mut operands) = self.finishing(&finish, out);
                operands[1] = self.runs(x, x.width());
                vec![self.moving("elementwise", out.width(), sizes, operands, out)]
            }
            Op::Concat { .. } | Op::Narrow { .. } => {
                let copy = |strip: Strip<'a>| {
                    let (width, fours) = (strip.width, strip.width.div_ceil(4));
                    let touched = |place, [offset, stride]: [usize; 2]| {
                        let at = move |unit: usize| offset + unit / fours * stride + unit % fours * 4;
                        self.value(place, move |units| at(units.start)..(at(units.end - 1) + 4).min(place.len()))
                    };
                    let sizes = [&[width], &strip.to[..], &strip.from].concat();
                    let (alignment, operands) = (
                        sizes.iter().fold(0, |all, size| all | size),
                        operands([(0, touched(out, strip.to)), (1, touched(strip.x, strip.from))]),
                    );
                    Dispatch {
                        units: strip.rows * fours,
                        groups: spread(1),
                        ..self.moving("copy", alignment, sizes, operands, strip.x)
                    }
                };
                out.strips(&op).into_iter().map(copy).collect()
            }
        };
        let launches = dispatches.iter().map(|dispatch| dispatch.launches(self.gpu, Some(self.arena)));
        Ok(launches.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    pub fn value(&self, place: Place, touched: impl Fn(&Range<usize>) -> Range<usize> + 'a) -> Operand<'a> {
        Operand::Value(self.arena.store(place.value), Box::new(move |units| Some(touched(units).into())))
    }

    /// An operand with `len` elements for each unit.
    pub fn runs(&self, place: Place, len: usize) -> Operand<'a> {
        self.value(place, move |units| units.start * len..units.end * len)
    }

    /// An operand each of whose rows serves a run of `out`'s, which are the units.
    fn spread(&self, place: Option<Place>, out: Place) -> Operand<'a> {
        let (run, width) = (out.run_of(place), out.width());
        place.map_or(Operand::Absent, |place| {
            self.value(place, move |rows| rows.start / run * width..rows.end.div_ceil(run) * width)
        })
    }

    /// A kernel that mostly moves values. Its units are `out`'s rows, with a thread for each four values.
    fn moving(
        &self,
        entry: &'static str,
        width: usize,
        sizes: Vec<usize>,
        operands: [Operand<'a>; 8],
        out: Place,
    ) -> Dispatch<'a> {
        let kernel = Kernel::new(entry, self.arena.precision, width);
        Dispatch {
            kernel,
            sizes,
            operands,
            units: out.rows(),
            groups: spread(out.width().div_ceil(4)),
            cost: out.len() as f64 * Effort::MOVE,
        }
    }

    /// What `finish.wgsl` reads.
    fn finishing(&self, finish: &Finish<Place>, out: Place) -> (Vec<usize>, [Operand<'a>; 8]) {
        let bias = self.weights.vectors[1].as_ref();
        let sizes = vec![
            out.width(),
            Activation::number(finish.activation),
            out.run_of(finish.gate),
            out.run_of(finish.addend),
            bias.is_some().into(),
        ];
        (
            sizes,
            operands([
                (0, self.runs(out, out.width())),
                (2, self.spread(finish.gate, out)),
                (3, self.spread(finish.addend, out)),
                (5, bias.into()),
            ]),
        )
    }

    fn product(
        &self,
        x: Place<'a>,
        conv: Option<Conv>,
        finish: &Finish<Place>,
        out: Place<'a>,
    ) -> Result<Vec<Dispatch<'a>>> {
        let matrix = self.weights.matrix.ok_or_else(|| Error::Shape("a product has no matrix".into()))?;
        let (abilities, rows, columns) = (&self.gpu.abilities, out.rows(), matrix.rows.len());
        let (depth, busy) = (x.width() * if conv.is_some() { 9 } else { 1 }, if abilities.software { 4 } else { BUSY });
        let tiles = |side: usize| rows.div_ceil(side) * columns.div_ceil(side);
        // The large tile reads half as much, if there are enough to go round and they are not mostly padding.
        let side = if 2 * tiles(128) >= busy && 4 * tiles(128) <= tiles(64) * 5 / 4 { 128 } else { 64 };
        let splits = (busy / tiles(side))
            .min(depth / 256)
            .min(abilities.scratch() / (4 * rows * columns.next_multiple_of(4)))
            .max(1);
        let unrolls = conv.as_ref().is_some_and(|conv| conv.wraps[0])
            && x.len() * self.arena.precision.bytes() > abilities.binding;
        let geometry = conv.as_ref().map_or([0; 9], |conv| {
            let wraps = [usize::from(conv.wraps[0]) + usize::from(unrolls), conv.wraps[1].into()];
            [
                x.dims[1],
                x.dims[2],
                out.dims[1],
                out.dims[2],
                conv.stride,
                conv.lead,
                conv.upsample.into(),
                wraps[0],
                wraps[1],
            ]
        });
        let dispatch = |entry| {
            let ((mut sizes, mut operands), (scales, scale_count)) = (self.finishing(finish, out), scales(matrix));
            sizes.extend([matrix.rows.start, columns, x.width(), splits, scale_count].iter().chain(&geometry));
            (operands[4], operands[6], operands[7]) = (Some(&matrix.data).into(), scales, (&self.arena.scratch).into());
            Dispatch {
                cost: (rows * columns * splits) as f64 * Effort::MOVE,
                groups: spread(columns.div_ceil(4)),
                ..self.moving(entry, out.width(), sizes, operands, out)
            }
        };
        let mut product = dispatch("product");
        product.kernel =
            Kernel { encoding: matrix.encoding.number(), conv: conv.is_some(), size: side, ..product.kernel };
        product.kernel.wide[1] = x.width().is_multiple_of(4);
        product.operands[1] = conv.map_or_else(|| self.runs(x, x.width()), |conv| self.seen(x, conv, unrolls, out));
        product.groups = Box::new(move |rows| rows.div_ceil(side) * columns.div_ceil(side) * splits);
        product.cost = 2.0 * (tiles(side) * side * side) as f64 * depth as f64;
        Ok(std::iter::once(product).chain((splits > 1).then(|| dispatch("reduce"))).collect())
    }

    /// The lines of `x` that some pixels of a convolution's result see. If it `unrolls`, they may pass the picture's edges.
    fn seen(&self, x: Place<'a>, conv: Conv, unrolls: bool, out: Place<'a>) -> Operand<'a> {
        let (height, line) = (x.dims[1] as isize, (x.dims[2] * x.dims[3]) as isize);
        let touched = move |rows: &Range<usize>| {
            let [first, last] = [rows.start, rows.end - 1].map(|row| row / out.dims[2]);
            let [top, bottom] = [first, last].map(|y| (y / out.dims[1]) as isize * height);
            let tap = |y: usize, tap: usize| {
                ((y % out.dims[1] * conv.stride + tap) as isize - conv.lead as isize) >> usize::from(conv.upsample)
            };
            let lines = match (unrolls, conv.wraps[0]) {
                (true, _) if top != bottom => return None,
                (true, _) => tap(first, 0)..tap(last, 2) + 1,
                (false, true) => 0..height,
                (false, false) => tap(first, 0).max(0)..height.min(tap(last, 2) + 1),
            };
            Some(Part {
                range: (top + lines.start) * line..(bottom + lines.end) * line,
                ring: unrolls.then(|| top * line..(top + height) * line),
            })
        };
        Operand::Value(self.arena.store(x.value), Box::new(touched))
    }

    fn attention(&self, [q, k, v]: [Place; 3], bias: Option<Place>, heads: Heads, out: Place) -> Dispatch<'a> {
        let (batch, size, width, key_width) = (q.dims[0], q.width() / heads.count, q.width(), k.width());
        let (queries, keys) = (q.rows() / batch, k.rows() / batch);
        let (blocks, slices) = (queries.div_ceil(64), size.div_ceil(160));
        let per_picture = heads.count * blocks;
        // The rows of a `[groups][queries]` matrix, where a group has `span` units and these repeat its queries.
        let rows = move |units: &Range<usize>, span: usize| {
            let [first, last] = [units.start, units.end - 1];
            let within = if first / blocks == last / blocks {
                first % blocks * 64..queries.min(last % blocks * 64 + 64)
            } else {
                0..queries
            };
            first / span * queries + within.start..last / span * queries + within.end
        };
        let scaled = |rows: Range<usize>, width: usize| rows.start * width..rows.end * width;
        let by_query = |place| self.value(place, move |units| scaled(rows(units, per_picture), width));
        let by_key = |place| {
            self.value(place, move |units| {
                scaled(units.start / per_picture..units.end.div_ceil(per_picture), keys * key_width)
            })
        };
        let of_bias = move |units: &Range<usize>| match units.start / per_picture * per_picture {
            start if units.end - start <= per_picture => {
                scaled(rows(&(units.start - start..units.end - start), blocks), keys)
            }
            _ => 0..heads.count * queries * keys,
        };
        let biases = bias.map_or(Operand::Absent, |bias| self.value(bias, of_bias));
        Dispatch {
            kernel: Kernel { size: size.div_ceil(32 * slices), ..Kernel::new("attention", self.arena.precision, size) },
            sizes: vec![
                queries,
                keys,
                heads.count,
                key_width / size,
                size,
                heads.causal.into(),
                bias.is_some().into(),
                float(heads.scale(size)),
            ],
            operands: operands([(0, by_query(out)), (1, by_query(q)), (2, by_key(k)), (3, by_key(v)), (4, biases)]),
            units: batch * per_picture,
            groups: Box::new(move |units| units * slices),
            cost: (batch * per_picture * 64) as f64 * (4 * keys * size * (1 + slices)) as f64,
        }
    }

    fn group_norm(&self, x: Place, layer: &GroupNorm, then: Option<Activation>, out: Place) -> Vec<Dispatch<'a>> {
        let (batch, channels) = (x.dims[0], x.width());
        let (pixels, tables) =
            (x.rows() / batch, self.gpu.abilities.scratch() / (8 * batch * channels.next_multiple_of(4)));
        // Enough parts to fill the card, each of at least eight pixels.
        let run =
            pixels.div_ceil((256 * BUSY / channels.div_ceil(4)).min(pixels / 8).min(tables.saturating_sub(1)).max(1));
        let (parts, [weight, bias]) = (pixels.div_ceil(run), &self.weights.vectors);
        let pass = |entry, x, result| {
            let sizes = vec![batch, pixels, channels, layer.groups, run, Activation::number(then), float(layer.eps)];
            let given = [
                (0, result),
                (1, x),
                (5, weight.as_ref().into()),
                (6, bias.as_ref().into()),
                (7, (&self.arena.scratch).into()),
            ];
            self.moving(entry, channels, sizes, operands(given), out)
        };
        let start = move |part: usize| (part / parts * pixels + part % parts * run) * channels;
        let cost = (batch * parts * channels) as f64 * Effort::MOVE;
        vec![
            Dispatch {
                units: batch * parts,
                ..pass(
                    "group_moments",
                    self.value(x, move |units| start(units.start)..start(units.end)),
                    Operand::Absent,
                )
            },
            Dispatch {
                units: batch * layer.groups,
                groups: Box::new(|units| units),
                cost,
                ..pass("group_affine", Operand::Absent, Operand::Absent)
            },
            pass("group_apply", self.runs(x, channels), self.runs(out, channels)),
        ]
    }
}
