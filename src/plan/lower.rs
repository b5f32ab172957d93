//! Lowering a graph to a plan: dtypes, views in place of copies, and the buffers' lifetimes.

use std::collections::{HashMap, HashSet};

use super::graph::{EntryPoint, Graph, Node, NodeKind, Precision, ValueId};
use super::instruction::{Buffer, Instruction, Plan, PlanEntry};
use super::view::{DType, View};
use crate::ops::{Dims, Movement, Op};

#[derive(Clone, Copy, Debug)]
pub(crate) struct LowerOptions {
    pub compute_dtype: DType,
    /// Kernels get no strided view of a larger buffer. It is wgpu's largest binding.
    pub max_strided_bytes: usize,
}

pub(crate) fn lower(graph: &Graph, options: LowerOptions) -> Plan {
    let mut lowering = Lowering {
        graph,
        options,
        plan: Plan::default(),
        views: HashMap::new(),
        copies: HashMap::new(),
        next_states: HashSet::new(),
        instructions: Vec::new(),
    };
    lowering.lower_setup();
    for entry in &graph.entry_points {
        lowering.lower_entry_point(entry);
    }
    let mut plan = lowering.plan;
    find_lifetimes(&mut plan);
    plan
}

struct Lowering<'a> {
    graph: &'a Graph,
    options: LowerOptions,
    plan: Plan,
    /// Where each value is, or is going to be written.
    views: HashMap<ValueId, View>,
    /// The contiguous copies that this entry point has made, so that each is made once.
    copies: HashMap<(View, DType), View>,
    /// The values that this entry point makes its new state.
    next_states: HashSet<ValueId>,
    instructions: Vec<Instruction>,
}

