//! A network as a flat list of operations, with the lifetime of every value.
//!
//! Running a network on [`Traced`] values records a [`Plan`] without reading a weight. A [`Device`]
//! turns the plan into a [`Session`], which is run once per step.

mod layout;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod place;
mod split;
mod surface;
mod trace;
mod workload;

use std::ops::RangeInclusive;

pub(crate) use layout::Layout;
#[cfg(any(feature = "cuda", feature = "wgpu"))]
pub(crate) use place::{Place, Strip};
pub(crate) use surface::{Patch, Surface};
#[cfg(test)]
pub(crate) use trace::Traced;
pub(crate) use trace::Tracer;
pub(crate) use workload::{Phase, Recorder, Variant, Workload};

use crate::error::{Error, Result};
use crate::ops::{Array, Op};
use crate::weights::Weight;

/// An index into [`Plan::shapes`].
pub(crate) type Value = usize;

/// The parts of a model that are placed apart, by stable-diffusion.cpp's names.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    strum::Display,
    strum::EnumString,
    strum::EnumIter,
)]
pub(crate) enum Module {
    #[default]
    #[strum(to_string = "diffusion", serialize = "unet", serialize = "dit", serialize = "model")]
    Denoiser,
    #[strum(to_string = "te", serialize = "clip", serialize = "llm", serialize = "t5xxl")]
    Text,
    #[strum(to_string = "vae")]
    Vae,
    #[strum(to_string = "controlnet")]
    ControlNet,
}

#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub module: Module,
    pub op: Op<Value>,
    pub result: Value,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    /// That of its nodes, but for a ControlNet's.
    pub module: Module,
    pub shapes: Vec<Vec<usize>>,
    /// Inputs that hold for the whole session.
    pub constants: Vec<(Value, Array)>,
    /// Inputs given anew for each step.
    pub inputs: Vec<Value>,
    /// What depends on constants alone, such as a prompt's keys and values. It runs once.
    pub setup: Vec<Node>,
    pub step: Vec<Node>,
    pub outputs: Vec<Value>,
    /// With trained weights, its values are known to pass what f16 can hold.
    pub overflows_f16: bool,
}

impl Plan {
    /// The number of elements in a value.
    pub fn len(&self, value: Value) -> usize {
        self.shapes[value].iter().product()
    }

    /// The weights in the order of their use. One that is used twice comes twice.
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.setup.iter().chain(&self.step).flat_map(|node| node.op.weights())
    }

    /// The length of each value that comes from the host or goes to it.
    pub fn crossing(&self) -> impl Iterator<Item = usize> {
        self.constants
            .iter()
            .map(|constant| &constant.0)
            .chain(&self.inputs)
            .chain(&self.outputs)
            .map(|&value| self.len(value))
    }

    pub fn check_input(&self, value: Value, array: &Array) -> Result<()> {
        let problem = || Error::Shape(format!("an input is {:?}, not {:?}", array.dims, self.shapes[value]));
        if array.dims == self.shapes[value] { Ok(()) } else { Err(problem()) }
    }

    /// For each value, the nodes during which it must be kept, counting through `setup` and then `step`.
    pub fn lifetimes(&self) -> Vec<RangeInclusive<usize>> {
        let (first_step, end) = (self.setup.len(), self.setup.len() + self.step.len());
        let mut lives = vec![0..=0; self.shapes.len()];
        for &input in &self.inputs {
            lives[input] = first_step..=first_step;
        }
        let mut per_step = vec![false; self.shapes.len()];
        self.inputs.iter().copied().chain(self.step.iter().map(|node| node.result)).for_each(|v| per_step[v] = true);
        for (time, node) in self.setup.iter().chain(&self.step).enumerate() {
            lives[node.result] = time..=time;
            for &operand in node.op.operands() {
                // What the steps read from the setup has to survive each of them.
                let until = if time >= first_step && !per_step[operand] { end } else { time };
                lives[operand] = *lives[operand].start()..=until;
            }
        }
        for &output in &self.outputs {
            lives[output] = *lives[output].start()..=end;
        }
        lives
    }
}

/// Something that runs plans.
pub(crate) trait Device {
    /// Is told all that it will be asked to run, and fails if that cannot be done.
    fn expect(&self, _workload: Workload) -> Result<()> {
        Ok(())
    }

    /// The [`Variant::tile`] that fits now. If it changes under the VAE's session, that gives [`Error::Interrupted`].
    fn tile(&self) -> Option<u32> {
        None
    }

    /// Allocates the plan's memory and runs its setup.
    fn start(&self, plan: Plan) -> Result<Box<dyn Session + '_>>;

    /// Runs a plan that has no inputs but its constants, and one output.
    fn evaluate(&self, plan: Plan) -> Result<Array> {
        self.start(plan)?.run_one(&[])
    }
}

/// What one step reads, and where its output goes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Io<'a> {
    /// In the order in which they were traced.
    pub inputs: &'a [&'a Array],
    /// A surface that is its one input, and one that its output is drawn on in place of being returned.
    pub from: Option<&'a Patch<'a>>,
    pub to: Option<&'a Patch<'a>>,
}

/// A plan with its memory.
pub(crate) trait Session {
    fn step(&mut self, io: Io) -> Result<Vec<Array>>;

    fn run(&mut self, inputs: &[&Array]) -> Result<Vec<Array>> {
        self.step(Io { inputs, ..Io::default() })
    }

    /// [`Session::run`] for a plan with one output.
    fn run_one(&mut self, inputs: &[&Array]) -> Result<Array> {
        Ok(self.run(inputs)?.swap_remove(0))
    }
}
