//! Rewrites between tracing and lowering. They depend on no device, so neither does a picture.

use std::collections::HashMap;

use super::graph::{Constant, ConstantSource, Graph, Node, NodeKind, Precision, ValueId};
use super::module::Module;
use crate::error::Result;
use crate::ops::{Dims, Epilogue, Linear, Movement, Op};
use crate::weights::{Encoding, Weight};

/// The largest fused weight. A GEMM that reads more takes so long that its launch costs nothing,
/// and a larger weight would enlarge the buffers through which weights are streamed.
const MAX_FUSED_BYTES: usize = 64 << 20;

pub(super) fn rewrite(graph: &mut Graph) -> Result<()> {
    graph.remove_dead_code();
    let setup = std::mem::take(&mut graph.setup);
    graph.setup = rewrite_nodes(graph, setup)?;
    for index in 0..graph.entry_points.len() {
        let nodes = std::mem::take(&mut graph.entry_points[index].nodes);
        graph.entry_points[index].nodes = rewrite_nodes(graph, nodes)?;
    }
    Ok(())
}

fn rewrite_nodes(graph: &mut Graph, nodes: Vec<Node>) -> Result<Vec<Node>> {
    let mut branched = Vec::new();
    for node in nodes {
        match node.op() {
            Some(Op::Linear { x, layer, epilogue }) if needs_lora_branch(&layer.weight)? => {
                branched.extend(lora_branch(graph, &node, *x, layer, epilogue));
            }
            _ => branched.push(node),
        }
    }
    fuse_gemms(graph, branched)
}

/// A LoRA cannot be merged into a quantized weight, which would have to be stored dequantized.
fn needs_lora_branch(weight: &Weight) -> Result<bool> {
    Ok(!weight.deltas().is_empty() && weight.encoding()?.is_quantized())
}

/// Rewrites `x · (W + s·BA)ᵀ` as `x·Wᵀ + (s · x·Aᵀ)·Bᵀ`. Several LoRAs are one of their total rank.
fn lora_branch(
    graph: &mut Graph,
    node: &Node,
    x: ValueId,
    layer: &Linear,
    epilogue: &Epilogue<ValueId>,
) -> Vec<Node> {
    let factors = layer.weight.lora_factors();
    let rank = factors.adapters.len();
    let strengths = graph.add_value(vec![1, rank], Precision::F32);
    graph.constants.push(Constant {
        value: strengths,
        source: ConstantSource::AdapterStrengths(factors.adapters.clone()),
    });

    let compute = |op: Op<ValueId>, result| Node {
        module: node.module,
        kind: NodeKind::Compute(op.into()),
        result,
    };
    let matmul = |x, weight, epilogue| Op::Linear {
        x,
        layer: Linear { weight, bias: None },
        epilogue,
    };
    let base = |residual: ValueId| Op::Linear {
        x,
        layer: Linear {
            weight: layer.weight.without_deltas(),
            bias: layer.bias.clone(),
        },
        epilogue: Epilogue::none().with_residual(residual),
    };

    let result = graph.values[node.result].clone();
    let low_rank = graph.add_value(result.dims.with_width(rank), Precision::Compute);
    let change = graph.add_value(result.dims.clone(), result.precision);
    let down = matmul(
        x,
        factors.down.clone(),
        Epilogue::none().with_gate(strengths),
    );
    let up = factors.up.clone();
    if epilogue.activation.is_none() && epilogue.gate.is_none() {
        return vec![
            compute(down, low_rank),
            compute(matmul(low_rank, up, epilogue.clone()), change),
            compute(base(change), node.result),
        ];
    }
    // The activation and the gate apply to the sum.
    let sum = graph.add_value(result.dims, result.precision);
    let epilogue = epilogue.clone();
    vec![
        compute(down, low_rank),
        compute(matmul(low_rank, up, Epilogue::none()), change),
        compute(base(change), sum),
        compute(Op::Elementwise { x: sum, epilogue }, node.result),
    ]
}

/// What linear layers must share to become one GEMM.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FusionKey {
    x: ValueId,
    module: Module,
    precision: Precision,
    encoding: Encoding,
    has_bias: bool,
}

struct FusionGroup {
    key: FusionKey,
    /// Where its first layer is among the nodes.
    position: usize,
    layers: Vec<Linear>,
    results: Vec<ValueId>,
    bytes: usize,
}

/// Fuses the linear layers that read one input: Q, K and V; a transformer's modulations; a UNet's
/// timestep projections; and the keys and values of all its cross-attention. Each layer's result
/// becomes a view of the fused one.
fn fuse_gemms(graph: &mut Graph, nodes: Vec<Node>) -> Result<Vec<Node>> {
    let mut groups: Vec<FusionGroup> = Vec::new();
    let mut open: HashMap<FusionKey, usize> = HashMap::new();
    // The nodes that stand where each original did.
    let mut replacements: Vec<Vec<Node>> = Vec::new();
    for (position, node) in nodes.into_iter().enumerate() {
        let layer = match node.op() {
            Some(Op::Linear {
                layer, epilogue, ..
            }) if epilogue.is_none() && layer.weight.is_stackable() => layer,
            _ => {
                replacements.push(vec![node]);
                continue;
            }
        };
        let key = FusionKey {
            x: node.operands()[0],
            module: node.module,
            precision: graph.values[node.result].precision,
            encoding: layer.weight.encoding()?,
            has_bias: layer.bias.is_some(),
        };
        let bytes = layer.weight.byte_len();
        let has_room = |index: &usize| groups[*index].bytes + bytes <= MAX_FUSED_BYTES;
        let index = open.get(&key).copied().filter(has_room);
        let index = index.unwrap_or(groups.len());
        if index == groups.len() {
            open.insert(key, index);
            groups.push(FusionGroup {
                key,
                position,
                layers: Vec::new(),
                results: Vec::new(),
                bytes: 0,
            });
        }
        groups[index].layers.push(layer.clone());
        groups[index].results.push(node.result);
        groups[index].bytes += bytes;
        replacements.push(Vec::new());
    }
    for group in groups {
        replacements[group.position] = fuse_group(graph, &group);
    }
    Ok(replacements.concat())
}

fn fuse_group(graph: &mut Graph, group: &FusionGroup) -> Vec<Node> {
    let key = group.key;
    let linear = |layer: Linear, result| Node {
        module: key.module,
        kind: NodeKind::Compute(Box::new(Op::Linear {
            x: key.x,
            layer,
            epilogue: Epilogue::none(),
        })),
        result,
    };
    if let [layer] = &group.layers[..] {
        return vec![linear(layer.clone(), group.results[0])];
    }

    let weights = group.layers.iter().map(|layer| layer.weight.clone());
    let biases = group.layers.iter().filter_map(|layer| layer.bias.clone());
    let layer = Linear {
        weight: Weight::stack(weights.collect()),
        bias: key.has_bias.then(|| Weight::stack(biases.collect())),
    };
    let dims = graph.dims(key.x).with_width(layer.outputs());
    let axis = dims.len() - 1;
    let fused = graph.add_value(dims, key.precision);
    let mut nodes = vec![linear(layer, fused)];
    let mut start = 0;
    for (layer, &result) in group.layers.iter().zip(&group.results) {
        let range = start..start + layer.outputs();
        start = range.end;
        nodes.push(Node {
            module: key.module,
            kind: NodeKind::Movement(Movement::Narrow {
                x: fused,
                axis,
                range,
            }),
            result,
        });
    }
    nodes
}