impl Lowering<'_> {
    fn lower_setup(&mut self) {
        let graph = self.graph;
        for constant in &graph.constants {
            let view = self.destination(constant.value);
            self.plan.constants.push(view);
        }
        for &state in &graph.states {
            let out = self.destination(state);
            self.plan.states.push(out.clone());
            self.instructions.push(Instruction::Zero { out });
        }
        self.lower_nodes(&graph.setup);
        self.plan.setup = std::mem::take(&mut self.instructions);
    }

    fn lower_entry_point(&mut self, entry: &EntryPoint) {
        self.copies.clear();
        self.next_states = entry.updates.iter().map(|update| update.value).collect();
        let mut lowered = PlanEntry::default();
        let first_buffer = self.plan.buffers.len();
        for &input in &entry.inputs {
            // The parts of a partitioned graph pass values on under the same ids.
            self.views.remove(&input);
            lowered.inputs.push(self.destination(input));
        }
        self.lower_nodes(&entry.nodes);
        for output in &entry.outputs {
            let mut view = self.views[output].clone();
            if view.offset > 0 || !view.is_contiguous() {
                view = self.contiguous_copy(&view, view.dtype);
            }
            lowered.outputs.push(view);
        }
        for update in &entry.updates {
            let mut from = self.views[&update.value].clone();
            // It may be a view of state that the commit overwrites.
            if from.buffer < first_buffer {
                from = self.contiguous_copy(&from, from.dtype);
            }
            let out = self.plan.states[update.state].clone();
            lowered.commit.push(Instruction::Copy { from, out });
        }
        lowered.instructions = std::mem::take(&mut self.instructions);
        self.plan.entry_points.push(lowered);
    }

    fn lower_nodes(&mut self, nodes: &[Node]) {
        self.place_concat_parts(nodes);
        for node in nodes {
            match &node.kind {
                NodeKind::Compute(op) => self.lower_op(op, node.result),
                NodeKind::Movement(movement) => self.lower_movement(movement, node.result),
            }
        }
    }

    /// Has each part of a concat written straight into its result, where the strides allow. Going
    /// backwards places an outer concat before those within it.
    fn place_concat_parts(&mut self, nodes: &[Node]) {
        let writes_its_result = |node: &&Node| {
            matches!(
                node.kind,
                NodeKind::Compute(_) | NodeKind::Movement(Movement::Concat { .. })
            )
        };
        let written = nodes.iter().filter(writes_its_result);
        let mut unplaced: HashSet<ValueId> = written.map(|node| node.result).collect();
        for node in nodes.iter().rev() {
            let NodeKind::Movement(Movement::Concat { parts, axis }) = &node.kind else {
                continue;
            };
            for (part, slot) in self.concat_slots(parts, *axis, node.result) {
                let fits = slot.dtype == self.dtype(part) && self.kernels_can_address(&slot);
                if fits && unplaced.remove(&part) {
                    self.views.insert(part, slot);
                }
            }
        }
    }

    /// Each part of a concat, and its place in the result.
    fn concat_slots(
        &mut self,
        parts: &[ValueId],
        axis: usize,
        result: ValueId,
    ) -> Vec<(ValueId, View)> {
        let whole = self.destination(result);
        let mut slots = Vec::new();
        let mut start = 0;
        for &part in parts {
            let end = start + self.graph.dims(part)[axis];
            slots.push((part, whole.narrow(axis, start..end)));
            start = end;
        }
        slots
    }

    fn lower_op(&mut self, op: &Op<ValueId>, result: ValueId) {
        let mut position = 0;
        let op = op.map(|value| {
            let view = self.views[value].clone();
            let dtype = if position < op.gemm_operand_count() {
                self.options.compute_dtype
            } else {
                view.dtype
            };
            position += 1;
            if view.dtype == dtype && self.kernels_can_address(&view) {
                view
            } else {
                self.contiguous_copy(&view, dtype)
            }
        });
        let mut out = self.destination(result);
        if op.operands().iter().any(|x| x.buffer == out.buffer) {
            // It reads another part of the same concat, which will have to copy it after all.
            self.views.remove(&result);
            out = self.destination(result);
        }
        let op = op.into();
        self.instructions.push(Instruction::Compute { op, out });
    }

    fn lower_movement(&mut self, movement: &Movement<ValueId>, result: ValueId) {
        let mut view = match movement {
            Movement::Reshape { x, dims } => {
                let view = self.views[x].clone();
                view.reshape(dims).unwrap_or_else(|| {
                    let copy = self.contiguous_copy(&view, self.dtype(result));
                    View::whole(copy.buffer, copy.dtype, dims)
                })
            }
            Movement::Permute { x, axes } => self.views[x].permute(axes),
            Movement::Narrow { x, axis, range } => self.views[x].narrow(*axis, range.clone()),
            Movement::Concat { parts, axis } => {
                for (part, slot) in self.concat_slots(parts, *axis, result) {
                    self.copy(self.views[&part].clone(), slot);
                }
                return;
            }
            Movement::Pad {
                x, axis, before, ..
            } => return self.lower_pad(*x, *axis, *before, result),
        };
        // New state lives until the commit, and would keep all of a larger buffer alive.
        let pins_buffer = self.next_states.contains(&result) && !self.is_whole(&view);
        if view.dtype != self.dtype(result) || pins_buffer {
            view = self.contiguous_copy(&view, self.dtype(result));
        }
        self.views.insert(result, view);
    }

    fn lower_pad(&mut self, x: ValueId, axis: usize, before: usize, result: ValueId) {
        let whole = self.destination(result);
        let end = before + self.graph.dims(x)[axis];
        self.copy(self.views[&x].clone(), whole.narrow(axis, before..end));
        for padding in [0..before, end..whole.dims[axis]] {
            if !padding.is_empty() {
                let out = whole.narrow(axis, padding);
                self.instructions.push(Instruction::Zero { out });
            }
        }
    }

    fn dtype(&self, value: ValueId) -> DType {
        match self.graph.values[value].precision {
            Precision::Compute => self.options.compute_dtype,
            Precision::F32 => DType::F32,
        }
    }

    fn is_whole(&self, view: &View) -> bool {
        view.is_contiguous() && view.bytes() == self.plan.buffers[view.buffer].bytes
    }

    fn kernels_can_address(&self, view: &View) -> bool {
        let bytes = self.plan.buffers[view.buffer].bytes;
        self.is_whole(view) || (view.is_matrix() && bytes <= self.options.max_strided_bytes)
    }

    fn allocate(&mut self, dims: &[usize], dtype: DType) -> View {
        self.plan.buffers.push(Buffer {
            bytes: dims.count() * dtype.bytes(),
            lifetime: 0..=0,
            persistent: false,
        });
        View::whole(self.plan.buffers.len() - 1, dtype, dims)
    }

    /// Where a value is to be written: in a concat, or else in a buffer of its own.
    fn destination(&mut self, value: ValueId) -> View {
        if let Some(view) = self.views.get(&value) {
            return view.clone();
        }
        let view = self.allocate(self.graph.dims(value), self.dtype(value));
        self.views.insert(value, view.clone());
        view
    }

    fn contiguous_copy(&mut self, from: &View, dtype: DType) -> View {
        let key = (from.clone(), dtype);
        if let Some(copy) = self.copies.get(&key) {
            return copy.clone();
        }
        let copy = self.allocate(&from.dims, dtype);
        self.copy(from.clone(), copy.clone());
        self.copies.insert(key, copy.clone());
        copy
    }

    fn copy(&mut self, mut from: View, out: View) {
        if from == out {
            return;
        }
        if from.buffer == out.buffer {
            from = self.contiguous_copy(&from, from.dtype);
        }
        self.instructions.push(Instruction::Copy { from, out });
    }
}

/// Fills in each buffer's lifetime, and whether it is persistent.
fn find_lifetimes(plan: &mut Plan) {
    // The views that are in use at each time.
    fn at_each_time(instructions: &[Instruction]) -> impl Iterator<Item = Vec<&View>> {
        instructions.iter().map(|instruction| {
            let mut views = instruction.operands();
            views.push(instruction.out());
            views
        })
    }
    let mut timeline: Vec<Vec<&View>> = vec![plan.constants.iter().collect()];
    timeline.extend(at_each_time(&plan.setup));
    let setup_end = timeline.len();
    for entry in &plan.entry_points {
        timeline.push(entry.inputs.iter().collect());
        timeline.extend(at_each_time(&entry.instructions));
        timeline.push(entry.outputs.iter().collect());
        timeline.extend(at_each_time(&entry.commit));
    }

    let mut first_uses = HashMap::new();
    for (time, views) in timeline.iter().enumerate() {
        for view in views {
            let first = *first_uses.entry(view.buffer).or_insert(time);
            let buffer = &mut plan.buffers[view.buffer];
            buffer.lifetime = first..=time;
            buffer.persistent = first < setup_end && time >= setup_end;
        }
    }
    for state in &plan.states {
        plan.buffers[state.buffer].persistent = true;
    }
}
