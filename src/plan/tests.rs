//! What tracing, the rewrites, lowering and the memory planner promise. The executors' tests check
//! that the results are right.

use candle_core::quantized::GgmlDType;
use fastrand::Rng;

use super::instruction::Buffer;
use super::*;
use crate::error::Result;
use crate::exec::tests::random_weight_as;
use crate::ops::{Activation, Dims, Linear, Ops};
use crate::weights::{Encoding, LoraDelta};

const IN_F16: LowerOptions = LowerOptions {
    compute_dtype: DType::F16,
    max_strided_bytes: usize::MAX,
};

fn linear(inputs: usize, outputs: usize, encoding: Encoding) -> Linear {
    Linear {
        weight: random_weight_as(&mut Rng::with_seed(0), &[outputs, inputs], encoding),
        bias: None,
    }
}

fn trace(network: impl FnOnce(&Tracer) -> Result<Traced>) -> Result<Graph> {
    let tracer = Tracer::new(Module::DENOISER);
    tracer.end_entry_point(&[&network(&tracer)?]);
    tracer.finish()
}

fn copies(plan: &Plan) -> usize {
    let is_copy = |instruction: &&Instruction| matches!(instruction, Instruction::Copy { .. });
    plan.instructions().filter(is_copy).count()
}

fn weight_dims(graph: &Graph) -> Vec<&[usize]> {
    graph.weights().map(|weight| weight.dims()).collect()
}

#[test]
fn what_depends_on_constants_alone_is_hoisted_and_kept() -> Result<()> {
    let graph = trace(|tracer| {
        let hidden = tracer
            .constant(&[1, 7, 8])
            .linear(&linear(8, 32, Encoding::F16))?;
        let keys = hidden.linear(&linear(32, 16, Encoding::F16))?;
        tracer
            .input(&[1, 7, 8])
            .linear_add(&linear(8, 16, Encoding::F16), &keys)
    })?;
    let plan = lower(&graph, IN_F16);
    assert_eq!(plan.setup.len(), 2);
    assert_eq!(plan.entry_points[0].instructions.len(), 1);
    let persistent = plan.buffers.iter().filter(|buffer| buffer.persistent);
    assert_eq!(
        Vec::from_iter(persistent.map(|buffer| buffer.bytes)),
        [2 * 7 * 16]
    );
    Ok(())
}

#[test]
fn a_concat_of_results_and_a_narrow_of_it_copy_nothing() -> Result<()> {
    let graph = trace(|tracer| {
        let x = tracer.input(&[2, 5, 8]);
        let both = Traced::concat(
            &[
                &x.activate(Activation::Silu)?,
                &x.activate(Activation::Gelu)?,
            ],
            2,
        )?;
        let middle = both.narrow(2, 4..12)?.reshape(&[10, 8])?;
        middle.linear(&linear(8, 8, Encoding::F16))
    })?;
    assert_eq!(copies(&lower(&graph, IN_F16)), 0);
    // A device that cannot bind the whole concat gets contiguous operands.
    let small_bindings = LowerOptions {
        max_strided_bytes: 256,
        ..IN_F16
    };
    assert_eq!(copies(&lower(&graph, small_bindings)), 3);
    Ok(())
}

#[test]
fn a_residual_stream_is_f32_and_is_cast_once_for_its_gemms() -> Result<()> {
    let layer = linear(8, 8, Encoding::F16);
    let graph = trace(|tracer| {
        let stream = tracer.input(&[1, 5, 8]).keep_f32();
        let hidden = stream.linear(&layer)?;
        stream.linear_add(&layer, &hidden.linear_add(&layer, &stream)?)
    })?;
    let plan = lower(&graph, IN_F16);
    let dtypes = Vec::from_iter(
        plan.instructions()
            .map(|instruction| instruction.out().dtype),
    );
    assert_eq!(dtypes, [DType::F16, DType::F16, DType::F32, DType::F32]);
    assert_eq!(copies(&plan), 1);
    Ok(())
}

