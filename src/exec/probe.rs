//! Small, awkward problems on which one executor's answer is compared with another's.

use std::sync::Arc;

use fastrand::Rng;
use half::bf16;

use super::executor::{Executor, JobContext, Program, Residency, WeightResidency};
use crate::error::Result;
use crate::ops::{
    Activation, Array, AttentionConfig, Conv, ConvAxis, Dims, Epilogue, GroupNorm, Linear,
    Modulation, Norm, NormKind, Op, Ops, RopeLayout, Size,
};
use crate::plan::{Bindings, DType, Graph, Io, Module, Traced, Tracer};
use crate::weights::{Bytes, Encoding, LoraDelta, LoraStrength, Weight};

/// A 16-bit kernel rounds its weights and its result. Summed over a row, doubled by a gate, and at
/// the far end of many results, that comes to this many roundings of one value.
pub(super) const ROUNDINGS: f32 = 12.0;

/// Past every tile's sides, and a multiple of none.
const ROWS: usize = 137;
const COLUMNS: usize = 264;

pub(super) const RESIDENCY: WeightResidency = WeightResidency {
    device: Residency::PerPhase,
    host: Residency::Resident,
};

/// What about an op picks a kernel's path, apart from its sizes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum OpClass {
    Gemm {
        encoding: Encoding,
        /// A convolution's kernel size: time, height and width.
        taps: Option<[usize; 3]>,
        /// Whether it upsamples or wraps around.
        is_resampled: bool,
        has_lora: bool,
    },
    Attention {
        head_dim: usize,
        keys: usize,
        is_masked: bool,
    },
    GroupNorm,
    Norm,
    Rope(RopeLayout),
    Elementwise,
    Copy,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ProbeClass {
    pub op: OpClass,
    /// Whether its rows are whole vectors of eight.
    pub is_aligned: bool,
    /// Whether all tensors that may be are f32, whatever the compute dtype.
    pub has_f32: bool,
}

impl ProbeClass {
    /// Those that the image networks have most, with dense weights in `dense`.
    pub fn common(dense: Encoding) -> Vec<Self> {
        let gemm = |taps, is_resampled| OpClass::Gemm {
            encoding: dense,
            taps,
            is_resampled,
            has_lora: false,
        };
        let attention = OpClass::Attention {
            head_dim: 64,
            keys: 77,
            is_masked: false,
        };
        let ops = [
            gemm(None, false),
            gemm(Some([1, 3, 3]), false),
            gemm(Some([1, 3, 3]), true),
            attention,
            OpClass::GroupNorm,
            OpClass::Norm,
            OpClass::Rope(RopeLayout::Interleaved),
            OpClass::Elementwise,
            OpClass::Copy,
        ];
        ops.map(Self::aligned).into()
    }

    pub fn aligned(op: OpClass) -> Self {
        Self {
            op,
            is_aligned: true,
            has_f32: false,
        }
    }
}

pub(super) struct Probe {
    pub graph: Arc<Graph>,
    inputs: Vec<Array>,
}

impl Probe {
    pub fn new(class: ProbeClass) -> Result<Self> {
        let mut builder = ProbeBuilder {
            tracer: Tracer::new(Module::DENOISER),
            rng: Rng::with_seed(0),
            inputs: Vec::new(),
            class,
        };
        let result = builder.result()?;
        let result = builder.widened(result);
        builder.tracer.end_entry_point(&[&result]);
        Ok(Self {
            graph: Arc::new(builder.tracer.finish()?),
            inputs: builder.inputs,
        })
    }

    pub fn run(&self, program: &mut dyn Program, job: &JobContext) -> Result<Vec<f32>> {
        let bindings = Bindings {
            constants: Vec::new(),
            adapter_strengths: LoraStrength::by_adapter(&[]),
        };
        program.bind(&bindings, job)?;
        let io = Io {
            inputs: &Vec::from_iter(&self.inputs),
            ..Io::default()
        };
        Ok(program.run(0, io, job)?.swap_remove(0).data)
    }

    pub fn run_in_f32(&self, executor: Arc<dyn Executor>, job: &JobContext) -> Result<Vec<f32>> {
        let mut program = executor.compile(&self.graph, DType::F32, RESIDENCY, job)?;
        self.run(&mut *program, job)
    }
}

