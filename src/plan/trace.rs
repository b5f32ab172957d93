//! Recording a plan by running a network on shapes.

use std::cell::RefCell;
use std::rc::Rc;

use super::{Module, Node, Plan, Value};
use crate::error::Result;
use crate::ops::{Array, Op, Ops};

/// Hands out a plan's inputs, and collects what is done with them.
#[derive(Clone, Default)]
pub(crate) struct Tracer(Rc<RefCell<Plan>>, [bool; 2]);

/// A tensor that has a shape and no contents.
#[derive(Clone)]
pub(crate) struct Traced {
    tracer: Tracer,
    value: Value,
    dims: Vec<usize>,
    per_step: bool,
}

impl Tracer {
    pub fn new(module: Module) -> Self {
        Self(Rc::new(RefCell::new(Plan { module, ..Plan::default() })), [false; 2])
    }

    /// For a network whose values may pass what f16 can hold.
    pub fn overflowing(self, overflows_f16: bool) -> Self {
        self.0.borrow_mut().overflows_f16 = overflows_f16;
        self
    }

    /// Makes each convolution wrap around, down and across.
    pub fn wrapping(self, wraps: [bool; 2]) -> Self {
        Self(self.0, wraps)
    }

    /// Books what `trace` does to another module.
    pub fn within<T>(&self, module: Module, trace: impl FnOnce() -> T) -> T {
        let outer = std::mem::replace(&mut self.0.borrow_mut().module, module);
        let result = trace();
        self.0.borrow_mut().module = outer;
        result
    }

    /// An input that each step supplies.
    pub fn input(&self, dims: &[usize]) -> Traced {
        let input = self.value(dims.to_vec(), true);
        self.0.borrow_mut().inputs.push(input.value);
        input
    }

    /// An input that is the same for every step.
    pub fn constant(&self, array: Array) -> Traced {
        let constant = self.value(array.dims.clone(), false);
        self.0.borrow_mut().constants.push((constant.value, array));
        constant
    }

    pub fn finish(self, outputs: &[&Traced]) -> Plan {
        Plan { outputs: outputs.iter().map(|output| output.value).collect(), ..self.0.take() }
    }

    fn value(&self, dims: Vec<usize>, per_step: bool) -> Traced {
        let shapes = &mut self.0.borrow_mut().shapes;
        shapes.push(dims.clone());
        Traced { tracer: self.clone(), value: shapes.len() - 1, dims, per_step }
    }
}

impl Ops for Traced {
    fn dims(&self) -> &[usize] {
        &self.dims
    }

    fn apply(op: Op<&Self>) -> Result<Self> {
        let operands = op.operands();
        let per_step = operands.iter().any(|operand| operand.per_step);
        let tracer = &operands[0].tracer;
        let result = tracer.value(op.map(|operand| operand.dims()).shape()?, per_step);
        let plan = &mut *tracer.0.borrow_mut();
        let nodes = if per_step { &mut plan.step } else { &mut plan.setup };
        let mut op = op.map(|operand| operand.value);
        if let Op::Conv { layer, .. } = &mut op {
            layer.wraps = tracer.1;
        }
        nodes.push(Node { module: plan.module, op, result: result.value });
        Ok(result)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_on_constants_is_hoisted_and_outlives_the_steps() -> Result<()> {
        let tracer = Tracer::default();
        let (x, constant) = (tracer.input(&[1, 4]), tracer.constant(Array::zeros(&[1, 4])?));
        let early = x.add(&x)?;
        let hoisted = constant.add(&constant)?;
        let middle = early.add(&hoisted)?;
        let out = middle.add(&middle)?;
        let plan = tracer.finish(&[&out]);
        assert_eq!((plan.setup.len(), plan.step.len()), (1, 3));
        let lives = plan.lifetimes();
        assert_eq!([&constant, &hoisted, &early, &out].map(|v| lives[v.value].clone()), [0..=0, 0..=4, 1..=2, 3..=4]);
        Ok(())
    }
}