#[test]
fn layers_on_one_input_are_fused_if_their_weights_are_alike() -> Result<()> {
    let graph = trace(|tracer| {
        let x = tracer.input(&[1, 5, 32]);
        let q = x.linear(&linear(32, 16, Encoding::F16))?;
        let other = x.linear(&linear(32, 8, Encoding::F32))?;
        let k = x.linear(&linear(32, 24, Encoding::F16))?;
        Traced::concat(&[&q, &other, &k], 2)
    })?;
    assert_eq!(weight_dims(&graph), [[40, 32], [8, 32]]);
    Ok(())
}

#[test]
fn a_lora_is_a_branch_beside_a_quantized_weight_and_is_merged_into_any_other() -> Result<()> {
    let adapted = |encoding| {
        let mut layer = linear(32, 16, encoding);
        layer.weight = layer.weight.with_delta(LoraDelta {
            adapter: 0,
            rank: 2,
            up: vec![1.0; 16 * 2].into(),
            down: vec![1.0; 2 * 32].into(),
        });
        trace(|tracer| tracer.input(&[1, 5, 32]).linear(&layer))
    };
    let quantized = adapted(Encoding::Blocks(GgmlDType::Q8_0))?;
    assert_eq!(weight_dims(&quantized), [[2, 32], [16, 2], [16, 32]]);
    assert!(quantized.weights().all(|weight| weight.deltas().is_empty()));
    assert_eq!(weight_dims(&adapted(Encoding::F16)?), [[16, 32]]);
    Ok(())
}

#[test]
fn entry_points_share_the_memory_of_their_activations() -> Result<()> {
    let arena_bytes = |batches: &[usize]| -> Result<usize> {
        let tracer = Tracer::new(Module::DENOISER);
        for &batch in batches {
            let x = tracer.input(&[batch, 64, 64]);
            tracer.end_entry_point(&[&x.activate(Activation::Silu)?]);
        }
        let plan = lower(&tracer.finish()?, IN_F16);
        Ok(MemoryLayout::new(&plan, Packing::Offsets).arena[0])
    };
    let input_and_output = 2 * 2 * [2, 64, 64].count();
    assert_eq!(arena_bytes(&[1, 2])?, input_and_output);
    Ok(())
}

#[test]
fn buffers_that_are_alive_together_never_overlap() {
    let mut rng = Rng::with_seed(3);
    for _ in 0..200 {
        let mut plan = Plan::default();
        for _ in 0..rng.usize(1..40) {
            let start = rng.usize(..30);
            plan.buffers.push(Buffer {
                bytes: rng.usize(1..5000),
                lifetime: start..=start + rng.usize(..6),
                persistent: rng.usize(..8) == 0,
            });
        }
        for packing in [Packing::Offsets, Packing::WholeAllocations] {
            assert_no_overlap(&plan, &MemoryLayout::new(&plan, packing), packing);
        }
    }
}

fn assert_no_overlap(plan: &Plan, layout: &MemoryLayout, packing: Packing) {
    let placed = Vec::from_iter(plan.buffers.iter().zip(&layout.locations));
    for (index, (buffer, at)) in placed.iter().enumerate() {
        let sizes = if buffer.persistent {
            &layout.persistent
        } else {
            &layout.arena
        };
        assert!(at.offset + buffer.bytes <= sizes[at.allocation]);
        for (other, other_at) in &placed[..index] {
            let together = buffer.persistent
                || buffer
                    .lifetime
                    .clone()
                    .any(|time| other.lifetime.contains(&time));
            if together && at.region == other_at.region && at.allocation == other_at.allocation {
                assert_eq!(packing, Packing::Offsets);
                let is_before = at.offset + buffer.bytes <= other_at.offset;
                assert!(is_before || other_at.offset + other.bytes <= at.offset);
            }
        }
    }
}

#[test]
fn the_graph_cache_is_bounded_and_keeps_what_is_in_use() -> Result<()> {
    let cache = GraphCache::default();
    let mut traced = Vec::new();
    let mut get = |key: usize| {
        cache.get_or_trace(key, |&key| {
            traced.push(key);
            Ok(Graph::new(Module::VAE))
        })
    };
    let _in_use = get(0)?;
    for key in (1..100).chain([99, 0, 1]) {
        get(key)?;
    }
    assert_eq!(traced, Vec::from_iter((0..100).chain([1])));
    Ok(())
}
