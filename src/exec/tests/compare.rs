//! Running one small network on every executor, and through the reference.

use std::sync::Arc;
use std::time::Duration;

use candle_core::{DType, Device, Tensor};
use fastrand::Rng;
use half::{bf16, f16};

use super::random::ADAPTER_STRENGTHS;
use super::runtime::SingleDevice;
use super::subjects::{Subject, subjects_of_every_precision};
use crate::error::Result;
use crate::exec::probe::ROUNDINGS;
use crate::exec::{Executor, Residency};
use crate::ops::reference::{Reference, rearrange};
use crate::ops::{Array, Movement, Op, Ops};
use crate::pace::FrameBudget;
use crate::plan::{Graph, Module, Runtime, Traced, Tracer};
use crate::progress::Monitor;
use crate::weights::Weight;

/// The tolerance for f32 sums of up to a few thousand terms, in another order.
pub(super) const SUMS: f32 = 3e-5;

/// The emulator takes seconds for each billion FLOPs.
const MAX_EMULATED_FLOPS: f64 = 1.5e8;

pub(super) trait Case {
    fn inputs(&self) -> Vec<Array>;

    fn forward<T: Ops>(&self, inputs: &[T]) -> Result<T>;
}

/// A tensor of the reference, unchunked, with LoRAs merged into its weights.
#[derive(Clone)]
struct Expected(Tensor);

impl Ops for Expected {
    fn dims(&self) -> &[usize] {
        self.0.dims()
    }

    fn compute(op: Op<&Self>) -> Result<Self> {
        let reference = Reference {
            weight: &|weight| {
                let merged = weight.merged(&ADAPTER_STRENGTHS)?;
                Ok(Tensor::from_vec(merged, weight.dims(), &Device::Cpu)?)
            },
            before_chunk: &|| Ok(()),
            chunk_elements: usize::MAX,
            compute_dtype: DType::F32,
        };
        reference.compute(op.map(|x| &x.0), DType::F32).map(Self)
    }

    fn rearrange(movement: Movement<&Self>) -> Result<Self> {
        rearrange(movement.map(|x| &x.0), DType::F32).map(Self)
    }

    fn keep_f32(self) -> Self {
        self
    }

    fn parameter(&self, weight: &Weight) -> Result<Self> {
        self.0.parameter(weight).map(Self)
    }

    fn filled(&self, dims: &[usize], value: f32) -> Result<Self> {
        self.0.filled(dims, value).map(Self)
    }
}

/// Some inputs, and the reference's answer for them.
struct Sample {
    inputs: Vec<Array>,
    expected: Vec<f32>,
}

impl Sample {
    fn new(case: &impl Case, inputs: Vec<Array>) -> Result<Self> {
        let mut tensors = Vec::new();
        for input in &inputs {
            tensors.push(Expected(Tensor::from_slice(
                &input.data,
                &*input.dims,
                &Device::Cpu,
            )?));
        }
        let Expected(output) = case.forward(&tensors)?;
        Ok(Self {
            inputs,
            expected: output.flatten_all()?.to_vec1()?,
        })
    }

    fn run(&self, runtime: &SingleDevice, graph: &Arc<Graph>) -> Result<Array> {
        runtime
            .bind(graph, Vec::new())?
            .call(0, &Vec::from_iter(&self.inputs))
    }
}

pub(super) fn trace(case: &impl Case) -> Result<Arc<Graph>> {
    let tracer = Tracer::new(Module::DENOISER);
    let inputs: Vec<Traced> = case
        .inputs()
        .iter()
        .map(|x| tracer.input(&x.dims))
        .collect();
    tracer.end_entry_point(&[&case.forward(&inputs)?]);
    Ok(Arc::new(tracer.finish()?))
}

fn runtime<'a>(executor: &Arc<dyn Executor>, monitor: &'a Monitor) -> SingleDevice<'a> {
    let mut runtime = SingleDevice::new(executor.clone(), monitor);
    runtime.adapter_strengths = ADAPTER_STRENGTHS.to_vec();
    runtime
}

/// Its ops, for messages, and their FLOPs.
fn describe(graph: &Graph) -> (String, f64) {
    let mut names = Vec::new();
    let mut flops = 0.0;
    for node in graph.nodes() {
        if let Some(op) = node.op() {
            let op = op.map(|&value| graph.dims(value));
            flops += op.flops(graph.dims(node.result));
            names.push(op.to_string());
        }
    }
    (names.join("; "), flops)
}

/// `tolerance` is relative to the larger of 1 and the expected value.
#[track_caller]
pub(crate) fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, context: &str) {
    assert_eq!(found.len(), expected.len(), "{context}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        let is_close = (found - expected).abs() <= tolerance * expected.abs().max(1.0);
        assert!(
            is_close,
            "{context}: element {index} is {found}, not {expected}"
        );
    }
}

/// A tolerance for f32, widened for a subject's dtype. 0 asks for equality in any dtype.
pub(super) fn tolerance_for(subject: &Subject, tolerance: f32) -> f32 {
    if tolerance == 0.0 {
        0.0
    } else {
        tolerance + ROUNDINGS * subject.rounding()
    }
}

/// Compares the cases that `make` gives for the seeds below `cases`.
pub(super) fn compare<C: Case>(
    cases: u64,
    tolerance: f32,
    make: impl Fn(&mut Rng) -> C,
) -> Result<()> {
    let subjects = subjects_of_every_precision()?;
    let unpaced = &Monitor::default();
    let mut compared = 0;
    for seed in 0..cases {
        let case = make(&mut Rng::with_seed(seed));
        let graph = trace(&case)?;
        let (ops, flops) = describe(&graph);
        if std::env::var_os("CUDA_EMULATOR").is_some() && flops > MAX_EMULATED_FLOPS {
            continue;
        }
        compared += 1;
        let exact = Sample::new(&case, case.inputs())?;
        // Inputs that both 16-bit types hold exactly, so that only a kernel's own errors count.
        let round = |value| f16::from_f32(bf16::from_f32(value).to_f32()).to_f32();
        let rounded = case.inputs().into_iter().map(|input| input.map(round));
        let rounded = Sample::new(&case, rounded.collect())?;

        for subject in &subjects {
            if subject.name.starts_with("emulated") && flops > MAX_EMULATED_FLOPS {
                continue;
            }
            let context = format!("{ops}, seed {seed}, {}", subject.name);
            let sample = if subject.rounding() > 0.0 {
                &rounded
            } else {
                &exact
            };
            let found = sample.run(&runtime(&subject.executor, unpaced), &graph)?;
            assert_close(
                &found.data,
                &sample.expected,
                tolerance_for(subject, tolerance),
                &context,
            );
            if let Some(one_thread) = &subject.on_one_thread {
                let again = sample.run(&runtime(one_thread, unpaced), &graph)?;
                assert!(again == found, "{context}: the number of threads matters");
            }
            if seed % 4 == 1 {
                let smallest_slices = FrameBudget::share(Duration::from_micros(1), Duration::ZERO);
                let paced = Monitor::paced(smallest_slices);
                let mut streaming = runtime(&subject.executor, &paced);
                streaming.residency = Residency::Streamed;
                let again = sample.run(&streaming, &graph)?;
                assert!(again == found, "{context}: slices or streaming matter");
            }
        }
    }
    assert!(
        2 * compared >= cases,
        "only {compared} of {cases} cases were small enough"
    );
    Ok(())
}
