//! Recording a graph by running a network on shapes.

use std::cell::RefCell;
use std::rc::Rc;

use super::graph::{
    Constant, ConstantSource, EntryPoint, Graph, Node, NodeKind, Precision, StateUpdate, ValueId,
};
use super::module::Module;
use super::rewrite::rewrite;
use super::view::DType;
use crate::error::{Error, Result};
use crate::ops::{Circular, Dims, Movement, Op, Ops};
use crate::weights::Weight;

struct Recording {
    graph: Graph,
    /// The entry point that is being traced.
    entry: EntryPoint,
    /// The module that new nodes belong to.
    module: Module,
    circular: Circular,
    request_constants: usize,
}

/// Hands out a graph's inputs, and collects what is done with them.
#[derive(Clone)]
pub(crate) struct Tracer(Rc<RefCell<Recording>>);

/// A tensor that has a shape and no contents.
#[derive(Clone)]
pub(crate) struct Traced {
    tracer: Tracer,
    value: ValueId,
    dims: Vec<usize>,
    /// Whether it depends on constants alone, so that it can be hoisted into the setup.
    is_constant: bool,
}

impl Tracer {
    pub fn new(module: Module) -> Self {
        Self(Rc::new(RefCell::new(Recording {
            graph: Graph::new(module),
            entry: EntryPoint::default(),
            module,
            circular: Circular::default(),
            request_constants: 0,
        })))
    }

    /// See [`Graph::min_dtype`].
    pub fn set_min_dtype(&self, dtype: DType) {
        self.0.borrow_mut().graph.min_dtype = dtype;
    }

    /// Gives circular padding to the convolutions that follow.
    pub fn set_circular(&self, circular: Circular) {
        self.0.borrow_mut().circular = circular;
    }

    /// Counts what `trace` does as another module's.
    pub fn in_module<T>(&self, module: Module, trace: impl FnOnce() -> T) -> T {
        let outer = std::mem::replace(&mut self.0.borrow_mut().module, module);
        let result = trace();
        self.0.borrow_mut().module = outer;
        result
    }

    /// An input of the entry point that is being traced, which each run supplies.
    pub fn input(&self, dims: &[usize]) -> Traced {
        let input = self.value(dims.to_vec(), Precision::Compute, false);
        self.0.borrow_mut().entry.inputs.push(input.value);
        input
    }

    /// An input that is bound once for each request.
    pub fn constant(&self, dims: &[usize]) -> Traced {
        let index = self.0.borrow().request_constants;
        self.0.borrow_mut().request_constants += 1;
        self.constant_from(dims, ConstantSource::Request(index))
    }

    fn constant_from(&self, dims: &[usize], source: ConstantSource) -> Traced {
        let constant = self.value(dims.to_vec(), Precision::Compute, true);
        self.0.borrow_mut().graph.constants.push(Constant {
            value: constant.value,
            source,
        });
        constant
    }

    /// A tensor that stays on the device from one run to the next, and starts as zeros.
    pub fn state(&self, dims: &[usize]) -> Traced {
        let state = self.value(dims.to_vec(), Precision::Compute, false);
        self.0.borrow_mut().graph.states.push(state.value);
        state
    }

    /// Makes `next` the contents of `state`, from the end of this entry point's run on.
    pub fn update(&self, state: &Traced, next: &Traced) -> Result<()> {
        let recording = &mut *self.0.borrow_mut();
        let states = &recording.graph.states;
        match states.iter().position(|&value| value == state.value) {
            Some(index) if state.dims == next.dims => {
                recording.entry.updates.push(StateUpdate {
                    state: index,
                    value: next.value,
                });
                Ok(())
            }
            _ => Err(Error::Shape(format!(
                "{:?} cannot update the state {:?}",
                next.dims, state.dims
            ))),
        }
    }

    /// Ends an entry point. Those that follow may use its constants and state, and nothing else.
    pub fn end_entry_point(&self, outputs: &[&Traced]) {
        let recording = &mut *self.0.borrow_mut();
        let mut entry = std::mem::take(&mut recording.entry);
        entry.outputs = outputs.iter().map(|output| output.value).collect();
        recording.graph.entry_points.push(entry);
    }

    /// The graph, rewritten.
    pub fn finish(self) -> Result<Graph> {
        let recording = &mut *self.0.borrow_mut();
        let mut graph = std::mem::replace(&mut recording.graph, Graph::new(recording.module));
        rewrite(&mut graph)?;
        Ok(graph)
    }

    fn value(&self, dims: Vec<usize>, precision: Precision, is_constant: bool) -> Traced {
        let graph = &mut self.0.borrow_mut().graph;
        Traced {
            tracer: self.clone(),
            value: graph.add_value(dims.clone(), precision),
            dims,
            is_constant,
        }
    }

    fn record(&self, kind: NodeKind, result: &Traced) {
        let recording = &mut *self.0.borrow_mut();
        let node = Node {
            module: recording.module,
            kind,
            result: result.value,
        };
        if result.is_constant {
            recording.graph.setup.push(node);
        } else {
            recording.entry.nodes.push(node);
        }
    }
}

impl Traced {
    fn is_f32(&self) -> bool {
        self.tracer.0.borrow().graph.values[self.value].precision == Precision::F32
    }
}

/// The value that an op on these operands gives.
fn result_of(operands: &[&&Traced], dims: Vec<usize>, is_f32: bool) -> Traced {
    let precision = if is_f32 {
        Precision::F32
    } else {
        Precision::Compute
    };
    let is_constant = operands.iter().all(|operand| operand.is_constant);
    operands[0].tracer.value(dims, precision, is_constant)
}

impl Ops for Traced {
    fn dims(&self) -> &[usize] {
        &self.dims
    }

    fn compute(op: Op<&Self>) -> Result<Self> {
        let dims = op.map(|operand| operand.dims()).output_dims()?;
        // A broadcast residual, such as a timestep embedding, is no residual stream.
        let residual = op.epilogue().and_then(|epilogue| epilogue.residual);
        let is_f32 = residual.is_some_and(|r| r.is_f32() && r.dims.rows() == dims.rows());
        let result = result_of(&op.operands(), dims, is_f32);
        let mut op = op.map(|operand| operand.value);
        if let Op::Conv { layer, .. } = &mut op {
            let circular = result.tracer.0.borrow().circular;
            layer.y.circular |= circular.y;
            layer.x.circular |= circular.x;
        }
        result.tracer.record(NodeKind::Compute(op.into()), &result);
        Ok(result)
    }

    fn rearrange(movement: Movement<&Self>) -> Result<Self> {
        let dims = movement.map(|operand| operand.dims()).output_dims()?;
        let operands = movement.operands();
        let is_f32 = operands.iter().any(|operand| operand.is_f32());
        let result = result_of(&operands, dims, is_f32);
        let kind = NodeKind::Movement(movement.map(|operand| operand.value));
        result.tracer.record(kind, &result);
        Ok(result)
    }

    fn keep_f32(self) -> Self {
        self.tracer.0.borrow_mut().graph.values[self.value].precision = Precision::F32;
        self
    }

    fn parameter(&self, weight: &Weight) -> Result<Self> {
        let source = ConstantSource::Weight(weight.clone());
        Ok(self.tracer.constant_from(weight.dims(), source).keep_f32())
    }

    fn filled(&self, dims: &[usize], value: f32) -> Result<Self> {
        let source = ConstantSource::Filled(value);
        Ok(self.tracer.constant_from(dims, source).keep_f32())
    }
}
