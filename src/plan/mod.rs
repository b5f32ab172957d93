//! A network as a flat list of operations, with the lifetime of every value.
//!
//! Running a network on [`Traced`] values records a [`Plan`] without reading a weight. A [`Device`]
//! turns the plan into a [`Session`], which is run once per step.

mod layout;
mod trace;

use std::ops::RangeInclusive;

pub(crate) use layout::Layout;
#[cfg(test)]
pub(crate) use trace::Traced;
pub(crate) use trace::Tracer;

use crate::error::{Error, Result};
use crate::ops::{Array, Op};

/// An index into [`Plan::shapes`].
pub(crate) type Value = usize;

#[derive(Debug)]
pub(crate) struct Node {
    pub op: Op<Value>,
    pub result: Value,
}

#[derive(Debug, Default)]
pub(crate) struct Plan {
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
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "the CPU has only f32"))]
    pub overflows_f16: bool,
}

impl Plan {
    /// The number of elements in a value.
    pub fn len(&self, value: Value) -> usize {
        self.shapes[value].iter().product()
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
    /// Whether the plan's working memory is to be had now.
    fn fits(&self, plan: &Plan) -> bool;

    /// Allocates the plan's memory and runs its setup.
    fn start(&self, plan: Plan) -> Result<Box<dyn Session + '_>>;

    /// Runs a plan that has no inputs but its constants, and one output.
    fn evaluate(&self, plan: Plan) -> Result<Array> {
        self.start(plan)?.run_one(&[])
    }
}

/// A plan with its memory.
pub(crate) trait Session {
    /// Runs one step, on inputs in the order in which they were traced.
    fn run(&mut self, inputs: &[&Array]) -> Result<Vec<Array>>;

    /// [`Session::run`] for a plan with one output.
    fn run_one(&mut self, inputs: &[&Array]) -> Result<Array> {
        Ok(self.run(inputs)?.swap_remove(0))
    }
}