/// Compares two executors on the common problems, and gives the first difference.
pub(crate) fn cross_check(
    executor: &Arc<dyn Executor>,
    reference: &Arc<dyn Executor>,
    precision: DType,
    job: &JobContext,
) -> Result<Option<String>> {
    for class in ProbeClass::common(Encoding::F16) {
        let probe = Probe::new(class)?;
        let found = probe.run_in_f32(executor.clone(), job)?;
        let expected = probe.run_in_f32(reference.clone(), job)?;
        if let Some(problem) = mismatch(&found, &expected, precision) {
            return Ok(Some(format!("{:?}: {problem}", class.op)));
        }
    }
    Ok(None)
}

/// The first value that is further from the expected one than arithmetic in `precision` explains.
pub(super) fn mismatch(found: &[f32], expected: &[f32], precision: DType) -> Option<String> {
    // Even in f32, weights may be kept in f16, and the CPU's Winograd has errors of its own.
    let rounding = precision.rounding().max(DType::F16.rounding());
    let is_close = |(found, expected): (&f32, &f32)| {
        (found - expected).abs() <= ROUNDINGS * rounding * expected.abs().max(1.0)
    };
    let index = found
        .iter()
        .zip(expected)
        .position(|pair| !is_close(pair))?;
    Some(format!(
        "value {index} is {}, where {} is expected",
        found[index], expected[index]
    ))
}

struct ProbeBuilder {
    tracer: Tracer,
    rng: Rng,
    inputs: Vec<Array>,
    class: ProbeClass,
}

impl ProbeBuilder {
    /// Within `scale` of zero, and exact in both 16-bit types. Some are far smaller, so that sums
    /// are rounded, and their order shows.
    fn values(&mut self, count: usize, scale: f32) -> Vec<f32> {
        let value = |_| {
            let divisor = if self.rng.u8(..4) == 0 {
                16384.0
            } else {
                128.0
            };
            bf16::from_f32(scale * f32::from(self.rng.i8(..)) / divisor).to_f32()
        };
        (0..count).map(value).collect()
    }

    fn input(&mut self, dims: &[usize]) -> Traced {
        let values = self.values(dims.count(), 2.0);
        self.inputs.push(Array::new(dims, values));
        self.tracer.input(dims)
    }

    fn widened(&self, x: Traced) -> Traced {
        if self.class.has_f32 { x.keep_f32() } else { x }
    }

    /// An input that does not go into a GEMM.
    fn operand(&mut self, dims: &[usize]) -> Traced {
        let input = self.input(dims);
        self.widened(input)
    }

    /// Scaled so that a GEMM's results are about as large as its inputs.
    fn weight(&mut self, dims: &[usize], encoding: Encoding) -> Weight {
        let scale = 2.0 / (dims[1..].count() as f32).sqrt();
        let values = self.values(dims.count(), scale);
        if let Some(bytes) = encoding.encode(&values) {
            return Weight::new("probe", dims, encoding, Bytes::from_buffer(bytes));
        }
        // These fp8 codes are all finite, and under 1/8 in both types.
        let codes: Vec<u8> = values.iter().map(|_| self.rng.u8(..) & 0x9F).collect();
        Weight::new("probe", dims, encoding, Bytes::from_buffer(codes)).with_scales(vec![0.75])
    }

    fn vector(&mut self, len: usize) -> Weight {
        self.weight(&[len], Encoding::F32)
    }

    /// `aligned`, which is a multiple of eight, or an odd size near it.
    fn size(&self, aligned: usize) -> usize {
        if self.class.is_aligned {
            aligned
        } else {
            aligned - 3
        }
    }

    fn epilogue(&mut self, out: &[usize]) -> Epilogue<Traced> {
        Epilogue {
            activation: Some(Activation::Silu),
            gate: Some(self.operand(&[out[0], out.width()])),
            residual: Some(self.operand(out)),
        }
    }

