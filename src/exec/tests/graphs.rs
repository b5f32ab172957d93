//! Several ops together: views, copies, mixed precision and the rewrites.

use std::sync::Arc;

use fastrand::Rng;

use super::compare::{Case, SUMS, assert_close, compare, tolerance_for, trace};
use super::random::{
    block_encodings, choose, random_array, random_size, random_weight_as, with_random_lora,
};
use super::runtime::SingleDevice;
use super::subjects::subjects;
use crate::error::Result;
use crate::exec::Residency;
use crate::ops::{Activation, Array, AttentionConfig, Dims, Epilogue, Linear, Op, Ops};
use crate::plan::{Bindings, Io, Module, Runtime, Traced, Tracer};
use crate::progress::Monitor;
use crate::weights::Encoding;

/// A seeded chain of movements. ReLUs among them make views into operands, and results into slots.
struct Movements {
    x: Array,
    seed: u64,
}

fn random_movement<T: Ops>(rng: &mut Rng, x: &T) -> Result<T> {
    let mut dims = x.dims().to_vec();
    let axis = rng.usize(..dims.len());
    let start = rng.usize(..dims[axis]);
    let range = start..rng.usize(start + 1..=dims[axis]);
    match rng.usize(..7) {
        0 => x.narrow(axis, range),
        1 => x.pad(axis, rng.usize(..3), rng.usize(..3)),
        2 => {
            let part = x.narrow(axis, range)?;
            T::concat(&[&part.activate(Activation::Relu)?, x, &part], axis)
        }
        3 => {
            let mut axes = Vec::from_iter(0..dims.len());
            rng.shuffle(&mut axes);
            x.permute(&axes)
        }
        4 => {
            rng.shuffle(&mut dims);
            x.reshape(&dims)
        }
        5 => x.activate(Activation::Relu),
        _ => Ok(x.clone().keep_f32()),
    }
}

impl Case for Movements {
    fn inputs(&self) -> Vec<Array> {
        vec![self.x.clone()]
    }

    fn forward<T: Ops>(&self, inputs: &[T]) -> Result<T> {
        let mut rng = Rng::with_seed(self.seed);
        let mut x = inputs[0].clone();
        for _ in 0..5 {
            x = random_movement(&mut rng, &x)?;
        }
        Ok(x)
    }
}

#[test]
fn any_chain_of_movements_is_exact() -> Result<()> {
    compare(150, 0.0, |rng| {
        let mut dims = vec![random_size(rng, 40).next_multiple_of(choose(rng, &[1, 8]))];
        for _ in 0..rng.usize(1..5) {
            dims.insert(0, rng.usize(1..7));
        }
        Movements {
            x: random_array(rng, &dims),
            seed: rng.u64(..),
        }
    })
}

struct PixelShuffle(Array);

impl Case for PixelShuffle {
    fn inputs(&self) -> Vec<Array> {
        vec![self.0.clone()]
    }

    fn forward<T: Ops>(&self, inputs: &[T]) -> Result<T> {
        let patches = inputs[0]
            .pad(1, 1, 1)?
            .pixel_unshuffle(2)?
            .activate(Activation::Relu)?;
        T::concat(&[&patches, &patches], 3)?.pixel_shuffle(2)
    }
}

#[test]
fn movements_of_images_past_a_buffer_are_exact() -> Result<()> {
    compare(2, 0.0, |rng| {
        let dims = [
            1,
            2 * rng.usize(100..120),
            2 * rng.usize(100..120),
            rng.usize(11..13),
        ];
        PixelShuffle(random_array(rng, &dims))
    })
}

struct SelfAttention {
    x: Array,
    qkv: [Linear; 3],
}

impl Case for SelfAttention {
    fn inputs(&self) -> Vec<Array> {
        vec![self.x.clone()]
    }

    fn forward<T: Ops>(&self, inputs: &[T]) -> Result<T> {
        let query = inputs[0].linear(&self.qkv[0])?;
        let key = inputs[0].linear(&self.qkv[1])?;
        let value = inputs[0].linear(&self.qkv[2])?;
        query.attention(&key, &value, None, AttentionConfig::new(2))
    }
}

#[test]
fn a_fused_qkv_gemm_matches_its_three_layers() -> Result<()> {
    let mut encodings = vec![
        Encoding::F32,
        Encoding::F16,
        Encoding::Bf16,
        Encoding::F8E4M3,
    ];
    encodings.extend(&block_encodings()[3..7]);
    compare(encodings.len() as u64, SUMS, |rng| {
        let encoding = encodings[rng.get_seed() as usize];
        let width = 8 * rng.usize(1..60);
        let qkv = std::array::from_fn(|_| Linear {
            weight: random_weight_as(rng, &[width, 256], encoding),
            bias: Some(random_weight_as(rng, &[width], Encoding::F32)),
        });
        let case = SelfAttention {
            x: random_array(rng, &[2, 37, 256]).map(|x| x / 2.0),
            qkv,
        };
        let gemms = trace(&case)
            .unwrap()
            .weights()
            .filter(|w| w.dims().len() == 2)
            .count();
        assert_eq!(gemms, 1);
        case
    })
}

/// Adds a small change to a large stream, many times. In 16 bits each change would be lost.
struct ResidualStream(Linear);

impl Case for ResidualStream {
    fn inputs(&self) -> Vec<Array> {
        vec![
            Array::filled(&[1, 5, 8], 8192.0),
            Array::filled(&[1, 5, 8], 0.125),
        ]
    }

    fn forward<T: Ops>(&self, inputs: &[T]) -> Result<T> {
        let mut stream = inputs[0].clone().keep_f32();
        for _ in 0..10 {
            stream = inputs[1].linear_add(&self.0, &stream)?;
        }
        Ok(stream)
    }
}

#[test]
fn a_residual_stream_stays_f32_while_gemms_run_in_16_bits() -> Result<()> {
    let ones = Encoding::F16.encode(&[1.0; 64]).unwrap();
    let weight = crate::weights::Weight::new(
        "ones",
        &[8, 8],
        Encoding::F16,
        crate::weights::Bytes::from_buffer(ones),
    );
    compare(1, 0.0, |_| {
        ResidualStream(Linear {
            weight: weight.clone(),
            bias: None,
        })
    })
}

/// Passes f16's range in a value that is not an output, in the step or in the setup.
#[test]
fn an_overflow_that_later_ops_would_hide_is_still_caught() -> Result<()> {
    let monitor = Monitor::default();
    let large = Array::filled(&[1, 8], 49152.0);
    let eighth = Array::filled(&[1, 8], 0.125);
    for is_in_setup in [false, true] {
        let tracer = Tracer::new(Module::DENOISER);
        let constant = tracer.constant(&large.dims);
        let gate = tracer.input(&eighth.dims);
        let input = tracer.input(&large.dims);
        let x = if is_in_setup { &constant } else { &input };
        let with = |x, epilogue| Traced::compute(Op::Elementwise { x, epilogue });
        let sum = with(x, Epilogue::none().with_residual(&constant))?;
        tracer.end_entry_point(&[&with(&sum, Epilogue::none().with_gate(&gate))?]);
        let graph = Arc::new(tracer.finish()?);
        for subject in subjects()? {
            let runtime = SingleDevice::new(subject.executor, &monitor);
            let found = runtime
                .bind(&graph, vec![large.clone()])?
                .call(0, &[&eighth, &large])?;
            assert_eq!(found.data, [12288.0; 8], "{}", subject.name);
        }
    }
    Ok(())
}

struct OneLayer(Array, Linear);

impl Case for OneLayer {
    fn inputs(&self) -> Vec<Array> {
        vec![self.0.clone()]
    }

    fn forward<T: Ops>(&self, inputs: &[T]) -> Result<T> {
        inputs[0].linear_with(&self.1, Epilogue::none())
    }
}

#[test]
fn binding_again_changes_lora_strengths_and_creates_nothing() -> Result<()> {
    let rng = &mut Rng::with_seed(1);
    let monitor = Monitor::default();
    for subject in subjects()? {
        for encoding in [Encoding::F16, block_encodings()[4]] {
            for residency in [Residency::Resident, Residency::Streamed] {
                let base = random_weight_as(rng, &[24, 64], encoding);
                let weight = with_random_lora(rng, base, 0);
                // A one-hot input picks out one column of the merged weight.
                let mut x = Array::filled(&[1, 64], 0.0);
                x.data[5] = 1.0;
                let graph = trace(&OneLayer(
                    x.clone(),
                    Linear {
                        weight: weight.clone(),
                        bias: None,
                    },
                ))?;
                let mut runtime = SingleDevice::new(subject.executor.clone(), &monitor);
                runtime.residency = residency;
                let mut executable = runtime.compile(&graph)?;
                for (request, strength) in [3.0, -2.0, 0.0, 0.0].into_iter().enumerate() {
                    subject.executor.tracker().take_created();
                    let bindings = Bindings {
                        constants: Vec::new(),
                        adapter_strengths: vec![strength],
                    };
                    executable.bind(Arc::new(bindings), None, &runtime.job)?;
                    let io = Io {
                        inputs: &[&x],
                        ..Io::default()
                    };
                    let found = executable.run(0, io, &runtime.job)?;
                    executable = executable.unbind(false).unwrap();

                    let merged = weight.merged(&[strength])?;
                    let expected: Vec<f32> = merged.into_iter().skip(5).step_by(64).collect();
                    let context = format!("{encoding} at {strength}, {}", subject.name);
                    assert_close(
                        &found[0].data,
                        &expected,
                        tolerance_for(&subject, SUMS),
                        &context,
                    );
                    if request == 3 && residency == Residency::Resident {
                        let created = subject.executor.tracker().take_created();
                        assert_eq!(created, Default::default(), "{context}");
                    }
                }
            }
        }
    }
    Ok(())
}

#[test]
fn inputs_of_another_shape_are_an_error() -> Result<()> {
    let monitor = Monitor::default();
    let x = Array::filled(&[2, 4, 4, 3], 1.0);
    let graph = trace(&PixelShuffle(x.clone()))?;
    for subject in subjects()? {
        let runtime = SingleDevice::new(subject.executor, &monitor);
        let wrong = Array::filled(&x.dims.with_width(4), 1.0);
        let error = runtime
            .bind(&graph, Vec::new())?
            .call(0, &[&wrong])
            .unwrap_err();
        assert!(error.to_string().contains("[2, 4, 4, 4]"), "{error}");
    }
    Ok(())
}