    fn result(&mut self) -> Result<Traced> {
        let dims = [2, 37, self.size(336)];
        let op = match self.class.op {
            OpClass::Gemm {
                encoding,
                taps,
                is_resampled,
                has_lora,
            } => self.gemm(encoding, taps, is_resampled, has_lora),
            OpClass::Attention {
                head_dim,
                keys,
                is_masked,
            } => self.attention(head_dim, keys, is_masked),
            OpClass::GroupNorm => Op::GroupNorm {
                x: self.operand(&dims),
                layer: GroupNorm {
                    weight: self.vector(dims[2]),
                    bias: self.vector(dims[2]),
                    groups: 3,
                    eps: 1e-5,
                },
                activation: Some(Activation::Silu),
            },
            OpClass::Norm => self.norm(),
            OpClass::Rope(layout) => {
                let head_dim = 2 * self.size(24);
                Op::Rope {
                    x: self.operand(&[2, 37, 3 * head_dim]),
                    table: self.operand(&[37, head_dim]),
                    layout,
                }
            }
            OpClass::Elementwise => Op::Elementwise {
                x: self.operand(&dims),
                epilogue: self.epilogue(&dims),
            },
            OpClass::Copy => return self.input(&dims).permute(&[1, 0, 2])?.pad(1, 1, 2),
        };
        Traced::compute(op.map(|operand| operand))
    }

    fn gemm(
        &mut self,
        encoding: Encoding,
        taps: Option<[usize; 3]>,
        is_resampled: bool,
        has_lora: bool,
    ) -> Op<Traced> {
        let columns = self.size(COLUMNS);
        let channels = match taps {
            _ if encoding.is_quantized() && taps.is_none() => 256,
            None => self.size(264),
            Some(_) => self.size(40).next_multiple_of(encoding.block_size()),
        };
        let mut dims = vec![columns, channels];
        dims.extend(taps.iter().flatten());
        let mut weight = self.weight(&dims, encoding);
        if has_lora {
            let delta = LoraDelta {
                adapter: LoraDelta::FIXED_STRENGTH,
                rank: 3,
                up: self.values(3 * columns, 0.25).into(),
                down: self.values(3 * weight.columns(), 0.125).into(),
            };
            weight = weight.with_delta(delta);
        }
        let bias = Some(self.vector(columns));
        let Some([time, y, x]) = taps.map(|taps| taps.map(ConvAxis::same)) else {
            return Op::Linear {
                x: self.input(&[1, ROWS, channels]),
                layer: Linear { weight, bias },
                epilogue: self.epilogue(&[1, ROWS, columns]),
            };
        };
        let mut layer = Conv {
            weight,
            bias,
            time,
            y,
            x,
        };
        layer.y.upsample = is_resampled;
        layer.x.stride = 2;
        layer.x.circular = is_resampled;
        let height = if is_resampled { 5 } else { 10 };
        let input = [2, time.kernel, height, 13, channels];
        let out = layer.output_size(Size::of(&input)).dims(2, columns);
        Op::Conv {
            x: self.input(&input),
            layer,
            epilogue: self.epilogue(&out),
        }
    }

    fn attention(&mut self, head_dim: usize, keys: usize, is_masked: bool) -> Op<Traced> {
        let head_dim = self.size(head_dim.next_multiple_of(8));
        Op::Attention {
            query: self.input(&[1, ROWS, 2 * head_dim]),
            key: self.input(&[1, keys, head_dim]),
            value: self.input(&[1, keys, head_dim]),
            mask: is_masked.then(|| self.operand(&[1, 2, ROWS, keys])),
            config: AttentionConfig {
                causal: is_masked,
                ..AttentionConfig::new(2)
            },
        }
    }

    /// Wide enough for a row to span several warps.
    fn norm(&mut self) -> Op<Traced> {
        let size = self.size(1000);
        Op::Norm {
            x: self.operand(&[2, 7, size]),
            layer: Norm {
                kind: NormKind::Layer,
                size,
                weight: Some(self.vector(size)),
                bias: Some(self.vector(size)),
                eps: 1e-5,
            },
            modulation: Some(Modulation {
                scale: self.operand(&[2, size]),
                shift: self.operand(&[2, size]),
            }),
            activation: Some(Activation::Silu),
        }
    }
}
